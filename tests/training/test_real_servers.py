"""Runs against the real SGLang and vLLM."""

import asyncio
import json
import math
import os
from dataclasses import replace
from unittest import mock

import httpx
import pytest
import torch
import transformers
from support import oracle
from support.commands import ONE_RANK, Command, gain, history, wait_until, write
from support.ranks import new_engine, on_ranks
from support.real_servers import ENVIRONMENT, TOP_K_GAP, RealServer, assert_recorded, save_model

from megatron_rl.config.load import load_config
from megatron_rl.distributed import event_loop
from megatron_rl.samplers.servers.options import ServerOptions
from megatron_rl.samplers.servers.remote import SERVERS, ServerSampler
from megatron_rl.types.sampling import SamplingRequest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("served") / "model", transformers.LlamaConfig)


@pytest.fixture(scope="module")
def sglang(model):
    with RealServer("sglang", model, model.parent) as server:
        server.wait()
        yield server


def start(folder, model, server, options, *overrides, environment=ENVIRONMENT):
    tiny = load_config("tiny").values
    config = {key: value for key, value in tiny.items() if key.endswith(("parallel_size", "batch_size")) or "lr" in key}
    config |= {"hf_model": str(model), "seq_length": 16, "make_vocab_size_divisible_by": 4, "save": "run"}
    config["rl"] = tiny["rl"] | {"sampler": {server.kind: {"urls": [server.url]} | options}}
    (folder / "run.yaml").write_text(json.dumps(config))
    return Command(folder, "train", "run.yaml", *overrides, environment=environment)


def assert_agree(lines):
    assert max(abs(math.log(line["mean_ratio"])) for line in lines) < 1e-4
    assert max(line["policy_drift_abs_p_q90"] for line in lines) < 1e-4


def test_a_model_learns_through_sglang_by_broadcast_and_survives_its_restart(tmp_path, model, sglang):
    command = start(tmp_path, model, sglang, {"weights": "broadcast"}, "train_iters=20")
    wait_until(lambda: len(history(tmp_path / "run")) >= 8, command)
    sglang.kill()
    sglang.start()
    output = command.wait(timeout=600)
    assert "2 x PP 2" in output
    assert "warning: " in output and "far apart" not in output
    lines = history(tmp_path / "run")
    assert gain(lines) > 0.3
    assert_agree(lines)
    assert not (tmp_path / "run" / "sampler_weights").exists()
    stored = [output.encode(), *(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())]
    assert not any(ENVIRONMENT["SGLANG_ADMIN_API_KEY"].encode() in data for data in stored)


def test_sglang_samples_ahead_of_training(tmp_path, model, sglang):
    start(tmp_path, model, sglang, {}, *ONE_RANK, "train_iters=6", "rl.max_staleness=2").wait()
    lines = history(tmp_path / "run")
    assert max(line["rollout/staleness_max"] for line in lines) == 2
    assert abs(lines[0]["rollout_correction/kl"]) < 1e-5 < lines[-1]["rollout_correction/k3_kl"]


def test_a_wrong_key_and_a_short_context_are_named(tmp_path, model, sglang):
    options = [*ONE_RANK, "train_iters=1"]
    wrong = ENVIRONMENT | {"SGLANG_ADMIN_API_KEY": ""}
    assert "Set SGLANG_ADMIN_API_KEY" in start(tmp_path, model, sglang, {}, *options, environment=wrong).wait(2)
    assert "sequences of 1018 tokens" in start(tmp_path, model, sglang, {}, *options, "seq_length=1024").wait(2)


def update_in_flight(model, url, weights, folder):
    """The log-probs of one long completion: as drawn, and under the weights before and after an update."""
    os.environ.update(ENVIRONMENT)
    engine = new_engine(str(model), lr=0.01)
    sampler = ServerSampler(SERVERS["sglang"], ServerOptions(urls=[url], weights=weights), folder, 1000)
    sampler.update_weights(engine)
    earlier = new_engine(str(model))
    engine.forward_backward([{"tokens": [1, 2, 3, 4]}], "cross_entropy")
    engine.optim_step()
    # The model's end token would end the server's request, and the next would start on the new weights.
    server = sampler.servers[0]
    call = server.client.call

    async def unending(path, body=None, **options):
        if path == "/generate":
            body["sampling_params"]["ignore_eos"] = True
        return await call(path, body, **options)

    server.client.call = unending
    request = SamplingRequest(tokens=[1], max_new_tokens=900, stop_ids=(), seed=0)
    answer = event_loop.submit(sampler.generate([request]))
    event_loop.run(asyncio.sleep(0.3))
    sampler.update_weights(engine)
    sampler.run_until(answer)
    (drawn,) = answer.result()
    sample = {"tokens": [1, *drawn.tokens]}
    return torch.tensor(drawn.logprobs), earlier.forward([sample])[0][1:], engine.forward([sample])[0][1:]


