"""Runs that start their own servers, against stand-ins that lose their weights in sleep and that a test can kill."""

import os
import shutil
import signal
import sys

import psutil
import pytest
from support.commands import ONE_RANK, TWO_STAGES, Command, history, train, wait_until, write
from support.own_servers import OwnServers
from support.sampling_server import GENERATE

SMALL = ["global_batch_size=16", "rl.group_size=4", "rl.rewards={regex: {pattern: '^[0-3]'}}"]
TURN = {
    "vllm": [
        "/wake_up", "/collective_rpc", "/update_weight_version", "/collective_rpc", "/reset_prefix_cache",
        "/weight_info", "/update_weight_version", "/wake_up", "/inference/v1/generate", "/sleep",
    ],
    "sglang": [
        "/resume_memory_occupation", "/update_weights_from_disk", "/resume_memory_occupation", "/continue_generation",
        "/generate", "/pause_generation", "/release_memory_occupation",
    ],
}  # fmt: skip


def start(folder, servers, *overrides, **options):
    return Command(folder, "train", "tiny", "save=run", *SMALL, servers.setting(), *overrides, **options)


def assert_agree(lines):
    assert any(line["grad_norm"] > 0 for line in lines)
    assert max(line["policy_drift_abs_p_mean"] for line in lines) < 1e-5


