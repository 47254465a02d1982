"""The HTTP side alone: the real SDK, or plain requests, against a service that records its calls."""

import queue
import socket
import time
from concurrent.futures import Future

import httpx
import numpy as np
import pytest
import tinker
import torch
from tinker.proto import tinker_public_pb2 as pb

from megatron_rl.base.errors import InputError
from megatron_rl.server import http
from megatron_rl.server.tinker import check_can_serve, futures, routes, serving
from megatron_rl.service import calls, sessions
from megatron_rl.service.options import ServeOptions

KEY = "tml-test"
PROMPT = tinker.ModelInput.from_ints([1, 2, 3])
IMAGE = tinker.ModelInput(chunks=[tinker.types.ImageChunk(data=b"picture", format="png", expected_tokens=1)])


class Recorder:
    """Answers each call at once, or while `held` is a queue, puts the call's future there."""

    options, seq_length, base_models = ServeOptions(max_clients=2), 64, {"base": "base"}

    def __init__(self):
        self.calls, self.held = [], None

    def submit(self, call):
        self.calls.append(call)
        future = Future()
        if self.held and isinstance(call, calls.Generate | calls.OptimStep):
            self.held.put(future)
        elif isinstance(call, calls.ForwardBackward) and call.problem:
            future.set_exception(InputError(call.problem))
        else:
            future.set_result(self._answer(call))
        return future

    def _answer(self, call):
        match call:
            case calls.ForwardBackward():
                logprobs = [-datum.loss_fn_inputs["target_tokens"].astype(np.float32) for datum in call.data]
                return calls.PassResult(logprobs=logprobs, metrics={"loss:sum": 1.0})
            case calls.TakeSnapshot():
                return calls.Snapshot(call.model, len(self.of(calls.TakeSnapshot)))
            case calls.Generate():
                one = calls.SampledSequence(tokens=[7], logprobs=[-1.0], stop_reason="length")
                return calls.SampleResult(sequences=[one] * call.num_samples)
        return {}

    def base_model_of(self, source):
        return "base"

    def model_info(self, model):
        return calls.ModelInfo(model=model, base_model="base", lora=calls.Lora(rank=2))

    def of(self, kind):
        return [call for call in self.calls if isinstance(call, kind)]


class Plain:
    """A client without the SDK's manners."""

    def __init__(self, client):
        self.http = client

    def post(self, route, **body):
        return self.http.post(route, json=body)

    def result(self, response):
        return self.post("retrieve_future", request_id=response.raise_for_status().json()["request_id"])

    def session(self):
        return self.post("create_session").json()["session_id"]

    def model(self, session=None, number=0):
        created = self.post(
            "create_model", session_id=session or self.session(), model_seq_id=number, base_model="base"
        )
        return self.result(created).json()["model_id"]

    def step(self, model, seq_id):
        return self.post("optim_step", model_id=model, seq_id=seq_id, adam_params={"learning_rate": seq_id})

    def sampler(self):
        created = self.post("create_sampling_session", session_id=self.session(), sampling_session_seq_id=0)
        return created.json()["sampling_session_id"]

    def sample(self, sampler, seq_id, **more):
        body = {"prompt": {"chunks": [{"tokens": [1]}]}, "sampling_params": {}} | more
        return self.post("asample", sampling_session_id=sampler, seq_id=seq_id, **body)


@pytest.fixture
def service():
    return Recorder()


@pytest.fixture
def url(service, monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    with serving(service, "127.0.0.1", 0) as url:
        yield url


@pytest.fixture
def plain(url):
    with httpx.Client(base_url=f"{url}/api/v1/", headers={"x-api-key": KEY}, verify=False, timeout=60) as client:
        yield Plain(client)


@pytest.fixture
def sdk(url):
    with tinker.ServiceClient(base_url=url) as client:
        yield client


def rates(service):
    return [call.adam.learning_rate for call in service.of(calls.OptimStep)]


def test_it_does_not_start_without_a_key_or_an_address(monkeypatch, service):
    for key in ("", "tml-", "secret"):
        monkeypatch.setenv("TINKER_API_KEY", key)
        with pytest.raises(InputError, match="Set TINKER_API_KEY"):
            check_can_serve("127.0.0.1", 0)
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    with pytest.raises(InputError, match="--host"):
        check_can_serve("here", 0)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="Cannot listen"):
        serving(service, *taken.getsockname()).__enter__()


def test_only_the_health_check_needs_no_key(plain, service):
    model = plain.model()
    for key in ("", "tml-other", KEY[:-1]):
        plain.http.headers["x-api-key"] = key
        refused = [plain.post("create_session"), plain.step(model, 1), plain.post("healthz"), plain.post("telemetry")]
        refused += [plain.http.get("checkpoints"), plain.http.delete(f"training_runs/{model}/checkpoints/weights/a")]
        assert {response.status_code for response in refused} == {401}
        assert plain.http.get("healthz").json() == {"status": "ok"}
    assert len(service.calls) == 1