@pytest.mark.parametrize("weights", ["disk", "broadcast"])
def test_a_request_in_flight_goes_on_with_the_new_weights(tmp_path, model, sglang, weights):
    drawn, before, after = on_ranks(1, update_in_flight, model, sglang.url, weights, tmp_path)[0]
    old = int(((drawn - before).abs() < 1e-4).int().cumprod(0).sum())
    assert 0 < old < len(drawn) == 900
    torch.testing.assert_close(drawn[old:], after[old:], atol=1e-4, rtol=0)


FEW_SAMPLES = ["global_batch_size=8", "rl.group_size=8", "rl.rewards={regex: {pattern: '^[0-3]'}, last_number: false}"]


def test_sglang_samples_under_top_p(tmp_path, model, sglang):
    write(tmp_path, "gap.py", TOP_K_GAP)
    cut = ["rl.top_p=0.7", "rl.losses=gap.py:Checked"]
    start(tmp_path, model, sglang, {}, *ONE_RANK, "train_iters=2", *FEW_SAMPLES, *cut).wait(timeout=600)
    lines = history(tmp_path / "run")
    assert_recorded(lines, 8)
    assert lines[0]["grad_norm"] > 0
    assert_agree(lines)


def test_vllm_takes_a_few_steps_under_top_p_and_evaluates_greedily(tmp_path, model):
    write(tmp_path, "gap.py", TOP_K_GAP)
    write(tmp_path, "held_out.jsonl", '{"prompt": "1 2", "answer": "3"}')
    cut = ["rl.top_p=0.7", "rl.losses=gap.py:Checked", "rl.eval_prompts=held_out.jsonl", "rl.eval.temperature=0"]
    with RealServer("vllm", model, tmp_path, "--return-sampling-mask") as server:
        server.wait()
        options = [*ONE_RANK, "train_iters=3", *FEW_SAMPLES]
        assert "Start it without that" in start(tmp_path, model, server, {}, *options, "save=uncut").wait(2)
        start(tmp_path, model, server, {}, *options, *cut).wait(timeout=600)
    lines = history(tmp_path / "run")
    assert_recorded(lines, 8)
    assert len(lines) == 3 and lines[0]["grad_norm"] > 0
    assert_agree(lines)


def test_vllm_follows_patches_through_a_resume_and_its_restart(tmp_path, model):
    with RealServer("vllm", model, tmp_path, "--weight-transfer-config", '{"backend": "sparse_disk"}') as server:
        server.wait()
        options = [{"weights": "sparse_disk"}, "pipeline_model_parallel_size=1", *FEW_SAMPLES]
        start(tmp_path, model, server, *options, "train_iters=2").wait(timeout=600)
        command = start(tmp_path, model, server, *options, "train_iters=5")
        wait_until(lambda: len(history(tmp_path / "run")) >= 3, command)
        server.kill()
        server.start()
        command.wait(timeout=600)
    lines = history(tmp_path / "run")
    assert len(lines) == 5 and lines[0]["grad_norm"] > 0
    assert_agree(lines)


def test_sglang_samples_from_the_adapter_alone_also_after_a_restart(tmp_path, model):
    flags = ["--enable-lora", "--max-lora-rank", "8", "--lora-target-modules", "all"]
    with RealServer("sglang", model, tmp_path, *flags) as server:
        server.wait()
        command = start(tmp_path, model, server, {}, "rl.lora.rank=8", "lr=0.02", "train_iters=12")
        wait_until(lambda: len(history(tmp_path / "run")) >= 4, command)
        server.kill()
        server.start()
        assert "weights by adapter" in command.wait(timeout=600)
        held = httpx.get(f"{server.url}/v1/models", trust_env=False).json()["data"]
    lines = history(tmp_path / "run")
    assert gain(lines) > 0.1
    assert_agree(lines)
    assert len(held) == 2
    sent = [path.name for path in (tmp_path / "run" / "sampler_weights").glob("*/*")]
    assert sorted(sent) == ["adapter_config.json", "adapter_model.safetensors"]


def test_a_server_without_adapters_is_told_how_to_start(tmp_path, model, sglang):
    output = start(tmp_path, model, sglang, {}, *ONE_RANK, "rl.lora.rank=8", "train_iters=1").wait(2)
    assert "Start it with --enable-lora" in output or "not the adapter's base. Restart it" in output


def test_vllm_samples_from_the_adapter_alone(tmp_path, model):
    with RealServer("vllm", model, tmp_path, "--enable-lora", "--max-lora-rank", "8") as server:
        server.wait()
        on_output = ["save=refused", "rl.lora={rank: 8, targets: [lm_head]}", "train_iters=1"]
        assert "--enable-lora-embedding-modules" in start(tmp_path, model, server, {}, *ONE_RANK, *on_output).wait(2)
        start(tmp_path, model, server, {}, *ONE_RANK, "rl.lora.rank=8", "train_iters=2", *FEW_SAMPLES).wait(timeout=600)
    lines = history(tmp_path / "run")
    assert lines[0]["grad_norm"] > 0
    assert_agree(lines)


