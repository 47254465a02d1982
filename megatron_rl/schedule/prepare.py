"""What is settled over the whole global batch before any forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_rl.errors import require
from megatron_rl.objectives.advantages import compute_advantages
from megatron_rl.objectives.objective import LossTokens, Objective
from megatron_rl.samples import Sample
from megatron_rl.schedule.batch import loss_tokens, objective_fields


def lacks(batch: Sequence[Sample], name: str) -> bool:
    return any(name not in sample and sample.live.any() for sample in batch)


def prepare(
    batch: list[Sample], objective: Objective, *, live_teacher: bool, on_policy: bool
) -> tuple[list[Sample], LossTokens]:
    """Advantages, the rollout correction and the denominators. Missing inputs are named before any forward pass."""
    needs, metrics = objective._needs(live_teacher=live_teacher), dict[str, float]()
    require(
        not (objective._compares_with_old and lacks(batch, "old_logprobs")),
        "rollout_correction: it compares the sampler's log-probs with 'old_logprobs', which a sample lacks. Fill "
        "them in from hooks.logprobs(samples), or set bypass_mode.",
    )
    if "advantages" in needs and batch and not any("advantages" in sample for sample in batch):
        batch, metrics = compute_advantages(batch, objective._advantage)
    needs = {name: user for name, user in needs.items() if not (on_policy and name == "old_logprobs")}
    tokens = loss_tokens(batch, objective_fields(batch, objective, needs))
    tokens.metrics = metrics
    prepared = objective._prepare(tokens)
    if prepared.kept_N is not None and not prepared.kept_N.all():
        kept = prepared.kept_N.split([int(sample.live.sum()) for sample in batch])
        batch = [_without(sample, sample.spread(part)) for sample, part in zip(batch, kept, strict=True)]
    return batch, prepared


def _without(sample: Sample, kept: Tensor) -> Sample:
    """Rejected tokens leave the mask, but the teacher must still read them."""
    fields = {"loss_mask": sample["loss_mask"] * kept}
    if "teacher_prompt_tokens" in sample and kept.any():
        skipped = sample["tokens"][sample.live.nonzero().min() : kept.nonzero().min()]
        fields["teacher_prompt_tokens"] = torch.cat([sample["teacher_prompt_tokens"], skipped])
    return sample.updated(**fields)


def without_gradient(objective: Objective, tokens: LossTokens) -> set[int]:
    moving_N = torch.zeros_like(tokens.sequence_N, dtype=torch.bool)
    for loss in objective.losses.values():
        if loss is objective._distill:
            moving_N |= tokens.fields["distill_mask"]
        elif loss.scales_with_advantage:
            moving_N |= tokens.fields["advantages"] != 0
        elif loss.weight:
            return set()
    return set(range(tokens.sequences)) - set(tokens.sequence_N[moving_N].unique().tolist())