def test_calls_run_in_the_order_of_their_ids_and_once(plain, service, monkeypatch):
    monkeypatch.setattr(sessions, "GAP_SECONDS", 600)
    model, other = plain.model(), plain.model()
    sent = [plain.step(model, seq_id) for seq_id in (3, 2, 3)]
    assert plain.result(plain.step(other, 1)).json() == {"metrics": {}} and rates(service) == [1]
    sent += [plain.step(model, seq_id) for seq_id in (1, 2, 1)]
    assert all(plain.result(response).json() == {"metrics": {}} for response in sent)
    assert rates(service) == [1, 1, 2, 3]


def test_a_missing_id_is_passed_over_and_cannot_come_late(plain, service, monkeypatch):
    model = plain.model()
    monkeypatch.setattr(sessions, "GAP_SECONDS", 600)
    plain.step(model, 3)
    monkeypatch.setattr(sessions, "GAP_SECONDS", 0.01)
    plain.result(plain.step(model, 5))
    assert "2 came after 5" in plain.result(plain.step(model, 2)).json()["error"]
    assert rates(service) == [3, 5]


def test_a_call_whose_result_was_dropped_does_not_run_again(plain, service, monkeypatch):
    monkeypatch.setattr(futures, "MAX_RESULT_BYTES", 0)
    session = plain.session()
    model = plain.model(session)
    first = plain.step(model, 1)
    plain.result(plain.step(model, 2))
    assert plain.result(first).status_code == 410
    assert plain.result(plain.step(model, 1)).json()["category"] == "user"
    with pytest.raises(KeyError):
        plain.model(session)
    plain.result(plain.step(model, 3))
    assert rates(service) == [1, 2, 3] and len(service.of(calls.CreateModel)) == 1


def test_waiting_work_is_limited_and_sampling_leaves_room_for_training(plain, service, monkeypatch):
    monkeypatch.setattr(futures, "MAX_WAITING_CALLS", 2)
    monkeypatch.setattr(futures, "POLL_SECONDS", 0.01)
    model, sampler, service.held = plain.model(), plain.sampler(), queue.Queue()
    sent = [plain.sample(sampler, seq_id) for seq_id in (0, 1, 2, 1)]
    assert [response.status_code for response in sent] == [200, 200, 429, 200]
    assert plain.result(sent[0]).status_code == 408 and plain.step(model, 1).status_code == 200
    monkeypatch.setattr(futures, "POLL_SECONDS", 30)
    service.held.get().set_exception(InputError("Too long."))
    service.held.get().set_exception(MemoryError("Full."))
    assert plain.result(sent[0]).json() == {"error": "Too long.", "category": "user"}
    assert plain.result(sent[1]).json() == {"error": "The server failed: MemoryError('Full.')", "category": "server"}
    assert plain.sample(sampler, 2).status_code == 200
    monkeypatch.setattr(futures, "MAX_WAITING_BYTES", 10)
    assert plain.sample(sampler, 3).status_code == 429


def test_many_samples_fill_the_queue_though_their_calls_are_short(plain, service, monkeypatch):
    monkeypatch.setattr(futures, "MAX_WAITING_BYTES", 2**20)
    sampler, service.held = plain.sampler(), queue.Queue()
    assert [plain.sample(sampler, seq_id, num_samples=200).status_code for seq_id in (0, 1)] == [200, 429]


def test_sampling_never_drops_a_training_result(plain, monkeypatch):
    monkeypatch.setattr(futures, "MAX_RESULT_BYTES", 0)
    step, sampler = plain.step(plain.model(), 1), plain.sampler()
    plain.result(plain.sample(sampler, 0))
    assert plain.result(step).json() == {"metrics": {}}


def test_large_bodies_are_refused(plain):
    for route in ("forward_backward", "asample"):
        assert plain.http.post(route, content=bytes(http.MAX_BODY_BYTES + 1)).status_code == 413
    huge = pb.Tensor(dtype=pb.DTYPE_INT64, shape=[1, 2**40], sparse_csr=pb.SparseCsr(crow_indices=bytes(16)))
    request = pb.ForwardBackwardRequest(model_id=plain.model(), data=[pb.Datum(loss_fn_inputs={"weights": huge})])
    assert "256 MiB" in plain.http.post("forward_backward", content=request.SerializeToString()).text


def test_a_fault_of_the_server_is_no_5xx(plain, service, caplog):
    service.model_info = lambda model: 1 / 0
    response = plain.post("get_info", model_id="any")
    assert response.status_code == 422 and "ZeroDivisionError" in response.text and "Traceback" in caplog.text


