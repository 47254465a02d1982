"""`megatron-rl verify`."""

import pytest
import torch
from support.commands import ONE_RANK, Command, write
from support.ranks import on_ranks, use_layout

from megatron_rl.commands.verify import compare
from megatron_rl.training.job import Job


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


def _compare(config, overrides):
    job = Job(config, ["tensor_model_parallel_size=1", "pipeline_model_parallel_size=2", *overrides])
    use_layout({"verify_parallel_size": id(job)})
    try:
        return compare(job, torch.float32)[0]
    finally:
        use_layout({"verified_parallel_size": 2})


CRITIC = ["rl.losses=[ppo, value]", "rl.advantage=gae"]
EXPERTS = ["num_experts=4", "moe_ffn_hidden_size=16", "moe_router_topk=2", "rl.router_replay=true"]
TEACHERS = ["rl.teachers={a: {hf_model: MODELS/teacher}, b: {hf_model: MODELS/qwen2}}"]


@pytest.mark.parametrize(
    "overrides",
    [
        [*EXPERTS, *TEACHERS, "rl.critic.kind=model", "rl.advantage=gae", "rl.losses=[ppo, value, distill, dpo]"],
        *(
            pytest.param(overrides, marks=pytest.mark.slow)
            for overrides in (
                [*CRITIC, "rl.critic.kind=model", "rl.lora.rank=4"],
                [
                    *CRITIC,
                    *EXPERTS,
                    *TEACHERS,
                    "rl.losses=[ppo, value, distill, dpo]",
                    "rl.critic.kind=head",
                    "rl.lora.rank=4",
                ],
                [*CRITIC, *EXPERTS, "rl.critic.kind=model", "swiglu=false", "normalization=LayerNorm"],
            )
        ),
    ],
    ids=["together", "lora-with-a-critic-model", "lora-with-the-rest", "without-a-twin"],
)
def test_a_critic_teachers_routes_and_dpo(models, overrides):
    assert models["teacher"] and models["qwen2"]
    overrides = [override.replace("MODELS", str(models.folder)) for override in overrides]
    errors = on_ranks(2, _compare, "tiny", overrides)[0]
    assert max(errors.values()) < 1e-4, max(errors, key=errors.get)
    assert "critic.value_head" in errors


def _compare_experts(dtype):
    job = Job("qwen3_30b_a3b", [*ONE_RANK, "context_parallel_size=1", "expert_model_parallel_size=2"])
    use_layout(job.config.engine_options)
    return compare(job, dtype)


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
