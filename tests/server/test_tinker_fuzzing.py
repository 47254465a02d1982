"""Seeded changes to valid requests, against real ranks: each is answered, and none is the server's fault."""

import collections
import copy
import json
import random

import httpx
import numpy as np
import pytest
from support import cookbook, tinker_server
from support.commands import write
from tinker.proto import tinker_public_pb2 as pb

CONFIG = """
    hf_model: model
    save: folder/served
    bf16: false
    seq_length: 16
    micro_batch_size: 2
    tensor_model_parallel_size: 2
"""
NUMBERS = [-(10**30), -2, -1, 0, 1, 2, 3, 17, 4097, 2**31, 2**63, 10**400, 0.5, -0.5, 1e-300, 1e-40, 1e38, 1e308]
TEXTS = ["", " ", ".", "..", "../../../out", "/", "*", "a\0", "\n", "é" * 300, "\ud800", "image", "model", "tinker://"]
TEXTS += ["tinker://../weights/..", "tinker://a/weights/b", "tinker://*/sampler_weights/*"]
ANYTHING = [*NUMBERS, *TEXTS, None, True, [], [[]], [None], [-1], [1] * 17, ["a", 1], {}, {"type": "other"}]
FLOATS = [np.nan, np.inf, -np.inf, 3e38, -3e38, -1.0, 0.0, 1e-45]
INTEGERS = [-(2**63), -1, 0, 1, 5, 10**6, 2**63 - 1]
LOSSES = ["cross_entropy", "importance_sampling", "ppo", "cispo", "dro", "gspo", "stable_reinforce", "custom", "kl", ""]
INPUTS = ["target_tokens", "weights", "logprobs", "advantages", "mask", "clip_low_threshold", "sequence_ratio_mask", ""]


def tensor(values):
    values = np.array(values, np.int64 if isinstance(np.ravel(values)[0], np.integer) else np.float32)
    dtype = pb.DTYPE_INT64 if values.dtype == np.int64 else pb.DTYPE_FLOAT32
    return pb.Tensor(dense=values.tobytes(), dtype=dtype, shape=values.shape)


def batch(loss_fn="cross_entropy", *, soft=False, sequence_id=""):
    inputs = {"target_tokens": tensor([2, 3, 4])}
    if soft:
        rows, columns, values = tensor([0, 1, 1, 3]).dense, tensor([1, 0, 1]).dense, tensor([1.0, 0.5, 0.5]).dense
        sparse = pb.SparseCsr(crow_indices=rows, col_indices=columns, values=values)
        weights = pb.Tensor(sparse_csr=sparse, dtype=pb.DTYPE_FLOAT32, shape=[3, 2])
        inputs = {"target_tokens": tensor([[2, 3]] * 3), "weights": weights}
    elif loss_fn == "cross_entropy":
        inputs["weights"] = tensor([0.0, 1.0, -1.0])
    else:
        inputs |= {"logprobs": tensor([0.0, 0.0, -5.0]), "advantages": tensor([0.0, 0.0, 1.0])}
    chunk = pb.Chunk(encoded_text=pb.EncodedTextChunk(tokens=np.int32([1, 2, 3]).tobytes()))
    spans = [{"prompt_tokens": {"length": 2}}, {"sampled_tokens": {"length": 1, "sequence_id": sequence_id}}]
    datum = pb.Datum(model_input=[chunk], loss_fn_inputs=inputs, loss_fn_input_spans=spans)
    return pb.ForwardBackwardRequest(data=[datum, datum], loss_fn=loss_fn)


