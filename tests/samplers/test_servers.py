import re
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.ranks import new_engine, on_ranks
from support.sampling_server import GENERATE, SamplingServer
from transformers import LlamaConfig, LlamaForCausalLM

from megatron_rl.base.errors import InputError
from megatron_rl.base.options import build
from megatron_rl.distributed import event_loop
from megatron_rl.samplers.servers.options import ServerOptions
from megatron_rl.samplers.servers.remote import SERVERS, ServerSampler
from megatron_rl.types.sampling import SamplingRequest

VOCAB, EOS = 8, 2
LOAD = {"sglang": "/update_weights_from_disk", "vllm": "/collective_rpc"}


class TinyPolicy:
    def __init__(self, seed):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, eos_token_id=EOS, initializer_range=0.2, **sizes))

    def export(self, directory):
        assert not Path(directory).exists()
        self.model.save_pretrained(directory)

    @torch.no_grad()
    def check(self, requests, completions):
        for request, completion in zip(requests, completions, strict=True):
            logits_TV = self.model(torch.tensor([request.tokens + completion.tokens])).logits[0]
            logprobs_TV = (logits_TV[len(request.tokens) - 1 : -1] / request.temperature).log_softmax(-1)
            expected_T = logprobs_TV[range(len(completion.tokens)), completion.tokens]
            torch.testing.assert_close(torch.tensor(completion.logprobs), expected_T, atol=1e-4, rtol=0)


def sample(sampler, requests):
    return sampler.run_until(event_loop.submit(sampler.generate(requests)))


def make_requests(count=6, **changes):
    first = SamplingRequest(tokens=[1], max_new_tokens=3, temperature=0.7, stop_ids=(5,), seed=0)
    return [replace(first, **{"tokens": [1, seed % VOCAB], "seed": seed} | changes) for seed in range(count)]


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("initial") / "model"
    TinyPolicy(0).export(folder)
    return folder


@pytest.fixture(scope="module")
def policy():
    return TinyPolicy(1)


@pytest.fixture(params=sorted(SERVERS))
def server(request, model_dir):
    with SamplingServer(request.param, model_dir) as running:
        yield running


@pytest.fixture
def ready(policy, tmp_path):
    def make(*servers, **options):
        options = ServerOptions(urls=[server.url for server in servers], **{"retries": 6} | options)
        sampler = ServerSampler(SERVERS[servers[0].protocol], options, tmp_path / "weights", 16)
        sampler.update_weights(policy)
        return sampler

    return make


def test_logprobs_follow_the_temperature_and_each_update(server, ready, policy):
    sampler, requests = ready(server), make_requests() + make_requests(temperature=1.6)
    policy.check(requests, sample(sampler, requests))
    newer = TinyPolicy(2)
    sampler.update_weights(newer)
    newer.check(requests, sample(sampler, requests))
    assert (server.counts["loads"], server.counts["flushes"]) == (2, 2)
    assert sample(sampler, []) == []


def test_seeds_decide_the_draw(server, ready):
    sampler, requests = ready(server), make_requests(12, tokens=[1])
    completions = sample(sampler, requests)
    assert sample(sampler, requests[::-1]) == completions[::-1]
    assert len({tuple(completion.tokens) for completion in completions}) > 1


def test_only_the_given_ids_stop_and_the_stop_is_kept(server, ready, policy):
    requests = make_requests(48, temperature=2.0)
    completions = sample(ready(server), requests)
    policy.check(requests, completions)
    for completion in completions:
        assert 5 not in completion.tokens[:-1]
        assert completion.truncated == (completion.tokens[-1] != 5)
        assert len(completion.tokens) == 3 or not completion.truncated
    assert {(3, True), (3, False), (1, False)} <= {(len(each.tokens), each.truncated) for each in completions}
    assert any(EOS in completion.tokens[:-1] for completion in completions)


def test_closing_ends_the_idle_connections(server, ready):
    sampler = ready(server)
    sample(sampler, make_requests())
    connections = list(sampler.servers[0].client._idle)
    sampler.close()
    deadline = time.monotonic() + 10
    while not all(one.is_closed for one in connections) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert connections and all(one.is_closed for one in connections)


def test_the_end_of_the_context_truncates(server, ready):
    sampler = ready(server)
    server.max_length = 3
    (completion,) = sample(sampler, make_requests(1, stop_ids=()))
    assert (len(completion.tokens), completion.truncated) == (1, True)


