"""What earlier releases promised and stored."""

import shutil
from pathlib import Path

import pytest
from support.commands import history, train
from support.surface import surface

RELEASED = Path(__file__).parent / "released"
WRITTEN_IN = "/tmp/released"  # run.json names the starting model by its absolute path.


def test_the_public_surface_only_grows():
    assert sorted(set((RELEASED / "surface.txt").read_text().splitlines()) - surface()) == []


@pytest.mark.parametrize("name", sorted(path.name for path in RELEASED.iterdir() if path.is_dir()))
def test_a_released_run_resumes_in_mid_rollout_under_another_layout(tmp_path, name):
    """Each was written at TP 2 on megatron-core 0.16.1. The expected lines are those of the run, never stopped."""
    folder = shutil.copytree(RELEASED, tmp_path / "released") / name
    identity = folder / "run" / "run.json"
    identity.write_text(identity.read_text().replace(WRITTEN_IN, str(folder.parent.resolve())))
    steps = len(history(folder, "expected.jsonl"))
    train(folder, f"train_iters={steps}", "pipeline_model_parallel_size=2", config="run.yaml")
    for log, expected in (("metrics.jsonl", "expected.jsonl"), ("eval.jsonl", "expected-eval.jsonl")):
        for line, wanted in zip(history(folder / "run", log), history(folder, expected), strict=True):
            assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-6)
