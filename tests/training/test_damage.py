"""A run's folder that is damaged or can't be written, and ranks that keep each other waiting."""

import os
import shutil

import pytest
from support.commands import ONE_RANK, TWO_STAGES, Command, snapshot, train, write

from megatron_rl import InputError
from megatron_rl.training.prepare import prepare_run
from megatron_rl.training.run_folder import RunFolder

OPTIONS = [*ONE_RANK, "global_batch_size=16", "rl.prompts_per_rollout=3", "save_interval=1"]
NEWEST = ["megatron_rl.json", "metadata.json", ".metadata", "__0_0.distcp", "data.json"]
NEWEST += ["pending-0.tensors", "pending-0.json"]
MINE = """
    import datetime, os, resource, time
    import torch.distributed as dist

    def fills_the_disk(completions, trainer_state, name, **_):
        if trainer_state.global_step == 1 and name == "metrics.jsonl":
            os.remove("run/metrics.jsonl")
            os.mkdir("run/metrics.jsonl")
        elif trainer_state.global_step == 1:
            resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (30000, resource.RLIM_INFINITY))
        return [len(text) for text in completions]

    def impatient(prompts, sample, tokenizer):
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=5))  # The config counts whole minutes.
        from megatron_rl.rollout.runner import single_turn
        return single_turn(prompts, sample, tokenizer)

    def slow_on_one_rank(completions, **_):
        time.sleep(8 * int(os.environ["RANK"]))
        return [len(text) for text in completions]
"""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(folder, *OPTIONS, "train_iters=2")
    return folder / "run"


@pytest.mark.parametrize("how", ["cut", "missing"])
@pytest.mark.parametrize("name", ["run.json", *(f"iter_0000002/{name}" for name in NEWEST)])
def test_a_damaged_file_is_named_with_the_newest_whole_checkpoint(tmp_path, whole, name, how):
    run = shutil.copytree(whole, tmp_path / "run")
    folder = RunFolder(prepare_run("tiny", [*OPTIONS, f"save={run}"]))
    assert folder.check() == 2
    os.truncate(run / name, (run / name).stat().st_size // 2) if how == "cut" else (run / name).unlink()
    before = snapshot(run)
    with pytest.raises(InputError, match=f"{run / name} is .*{run}/iter_000000{2 if name == 'run.json' else 1}"):
        folder.check()
    assert snapshot(run) == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "iter_0000002"])
def test_a_failed_write_is_named_with_the_newest_whole_checkpoint(tmp_path, name):
    write(tmp_path, "mine.py", MINE)
    options = [*ONE_RANK, "save_interval=1", "global_batch_size=16", "rl.save_completions=0"]
    options += [f"rl.rewards={{'mine.py:fills_the_disk': {{name: {name}}}}}", "save=run"]
    output = Command(tmp_path, "train", "tiny", *options).wait(2)
    assert f"cannot write run/{name}" in output and "newest whole checkpoint is run/iter_0000001" in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_waiting_for_another_ranks_rewards_has_a_limit_of_its_own(tmp_path):
    write(tmp_path, "mine.py", MINE)
    options = [*TWO_STAGES, "train_iters=1", "rl.rollout=mine.py:impatient", "rl.rewards=mine.py:slow_on_one_rank"]
    assert len(train(tmp_path, *options)) == 1
    assert "Timed out" in Command(tmp_path, "train", "tiny", *options, "rl.wait_timeout_minutes=0.05").wait(1)
