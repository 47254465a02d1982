"""The global batch, or this rank's part of it, as columns.

Axis suffixes: B samples, T all their tokens one after another, N the loss tokens among those.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from megatron_rl.base.errors import InputError
from megatron_rl.distributed.data_parallel import ALONE, DataParallelGroup
from megatron_rl.types.kept import KeptIds
from megatron_rl.types.samples import IDS, OPTIONAL_WEIGHTS, OVERRIDES, TOP_K, Sample

_Shapes = dict[tuple[int, ...], str]  # of a field's entries, each with a sample that has it
_STAND_INS = {"targets": "tokens", "old_logprobs": "sampling_logprobs", "sampling_logprobs": "old_logprobs"}


class TokenBatch:
    """A batch of samples as the ids that a model reads, and one column for each field at the loss tokens.

    The input at position p of a sample predicts its entry p + 1. A column is read and checked when first asked for.
    `peers` hold the rest of the global batch, if this is not all of it.
    """

    def __init__(self, samples: Sequence[Sample], peers: DataParallelGroup = ALONE) -> None:
        self.samples = list(samples)
        self.peers = peers
        self.template = self.samples[:1]  # It shows an empty micro-batch the fields' shapes.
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

    @cached_property
    def kept(self) -> KeptIds | None:
        """The ids that each loss token was drawn from, or None if no sample here has `kept_ids`."""
        if not any("kept_ids" in sample for sample in self.samples):
            return None
        return KeptIds.join([sample.kept.take(sample.live.nonzero()[:, 0]) for sample in self.samples])

    def given(self) -> set[str]:
        """Return the fields that any sample of the global batch has. All peers must call it."""
        return set().union(*self.peers.gather({name for sample in self.samples for name in sample}))

    def kinds(self) -> set[frozenset[str]]:
        """Return the distinct sets of fields among the global batch's scored samples. All peers must call it."""
        return set().union(*self.peers.gather({frozenset(sample) for sample in self.scored}))

    def borrow_template(self) -> None:
        """Give a rank without samples one of another's, from which it learns fields' shapes. All peers must call it."""
        sizes = self.peers.gather(len(self))
        if any(sizes) and not all(sizes):
            lends = self.peers.rank == sizes.index(max(sizes))
            self.template, _ = self.peers.join(self.template if lends else [])

    def lengths(self, *, whole: bool = False) -> list[int]:
        """Count each sample's inputs. Attention is causal, so tokens after its last loss token are left out."""
        if whole:
            return [sample.length - 1 for sample in self.samples]
        return [int(s.live.nonzero().max()) if count else 0 for s, count in zip(self.samples, self.counts, strict=True)]

    def inputs(self, lengths: Sequence[int]) -> list[np.ndarray]:
        return [sample["tokens"][:length].numpy() for sample, length in zip(self.samples, lengths, strict=True)]

    def column(self, name: str) -> Tensor:
        if name not in self._columns:
            parts = _read_parts(self.scored, name)
            self._columns[name] = _join_parts(self.scored, name, parts, _shapes(self.scored, parts))
        return self._columns[name]

    def columns(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Load fields as columns, with entries of one shape even on a peer that lacks them. All peers must call it."""
        scored = self.scored
        columns = {}
        parts = {name: _read_parts(scored, name) for name in names}
        shapes = self.peers.gather({name: _shapes(scored, parts[name]) for name in names})
        for name in names:
            found = {shape: where for own in shapes for shape, where in own[name].items()}
            columns[name] = _join_parts(scored, name, parts.pop(name), found)
        return columns

    def fill(self, name: str, values: Sequence[Tensor]) -> None:
        """Set a field on the samples that lack it."""
        pairs = zip(self.samples, values, strict=True)
        self.samples = [sample if name in sample else sample.updated(**{name: value}) for sample, value in pairs]
        self._columns.pop(name, None)

    def spread(self, values_N: Tensor) -> list[Tensor]:
        """Turn one value a loss token into a tensor for each sample, with zeros where there is no loss."""
        return [sample.spread(part) for sample, part in zip(self.samples, values_N.split(self.counts), strict=True)]

    def keeping(self, kept_N: Tensor) -> "TokenBatch":
        """Return the batch with only these loss tokens left in its masks."""
        pairs = zip(self.samples, self.spread(kept_N), strict=True)
        return self.with_samples([sample.keeping(kept) for sample, kept in pairs])

    def with_samples(self, samples: Sequence[Sample]) -> "TokenBatch":
        batch = TokenBatch(samples, self.peers)
        batch.template = batch.template or self.template
        return batch

    def as_teacher_reads(self) -> "TokenBatch":
        """Return the batch with the same loss tokens in the same order, behind the teacher's own prompts."""
        if not any("teacher_prompt_tokens" in sample for sample in self.samples):
            return self
        return self.with_samples([sample.as_teacher_reads() for sample in self.samples])


def _read_parts(samples: Sequence[Sample], name: str) -> list[Tensor | None]:
    parts: list[Tensor | None] = []
    for sample in samples:
        source = name if name in sample else _STAND_INS.get(name, name)
        parts.append(sample.at_loss_tokens(source) if source in sample and not sample.ignores(name) else None)
    return parts


def _shapes(samples: Sequence[Sample], parts: Sequence[Tensor | None]) -> _Shapes:
    return {tuple(part.shape[1:]): s.where for part, s in zip(parts, samples, strict=True) if part is not None}


def _join_parts(samples: Sequence[Sample], name: str, parts: Sequence[Tensor | None], shapes: _Shapes) -> Tensor:
    if len(shapes) > 1:
        places = " and ".join(f"{shape} in {where}" for shape, where in list(shapes.items())[:2])
        raise InputError(f"The entries of {name} have shape {places}. Give them one shape.")
    shape = next(iter(shapes), (1,) if name in TOP_K else ())
    dtype = torch.long if name in IDS else torch.float32
    filler = torch.nan if name in OVERRIDES else int(name in OPTIONAL_WEIGHTS)
    filled = [
        torch.full((int(sample.live.sum()), *shape), filler, dtype=dtype) if part is None else part.to(dtype)
        for part, sample in zip(parts, samples, strict=True)
    ]
    return torch.cat([torch.empty(0, *shape, dtype=dtype), *filled])
