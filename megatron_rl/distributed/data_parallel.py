"""The data-parallel ranks that hold the rest of a batch, and the few numbers that they tell each other."""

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
    """An error that every rank of the group is raising."""


@dataclass(frozen=True)
class _Failure:
    message: str


@dataclass(frozen=True)
class DataParallelGroup:
    """The ranks that each hold a part of the global batch, called peers. All of them must call each method.

    With no `group`, this rank holds the whole batch, and nothing is sent.
    """

    group: dist.ProcessGroup | None = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def place(self) -> str:
        """The words that follow a sample's number in a message, to say which rank holds it."""
        return "" if self.size == 1 else f" of data-parallel rank {self.rank}"

    def gather(self, value: T) -> list[T]:
        """Return every peer's value, in the order of their ranks."""
        values = [value] if self.group is None else ranks.all_gather_object(value, self.group)
        for found in values:
            if isinstance(found, _Failure):
                raise _SharedError(found.message)
        return values

    def join(self, items: Sequence[T]) -> tuple[list[T], slice]:
        """Return all peers' items in the order of their ranks, and the slice where this rank's lie."""
        parts = self.gather(list(items))
        start = sum(len(part) for part in parts[: self.rank])
        return [item for part in parts for item in part], slice(start, start + len(items))

    def any(self, flag: object) -> bool:
        """Say whether the flag is true on any peer."""
        return any(self.gather(bool(flag)))

    def sum(self, values: Tensor) -> Tensor:
        """Sum a tensor over the peers, in place. Unlike the other methods, it doesn't hear of a peer's failure."""
        if self.size > 1:
            dist.all_reduce(values, group=self.group)
        return values

    @contextmanager
    def all_ranks_raise(self) -> Iterator[None]:
        """Raise one peer's `InputError` on all of them. That peer sends the error in place of its next `gather`."""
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
    """Return the ranks that hold the batch together: the data-parallel ones with `local`, else this one alone."""
    if not local:
        return ALONE
    from megatron.core import parallel_state  # Late, so that the objectives load without Megatron.

    require(
        parallel_state.model_parallel_is_initialized(),
        "local: there are no data-parallel ranks yet. Build an Engine, or call initialize_model_parallel, first.",
    )
    return DataParallelGroup(parallel_state.get_data_parallel_group())
