"""Checks every row once, before training, and keeps a few bytes of each.

Ranks that are already running take a share of the rows each. Otherwise the machine's cores do, before the ranks start.
"""

import hashlib
import math
import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, islice
from typing import TypeVar

import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.data.formats import Format, located
from megatron_rl.data.sources import OpenSet, Sources, open_sets
from megatron_rl.data.tables import Row, Table
from megatron_rl.data.workers import in_shares
from megatron_rl.distributed import ranks
from megatron_rl.text.cells import is_blank
from megatron_rl.text.notes import Note

T = TypeVar("T")
NO_GROUP = -1

_BATCH_ROWS = 256
_BATCH_CHARS = 2**18
_ROWS_PER_CORE = 2048  # Fewer aren't worth a process.
_MAX_CORES = 16


class Files:
    """The files of all sets, as one run of numbered rows."""

    def __init__(self, sets: list[OpenSet]) -> None:
        self.sets = sets
        self._tables = [(one.name, table) for one in sets for table in one.tables]
        self._starts = list(accumulate((len(table) for _, table in self._tables), initial=0))
        self.set_starts = list(accumulate((sum(map(len, one.tables)) for one in sets), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def between(self, start: int, stop: int) -> Iterator[tuple[int, Row]]:
        """Yield rows with their numbers. Empty ones, which a spreadsheet leaves behind, are passed over."""
        for first, (name, table) in zip(self._starts, self._tables, strict=False):
            span = range(max(0, start - first), min(len(table), stop - first))
            if span:
                for index, cells in zip(span, table.between(span.start, span.stop), strict=True):
                    if not is_blank(cells):
                        yield first + index, _row(name, table, index, cells)

    def titles(self) -> Iterator[tuple[int, str]]:
        """Yield the number of rows, and the first one's place, of each file with a title above its header."""
        for _, table in self._tables:
            if table.title:
                yield len(table), f"{table.where(0)}, below {brief(table.title.strip())}"

    def take(self, numbers: Sequence[int]) -> list[Row]:
        """Each file is opened once."""
        found = {}
        for place, within in groupby(sorted(set(numbers)), lambda number: bisect_right(self._starts, number) - 1):
            name, table = self._tables[place]
            indices = [number - self._starts[place] for number in within]
            for index, cells in zip(indices, table.take(indices), strict=True):
                found[self._starts[place] + index] = _row(name, table, index, cells)
        return [found[number] for number in numbers]


def _row(name: str | None, table: Table, index: int, cells: Mapping[str, object]) -> Row:
    return Row(cells, table.where(index), name, table.is_padded)


@dataclass
class RowStats:
    """Of the rows that fit. Only samples have `groups` and `rewards`."""

    kept: "array[int]" = field(default_factory=lambda: array("q"))  # their numbers
    # in tokens: a prompt's with `max_new_tokens`, and a preference's of its longer side
    lengths: "array[int]" = field(default_factory=lambda: array("i"))
    groups: "array[int]" = field(default_factory=lambda: array("q"))  # a hash of each one's group, or NO_GROUP
    rewards: "array[float]" = field(default_factory=lambda: array("d"))  # NaN unless its advantage is yet to come
    notes: dict[Note, tuple[int, str]] = field(default_factory=dict)  # how many rows, and the first one
    overlong: int = 0  # how many rows don't fit

    def note(self, note: Note, count: int, where: str) -> None:
        before, first = self.notes.get(note, (0, where))
        self.notes[note] = before + count, first

    def extend(self, later: "RowStats") -> None:
        self.kept += later.kept
        self.lengths += later.lengths
        self.overlong += later.overlong
        self.groups += later.groups
        self.rewards += later.rewards
        for note, (count, where) in later.notes.items():
            self.note(note, count, where)


@dataclass(frozen=True)
class Index:
    """All that checking the data leaves behind. It can be pickled, so that no other process repeats the work."""

    files: Files
    stats: RowStats

    @property
    def findings(self) -> RowStats:
        return self.stats


def make_index(
    sources: Sources, rows_as: Format[T], inspect: Callable[[T], float | None], *, limit: int, overlong: str
) -> Index:
    """Collective, once the ranks run. `inspect` checks an item that fits, and may return a reward to keep."""

    def check(share: int, shares: int) -> RowStats:
        start, stop = (len(files) * edge // shares for edge in (share, share + 1))
        stats = RowStats()
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=share > 0 or not console.is_terminal) as progress:
            task = progress.add_task(f"Checking {len(files):,} rows", total=stop - start)
            for rows in _batches(files.between(start, stop)):
                for (number, row), read in zip(rows.items(), rows_as.read(list(rows.values())), strict=True):
                    if read.item is not None and read.length <= limit:
                        with located(row.where):
                            _keep(stats, number, read.item, inspect(read.item))
                        stats.lengths.append(read.length)
                        for note in read.notes:
                            stats.note(note, 1, row.where)
                    elif overlong != "skip":
                        raise InputError(
                            f"{row.where}: this takes {'over ' if read.item is None else ''}{read.length} tokens, more "
                            f"than seq_length, {limit}. Raise seq_length, or set rl.overlong to skip."
                        )
                    else:
                        stats.overlong += 1
                progress.advance(task, len(rows))
        return stats

    if dist.is_initialized():
        files = ranks.on_first_rank(lambda: Files(open_sets(sources, rows_as.options.column_names)))
        with ranks.all_ranks_raise():
            own = check(dist.get_rank(), dist.get_world_size())
        found, *others = ranks.all_gather_object(own)
    else:
        files = Files(open_sets(sources, rows_as.options.column_names))
        cores = max(1, min(len(os.sched_getaffinity(0)), _MAX_CORES, len(files) // _ROWS_PER_CORE))
        if cores > 1:
            # The tokenizer is loaded now, and not by each process.
            rows_as.read([row for _, row in islice(files.between(0, len(files)), 1)])
        found, *others = in_shares(lambda share: check(share, cores), cores)
    for other in others:
        found.extend(other)
    for one, start, stop in zip(files.sets, files.set_starts, files.set_starts[1:], strict=False):
        if bisect_right(found.kept, start - 1) == bisect_right(found.kept, stop - 1):
            require(next(files.between(start, stop), None), f"{one.source}: every row is empty. Fill them in.")
            raise InputError(
                f"{one.source}: every row needs more than seq_length, {limit}. Raise it, or lower rl.max_new_tokens."
            )
    for count, where in files.titles():
        found.note(Note.TITLE, count, where)
    return Index(files, found)


def _keep(stats: RowStats, number: int, item: object, reward: float | None) -> None:
    stats.kept.append(number)
    if isinstance(item, Mapping):
        name = str(item.get("group")).encode()
        stats.groups.append(int.from_bytes(hashlib.sha256(name).digest()[:7]) if "group" in item else NO_GROUP)
        stats.rewards.append(math.nan if reward is None else reward)


def _batches(rows: Iterator[tuple[int, Row]]) -> Iterator[dict[int, Row]]:
    """Gather rows by their numbers. A batch has few where they are long, so that memory stays bounded."""
    batch: dict[int, Row] = {}
    chars = 0
    for number, row in rows:
        batch[number] = row
        chars += len(str(row.cells))
        if len(batch) == _BATCH_ROWS or chars > _BATCH_CHARS:
            yield batch
            batch, chars = {}, 0
    if batch:
        yield batch
