"""Runs that stop and go on."""

import os
import signal

import pytest
from support.commands import ONE_RANK, TWO_STAGES, Command, history, snapshot, train, wait_until


def test_a_run_resumes_in_mid_rollout_as_if_never_stopped(tmp_path):
    options = [
        "rl.losses=[ppo, kl, distill]",
        "rl.teacher.kind=ema",
        "rl.prompts_per_rollout=3",
        "global_batch_size=16",
        *ONE_RANK,
    ]
    options += ["rl.self_distillation={template: '{solution} {question}', solution_template: '{solution}'}"]
    whole = train(tmp_path, *options, "train_iters=5", save="whole")
    train(tmp_path, *options, "train_iters=2")
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": 9}\n{"step": 4, "lo')  # As a kill would leave it.
    assert train(tmp_path, *options, "train_iters=5") == whole
    assert whole[1]["mean_ratio"] != whole[0]["mean_ratio"] == 1
    assert whole[4]["loss/kl"] > 0 < whole[4]["distill/taught_fraction"]

    before = snapshot(tmp_path / "run")
    assert "holds another run: its seed was 1234" in train(tmp_path, *options, "train_iters=9", "seed=1", code=2)
    for key, value in (("rl.advantage", "rloo"), ("rl.max_new_tokens", 1), ("adam_beta2", 0.5)):
        assert f"its {key} was" in train(tmp_path, *options, "train_iters=9", f"{key}={value}", code=2)
    assert "command line: rl.temprature: unknown" in train(
        tmp_path, *options, "train_iters=9", "rl.temprature=1", code=2
    )
    assert "already at step 5" in Command(tmp_path, "train", "tiny", *options, "save=run", "train_iters=5").wait()
    assert "not this run's" in train(tmp_path, save="whole/completions", code=2)
    assert "nothing is ever overwritten" in Command(tmp_path, "export", "whole", "run").wait(2)
    assert snapshot(tmp_path / "run") == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(tmp_path, number):
    command = Command(tmp_path, "train", "tiny", *TWO_STAGES, "save=run", "train_iters=100000")
    wait_until(lambda: history(tmp_path / "run"), command)
    if number == signal.SIGTERM:
        assert "another process is training" in train(tmp_path, *ONE_RANK, "train_iters=100000", code=2)
    (os.kill if number == signal.SIGTERM else os.killpg)(command.process.pid, number)  # Ctrl-C reaches the whole group.
    assert "Run the same command to go on" in command.wait()
    last = history(tmp_path / "run")[-1]["step"]
    assert [path.name for path in (tmp_path / "run").glob("iter_*")] == [f"iter_{last:07}"]


def test_a_kill_in_mid_write_leaves_the_previous_checkpoint(tmp_path):
    options, run = [*ONE_RANK, "save_interval=1", "rl.keep_checkpoints=1", "ffn_hidden_size=8192"], tmp_path / "run"
    command = Command(tmp_path, "train", "tiny", *options, "save=run", "train_iters=100000")

    def is_writing():
        """Frozen while we look, so that what we see is what the kill leaves."""
        if not any(run.glob("iter_*")) or not any(run.glob(".iter_*.partial/*.distcp")):
            return False
        os.killpg(command.process.pid, signal.SIGSTOP)
        return any(run.glob(".iter_*.partial/*.distcp")) or os.killpg(command.process.pid, signal.SIGCONT)

    wait_until(is_writing, command)
    os.killpg(command.process.pid, signal.SIGKILL)
    command.wait(-signal.SIGKILL)
    (kept,) = run.glob("iter_*")
    last, before = int(kept.name[5:]) + 1, history(run)
    assert len(before) == last
    assert train(tmp_path, *options, f"train_iters={last}") == before
    assert [path.name for path in run.glob("*iter_*")] == [f"iter_{last:07}"]
