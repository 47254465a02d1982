"""The global batch as flat tensors: every token, and the loss tokens with their fields."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.errors import InputError, nearest, require
from megatron_rl.objectives.distill import STORED_TOP_K
from megatron_rl.objectives.objective import BEHAVIOUR, LossTokens, Objective
from megatron_rl.samples import Sample, as_samples, check_ids

_OPTIONAL_WEIGHTS = ("rollout_is_weights", "distill_mask")


def agreed_samples(data: Iterable[Any], vocab_size: int | None) -> list[Sample]:
    """Validate the batch, and make sure that all ranks hold the same one: if not, they would wait on each other."""
    checksum = -1
    try:
        samples = as_samples(data)
        running = 0
        for sample in samples:
            check_ids(sample, vocab_size or 2**31)
            running = zlib.crc32(sample["tokens"].numpy().tobytes() + sample.live.numpy().tobytes(), running)
        checksum = running
    finally:
        extremes = torch.tensor([checksum, -checksum], device=ranks.device())
        dist.all_reduce(extremes, op=dist.ReduceOp.MAX)
    require(
        extremes.sum() == 0,
        "The ranks were given different samples. Pass the whole global batch on every rank; the library divides it.",
    )
    return samples


class Sequences:
    """What a model reads. The input at position p of a sample predicts its entry p + 1."""

    def __init__(self, samples: Sequence[Sample], *, whole: bool = False) -> None:
        tokens, live = [sample["tokens"] for sample in samples], [sample.live for sample in samples]
        # Attention is causal, so tokens after the last loss token can change nothing, and are left out.
        self.lengths = [len(mask) - 1 if whole else int(mask.nonzero().max()) if mask.any() else 0 for mask in live]
        sizes = torch.tensor([len(ids) for ids in tokens], dtype=torch.long)
        self.starts = sizes.cumsum(0) - sizes
        # One more entry at the end, where index -1 finds padding.
        self.tokens = torch.cat([*tokens, torch.zeros(1, dtype=torch.long)])
        is_live = torch.cat([*live, torch.zeros(1, dtype=torch.bool)])
        self.loss_index = torch.where(is_live, is_live.cumsum(0) - 1, -1)


def check_needs(sample: Sample, needs: dict[str, str]) -> None:
    if not sample.live.any():
        return
    for name, user in needs.items():
        if name in sample or (name == "old_logprobs" and "sampling_logprobs" in sample):
            continue
        if name in ("teacher_logprobs", *STORED_TOP_K) and sample.get("distill_mask") == 0:
            continue
        wanted = "'sampling_logprobs' or 'old_logprobs'" if name == "old_logprobs" else f"'{name}'"
        hint = f" It has '{match}'." if (match := nearest(name, sample, cutoff=0.8)) else ""
        raise InputError(f"{sample.where}: no {wanted}, which {user} needs.{hint} Add the field, or change the losses.")


def loss_tokens(samples: Sequence[Sample], names: Iterable[str] = ()) -> LossTokens:
    counts_B = torch.tensor([int(sample.live.sum()) for sample in samples], dtype=torch.long)
    scored = [sample for sample, count in zip(samples, counts_B.tolist(), strict=True) if count]
    fields = {name: _column(scored, name) for name in sorted({"targets", "loss_mask", *names})}
    return LossTokens(fields, torch.repeat_interleave(counts_B), len(samples))


def objective_fields(samples: Sequence[Sample], objective: Objective, needs: dict[str, str]) -> set[str]:
    """What to load: the fields that are needed, and those that count wherever they are given."""
    for sample in samples:
        check_needs(sample, needs)
    scored = [sample for sample in samples if sample.live.any()]
    names = set(needs) | {name for name in _OPTIONAL_WEIGHTS if any(name in sample for sample in scored)}
    wants_ratio = "advantages" in needs or not names.isdisjoint(BEHAVIOUR)
    if wants_ratio and all(not sample.keys().isdisjoint(BEHAVIOUR) for sample in scored):
        names |= set(BEHAVIOUR)
    return names if objective._distill else names - {"distill_mask"}


def _column(samples: Sequence[Sample], name: str) -> Tensor:
    stand_ins = {"targets": "tokens", "old_logprobs": "sampling_logprobs", "sampling_logprobs": "old_logprobs"}
    parts: list[Tensor | None] = []
    for sample in samples:
        source = name if name in sample else stand_ins.get(name, name)
        parts.append(sample.at_loss_tokens(source) if source in sample and not sample._ignores(name) else None)
    shapes = {part.shape[1:]: sample for part, sample in zip(parts, samples, strict=True) if part is not None}
    if len(shapes) > 1:
        places = " and ".join(f"{tuple(shape)} in {sample.where}" for shape, sample in list(shapes.items())[:2])
        raise InputError(f"The entries of {name} have shape {places}. Give them one shape.")
    shape = next(iter(shapes), (1,) if name in STORED_TOP_K else ())
    dtype = torch.long if name in ("targets", "teacher_topk_ids") else torch.float32
    filler = int(name in _OPTIONAL_WEIGHTS)
    filled = [
        torch.full((int(sample.live.sum()), *shape), filler, dtype=dtype) if part is None else part.to(dtype)
        for part, sample in zip(parts, samples, strict=True)
    ]
    return torch.cat([torch.empty(0, *shape, dtype=dtype), *filled])
