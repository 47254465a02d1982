"""A refused config names its remedy, and no remedy leads to another model."""

import pytest

from megatron_rl import InputError
from megatron_rl.config.load import load_config
from megatron_rl.training.prepare import prepare_run


def test_extending_a_launch_script_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "pretrain.sh").write_text("torchrun pretrain_gpt.py --num-layers 2\n")
    (tmp_path / "rl.yaml").write_text("extends: pretrain.sh\nlr: 1\n")
    with pytest.raises(InputError, match="pretrain.sh: .*Remove it from `extends`.*after `--`"):
        load_config(str(tmp_path / "rl.yaml"))


def test_the_remedy_for_the_other_rope_factor_keeps_its_value():
    flags = ["use_rope_scaling=true", "rotary_scaling_factor=32"]
    with pytest.raises(InputError, match="Set rope_scaling_factor to 32"):
        prepare_run("tiny", flags)
    assert prepare_run("tiny", [*flags, "rope_scaling_factor=32"]).plan.spec.hf_config.rope_parameters["factor"] == 32


@pytest.mark.parametrize(
    ("override", "remedy"),
    [
        ("use_mup=true", "To keep it, use Hooks"),
        ("encoder_num_layers=4", "`num_layers` stands for it. Set that instead"),
    ],
)
def test_a_remedy_says_how_to_keep_the_model(override, remedy):
    with pytest.raises(InputError, match=remedy):
        prepare_run("tiny", [override])