@pytest.fixture(scope="module", params=SERVERS)
def with_experts(request, tmp_path_factory):
    sizes = {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    folder = tmp_path_factory.mktemp("experts")
    model = save_model(folder / "moe", transformers.Qwen3MoeConfig, norm_topk_prob=True, head_dim=32, **sizes)
    with RealServer(request.param, model, folder, "--enable-return-routed-experts") as server:
        server.wait()
        yield model, server


def test_a_server_stops_at_a_string_and_guards_its_weights(with_experts):
    model, server = with_experts
    client, tokenizer = SERVERS[server.kind](server.url, 300), transformers.AutoTokenizer.from_pretrained(model)
    request = SamplingRequest(
        tokens=[1, 2, 3], max_new_tokens=6, temperature=0, stop_ids=(), seed=0, return_routes=True
    )
    with mock.patch.dict(os.environ, ENVIRONMENT):
        whole = event_loop.run(client.generate(request, None))
        cut = event_loop.run(client.generate(replace(request, stop=(tokenizer.decode(whole.tokens[:2]),)), None))
        info = event_loop.run(client.info())
    assert len(whole.tokens) > 2 and (cut.tokens, cut.finish_reason) == (whole.tokens[:2], "stop")
    assert cut.weight_versions == whole.weight_versions
    assert cut.logprobs == pytest.approx(whole.logprobs[:2], abs=1e-5)
    assert (cut.routed_experts == whole.routed_experts[:4]).all()
    assert info.has_tokenizer and info.broadcast_problem is None
    path = {"sglang": "/update_weights_from_disk", "vllm": "/collective_rpc"}[server.kind]
    assert httpx.post(server.url + path, json={}, trust_env=False).status_code in (401, 403)


def distil_from(student, teacher, samples, all_losses):
    os.environ.update(ENVIRONMENT)
    engine, results = new_engine(str(student), teacher=teacher, lr=0.0), []
    for losses in all_losses:
        results.append((engine.forward_backward(samples, losses), engine.gradients()))
        engine.optim_step()
    return results


def test_a_server_teaches_as_the_local_teacher_does(model, with_experts):
    """It must come before the test that trains this server's weights."""
    teacher, server = with_experts
    prompt = torch.randint(7, (40,), generator=torch.Generator().manual_seed(0)).tolist()  # long enough to be cached
    replies = [[3, 1, 4, 1, 5, 7], [2, 6, 0], [5]]
    samples = [{"tokens": prompt + reply, "loss_mask": [0] * 40 + [1] * len(reply)} for reply in replies]
    samples.append({"tokens": [1, 2, 3, 4, 5], "loss_mask": [0, 1, 0, 1, 0]})
    all_losses = [
        {"distill": {"support": "sampled", "alpha": 1}},
        {"distill": {"support": "teacher_top_k", "top_k": 3}},
    ]
    [local] = on_ranks(1, distil_from, model, {"hf_model": str(teacher)}, samples, all_losses)
    [served] = on_ranks(1, distil_from, model, {server.kind: {"urls": [server.url]}}, samples, all_losses)
    for found, wanted in zip(served, local, strict=True):
        assert found[0] == pytest.approx(wanted[0], rel=1e-4, abs=1e-6)
        oracle.assert_tensors_match(found[1], wanted[1], 1e-4)


def test_a_servers_routes_are_the_models_and_are_replayed(tmp_path, with_experts):
    model, server = with_experts
    request = SamplingRequest(tokens=[1, 2, 3, 4], max_new_tokens=3, stop_ids=(), seed=0, return_routes=True)
    with mock.patch.dict(os.environ, ENVIRONMENT):
        reply = event_loop.run(SERVERS[server.kind](server.url, 300).generate(request, None))
    inputs = torch.tensor([request.tokens + reply.tokens[:-1]])
    wanted = torch.stack(oracle.load(model)(inputs, output_router_logits=True).router_logits, 1).topk(2).indices
    assert torch.tensor(reply.routed_experts.astype("int64")).view_as(wanted).sort().values.equal(wanted.sort().values)

    options = [*ONE_RANK, *FEW_SAMPLES, "rl.router_replay=true", "rl.epochs_per_rollout=2", "lr=0.02", "train_iters=3"]
    start(tmp_path, model, server, {}, *options).wait(timeout=600)
    fresh, later, after_update = history(tmp_path / "run")
    assert fresh["router/changed_fraction"] == after_update["router/changed_fraction"] == 0
    assert later["router/changed_fraction"] > 0
    assert_agree([fresh, after_update])