def is_gone(server):
    try:
        return psutil.Process(server.pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("kind", ["vllm", pytest.param("sglang", marks=pytest.mark.slow)])
def test_servers_take_turns_with_training_and_evaluation_and_leave_nothing_behind(tmp_path, kind):
    launcher = {"TORCHELASTIC_RUN_ID": "7", "CUDA_DEVICE_MAX_CONNECTIONS": "1", "MY_SETTING": "kept"}
    evaluation = ["rl.eval_prompts=held_out.jsonl", "rl.eval.samples_per_prompt=1", "eval_interval=2"]
    (tmp_path / "held_out.jsonl").write_text('{"prompt": "1", "answer": "2"}\n')
    with OwnServers(kind) as servers:
        output = start(tmp_path, servers, *TWO_STAGES, "train_iters=3", *evaluation, environment=launcher).wait()
    assert "Starting the servers: 2 x TP 1" in output and "ready after" in output and "warning" not in output
    assert_agree(history(tmp_path / "run"))
    assert len(history(tmp_path / "run", "eval.jsonl")) == 3
    assert len(servers.started) == 2
    stored = [output.encode(), *(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())]
    for server in servers.started:
        calls = [path for path, after in zip(server.calls, [*server.calls[1:], None], strict=True) if path != after]
        assert TURN[kind] in [calls[place : place + len(TURN[kind])] for place in range(len(calls))]
        assert server.calls.count(TURN[kind][-1]) == 1 + 3 + 3  # after its start, each rollout and each evaluation
        assert server.flag("--host") == "127.0.0.1" and server.environment["MY_SETTING"] == "kept"
        assert not server.environment.keys() & {"RANK", "MASTER_PORT", *launcher} - {"MY_SETTING"}
        assert server.key not in " ".join(server.argv) and not any(server.key.encode() in data for data in stored)
        assert is_gone(server) and not server.model_dir.parent.exists()
    assert "The stand-in has started." in (tmp_path / "run/servers/server-1.log").read_text()


AGENT = """
    async def two_turns(chat):
        await chat.reply(max_new_tokens=1)
        chat.add_user("1")
        await chat.reply(max_new_tokens=1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "overrides", "deaths"),
    [
        ("vllm", [], [(GENERATE["vllm"], 11), ("/reset_prefix_cache", 2), ("/sleep", 3)]),
        (
            "sglang",
            ["rl.lora.rank=4", "lr=0.05", "rl.episode=mine.py:two_turns"],
            [(GENERATE["sglang"], 11), ("/load_lora_adapter", 1)],
        ),
    ],
)
def test_a_server_that_dies_is_started_again(tmp_path, kind, overrides, deaths):
    write(tmp_path, "mine.py", AGENT)

    def doom(server):
        server.dies_at = deaths[len(servers.started) - 1] if 0 < len(servers.started) <= len(deaths) else None

    with OwnServers(kind) as servers:
        servers.on_start = doom
        output = start(tmp_path, servers, *TWO_STAGES, "train_iters=8", *overrides).wait()
    assert len(servers.started) == 2 + len(deaths)
    assert output.count("It is started again.") == len(deaths)
    assert_agree(history(tmp_path / "run"))


ROLLOUT = """
    import time

    def slowly(prompts, sample, tokenizer):
        for _ in range(4):
            time.sleep(0.05)
            drawn = sample([prompt.tokens for prompt in prompts])
        return [
            {
                "tokens": prompt.tokens + one.tokens,
                "loss_mask": [0] * len(prompt.tokens) + [1] * len(one.tokens),
                "sampling_logprobs": [0.0] * len(prompt.tokens) + one.logprobs,
            }
            for prompt, one in zip(prompts, drawn)
        ]
"""


@pytest.mark.slow
def test_rollouts_that_run_ahead_wait_while_the_server_sleeps(tmp_path):
    """The stand-in notes a fault if a request comes while it sleeps, or is in flight when it is put to sleep."""
    write(tmp_path, "mine.py", ROLLOUT)
    with OwnServers("sglang") as servers:
        servers.on_start = lambda server: setattr(server, "delay_seconds", 0.03)
        options = ["rl.max_staleness=2", "rl.rollout=mine.py:slowly", servers.setting(tensor_parallel_size=2)]
        start(tmp_path, servers, *TWO_STAGES, "train_iters=5", *options).wait()
    (server,) = servers.started
    assert max(line["rollout/staleness_max"] for line in history(tmp_path / "run")) == 2
    assert len({asked["sampling_seed"] for asked in server.asked}) == 5 * 16 * 4


@pytest.mark.slow
def test_a_run_whose_server_keeps_dying_saves_and_goes_on_as_if_it_had_not(tmp_path):
    def doom(server):
        server.dies_at = (GENERATE["vllm"], 0 if servers.started else 2 * 16)

    options = [*ONE_RANK, "train_iters=4"]
    with OwnServers("vllm") as servers:
        servers.on_start = doom
        output = start(tmp_path, servers, *options).wait(2)
        assert "The stand-in has started." in output and "Step 2 is saved" in output
        servers.on_start = lambda server: None
        start(tmp_path, servers, *options).wait()
        assert history(tmp_path / "run") == train(tmp_path, *SMALL, servers.setting(), *options, save="unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["command", "rank", "sigterm"])
def test_no_server_outlives_its_run(tmp_path, victim):
    # As a launcher's rank, the command has no parent that would end what it leaves.
    environment = {"RANK": "0", "WORLD_SIZE": "1"} if victim == "rank" else {}
    with OwnServers("vllm") as servers:
        command = start(tmp_path, servers, *ONE_RANK, "train_iters=1000", environment=environment)
        wait_until(lambda: servers.started and servers.started[0].counts["requests"] > 20, command)
        os.kill(command.process.pid, signal.SIGTERM if victim == "sigterm" else signal.SIGKILL)
        output = command.wait(0 if victim == "sigterm" else -signal.SIGKILL)
        (server,) = servers.started
        psutil.wait_procs([process for process in psutil.process_iter() if process.pid == server.pid], timeout=5)
    assert is_gone(server)
    assert victim != "sigterm" or "Saved step" in output
    assert not any(path.exists() for path in server.model_dir.glob("*.safetensors"))
    if victim == "command":  # Its ranks have killed the watchdog too.
        shutil.rmtree(server.model_dir.parent, ignore_errors=True)
    assert not server.model_dir.parent.exists()


FAILING = """
    import os, sys

    print("(Worker) OutOfMemoryError: the cause", *["shutting down"] * 50, sep="\\n")
    print("key", os.environ["VLLM_API_KEY"])
    sys.exit("No such kernel.")
"""


def test_a_server_that_fails_to_start_is_reported_with_its_last_lines(tmp_path):
    write(tmp_path, "server.py", FAILING)
    output = train(tmp_path, *ONE_RANK, f"rl.sampler.vllm.command=[{sys.executable}, server.py]", code=2)
    assert (
        "failed to start" in output and "run/servers/server-0.log" in output and "OutOfMemoryError: the cause" in output
    )
    assert "key ***\n  No such kernel.\n  The server exited with code 1." in output


@pytest.mark.slow
def test_eval_starts_servers_of_its_own_and_leaves_no_file(tmp_path):
    (tmp_path / "held_out.jsonl").write_text('{"prompt": "1", "answer": "2"}\n')
    with OwnServers("sglang") as servers:
        options = [*ONE_RANK, "save=run", "rl.eval_prompts=held_out.jsonl", servers.setting()]
        assert "held-out reward" in Command(tmp_path, "eval", "tiny", *options).wait()
    assert is_gone(*servers.started) and not any(path.is_dir() for path in tmp_path.iterdir())
