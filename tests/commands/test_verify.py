"""`megatron-rl verify`."""

import pytest
import torch
from support.commands import ONE_RANK, Command, write
from support.ranks import on_ranks, use_layout

from megatron_rl.commands.verify.compare import compare
from megatron_rl.training.prepare import prepare_run


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (
            "tiny",
            [
                "rl.losses=[gspo, distill]",
                "rl.teacher.kind=ema",
                "num_layers=4",
                "num_layers_per_virtual_pipeline_stage=1",
            ],
        ),
        ("qwen3_30b_a3b", ["expert_model_parallel_size=2", "pipeline_model_parallel_size=1", "--nproc", 4]),
    ],
)
def test_verify_passes(tmp_path, config, options):
    assert "All agree within 0.0001" in Command(tmp_path, "verify", config, *options).wait()


def _compare_experts(dtype):
    prepared = prepare_run("qwen3_30b_a3b", [*ONE_RANK, "context_parallel_size=1", "expert_model_parallel_size=2"])
    use_layout(prepared.config.engine_options)
    return compare(prepared.config, prepared.plan, dtype)


@pytest.mark.parametrize(("dtype", "documented"), [(torch.bfloat16, 1e-1), (torch.float16, 2e-2)])
def test_verify_raises_no_false_alarm_in_half_precision(dtype, documented):
    errors, tolerance = on_ranks(2, _compare_experts, dtype)[0]
    assert tolerance == documented
    assert 1e-4 < max(errors.values()) <= documented


def test_verify_fails_when_a_scale_factor_is_broken(tmp_path):
    broken = """
        from megatron_rl.schedule.scaling import Scaling
        Scaling.hook_factor = property(lambda self: self.num_microbatches * self.dp_size * self.cp_size)
    """
    write(tmp_path, "cp_twice.py", broken)
    output = Command(tmp_path, "verify", "tiny", *ONE_RANK, "context_parallel_size=2", "rl.imports=cp_twice.py").wait(1)
    assert "ok        loss" in output
    assert "1.0e+00  MISMATCH  lm_head.weight" in output
