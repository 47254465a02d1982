"""What a launch script hides is named, and no remedy leads to another model."""

import warnings

import pytest

from megatron_rl import InputError
from megatron_rl.base.errors import SetupWarning
from megatron_rl.config.flags import parse_flags
from megatron_rl.training.job import Job


@pytest.mark.parametrize(
    ("script", "skipped"),
    [
        ("source ./parallel.sh\ntorchrun pretrain_gpt.py --num-layers 2", "line 1: skipped 'source ./parallel.sh'"),
        ('cd x\n[ -f a ] && . "$HERE/a"\ntorchrun pretrain_gpt.py --num-layers 2', "line 2: skipped '. "),
        ('torchrun pretrain_gpt.py \\\n "${PARALLEL[@]}" --num-layers 2', r"line 2: skipped '\$.PARALLEL"),
        ("torchrun pretrain_gpt.py --num-layers 2 $(cat flags.txt)", r"line 1: skipped '\$.cat flags.txt"),
        ("torchrun pretrain_gpt.py --num-layers 2 --swiglu $PRECISION", r"line 1: skipped '\$PRECISION"),
    ],
)
def test_a_line_that_may_bring_flags_is_named(script, skipped):
    with pytest.warns(SetupWarning, match=f"run.sh, {skipped}.*after `--`"):
        assert parse_flags(script, "run.sh")["num_layers"] == "2"


def test_a_script_that_hides_no_flags_gets_no_warning():
    with warnings.catch_warnings(action="error"):
        script = 'source .venv/bin/activate\ntorchrun --nnodes $N pretrain_gpt.py --num-layers 2 --save $1 "$@"'
        assert parse_flags(script, "run.sh")["num_layers"] == "2"


def test_the_remedy_for_the_other_rope_factor_keeps_its_value():
    flags = ["use_rope_scaling=true", "rotary_scaling_factor=32"]
    with pytest.raises(InputError, match="Set rope_scaling_factor to 32"):
        Job("tiny", flags)
    assert Job("tiny", [*flags, "rope_scaling_factor=32"]).architecture.twin.config.rope_parameters["factor"] == 32


@pytest.mark.parametrize(
    ("override", "remedy"),
    [
        ("use_mup=true", "To keep it, use Hooks"),
        ("encoder_num_layers=4", "`num_layers` stands for it. Set that instead"),
    ],
)
def test_a_remedy_says_how_to_keep_the_model(override, remedy):
    with pytest.raises(InputError, match=remedy):
        Job("tiny", [override])
