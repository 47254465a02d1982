"""`megatron-rl check`: the plan of a run, from arithmetic alone."""

import math
from pathlib import Path
from typing import Any

import torch

from megatron_rl.base.errors import MissingHereError, brief
from megatron_rl.commands.prefix_savings import expected_saving
from megatron_rl.config.files import SHIPPED
from megatron_rl.data.datasets import Dataset
from megatron_rl.models import parallelism
from megatron_rl.models.extra_arguments import SPEED
from megatron_rl.models.size import total_parameters
from megatron_rl.text.tokenizer import declared_stop_ids
from megatron_rl.training.job import Job
from megatron_rl.training.memory.estimate import GIB
from megatron_rl.training.memory.report import memory_lines, verdict
from megatron_rl.training.memory.workload import workload_of
from megatron_rl.training.reporting.terminal import say
from megatron_rl.training.run_folder import RunFolder


def plan(job: Job, world: int) -> dict[str, str]:
    c, rl = job.config, job.rl
    pp, dp = c.pipeline_model_parallel_size, parallelism.data_parallel_size(c, world)
    virtual, budget = parallelism.virtual_stages(c, job.architecture.shape), rl.max_tokens_per_micro_batch
    has_pairs = rl.samples is not None and rl.objective.total().couples
    micro_batches = math.ceil(
        c.global_batch_size
        * (2 if has_pairs else 1)
        / dp
        / (max(1, budget // job.seq_length) if budget else c.micro_batch_size)
    )
    micro_batches = math.ceil(micro_batches / pp) * pp if virtual else micro_batches
    lines = {
        "model": f"{job.architecture.kind}, {total_parameters(job.architecture.shape):,} parameters, "
        f"{str(c.dtype).removeprefix('torch.')}, from {c.load or c.hf_model or 'random weights'}",
        "objective": f"{' + '.join(rl.objective.losses)}, {rl.aggregation}",
        "ranks": f"{world} = TP {c.tensor_model_parallel_size} x PP {pp} x CP {c.context_parallel_size} x DP {dp}"
        + (f", with EP {c.expert_model_parallel_size}" if c.expert_model_parallel_size > 1 else ""),
        "steps": f"{c.train_iters} of {c.global_batch_size} {'pairs' if has_pairs else 'samples'}, "
        f"in up to {micro_batches} micro-batches a rank",
        "pipeline bubble": f"{(pp - 1) / ((virtual or 1) * micro_batches + pp - 1):.0%} of a step's training pass",
    }
    if rl.prompts is not None:
        lines["rollouts"] = (
            f"{c.prompts_per_rollout} prompts x {rl.group_size} samples for {c.updates_per_rollout} update(s)"
        )
        lines["rollouts"] += f", sampler {job.sampler[0]}"
        if weights := getattr(job.sampler[1], "weights", None):
            lines["rollouts"] += f", weights by {weights}"
        if rl.max_staleness:
            lines["rollouts"] += f", up to {rl.max_staleness} ahead of training"
    lines |= _settings(job) | _companions(job)
    if speed := [name for name in job.loaded.unused if name in SPEED]:
        lines["speed flags"] = f"{', '.join(speed)}: these apply only where Transformer Engine is in use"
    if unused := [name for name in job.loaded.unused if name not in SPEED]:
        lines["unused arguments"] = ", ".join(unused)
    return lines


def _settings(job: Job) -> dict[str, str]:
    """Describe the settings that a config most easily inherits without meaning to."""
    c, rl = job.config, job.rl
    rate = f"{c.lr:g}, "
    if c.warmup_iters:
        rate += f"warm-up over {c.warmup_iters:g} steps, then "
    rate += c.lr_decay_style
    if c.lr_decay_style != "constant":
        rate += f" decay to {c.min_lr:g} at step {c.decay_iters}"
    if c.train_iters and c.warmup_iters >= c.train_iters:
        rate += "\nthe run ends within its warm-up. To reach lr, add: lr_warmup_iters=0 lr_warmup_fraction=null"
    lines = {
        "system prompt": brief(rl.system_prompt, 200) if rl.system_prompt else "none",
        "lengths": f"up to {job.seq_length} tokens a sample",
        "learning rate": rate,
    }
    if rl.prompts is not None or rl.eval_prompts is not None:
        lines["lengths"] += f", of which up to {rl.max_new_tokens} are new"
        lines["rewards"] = " + ".join(reward.name for reward in rl.reward_functions) or "none"
    if rl.eval_prompts is not None and rl.prompts is None:
        lines["evaluation"] = f"sampler {job.sampler[0]}"
    return lines


def _companions(job: Job) -> dict[str, str]:
    rl, shape = job.rl, job.architecture.shape
    lines = {}
    if job.lora:
        lora = job.lora
        lines["adapters"] = f"{lora.parameters:,} parameters of rank {lora.rank}, on {len(lora.modules):,} layers"
    if job.teacher_architectures:
        lines["teachers"] = "\n".join(
            f"{name or 'for every sample'}: {teacher.kind}, {total_parameters(teacher.shape):,} parameters"
            for name, teacher in job.teacher_architectures.items()
        )
    if rl.critic:
        base = "a model of its own" if rl.critic.kind == "model" else "the policy"
        lines["critic"] = f"a value head on {base}, trained alone for the first {rl.critic.warmup_steps} steps"
    if rl.router_replay:
        per_token = 2 * shape.num_layers * (shape.moe_router_topk or 1)
        lines["router replay"] = f"the routes take {per_token:,} bytes of host memory a token"
    return lines


def data_lines(job: Job) -> dict[str, str]:
    lines = {key.replace("_", " "): _summary(key, data) for key, data in job.data.items()}
    if job.rl.samples is not None and job.rl.shuffles:
        lines["order"] = "the samples are shuffled each epoch, with each group together"
    warnings = [
        f"{count:,} of the {key.replace('_', ' ')}, first {where}: {note.value}."
        for key, data in job.data.items()
        for note, (count, where) in sorted(data.index.findings.notes.items(), key=lambda item: item[0].name)
    ]
    if job.data.keys() & {"prompts", "eval_prompts"}:
        declared = declared_stop_ids(job.config, job.architecture.end_ids, job.encoder.tokenizer)
        if added := [token for token in job.encoder.template.stop_ids if token not in declared]:
            ending = job.encoder.tokenizer.decode(added)
            warnings.append(f"sampling also stops at the chat template's {ending}, which the model's folder omits.")
    return lines | ({"warnings": "\n".join(warnings)} if warnings else {})


def _summary(key: str, data: Dataset[Any]) -> str:
    sets = data.index.files.sets
    total = sum(one.source.weight for one in sets)
    lines = []
    for one in sets:
        line = f"{len(data.sets[one.name]):,} from {one.source}"
        if len(one.tables) > 1:
            line += f" ({len(one.tables):,} files)"
        if len(sets) > 1 and not key.startswith("eval"):
            line += f", {one.source.weight / total:.1%} of the draws"
        lines.append(line if one.name is None else f"{one.name}: {line}")
    return "\n".join(lines) + (f"; {data.skipped:,} more skipped as too long for seq_length" if data.skipped else "")


def show(lines: dict[str, str]) -> str:
    return "\n".join(f"{name:>17}  " + text.replace("\n", "\n" + " " * 19) for name, text in lines.items())


def check(job: Job, world: int, gpu_memory: float | None = None) -> int:
    """Print the plan, and whether it fits GPUs of `gpu_memory` GiB, by default this machine's. Return the exit code.

    A plan may be made far from the cluster, so what only the cluster has is noted, not refused.
    """
    lines, notes = plan(job, world), []
    try:
        job.check_machine()
    except MissingHereError as error:
        notes.append(str(error))
    try:
        _find_data(job)
    except MissingHereError as error:
        notes.append(str(error))
        has_data = False
    else:
        has_data = True
        lines |= data_lines(job)
        lines["shared prefixes"] = expected_saving(job)
        step = RunFolder(job).check()
        lines["run folder"] = job.config.save + (f", resuming from step {step}" if step else "")
    if gpu_memory is None and torch.cuda.is_available():
        gpu_memory = torch.cuda.get_device_properties(0).total_memory / GIB
    work = workload_of(job, world, on_gpu=gpu_memory is not None, has_data=has_data)
    if work.config.dtype != job.config.dtype:
        lines["model"] += "; bfloat16 on the GPUs"
    say(show(lines | memory_lines(work)) + "".join(f"\nNot checked here: {note}" for note in notes))
    if gpu_memory is None:
        return 0
    fits, text = verdict(work, gpu_memory * GIB)
    say(f"\n{text}")
    return 0 if fits else 2


def _find_data(job: Job) -> None:
    """A shipped config's data file is one that the user has yet to supply."""
    key = job.rl.training_key
    source, origin = str(getattr(job.rl, key)), job.loaded.origins.of(f"rl.{key}") or ""
    if Path(origin).resolve().is_relative_to(SHIPPED) and ":" not in source and not Path(source).exists():
        raise MissingHereError(f"rl.{key}: {source} is not there yet.")
    if job.rl.prompts is not None:
        _ = job.encoder  # Prompts can't be read without the tokenizer.
