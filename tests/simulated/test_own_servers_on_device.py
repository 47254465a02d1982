"""Offloading frees the device and changes no bit, and weights reach a server on the training GPU by CUDA IPC."""

import contextlib
import math
import os
from unittest import mock

import pytest
import torch
from support.device import on_device
from support.device_models import count_resized_storages, rollout
from support.own_servers import OwnServers, with_ipc_handles
from support.parity import OVERLAPPED

from megatron_rl import Engine, Objective, start_servers

WITH_KL = {"losses": ["ppo", "kl"]}
SET_UPS = {
    "sharded": (2, "dense", OVERLAPPED, WITH_KL),
    "float32": (1, "dense", {"bf16": False, "teacher": {"kind": "ema"}}, {"losses": "distill"}),
    "sharded_float32": (2, "moe", {"bf16": False, "use_distributed_optimizer": True}, WITH_KL),
    "critic": (1, "dense", {"critic": {"kind": "model"}}, {"losses": ["ppo", "value"], "advantage": "gae"}),
    "lora": (1, "dense", {"lora": {"rank": 4}, "teacher": "deep"}, {"losses": "distill"}),
    "host_optimizer": (1, "dense", {"optimizer_cpu_offload": True}, {"losses": "ppo"}),
}


def train_with_and_without_offloading(folder, path, options, objective):
    from support.device import patches
    from support.device.ledger import LEDGER

    patches.skip_the_interpreter()
    count_resized_storages()
    results, engines = [], []
    for offloads in (False, True):
        before = LEDGER.live_bytes
        engines.append(engine := Engine(path, lr=1e-3, micro_batch_size=4, **options))

        def offload(offloader=engine.learner.offloader, offloads=offloads, before=before):
            if offloads:
                held = LEDGER.live_bytes - before
                offloader.offload()
                offloader.offload_weights()
                return (LEDGER.live_bytes - before) / held

        offload()
        engine.forward_backward(rollout(1), Objective(**objective))
        engine.optim_step()
        left = offload()
        if offloads:
            LEDGER.capacity = LEDGER.live_bytes + 2**16
            with pytest.raises(torch.OutOfMemoryError):
                engine.learner.offloader.onload()
            LEDGER.capacity = math.inf
            # Like every other method, these bring back what they need.
            engine.save_state(folder / "state")
            offload()
            engine.load_state(folder / "state")
            offload()
        engine.forward_backward(rollout(1, seed=1), Objective(**objective))
        offload()  # with gradients that the step still needs
        found = {name: gradient.cpu() for name, gradient in engine.gradients().items()}
        engine.optim_step()
        offload()
        results.append(found | {"logprobs": torch.cat(engine.forward(rollout(1))).cpu()})
    plain, offloaded = results
    assert any(gradient.any() for name, gradient in plain.items() if name != "logprobs")
    assert [name for name in plain if not torch.equal(plain[name], offloaded[name])] == []
    return left


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "float32" else pytest.mark.slow) for name in SET_UPS]
)
def test_offloading_frees_the_device_and_changes_no_bit(tmp_path, model, name):
    size, kind, options, objective = SET_UPS[name]
    if options.get("teacher") == "deep":
        options = options | {"teacher": {"hf_model": model("deep")}}
    left = on_device(size, train_with_and_without_offloading, tmp_path, model(kind), options, objective)
    assert max(left) < 0.05


def sample_and_train(folder, path, kind, command, refuses_handles):
    from support.device import patches

    patches.skip_the_interpreter()
    count_resized_storages()
    os.environ["CUDA_VISIBLE_DEVICES"] = f"GPU-{torch.distributed.get_rank()}"
    engine, gaps = Engine(path, lr=1e-2, bf16=False, tensor_model_parallel_size=2), []
    with contextlib.ExitStack() as stack:
        stack.enter_context(with_ipc_handles())
        stack.enter_context(mock.patch("megatron_rl.learner.exporter.BUCKET_BYTES", 2**16))
        # So small a GPU that a server needs two, and that the trainer's weights must leave it too.
        total = 2**19
        stack.enter_context(mock.patch.object(torch.cuda, "mem_get_info", lambda *_: (int(0.95 * total), total)))
        if refuses_handles:
            refusal = RuntimeError("invalid argument")
            stack.enter_context(mock.patch("torch.multiprocessing.reductions.reduce_tensor", side_effect=refusal))
        sampler = stack.enter_context(start_servers(engine, kind, seq_length=16, logs=folder, command=command))
        for _ in range(2):
            drawn = engine.sample([[5, 17, 9], [5, 2]], num_samples=2, max_new_tokens=3, stop_ids=[], sampler=sampler)
            for sample, logprobs in zip(drawn, engine.forward(drawn), strict=True):
                gaps.append(float((logprobs.cpu() - torch.tensor(sample["sampling_logprobs"])).abs().max()))
            engine.forward_backward(drawn, "cross_entropy")
            engine.optim_step()
    return gaps


@pytest.mark.parametrize(
    ("kind", "refuses_handles"),
    [("vllm", False), *(pytest.param("sglang", refuses, marks=pytest.mark.slow) for refuses in (False, True))],
)
def test_a_server_on_two_gpus_gets_all_weights_back_after_each_sleep(tmp_path, model, kind, refuses_handles):
    with OwnServers(kind) as servers:
        gaps, _ = on_device(2, sample_and_train, tmp_path, model("dense"), kind, servers.command, refuses_handles)
    assert len(gaps) == 8 and max(gaps) < 1e-4
    assert len(servers.started) == 1 + refuses_handles
    server = servers.started[-1]
    buckets = server.calls.count("/update_weights" if kind == "vllm" else "/update_weights_from_tensor")
    assert buckets == 0 if refuses_handles else buckets > 4
    assert server.environment["CUDA_VISIBLE_DEVICES"] == "GPU-0,GPU-1"
    if kind == "vllm":
        assert "--enable-sleep-mode" in server.argv and server.flag("--gpu-memory-utilization") == "0.850"
    else:
        assert "--enable-memory-saver" in server.argv and server.flag("--mem-fraction-static") == "0.811"