def test_a_silent_session_gives_up_its_place_and_is_saved(plain, service, monkeypatch):
    silent, beating = plain.session(), plain.session()
    kept, lost = plain.model(beating), plain.model(silent)
    plain.model(beating, 1)  # The service would refuse this one.
    assert not service.of(calls.UnloadModel)
    monkeypatch.setattr(sessions, "SILENT_SECONDS_WHEN_FULL", 0)
    plain.post("session_heartbeat", session_id=beating)
    new = plain.model()
    assert service.calls[-2] == calls.UnloadModel(model=lost, save=True) and service.calls[-1].model == new
    assert plain.post("session_heartbeat", session_id=silent).status_code == 410
    assert "'unloaded'" in plain.step(lost, 1).text and plain.step(kept, 1).status_code == 200


def test_sessions_end_and_are_limited(plain, service, monkeypatch):
    finished = plain.session()
    first, second = plain.model(finished), plain.model()
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 2)
    assert "2 sessions are open" in plain.post("create_session").text
    plain.post(f"sessions/{finished}/finish")
    assert service.calls[-1] == calls.UnloadModel(model=first)
    monkeypatch.setattr(sessions, "SILENT_SECONDS", 1e-9)
    while service.calls[-1] != calls.UnloadModel(model=second, save=True):
        time.sleep(0.01)
    assert plain.step(second, 1).status_code == 404


def test_the_sampling_clients_used_last_are_kept(plain, monkeypatch):
    monkeypatch.setattr(routes, "MAX_SAMPLERS", 2)
    reference, unused = plain.sampler(), plain.sampler()
    plain.sample(reference, 0)
    plain.sampler()
    assert (plain.sample(reference, 1).status_code, plain.sample(unused, 0).status_code) == (200, 404)


def test_an_unknown_option_is_refused_unless_it_is_off(plain):
    sampler = plain.sampler()
    assert plain.sample(sampler, 0, beams=0, sampling_params={"min_p": 0.0}).status_code == 200
    assert "'beams' is not supported" in plain.sample(sampler, 1, beams=2).text
    assert "'min_p' is not supported" in plain.sample(sampler, 1, sampling_params={"min_p": 0.1}).text


def test_sparse_and_soft_targets_arrive_dense_and_a_large_batch_whole(sdk, service):
    soft = torch.zeros(3, 40, dtype=torch.long)
    soft[0, 39], soft[2, :2] = 5, 6
    sparse = tinker.Datum(PROMPT, {"target_tokens": soft, "weights": soft / -2})
    assert sparse.loss_fn_inputs["weights"].sparse_crow_indices
    data = [sparse, *[tinker.Datum(PROMPT, {"target_tokens": [2, 3, 4]})] * 1100]
    client = sdk.create_lora_training_client("base").result()
    output = client.forward(data, "ppo", {"clip_low_threshold": 0.5, "kind": "text"}).result()
    (call,) = service.of(calls.ForwardBackward)
    assert call.forward_only and call.loss_fn_config == {"clip_low_threshold": 0.5, "kind": "text"}
    np.testing.assert_array_equal(call.data[0].loss_fn_inputs["weights"], soft / -2)
    assert output.loss_fn_outputs[0]["logprobs"].to_torch().tolist() == (-soft).tolist()
    assert output.loss_fn_outputs[1100]["logprobs"].data == [-2, -3, -4]


def test_inflight_clients_follow_the_latest_save_and_snapshots_do_not(sdk, service):
    client = sdk.create_lora_training_client("base").result()
    kinds = ("inflight", "snapshot", "inflight", "snapshot")
    samplers = [client.save_weights_and_get_sampling_client(kind=kind).result() for kind in kinds]
    for sampler in samplers:
        sampler.sample(PROMPT, 2, tinker.SamplingParams(stop="\n", top_k=-1)).result()
    asked = service.of(calls.Generate)
    assert [call.source.number for call in asked] == [3, 2, 3, 4]
    assert asked[0] == calls.Generate(
        source=asked[0].source, prompt=[1, 2, 3], num_samples=2, stop=["\n"], record_as=[]
    )


def test_what_we_lack_is_refused_by_name_and_the_client_goes_on(sdk, service):
    client = sdk.create_lora_training_client("base").result()
    sampler, params = sdk.create_sampling_client(base_model="base").result(), tinker.SamplingParams()
    refused = [
        ("dimuon", sdk.create_lora_training_client("base", optimizer=tinker.types.DimuonOptimizerConfig())),
        ("dimuon", client.optim_step(tinker.types.DimuonParams(learning_rate=1))),
        ("image", client.forward_backward([tinker.Datum(IMAGE, {"target_tokens": [1]})], "cross_entropy")),
        ("image", sampler.sample(IMAGE, 1, params)),
        ("prompt_alt_tokens_k", sampler.sample(PROMPT, 1, params, prompt_alt_tokens_k=2)),
    ]
    for name, future in refused:
        with pytest.raises(tinker.TinkerError, match=f"{name}.* not supported"):
            future.result()
    client.optim_step(tinker.AdamParams(learning_rate=3)).result()
    assert rates(service) == [3] and len(service.calls) == 3
