"""The plans of the shipped configs."""

import pytest

from megatron_rl import InputError
from megatron_rl.commands import check
from megatron_rl.config.files import shipped_names
from megatron_rl.training.job import Job

SIZES = {"tiny": (4, 0.0), "llama3_1_8b": (16, 8030), "qwen3_8b": (16, 8191), "qwen3_30b_a3b": (32, 30532)}


@pytest.mark.parametrize("name", shipped_names())
def test_check_passes_every_shipped_config(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job, (world, millions) = Job(name), SIZES.get(name, (1, 134.5))
    assert f"ranks  {world} = " in check.check(job, world)
    assert check.total_parameters(job.model) / 1e6 == pytest.approx(millions, abs=1)
    assert sum(check.memory(job, world, 16).values()) < 70 * 2**30
    assert not any(tmp_path.iterdir())


def test_a_plan_for_1024_gpus():
    job = Job("qwen3_30b_a3b", ["global_batch_size=2048", "num_layers_per_virtual_pipeline_stage=8"])
    plan = check.plan(job, 1024)
    assert plan["ranks"] == "1024 = TP 2 x PP 2 x CP 1 x DP 256, with EP 8"
    assert "8 micro-batches" in plan["steps"]
    assert plan["pipeline bubble"].startswith("4%")
    with pytest.raises(InputError, match="a multiple of 16 ranks"):
        check.plan(job, 1000)
