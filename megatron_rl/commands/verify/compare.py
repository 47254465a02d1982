"""`megatron-rl verify`: the user's layout and objective on a small model, against one unsharded process."""

import dataclasses
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from megatron_rl.commands.verify.models import InTransformers, OnOneRank, Reference, arguments_of, small_shape
from megatron_rl.commands.verify.reference import Unsharded
from megatron_rl.distributed import ranks
from megatron_rl.engine import Engine
from megatron_rl.learner.lora.plan import LoraOptions, LoraPlan, plan_lora
from megatron_rl.models import parallelism
from megatron_rl.models.arguments import ArchitectureArguments, Arguments
from megatron_rl.models.extra_arguments import SPEED
from megatron_rl.models.families import FAMILIES
from megatron_rl.models.families.family import Shape
from megatron_rl.models.spec import ModelSpec, Twin
from megatron_rl.training.job import Job
from megatron_rl.training.reporting.terminal import say

_REPLACED = {option.name for option in dataclasses.fields(ArchitectureArguments)} | {
    "hf_model", "load", "teacher", "teachers", "tokenizer_type", "tokenizer_model",
    "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "pipeline_model_parallel_layout",
    "num_virtual_stages_per_pipeline_rank", "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split", "vocab_file",
}  # fmt: skip
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def verify(config: str | Path, *overrides: str) -> dict[str, float]:
    """Each parameter's relative gradient error. Raises AssertionError on a mismatch. Call it on every rank."""
    errors, tolerance = _judge(Job(str(config), overrides))
    if wrong := [name for name, error in errors.items() if not error <= tolerance]:
        raise AssertionError(f"{len(wrong)} of {len(errors)} differ by more than {tolerance:g}, first {wrong[0]}.")
    return errors


def verify_command(job: Job) -> int:
    errors, tolerance = _judge(job)
    for name, error in errors.items():
        say(f"{error:9.1e}  {'ok' if error <= tolerance else 'MISMATCH':8}  {name}")
    wrong = sum(not error <= tolerance for error in errors.values())
    say(f"{wrong} of {len(errors)} differ by more than {tolerance:g}." if wrong else f"All agree within {tolerance:g}.")
    return int(wrong > 0)


def _judge(job: Job) -> tuple[dict[str, float], float]:
    # Transformer Engine's fused attention needs half precision. Otherwise float32 gives the sharper test.
    return compare(job, job.config.dtype if parallelism.uses_transformer_engine(job.config) else torch.float32)


def compare(job: Job, dtype: torch.dtype) -> tuple[dict[str, float], float]:
    """The errors of the loss and of each gradient, and the most that `dtype` explains."""
    c = job.config
    ranks.join_world(c.distributed_timeout_minutes)
    layers = max(
        2, c.pipeline_model_parallel_size * (2 if parallelism.virtual_stages(c, job.architecture.shape) else 1)
    )
    shape = small_shape(c, job.architecture.shape, layers=layers, dtype=dtype)
    count = 2 * parallelism.data_parallel_size(c, dist.get_world_size()) + (
        6 if job.rl.objective.total().couples else 5
    )
    with tempfile.TemporaryDirectory() as folder:  # Each rank writes its own, equal, copy.
        models, described = _small_models(job, shape, Path(folder), dtype)
        batch = models.uneven_batch(count)
        samples = models.samples(batch)
        wanted_loss, wanted = models.loss_and_gradients(batch)
        if isinstance(models.policy, OnOneRank):
            models.policy.close()
        options = _engine_options(job, dtype)
        options.update(described)
        engine = Engine(**options)
    whole = models.policy.weights if isinstance(models.policy, OnOneRank) else {}
    if whole:
        engine.set_weights(whole)
    if job.rl.critic:
        own = whole if job.rl.critic.kind == "model" else {}
        engine.set_weights({f"critic.{name}": one for name, one in (own | {"value_head": models.value_head}).items()})
    loss, found = engine.forward_backward(samples, job.rl.objective)["loss"], engine.gradients()
    errors = {"loss": abs(loss - wanted_loss) / max(abs(wanted_loss), 1.0)}
    floor = max(float(gradient.norm()) for gradient in wanted.values()) / 100 or 1.0
    for name in found | wanted:
        if name in found and name in wanted:
            errors[name] = float((found[name] - wanted[name]).norm()) / max(float(wanted[name].norm()), floor)
        else:
            errors[name] = math.inf  # Only one of the two models trains it.
    return errors, _TOLERANCE[dtype]


