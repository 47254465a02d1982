"""Runs that start the real SGLang and vLLM themselves. On a CPU, tests/servers fills discarded weights with NaN."""

import json
import math

import psutil
import pytest
import torch
import transformers
from support.commands import Command, history
from support.own_servers import with_ipc_handles
from support.ranks import free_port, new_engine, on_ranks
from support.real_servers import command_of, save_model

from megatron_rl import start_servers
from megatron_rl.samplers.servers.remote import SERVERS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.parametrize("kind", SERVERS)]

RUN = ["train", "tiny", "save=run", "hidden_size=64", "num_attention_heads=2", "pipeline_model_parallel_size=1"]
RUN += ["train_iters=3", "global_batch_size=8", "rl.group_size=4", "rl.max_new_tokens=1", "lr=0.02"]
RUN += ["rl.rewards={regex: {pattern: '^[0-3]'}}"]


def setting(kind, **options):
    return "rl.sampler=" + json.dumps({kind: {"command": command_of(kind)} | options})


def assert_trained_and_agreed(folder):
    lines = history(folder / "run")
    assert len(lines) == 3 and lines[0]["grad_norm"] > 0
    assert max(abs(math.log(line["mean_ratio"])) for line in lines) < 1e-4
    assert max(line["policy_drift_abs_p_q90"] for line in lines) < 1e-4
    print([(abs(math.log(line["mean_ratio"])), line["policy_drift_abs_p_q90"]) for line in lines])
    assert not [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder)]


def test_two_nodes_train_a_model_that_has_no_folder_at_tp_2(tmp_path, kind):
    launcher = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [
        Command(tmp_path, *RUN, setting(kind), environment=launcher | {"RANK": node, "GROUP_RANK": node})
        for node in "01"
    ]
    first, _ = (node.wait(timeout=900) for node in nodes)
    assert "Starting the servers: 2 x TP 1" in first and "warning" not in first
    assert_trained_and_agreed(tmp_path)


def test_an_adapter_is_trained_through_one_server_at_tp_2(tmp_path, kind):
    output = Command(tmp_path, *RUN, "rl.lora.rank=4", setting(kind, tensor_parallel_size=2)).wait(timeout=900)
    assert "weights by adapter" in output and "1 x TP 2" in output and "warning" not in output
    assert_trained_and_agreed(tmp_path)


def largest_gaps(model, kind, command, logs):
    engine, gaps = new_engine(str(model), lr=0.02), []
    with with_ipc_handles(), start_servers(engine, kind, seq_length=16, logs=logs, command=command) as sampler:
        for _ in range(2):
            (sample,) = engine.sample([[1, 2, 3]], max_new_tokens=2, stop_ids=(), sampler=sampler)
            gaps.append(float((engine.forward([sample])[0] - torch.tensor(sample["sampling_logprobs"])).abs().max()))
            engine.forward_backward([sample], "cross_entropy")
            engine.optim_step()
    return gaps


def test_the_servers_own_code_reads_our_ipc_handles(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("support.ranks._PATIENCE_SECONDS", 600)
    model = save_model(tmp_path / "model", transformers.Qwen3Config, num_key_value_heads=2, head_dim=32)
    (gaps,) = on_ranks(1, largest_gaps, model, kind, command_of(kind), tmp_path)
    print(gaps)
    assert max(gaps) < 1e-4
    assert "exited" not in (tmp_path / "server-0.log").read_text()
