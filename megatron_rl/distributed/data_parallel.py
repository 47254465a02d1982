"""The ranks that hold the rest of a batch, and the few numbers that they tell each other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

from megatron_rl.base.errors import InputError, require
from megatron_rl.distributed import ranks

T = TypeVar("T")


class _SharedError(InputError):
    """One that every peer is raising."""


@dataclass(frozen=True)
class _Failure:
    message: str


@dataclass(frozen=True)
class DataParallelGroup:
    """With no group, this rank holds the whole batch, and nothing is sent. Otherwise every method is collective."""

    group: dist.ProcessGroup | None = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def place(self) -> str:
        """What follows a sample's number in a message."""
        return "" if self.size == 1 else f" of data-parallel rank {self.rank}"

    def gather(self, value: T) -> list[T]:
        values = [value] if self.group is None else ranks.all_gather_object(value, self.group)
        for found in values:
            if isinstance(found, _Failure):
                raise _SharedError(found.message)
        return values

    def join(self, items: Sequence[T]) -> tuple[list[T], slice]:
        """All peers' items in the order of their ranks, and where this rank's lie among them."""
        parts = self.gather(list(items))
        start = sum(len(part) for part in parts[: self.rank])
        return [item for part in parts for item in part], slice(start, start + len(items))

    def any(self, flag: object) -> bool:
        return any(self.gather(bool(flag)))

    def sum(self, values: Tensor) -> Tensor:
        """In place. Unlike the other methods, it doesn't hear of a peer's failure."""
        if self.size > 1:
            dist.all_reduce(values, group=self.group)
        return values

    @contextmanager
    def all_ranks_raise(self) -> Iterator[None]:
        """If one peer meets bad input, it sends the error in place of its next `gather`, and all of them raise it."""
        try:
            yield
        except _SharedError:
            raise
        except InputError as error:
            if self.size == 1:
                raise
            self.gather(_Failure(str(error)))
        else:
            self.gather(None)


ALONE = DataParallelGroup()


def data_parallel_group_of(*, local: bool) -> DataParallelGroup:
    """With `local`, each data-parallel rank holds only its own samples."""
    if not local:
        return ALONE
    from megatron.core import parallel_state  # Late, so that the objectives load without Megatron.

    require(
        parallel_state.model_parallel_is_initialized(),
        "local: there are no data-parallel ranks yet. Build an Engine, or call initialize_model_parallel, first.",
    )
    return DataParallelGroup(parallel_state.get_data_parallel_group())
