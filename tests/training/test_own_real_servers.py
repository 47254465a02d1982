"""Runs that start the real SGLang and vLLM themselves. On a CPU, tests/servers fills discarded weights with NaN."""

import json
import math

import psutil
import pytest
import transformers
from support.commands import Command, history, write
from support.ranks import free_port, new_engine, on_ranks
from support.real_servers import TOP_K_GAP, assert_recorded, command_of, save_model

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
    assert not [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder)]


BOTH_WAYS = """
    from support.own_servers import with_ipc_handles

    from megatron_rl.samplers.servers.colocated import transfer

    PATCHES = with_ipc_handles()


    def send(team, buckets, version, by_ipc=transfer.send_by_ipc):
        (transfer.send_by_shared_memory if version.endswith("2") else by_ipc)(team, buckets, version)


    transfer.send_by_ipc = send
"""


def test_two_nodes_train_at_tp_2_and_send_weights_by_ipc_and_through_shared_memory(tmp_path, kind):
    """The model has no folder. The second step's weights go through shared memory, and the others' by IPC."""
    write(tmp_path, "both_ways.py", BOTH_WAYS)
    run = [*RUN, setting(kind), "rl.imports=both_ways.py"]
    launcher = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [Command(tmp_path, *run, environment=launcher | {"RANK": node, "GROUP_RANK": node}) for node in "01"]
    first, _ = (node.wait(timeout=900) for node in nodes)
    assert "Starting the servers: 2 x TP 1" in first and "started again" not in first
    assert_trained_and_agreed(tmp_path)


def test_an_adapter_is_trained_through_one_server_at_tp_2(tmp_path, kind):
    options = ["rl.lora.rank=4", "vocab_size=64"]  # With fewer ids, SGLang's second rank would hold only padding.
    write(tmp_path, "gap.py", TOP_K_GAP)
    options += ["rl.top_p=0.8", "rl.temperature=0.15", "rl.losses={'gap.py:Checked': {top_k: 24}}"]
    output = Command(tmp_path, *RUN, *options, setting(kind, tensor_parallel_size=2)).wait(timeout=900)
    assert "weights by adapter" in output and "1 x TP 2" in output and "started again" not in output
    assert_recorded(history(tmp_path / "run"), 64)
    assert_trained_and_agreed(tmp_path)


def train_on_a_cut(model, kind, logs):
    engine, cut = new_engine(model), {"top_p": 0.7, "top_logprobs": 3}
    with start_servers(engine, kind, seq_length=16, logs=logs, command=command_of(kind), **cut) as servers:
        samples = engine.sample([[1, 2]], num_samples=4, max_new_tokens=3, sampler=servers, **cut)
    return engine.forward_backward([sample | {"advantages": 1} for sample in samples], "score_centered")


def test_an_engine_trains_on_what_its_servers_draw_under_top_p(tmp_path, kind):
    model = save_model(tmp_path / "model", transformers.LlamaConfig)
    [metrics] = on_ranks(1, train_on_a_cut, str(model), kind, tmp_path)
    assert 1 < metrics["kept_ids_mean"] < 8
    assert abs(math.log(metrics["mean_ratio"])) < 1e-4 and metrics["policy_drift_abs_p_q90"] < 1e-4
