"""Runs that sample from a server."""

import pytest
from support.commands import ONE_RANK, TWO_STAGES, Command, gain, history, train, wait_until
from support.sampling_server import SamplingServer


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sglang", "vllm"])
def test_tiny_learns_through_a_server_that_restarts(tmp_path, kind):
    train(tmp_path, *ONE_RANK, "train_iters=1", "lr=0", save="start")
    Command(tmp_path, "export", "start", "model").wait()
    with SamplingServer(kind, tmp_path / "model") as server:
        server.drop_every = 301
        options = [f"rl.sampler.{kind}={{urls: ['{server.url}'], max_concurrency: 4}}", "train_iters=24", "save=run"]
        command = Command(tmp_path, "train", "tiny", *(TWO_STAGES if kind == "vllm" else ONE_RANK), *options)
        wait_until(lambda: server.counts["requests"] > 64 * 12 + 50, command)
        server.restart()
        command.wait()
    lines = history(tmp_path / "run")
    assert gain(lines) > 0.3
    assert all(line["policy_drift_abs_p_mean"] < 1e-5 for line in lines)  # No sample came from stale weights.


@pytest.mark.slow
def test_runs_that_share_a_weights_dir_leave_each_others_weights(tmp_path):
    train(tmp_path, *ONE_RANK, "train_iters=1", save="start")
    Command(tmp_path, "export", "start", "model").wait()
    with SamplingServer("sglang", tmp_path / "model") as server:
        sampler = f"rl.sampler.sglang={{urls: ['{server.url}'], weights_dir: weights}}"
        for save in ("first", "second"):
            train(tmp_path, *ONE_RANK, "train_iters=1", sampler, save=save)
    assert len(list(tmp_path.glob("weights/*/*/model.safetensors"))) == 2