def test_concurrency_is_bounded_and_spread(server, ready, policy, model_dir):
    with SamplingServer(server.protocol, model_dir) as other:
        server.delay_seconds = other.delay_seconds = 0.02
        requests = make_requests(16)
        policy.check(requests, sample(ready(server, other, max_concurrency=2), requests))
        assert 1 <= server.peak_concurrency <= 2
        assert 1 <= other.peak_concurrency <= 2


def test_drops_errors_and_aborts_are_retried(server, ready):
    sampler, requests = ready(server), make_requests()
    expected = sample(sampler, requests)
    aborted = {
        "output_ids": [],
        "meta_info": {"finish_reason": {"type": "abort"}},
        "choices": [{"finish_reason": "abort"}],
    }
    server.drop_next = 3
    server.replies[GENERATE[server.protocol]] = [(503, {}), (429, {}), (200, aborted)]
    assert sample(sampler, requests) == expected
    assert server.counts["dropped"] == 3


def test_a_slow_reply_times_out_and_is_retried(server, ready, policy):
    sampler, requests = ready(server), make_requests(1, max_new_tokens=1)
    sampler.servers[0].client.timeout_seconds = 0.3
    server.delay_next = [60]
    policy.check(requests, sample(sampler, requests))
    assert server.counts["requests"] >= 2


def test_giving_up_names_the_server(server, ready):
    sampler = ready(server, retries=2)
    server.drop_every = 1
    with pytest.raises(InputError, match=re.escape(server.url) + ".*Gave up after 2 retries"):
        sample(sampler, make_requests(1))
    assert server.counts["requests"] == 3


def test_an_unseen_restart_gives_no_stale_sample(server, ready):
    sampler, requests = ready(server, retries=0), make_requests()
    expected = sample(sampler, requests)
    server.restart()
    assert sample(sampler, requests) == expected
    assert server.counts["loads"] == 2


def test_an_outage_is_said_at_once_and_outlasted(server, ready, policy, capfd):
    sampler, requests = ready(server), make_requests()
    server.stop()
    comeback = threading.Timer(0.2, server.start)
    comeback.start()
    completions = sample(sampler, requests)
    comeback.join()
    assert capfd.readouterr().err.count(f"warning: {server.url}: no answer") == 1
    policy.check(requests, completions)


def test_a_restart_during_an_update_gives_no_stale_sample(server, ready, policy):
    server.restart_after = LOAD[server.protocol]
    requests = make_requests()
    policy.check(requests, sample(ready(server), requests))
    assert (server.counts["restarts"], server.counts["loads"]) == (1, 2)


def test_a_refused_flush_is_retried(server, ready):
    server.replies = {
        "/reset_prefix_cache": [(200, {"success": False})],
        "/update_weights_from_disk": [(400, {"success": False, "message": "the cache was not flushed"})],
    }
    ready(server)
    assert server.counts["flushes"] == 1


def test_bad_replies_name_the_server_and_are_not_retried(server, ready):
    def reply(tokens, logprobs, reason="length", matched=None):
        meta = {"finish_reason": {"type": reason, "matched": matched}, "weight_version": server.version}
        meta["output_token_logprobs"] = [[logprob, 1, None] for logprob in logprobs]
        choice = {"token_ids": tokens, "finish_reason": reason, "weight_versions": [{"version": server.version}]}
        choice["logprobs"] = {"content": [{"logprob": logprob} for logprob in logprobs]}
        return 200, {"output_ids": tokens, "meta_info": meta, "choices": [choice]}

    sampler, path = ready(server), GENERATE[server.protocol]
    server.replies[path] = [reply([1], [-1.0])]
    assert sample(sampler, make_requests(1))[0].logprobs == [-1.0]
    bad = [(400, {}), (404, {}), (307, {}), (200, b"<html>"), (200, b""), (200, []), (200, {})]
    bad += [reply([], []), reply([1, 1], [-1.0]), reply([1] * 4, [-1.0] * 4), reply(["1"], [-1.0])]
    bad += [reply([1], [3.0]), reply([1], [-1.0], "other")]
    not_finite = [reply([1], [logprob]) for logprob in (None, float("nan"), -9999.0)]
    if server.protocol == "sglang":
        not_finite.append(reply([EOS], [-1.0], "stop", "NaN happened"))
    for answer, cause in [(one, "Check that this is") for one in bad] + [(one, "is NaN") for one in not_finite]:
        server.replies[path] = [answer]
        with pytest.raises(InputError, match=re.escape(server.url) + f".*{cause}"):
            sample(sampler, make_requests(1))
    assert server.counts["requests"] == 1 + len(bad) + len(not_finite)


