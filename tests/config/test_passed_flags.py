"""Megatron's flags after `--`."""

import os
import subprocess
import sys

import pytest
from support import ROOT
from support.commands import history

from megatron_rl import InputError
from megatron_rl.config.load import load_config
from megatron_rl.config.megatron_arguments import closest
from megatron_rl.training.prepare import prepare_run


def test_the_configs_keys_win_and_the_last_flag_wins():
    flags = "--lr 0.5 --seed=3 --seed 4 --bf16 --no-gradient-accumulation-fusion --fp8-format hybrid --decoupled-lr 1"
    loaded = load_config("tiny", ["clip_grad=2", "--", *flags.split(), "--clip-grad", "3", "--data-path", "a", "b"])
    config = loaded.config
    assert (config.lr, config.seed, config.clip_grad, config.gradient_accumulation_fusion) == (5e-3, 4, 2, False)
    assert (config.transformer_config, loaded.unused) == ({"fp8": "hybrid"}, ["data_path", "decoupled_lr", "fp8"])


def test_all_problems_come_together_with_the_decisive_one_first():
    flags = "--min-lr 0.1 --lr-warmup-iters 2000 --use-gated-attention --num-layer 2 --use-legacy-models"
    with pytest.raises(InputError) as caught:
        prepare_run("tiny", ["--", *flags.split()])
    decisive, unknown, misspelt, *schedule = caught.value.problems
    assert "use_legacy_models" in decisive and "Did you mean --num-layers?" in misspelt
    assert "Did you mean" not in unknown and "'rl.ignore_flags=[use-gated-attention,num-layer]'" in unknown
    assert [problem.rpartition(": ")[2] for problem in schedule] == ["min_lr=0 lr_warmup_iters=0"] * 2
    mended = ["min_lr=0", "lr_warmup_iters=0", "rl.ignore_flags=[use-gated-attention,num-layer]"]
    assert prepare_run("tiny", [*mended, "--", *flags.split()[:-2]]).loaded.unused == [
        "num_layer",
        "use_gated_attention",
    ]


@pytest.mark.parametrize("name", ["tokenizer_hf_include_special_tokens", "fp32", "post_mlp_layernorm", "min_wd"])
def test_no_suggestion_has_another_meaning(name):
    assert closest(name) is None


@pytest.mark.parametrize("pattern", ["__import__('os').getcwd()", "[1]*10**9", "[1]*99999", "[2,1]"])
def test_a_pattern_is_never_evaluated(pattern):
    with pytest.raises(InputError, match="moe_layer_freq: expected a number, or a pattern"):
        prepare_run("tiny", ["--", "--num-experts", "2", "--moe-layer-freq", pattern])


@pytest.mark.slow
def test_a_real_shell_and_torchrun_pass_them_through(tmp_path):
    (tmp_path / "layout.sh").write_text("LAYOUT=(--context-parallel-size $((1 + 1)))")
    (tmp_path / "run.sh").write_text(
        f"source layout.sh\n{ROOT}/launch/torchrun.sh train tiny train_iters=1 tensor_model_parallel_size=1 "
        'pipeline_model_parallel_size=1 -- "${LAYOUT[@]}" --log-interval 1 --save run'
    )
    environment = os.environ | {"PYTHON": sys.executable, "NPROC_PER_NODE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(["bash", "run.sh"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "CP 2" in done.stdout and len(history(tmp_path / "run")) == 1, done.stderr


def test_the_tokenizers_flags_reach_their_keys():
    loaded = load_config("tiny", ["--", "--trust-remote-code", "--null-tokenizer-eod-id", "3"])
    assert (loaded.config.trust_remote_code, loaded.config.null_tokenizer_eod_id, loaded.unused) == (True, 3, [])
