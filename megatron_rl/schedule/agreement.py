"""Makes sure that all ranks hold the same batch. If not, they would wait on each other, or mix two gradients."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.errors import require

T = TypeVar("T")

_ROUNDING = 1e-5  # Nodes with different processors may round the same calculation differently.


@dataclass(frozen=True)
class _Digest:
    """A few numbers that tell two tensors apart: exactly for whole numbers and zeros, to rounding for the rest."""

    checksum: int
    projection: float = 0.0
    norm: float = 0.0

    def matches(self, other: "_Digest") -> bool:
        # Not `<=`: an infinite column gives NaN, and is the optimizer's to skip.
        return self.checksum == other.checksum and not abs(self.projection - other.projection) > _ROUNDING * self.norm


def _digest(values: Tensor) -> _Digest:
    if not values.is_floating_point():
        return _Digest(zlib.crc32(values.contiguous().numpy().data))
    values = values.flatten()
    direction = torch.rand(len(values), generator=torch.Generator().manual_seed(0)) - 0.5
    projection = (values * direction).sum(dtype=torch.float64)
    return _Digest(zlib.crc32((values != 0).numpy().data), float(projection), float(values.norm()))


def agreed(work: Callable[[], T], columns: Callable[[T], Mapping[str, Tensor]]) -> T:
    """The result of `work`, once its `columns` are known to be the same on every rank. One small all-gather."""
    results = []

    def digests() -> dict[str, _Digest]:
        results.append(work())
        return {name: _digest(values) for name, values in columns(results[0]).items()}

    first, *others = ranks.on_every_rank(digests)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            require(
                name in first and name in other and first[name].matches(other[name]),
                f"Ranks 0 and {rank} were given different samples: they differ in {name}. Pass the same whole global "
                "batch on every rank; the library divides it.",
            )
    return results[0]
