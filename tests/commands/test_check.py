"""The plans of the shipped configs."""

import pytest
from support.ranks import new_engine, on_ranks

from megatron_rl import InputError
from megatron_rl.commands import check
from megatron_rl.config.files import shipped_names
from megatron_rl.models.size import total_parameters
from megatron_rl.training.job import Job

SIZES = {"tiny": (4, 0.0), "llama3_1_8b": (16, 8030), "qwen3_8b": (16, 8191), "qwen3_30b_a3b": (32, 30532)}


@pytest.mark.parametrize("name", shipped_names())
def test_check_passes_every_shipped_config(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job, (world, millions) = Job(name), SIZES.get(name, (1, 134.5))
    assert f"ranks  {world} = " in check.check(job, world)
    assert total_parameters(job.architecture.shape) / 1e6 == pytest.approx(millions, abs=1)
    assert not any(tmp_path.iterdir())


def test_a_plan_for_1024_gpus():
    job = Job("qwen3_30b_a3b", ["global_batch_size=2048", "num_layers_per_virtual_pipeline_stage=8"])
    plan = check.plan(job, 1024)
    assert plan["ranks"] == "1024 = TP 2 x PP 2 x CP 1 x DP 256, with EP 8"
    assert "8 micro-batches" in plan["steps"]
    assert plan["pipeline bubble"].startswith("4%")
    with pytest.raises(InputError, match="a multiple of 16 ranks"):
        check.plan(job, 1000)


def held_bytes(model, options):
    engine = new_engine(model, lr=1e-3, make_vocab_size_divisible_by=1, **options)
    engine.forward_backward([{"tokens": [1, 2, 3]}], "cross_entropy")
    engine.optim_step()
    parameters = engine._policy.parameters()
    (part,) = engine._optimizer.parts
    state = [values for held in part.optimizer.state.values() for values in held.values() if values.ndim]
    state += [master for master in part.get_parameters() if options.get("bf16")]
    held = {"weights": parameters, "gradients": [p.main_grad for p in parameters], "optimizer": state}
    return {name: sum(tensor.nbytes for tensor in tensors) for name, tensors in held.items()}


@pytest.mark.parametrize(
    ("name", "options"),
    [("moe", {}), ("llama", {"bf16": True, "use_distributed_optimizer": True})],
    ids=["moe", "sharded-bf16"],
)
def test_the_memory_estimate_is_what_an_engine_holds(models, name, options):
    overrides = [f"hf_model={models[name]}", "seq_length=64", *(f"{key}={value}" for key, value in options.items())]
    estimate = check.memory(Job("base", overrides), 2, 1)
    held = on_ranks(2, held_bytes, models[name], options)[0]
    assert {part: estimate[part] for part in held} == pytest.approx(held, rel=0.02)
