"""Recipes of Tinker's cookbook, unchanged and all at once, against one server with the pinned SDK at their end."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from support import cookbook, tinker_server
from support.commands import write
from support.cookbook import STUDENT, TEACHER

from megatron_rl.training.run_folder import read_lines

COOKBOOK = Path(sys.prefix) / "cookbook"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (COOKBOOK / ".installed").exists(), reason="`make test-all` installs the cookbook."),
]

CONFIG = f"""
    hf_model: {STUDENT}
    save: served
    bf16: false
    seq_length: 512
    micro_batch_size: 32
    rl:
      teacher: {{hf_model: {TEACHER}}}
"""
_ALL = f"model_name={STUDENT} learning_rate=0.01 max_steps=10"
_SAMPLED = f"{_ALL} lora_rank=4 group_size=8 max_tokens=4"
_MATH = f"math_rl.train {_SAMPLED} env=gsm8k groups_per_batch=2 eval_every=0 save_every=4"
RECIPES = {
    "sl_loop": f"sl_loop {_ALL} lora_rank=4 batch_size=4 save_every=4",
    "rl_loop": f"rl_loop {_SAMPLED} batch_size=2",
    "rl_train": f"{_MATH} loss_fn=importance_sampling",
    "rl_train_async": f"{_MATH} sampling_steps_ahead=1",
    "distillation": f"distillation.on_policy_distillation {_SAMPLED} teacher_model={TEACHER} groups_per_batch=2",
    "dpo": f"preference.dpo.train {_ALL} dataset=helpsteer3 batch_size=4",
}


def run_recipes(folder, url, recipes):
    environment = {"TINKER_BASE_URL": url, "TINKER_API_KEY": tinker_server.KEY, "HF_HUB_OFFLINE": "1"}
    environment |= {"HF_HOME": str(folder / "cache"), "PYTHONPATH": f"{COOKBOOK}{os.pathsep}{os.environ['PYTHONPATH']}"}
    lines = json.dumps({name: line.split() for name, line in recipes.items()})
    command = [sys.executable, "-m", "support.recipes", lines]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stderr
    return dict(zip(recipes, json.loads(done.stdout.splitlines()[-1]), strict=True))


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """The folder in which all recipes ran, each one's exit code, and the server's output."""
    folder = tmp_path_factory.mktemp("cookbook")
    cookbook.save_all(folder)
    write(folder, "serve.yaml", CONFIG)
    with tinker_server.started(folder, "serve.yaml") as server:
        codes = run_recipes(folder, server.url, RECIPES)
    return folder, codes, server.log.read_text()


def curve(ran, name, metric):
    folder, codes, _ = ran
    assert codes[name] == 0, (folder / f"{name}.log").read_text()[-5000:]
    values = [line[metric] for line in read_lines(folder / name / "metrics.jsonl") if metric in line]
    assert len(values) == 10
    # One rare token can lift a step's sampled KL above the first step's, so the end is a median.
    return statistics.fmean(values[:2]), statistics.median(values[-5:])


@pytest.mark.parametrize(
    ("name", "metric"),
    [("rl_loop", "reward/total"), ("rl_train", "env/all/correct"), ("rl_train_async", "env/all/correct")],
)
def test_the_reward_rises(ran, name, metric):
    first, last = curve(ran, name, metric)
    assert first < 0.65 and last > 0.75  # Guessing gets 0.25. The recipes give no seed, so the figures vary.


@pytest.mark.parametrize(
    ("name", "metric"), [("sl_loop", "train_mean_nll"), ("distillation", "teacher_kl"), ("dpo", "dpo_loss")]
)
def test_the_loss_falls(ran, name, metric):
    first, last = curve(ran, name, metric)
    assert abs(last) < 0.7 * first


def test_the_final_checkpoints_are_on_disk(ran):
    for name in RECIPES:
        final = read_lines(ran[0] / name / "checkpoints.jsonl")[-1]
        for path in (final["state_path"], final["sampler_path"]):
            assert (ran[0] / "served/models" / path.removeprefix("tinker://")).is_dir()


def test_the_log_names_the_substituted_loss_once_and_shows_the_work(ran):
    assert ran[2].count("score_centered") == 1 and "tokens/s" in ran[2]


def test_nothing_tried_to_leave_the_machine(ran):
    assert not (ran[0] / "outside.log").exists()
