"""The package as it is installed."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT
from support.commands import history
from transformers import AutoModelForCausalLM


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
def test_the_wheel_trains_tiny_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT)
    run(*pip, "install", "--no-deps", "--no-index", "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}}
    done = run(tmp_path / "site/bin/megatron-rl", "train", "tiny", "train_iters=2", **options)
    assert done.stderr == ""
    assert [line["step"] for line in history(tmp_path / "runs/tiny")] == [1, 2]
    assert (tmp_path / "site/megatron_rl/configs/pretrain/qwen3_8b.yaml").is_file()
    assert (tmp_path / "site/megatron_rl/launch/vllm_auth.py").is_file()


def test_importing_changes_nothing_and_the_head_needs_no_megatron():
    code = "import sys, torch; before = torch.zeros; from megatron_rl import Objective, enable_cpu, logprobs_at; "
    assert (
        run(sys.executable, "-c", code + "print(torch.zeros is before, 'megatron' in sys.modules)").stdout
        == "True False\n"
    )


def test_transformers_loads_a_model_rightly_after_enable_cpu(models):
    code = """
import sys, megatron_rl, transformers
megatron_rl.enable_cpu()
print(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).model.rotary_emb.inv_freq.tolist())
"""
    wanted = AutoModelForCausalLM.from_pretrained(models["llama"]).model.rotary_emb.inv_freq.tolist()
    assert wanted[0] == 1
    assert json.loads(run(sys.executable, "-c", code, models["llama"]).stdout.splitlines()[-1]) == wanted