def test_vllm_must_apply_the_temperature(model_dir, ready):
    with SamplingServer("vllm", model_dir) as server:
        with pytest.raises(InputError, match="temperature: vLLM would silently raise"):
            sample(ready(server), make_requests(1, temperature=0.001))
        server.logprobs_mode = "raw_logprobs"
        with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
            ready(server)


def test_only_our_old_folders_are_removed(server, ready, policy, tmp_path):
    ready(server)  # a killed process leaves its folder and its weight version behind
    theirs = {tmp_path / "weights" / name for name in ("notes", "megatron-rl-policy-best")}
    for folder in theirs:
        folder.mkdir()
    ready(server).update_weights(policy)
    assert set((tmp_path / "weights").iterdir()) == theirs | {tmp_path / "weights" / server.version}
    assert server.counts["loads"] == 3


def test_keys_come_from_the_environment_and_are_never_shown(server, ready, policy, monkeypatch):
    admin, plain = ("SGLANG_ADMIN_API_KEY", "SGLANG_API_KEY") if server.protocol == "sglang" else ["VLLM_API_KEY"] * 2
    server.keys = {LOAD[server.protocol]: f"right {admin}", GENERATE[server.protocol]: f"right {plain}"}
    monkeypatch.setenv(admin, "wrong-secret")
    with pytest.raises(InputError, match=f"HTTP 401.*Set {admin} to the same key") as caught:
        ready(server)
    assert "wrong-secret" not in str(caught.value)
    for name in (admin, plain):
        monkeypatch.setenv(name, f"right {name}")
    policy.check(make_requests(), sample(ready(server), make_requests()))


@pytest.mark.parametrize("path", ["/server_info", None])
def test_a_server_that_cannot_load_or_describe_itself_stops_the_run_at_once(server, ready, path):
    server.replies[path or LOAD[server.protocol]] = [(500, {"error": "its own cause"})]  # A retry would succeed.
    with pytest.raises(InputError, match="its own cause" if path else "must see weights_dir.*its own cause"):
        ready(server)


def test_a_short_context_is_found_before_any_weights_are_sent(server, ready):
    enough = 16 + 6 * (server.protocol == "sglang")
    server.max_length = enough - 1
    with pytest.raises(InputError, match="sequences of 15 tokens, but seq_length is 16"):
        ready(server)
    assert not server.counts["loads"]
    server.max_length = enough
    ready(server)


def test_a_broadcast_to_vllm_is_refused_without_gpus(model_dir, ready):
    with SamplingServer("vllm", model_dir) as server, pytest.raises(InputError, match="needs GPUs.*Set it to disk"):
        ready(server, weights="broadcast")


def update_and_sample(url, folder, model, refusals):
    engine = new_engine(model, tensor_model_parallel_size=2)
    sampler = ServerSampler(SERVERS["sglang"], ServerOptions(urls=[url], retries=0), folder, 16)
    for _ in range(refusals):
        with pytest.raises(InputError, match="out of memory"):
            sampler.update_weights(engine)
    sampler.update_weights(engine)
    # Rank 1 alone finds that the server has restarted.
    return sampler.run_blocking(lambda generate: generate(make_requests(2)) if torch.distributed.get_rank() else [])


def test_every_rank_learns_of_a_failed_update_and_helps_after_a_restart(models, tmp_path):
    with SamplingServer("sglang", models["llama"]) as server:
        server.replies[LOAD["sglang"]] = [(400, {"message": "out of memory"})]
        server.restart_after = "/continue_generation"
        drawn = on_ranks(2, update_and_sample, server.url, tmp_path, models["llama"], 1)
    assert [len(own) for own in drawn] == [0, 2]
    assert (server.counts["restarts"], server.counts["loads"]) == (1, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"urls": []},
        *({"urls": url} for url in ("host:80", "ftp://host", "http://", "http://host:port", "http://me:key@host")),
        {"urls": ["http://host", "http://host/"]},
        {"max_concurrency": 0},
        {"timeout_seconds": 0},
        {"timeout_seconds": "inf"},
        {"retries": -1},
        {"weights_dir": ""},
        {"weights_dir": "w", "weights": "broadcast"},
        {"broadcast_host": "host"},
    ],
)
def test_bad_options_name_their_key(options):
    with pytest.raises(InputError, match=f"^sampler.{next(iter(options))}: "):
        build(ServerOptions, {"urls": "http://host"} | options, "sampler")
