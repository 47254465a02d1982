"""Makes sure that ranks which should hold the same samples do. If not, they would hang, or mix two gradients."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_rl.base.errors import InputError
from megatron_rl.distributed import ranks
from megatron_rl.distributed.data_parallel import ALONE, DataParallelGroup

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


@contextmanager
def check_same_on_all_ranks(peers: DataParallelGroup = ALONE) -> Iterator[dict[str, Tensor]]:
    """Yield a dict to fill with columns, which must then be the same on all ranks that hold the same samples.

    Bad input on one rank is raised on all. Every rank must enter it. One small all-gather, at its end.
    """
    columns: dict[str, Tensor] = {}
    message = None
    try:
        with peers.all_ranks_raise():
            yield columns
    except (InputError, OSError) as error:
        message = ranks.describe_failure(error)
    holder = None if peers.group is None else peers.rank
    digests = {name: _digest(values) for name, values in columns.items()}
    reports = ranks.all_gather_object((message, holder, digests))
    ranks.raise_first(message for message, _, _ in reports)

    remedy = "Pass the same whole global batch on every rank; the library divides it. Or pass local=True."
    if holder is not None:
        remedy = "With local=True, all TP, PP and CP ranks of one data-parallel rank must pass the same."
    firsts: dict[int | None, tuple[int, dict[str, _Digest]]] = {}
    for rank, (_, their_holder, other) in enumerate(reports):
        first_rank, first = firsts.setdefault(their_holder, (rank, other))
        for name in first | other:
            if not (name in first and name in other and first[name].matches(other[name])):
                raise InputError(
                    f"Ranks {first_rank} and {rank} were given different samples: they differ in {name}. {remedy}"
                )