def _small_models(job: Job, shape: Shape, folder: Path, dtype: torch.dtype) -> tuple[Unsharded, dict[str, object]]:
    """Also the Engine's keywords for the same models."""
    c, rl, twin = job.config, job.rl, job.architecture.twin
    policy: Reference
    critic: Reference
    described: dict[str, object]
    if twin and not (c.has_own_spec or rl.model_provider):
        critic = policy = InTransformers(twin, shape, folder / "policy", dtype=dtype, seed=0)
        described = {"hf_model": folder / "policy"}
        if job.lora:
            policy.adapt(_small_adapters(job.lora, c, policy), folder / "adapter", dtype)
            described["lora"] = {"adapter": str(folder / "adapter")}
        if rl.critic and rl.critic.kind == "model":  # It starts as the base, without adapters.
            critic = InTransformers(twin, shape, folder / "critic", dtype=dtype, seed=0)
    else:
        critic = policy = OnOneRank(c, shape, c.engine_options.get("model_provider"), dtype=dtype)
        described = arguments_of(shape)

    teachers, folders = {}, {}
    architectures = job.teacher_architectures or ({None: job.architecture} if rl.teacher else {})
    for seed, (name, architecture) in enumerate(architectures.items(), 1):
        folders[name] = {"hf_model": str(folder / f"teacher-{seed}")}
        teachers[name] = _small_teacher(c, architecture, folder / f"teacher-{seed}", shape.num_layers, dtype, seed)
    described |= {"teachers": folders} if rl.teachers else {"teacher": folders.get(None)}
    return Unsharded(job, policy, teachers, critic if rl.critic else None), described


def _small_adapters(plan: LoraPlan, a: Arguments, student: InTransformers) -> LoraPlan:
    """On the same kinds of module."""
    options = LoraOptions(rank=4, targets=sorted({name.rpartition(".")[2] for name in plan.modules}))
    small, _ = plan_lora(options, a, ModelSpec(student.shape, student.twin))
    assert small is not None
    return small


def _small_teacher(
    a: Arguments, architecture: ModelSpec, folder: Path, layers: int, dtype: torch.dtype, seed: int
) -> Reference:
    """A frozen one, whatever the kind. For a student with no twin, a moving teacher becomes a Llama."""
    if architecture.twin is None:
        family = FAMILIES["llama"]
        twin = Twin(family, transformers.LlamaConfig())
        architecture = ModelSpec(family.shape(twin.config), twin)
    shape = small_shape(a, architecture.shape, layers=layers, dtype=dtype)
    return InTransformers(architecture.require_hf_config("verify"), shape, folder, dtype=dtype, seed=seed)


def _engine_options(job: Job, dtype: torch.dtype) -> dict[str, Any]:
    c = job.config
    return {name: value for name, value in c.engine_options.items() if name not in _REPLACED} | {
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "loss_scale": 256 if dtype == torch.float16 else None,
        "num_layers_per_virtual_pipeline_stage": parallelism.virtual_stages(c, job.architecture.shape) and 1,
        "recompute_num_layers": c.recompute_num_layers and 1,
        "make_vocab_size_divisible_by": 8,
        # fp8's rounding would pass for a mismatch.
        "transformer_config": {
            key: value for key, value in c.transformer_config.items() if key in SPEED and key != "fp8"
        },
        "max_tokens_per_micro_batch": job.rl.max_tokens_per_micro_batch and 64,
    }