def change_batch(rng, request):
    datum = rng.choice(request.data)
    one = datum.loss_fn_inputs[rng.choice(sorted(datum.loss_fn_inputs))]
    match rng.randrange(11):
        case 0:
            request.loss_fn = rng.choice(LOSSES)
        case 1:
            key = rng.choice(["clip_low_threshold", "clip_high_threshold", "beta", "aggregation", "weight", ""])
            request.loss_fn_config_v2[key].CopyFrom(
                pb.LossConfigValue(**rng.choice([{"number": rng.choice(FLOATS)}, {"text": "a.py:b"}]))
            )
        case 2:
            one.CopyFrom(tensor([1.0, 1.0, rng.choice(FLOATS)]))
        case 3:
            one.CopyFrom(tensor([1, 1, rng.choice(INTEGERS)]))
        case 4:
            one.shape[:] = rng.choices([*INTEGERS, 3, 3], k=rng.randrange(4))
        case 5:
            datum.loss_fn_inputs[rng.choice(INPUTS)].CopyFrom(tensor(np.ones(rng.choice([1, 3, (3, 1), (3, 1, 1)]))))
        case 6:
            del datum.loss_fn_inputs[rng.choice(sorted(datum.loss_fn_inputs))]
        case 7:
            tokens = rng.choice([[], [1], [1, 2, -1], [1, 2, 10**6], [1] * 17])
            datum.model_input[0].encoded_text.tokens = np.int32(tokens).tobytes()
        case 8:
            span = datum.loss_fn_input_spans[1].sampled_tokens
            setattr(span, rng.choice(["offset", "length"]), rng.choice([0, 2, 2**31 - 1]))
        case 9:
            rng.choice([request, datum]).Clear()
        case 10:
            data = bytearray(request.SerializeToString())
            data[rng.randrange(len(data))] = rng.randrange(256)
            return bytes(data)
    return request.SerializeToString()


def change_json(rng, body):
    """Replace or remove one value, at any depth. Most replacements keep its type, so that they get further."""
    body = holder = copy.deepcopy(body)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.85):
            break
        holder = holder[key]
    alike = TEXTS if isinstance(holder[key], str) else NUMBERS
    holder[key] = rng.choice(alike if rng.random() < 0.7 else ANYTHING)
    if rng.random() < 0.1:
        del holder[key]
    return body


class Client:
    """One session with one model. It notes every answer that is the server's fault."""

    def __init__(self, http):
        self.http, self.seq_id, self.outcomes, self.faults = http, 1, collections.Counter(), []
        self.session = self.send("create_session", {}).json()["session_id"]
        creation = {"session_id": self.session, "model_seq_id": 0, "base_model": "model", "lora_config": {"rank": 2}}
        self.model = self.send("create_model", creation).json()["model_id"]

    def send(self, route, body, method="POST"):
        """Return the answer, or if that is a future, its result."""
        response = self.http.request(method, route, content=body if isinstance(body, bytes) else json.dumps(body))
        if is_future := response.status_code == 200 and "request_id" in response.json():
            self.seq_id += route in ("forward_backward", "optim_step", "save_weights", "save_weights_for_sampler")
            response = self.http.post("retrieve_future", json={"request_id": response.json()["request_id"]})
        is_json = "json" in response.headers.get("content-type", "")
        category = response.json().get("category") if is_future and is_json else None
        self.outcomes[route, category or response.status_code] += 1
        if category == "server" or response.status_code not in (200, 400, 404, 410):
            self.faults.append((route, str(body)[:1000], response.text))
        return response

    def in_order(self, route, body):
        ids = {"model_id": self.model, "seq_id": self.seq_id}
        is_protobuf = isinstance(body, bytes)  # There, later fields replace earlier ones.
        return self.send(
            route, body + pb.ForwardBackwardRequest(**ids).SerializeToString() if is_protobuf else body | ids
        )

    def logprobs(self):
        request = batch()
        request.forward_only = True
        output = pb.ForwardBackwardOutput.FromString(
            self.in_order("forward_backward", request.SerializeToString()).content
        )
        return np.frombuffer(output.loss_fn_outputs[0].fields["logprobs"].data, np.float32).tolist()


