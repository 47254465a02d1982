"""The global batch as columns.

Axis suffixes: B samples, T all their tokens one after another, N the loss tokens among those.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.samples import OPTIONAL_WEIGHTS, STORED_TOP_K, Sample

_STAND_INS = {"targets": "tokens", "old_logprobs": "sampling_logprobs", "sampling_logprobs": "old_logprobs"}


class TokenBatch:
    """What a model reads, and one column for each field, at the loss tokens alone.

    The input at position p of a sample predicts its entry p + 1. A column is read and checked when first asked for.
    """

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = list(samples)
        sizes_B = torch.tensor([sample.length for sample in samples], dtype=torch.long)
        self.starts_B = sizes_B.cumsum(0) - sizes_B
        # One more entry at the end, where index -1 finds padding.
        self.tokens_T = torch.cat([*(sample["tokens"] for sample in samples), torch.zeros(1, dtype=torch.long)])
        live_T = torch.cat([*(sample.live for sample in samples), torch.zeros(1, dtype=torch.bool)])
        self.loss_index_T = torch.where(live_T, live_T.cumsum(0) - 1, -1)
        self.counts = [int(sample.live.sum()) for sample in samples]
        self.sequence_N = torch.repeat_interleave(torch.tensor(self.counts, dtype=torch.long))
        self._columns: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def scored(self) -> list[Sample]:
        """The samples that have a loss token."""
        return [sample for sample, count in zip(self.samples, self.counts, strict=True) if count]

    @property
    def given(self) -> set[str]:
        """The fields that any sample has."""
        return {name for sample in self.samples for name in sample}

    def lacks(self, name: str) -> bool:
        return any(name not in sample for sample in self.scored)

    def lengths(self, *, whole: bool = False) -> list[int]:
        """How many inputs each sample has. Attention is causal, so those after its last loss change nothing."""
        if whole:
            return [sample.length - 1 for sample in self.samples]
        return [int(s.live.nonzero().max()) if count else 0 for s, count in zip(self.samples, self.counts, strict=True)]

    def inputs(self, lengths: Sequence[int]) -> list[np.ndarray]:
        return [sample["tokens"][:length].numpy() for sample, length in zip(self.samples, lengths, strict=True)]

    def column(self, name: str) -> Tensor:
        if name not in self._columns:
            self._columns[name] = _read_column(self.scored, name)
        return self._columns[name]

    def fill(self, name: str, values: Sequence[Tensor]) -> None:
        """Set a field on the samples that lack it."""
        pairs = zip(self.samples, values, strict=True)
        self.samples = [sample if name in sample else sample.updated(**{name: value}) for sample, value in pairs]
        self._columns.pop(name, None)

    def spread(self, values_N: Tensor) -> list[Tensor]:
        """For each sample one entry a token, with zeros where there is no loss."""
        return [sample.spread(part) for sample, part in zip(self.samples, values_N.split(self.counts), strict=True)]

    def keeping(self, kept_N: Tensor) -> "TokenBatch":
        """The batch in which the other loss tokens are masked."""
        return TokenBatch([s.keeping(kept) for s, kept in zip(self.samples, self.spread(kept_N), strict=True)])

    def as_teacher_reads(self) -> "TokenBatch":
        """The same loss tokens in the same order, behind the teacher's own prompts."""
        if "teacher_prompt_tokens" not in self.given:
            return self
        return TokenBatch([sample.as_teacher_reads() for sample in self.samples])


def _read_column(samples: Sequence[Sample], name: str) -> Tensor:
    parts: list[Tensor | None] = []
    for sample in samples:
        source = name if name in sample else _STAND_INS.get(name, name)
        parts.append(sample.at_loss_tokens(source) if source in sample and not sample.ignores(name) else None)
    shapes = {part.shape[1:]: sample for part, sample in zip(parts, samples, strict=True) if part is not None}
    if len(shapes) > 1:
        places = " and ".join(f"{tuple(shape)} in {sample.where}" for shape, sample in list(shapes.items())[:2])
        raise InputError(f"The entries of {name} have shape {places}. Give them one shape.")
    shape = next(iter(shapes), (1,) if name in STORED_TOP_K else ())
    dtype = torch.long if name in ("targets", "teacher_topk_ids") else torch.float32
    filler = 1 if name in OPTIONAL_WEIGHTS else 0
    filled = [
        torch.full((int(sample.live.sum()), *shape), filler, dtype=dtype) if part is None else part.to(dtype)
        for part, sample in zip(parts, samples, strict=True)
    ]
    return torch.cat([torch.empty(0, *shape, dtype=dtype), *filled])
