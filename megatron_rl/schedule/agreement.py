"""Makes sure that ranks which should hold the same samples do. If not, they would hang, or mix two gradients."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.errors import InputError
from megatron_rl.peers import ALONE, Peers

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


def agreed(work: Callable[[], T], columns: Callable[[T], Mapping[str, Tensor]], peers: Peers = ALONE) -> T:
    """The result of `work`, once its `columns` are known to be the same on all ranks that hold the same samples.

    One small all-gather. `work` may gather from its `peers`.
    """
    results = []
    holder = None if peers.group is None else peers.rank

    def digests() -> tuple[int | None, dict[str, _Digest]]:
        with peers.together():
            results.append(work())
        return holder, {name: _digest(values) for name, values in columns(results[0]).items()}

    remedy = "Pass the same whole global batch on every rank; the library divides it. Or pass local=True."
    if holder is not None:
        remedy = "With local=True, all TP, PP and CP ranks of one data-parallel rank must pass the same."
    firsts: dict[int | None, tuple[int, dict[str, _Digest]]] = {}
    for rank, (their_holder, other) in enumerate(ranks.on_every_rank(digests)):
        first_rank, first = firsts.setdefault(their_holder, (rank, other))
        for name in first | other:
            if not (name in first and name in other and first[name].matches(other[name])):
                raise InputError(
                    f"Ranks {first_rank} and {rank} were given different samples: they differ in {name}. {remedy}"
                )
    return results[0]