def fuzz(http, rng, rounds):
    client = Client(http)
    saved = client.in_order("save_weights", {"path": "first"}).json()["path"]
    sampling = {"session_id": client.session, "sampling_session_seq_id": 0, "base_model": "model", "model_path": saved}
    sampler = client.send("create_sampling_session", sampling).json()["sampling_session_id"]
    params = {"max_tokens": 2, "seed": 1, "stop": ["a"], "temperature": 1.0, "top_k": -1, "top_p": 1.0}
    sample = {"prompt": {"chunks": [{"type": "encoded_text", "tokens": [1, 2, 3]}]}, "sampling_params": params}
    scoring = {"prompt_logprobs": True, "prompt_logprobs_last_n": 1, "topk_prompt_logprobs": 2}
    targets = {
        "data": [4],
        "dtype": "int64",
        "shape": [2, 2],
        "sparse_crow_indices": [0, 0, 1],
        "sparse_col_indices": [1],
    }
    samples = [{"num_samples": 2, "topk_sample_logprobs": 2}, scoring, {"target_prompt_logprobs": targets}]
    client.send("asample", sample | {"sampling_session_id": sampler, "seq_id": 0, "record_stability_info": True})
    adam = {"learning_rate": 0.01, "beta1": 0.9, "beta2": 0.9, "eps": 1e-8, "weight_decay": 0.1, "grad_clip_norm": 1}
    save = {"path": "name", "ttl_seconds": 100, "user_metadata": {"a": "b"}}
    for number in range(1, rounds + 1):
        for soft, loss_fn in ((True, LOSSES[0]), (False, LOSSES[0]), (False, rng.choice(LOSSES[1:7]))):
            request = batch(loss_fn, soft=soft, sequence_id=f"{sampler}:0:0")
            client.in_order("forward_backward", change_batch(rng, request))
        client.in_order("optim_step", change_json(rng, {"adam_params": adam}))
        for index, more in enumerate(samples):
            ids = {"sampling_session_id": sampler, "seq_id": 3 * number + index}
            client.send("asample", ids | change_json(rng, sample | more))
        client.send("create_sampling_session", change_json(rng, sampling))
        client.send("get_info", change_json(rng, {"model_id": client.model}))
        client.send("weights_info", change_json(rng, {"tinker_path": saved}))
        client.send(rng.choice(["session_heartbeat", "retrieve_future", "asample", "optim_step"]), rng.randbytes(9))
        name = rng.choice(["%2E%2E", "..%2F..", "%00", "%2A", "%FF", "a" * 300, client.model])
        route = rng.choice([f"samplers/{name}", f"training_runs/{name}", f"training_runs/{name}/checkpoints"])
        client.send(rng.choice([route, f"checkpoints?limit={name}"]), b"", "GET")
        client.send(f"training_runs/{rng.choice([name, client.model])}/checkpoints/weights/{name}", b"", "DELETE")
        if number % 2:
            continue
        client.in_order(rng.choice(["save_weights", "save_weights_for_sampler"]), change_json(rng, save))
        session = client.send("create_session", {}).json()["session_id"]
        new = {"session_id": session, "base_model": "model", "user_metadata": {"a": "b"}}
        client.send(
            "create_model", {"model_seq_id": 0} | change_json(rng, new | {"lora_config": {"rank": 2, "seed": 1}})
        )
        client.send("load_weights", change_json(rng, new | {"model_seq_id": 1, "path": saved, "optimizer": True}))
        client.send(f"sessions/{session}/finish", {})
    return client


@pytest.mark.slow
def test_no_request_breaks_the_server_or_reaches_another_client(tmp_path):
    cookbook.save_model(tmp_path / "model")
    write(tmp_path, "serve.yaml", CONFIG)
    with (
        tinker_server.started(tmp_path, "serve.yaml") as server,
        httpx.Client(base_url=f"{server.url}/api/v1/", headers={"x-api-key": tinker_server.KEY}, timeout=60) as http,
    ):
        bystander = Client(http)
        before = bystander.logprobs()
        client = fuzz(http, random.Random(0), rounds=80)
        assert not client.faults, "\n".join(map(repr, client.faults))
        for route in ("forward_backward", "asample", "optim_step", "save_weights", "create_model", "load_weights"):
            assert client.outcomes[route, 200] and client.outcomes[route, "user"], f"{route} was hardly tried."
        assert bystander.logprobs() == before
        bystander.in_order("forward_backward", batch().SerializeToString())
        bystander.in_order("optim_step", {"adam_params": {"learning_rate": 0.01}})
        assert bystander.logprobs()[1] > before[1]
    assert {path.name for path in tmp_path.iterdir()} == {"model", "serve.yaml", "folder", server.log.name}
    assert [path.name for path in (tmp_path / "folder").iterdir()] == ["served"]
