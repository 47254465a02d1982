"""The options of the servers that a run starts, their sizes, and their command lines."""

import sys

import pytest

from megatron_rl.base.errors import InputError, MissingHereError
from megatron_rl.base.options import build
from megatron_rl.samplers.servers.colocated import commands, sizes
from megatron_rl.samplers.servers.colocated.process import ServerProcess
from megatron_rl.samplers.servers.options import ServerOptions
from megatron_rl.training.prepare import prepare_run
from megatron_rl.training.setup import choose_sampler

GIB = 2**30
VLLM = ["-m", "vllm.entrypoints.cli.main", "serve"]


@pytest.mark.parametrize(
    "options",
    [
        {"command": []},
        {"command": ["--port=80"]},
        {"command": ["python", "--tensor_parallel_size", 2]},
        {"command": ["--api-key", "mine"]},
        {"command": "python", "urls": "http://host"},
        {"weights": "disk"},
        {"weights": "ipc", "urls": "http://host"},
        {"weights_dir": "folder"},
        {"tensor_parallel_size": 0},
    ],
)
def test_bad_options_name_their_key(options):
    with pytest.raises(InputError, match=f"^sampler.{next(iter(options))}: "):
        build(ServerOptions, options, "sampler")


def command_line(folder, command, *overrides):
    run = prepare_run("tiny", [f"rl.sampler.vllm.command={command}", *overrides])
    process = ServerProcess(folder / "log")
    launch = commands.Launch(
        process=process,
        model=folder,
        plan=run.plan,
        options=choose_sampler(run.config, run.plan)[1],
        seq_length=16,
        size=1,
        gpus=commands.GPUs(names=["3"], free_bytes=70 * GIB, total_bytes=80 * GIB),
        has_tokenizer=True,
        uses_ipc=False,
    )
    try:
        return commands.command_and_environment("vllm", launch)[0]
    finally:
        process.close()


@pytest.mark.parametrize(
    ("command", "start"),
    [
        ("null", [sys.executable, *VLLM, "--host"]),
        ("/env/bin/python3.12", ["/env/bin/python3.12", *VLLM, "--host"]),
        ("[--max-num-seqs, 8]", [sys.executable, *VLLM, "--max-num-seqs", "8", "--host"]),
        ("[python, --enforce-eager]", ["python", *VLLM, "--enforce-eager", "--host"]),
        ("[uv, run, --no-sync, vllm, serve]", ["uv", "run", "--no-sync", "vllm", "serve", "--host"]),
    ],
)
def test_a_command_is_completed(tmp_path, command, start):
    assert command_line(tmp_path, command)[: len(start)] == start


def test_a_users_flag_replaces_the_runs_and_an_adapters_rank_is_rounded_up(tmp_path):
    assert " --gpu-memory-utilization 0.775 " in " ".join(command_line(tmp_path, "null"))
    words = " ".join(command_line(tmp_path, "[--gpu_memory_utilization=0.5]", "rl.lora.rank=20"))
    assert "--gpu-memory-utilization" not in words and "--max-lora-rank 32" in words and "--load-format auto" in words


@pytest.mark.parametrize(("command", "message"), [(None, "has no package sglang"), (["a b"], "no program 'a b'")])
def test_what_is_not_installed_is_named(command, message):
    with pytest.raises(MissingHereError, match=message):
        commands.check_installed("sglang", ServerOptions(command=command))


def test_a_server_gets_the_fewest_gpus_that_leave_room_and_divide_the_heads():
    spec = prepare_run("tiny").plan.spec  # It has 4 heads.
    chosen = [sizes.tensor_parallel_size(None, spec, gib * GIB, 80 * GIB, 8) for gib in (16, 61, 131, 500)]
    assert chosen == [1, 2, 4, 4]
    with pytest.raises(InputError, match="Choose from: 1, 2."):
        sizes.tensor_parallel_size(4, spec, GIB, 80 * GIB, 6)
