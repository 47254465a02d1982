"""Checks every row once, before training, and keeps a few bytes about each.

Ranks that are already running each check a part of the rows. Before the ranks start, the machine's cores do.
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
from megatron_rl.data.workers import parallel_map
from megatron_rl.distributed import ranks
from megatron_rl.text.cells import is_blank
from megatron_rl.text.notes import Note

T = TypeVar("T")
NO_GROUP = -1

_BATCH_ROWS = 256
_BATCH_CHARS = 2**18
_ROWS_PER_CORE = 2048  # Fewer rows aren't worth a process.
_MAX_CORES = 16


class Files:
    """The files of all data sets, with their rows numbered in one sequence."""

    def __init__(self, sets: list[OpenSet]) -> None:
        self.sets = sets
        self._tables = [(one.name, table) for one in sets for table in one.tables]
        self._starts = list(accumulate((len(table) for _, table in self._tables), initial=0))
        self.set_starts = list(accumulate((sum(map(len, one.tables)) for one in sets), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def between(self, start: int, stop: int) -> Iterator[tuple[int, Row]]:
        """Yield the rows from `start` up to `stop`, with their numbers. Empty rows are passed over."""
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
        """Read the rows with these numbers, opening each file once."""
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
    """What checking found out about the rows that fit. `groups` and `rewards` are filled for samples only."""

    kept: "array[int]" = field(default_factory=lambda: array("q"))  # the numbers of the rows that fit
    # In tokens. A prompt's length includes `max_new_tokens`, and a preference's is that of its longer side.
    lengths: "array[int]" = field(default_factory=lambda: array("i"))
    groups: "array[int]" = field(default_factory=lambda: array("q"))  # a hash of each row's group, or NO_GROUP
    rewards: "array[float]" = field(default_factory=lambda: array("d"))  # NaN unless the row needs an advantage
    notes: dict[Note, tuple[int, str]] = field(default_factory=dict)  # the number of rows, and the first's place
    overlong: int = 0  # how many rows don't fit

    def note(self, note: Note, count: int, where: str) -> None:
        """Count more rows under a note. `where` is the place of the first of them."""
        before, first = self.notes.get(note, (0, where))
        self.notes[note] = before + count, first

    def extend(self, later: "RowStats") -> None:
        """Append the statistics of the rows that come next."""
        self.kept += later.kept
        self.lengths += later.lengths
        self.overlong += later.overlong
        self.groups += later.groups
        self.rewards += later.rewards
        for note, (count, where) in later.notes.items():
            self.note(note, count, where)


@dataclass(frozen=True)
class Index:
    """The checked files and their statistics. An index can be pickled, so that no other process repeats the check."""

    files: Files
    stats: RowStats


def make_index(
    sources: Sources, rows_as: Format[T], inspect: Callable[[T], float | None], *, limit: int, overlong: str
) -> Index:
    """Open the sources and check every row. Once the process group exists, every rank must call this.

    `inspect` checks an item of at most `limit` tokens, and may return a reward to keep. A longer row is an error,
    unless `overlong` is "skip".
    """

    def check(part: int, parts: int, is_cancelled: Callable[[], bool] = lambda: False) -> RowStats:
        start, stop = len(files) * part // parts, len(files) * (part + 1) // parts
        stats = RowStats()
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=part > 0 or not console.is_terminal) as progress:
            task = progress.add_task(f"Checking {len(files):,} rows", total=stop - start)
            for rows in _batches(files.between(start, stop)):
                if is_cancelled():
                    break
                for (number, row), parsed in zip(rows.items(), rows_as.read(list(rows.values())), strict=True):
                    if parsed.item is not None and parsed.length <= limit:
                        with located(row.where):
                            _keep(stats, number, parsed.item, inspect(parsed.item))
                        stats.lengths.append(parsed.length)
                        for note in parsed.notes:
                            stats.note(note, 1, row.where)
                    elif overlong == "skip":
                        stats.overlong += 1
                    else:
                        length = f"over {parsed.length}" if parsed.item is None else parsed.length
                        raise InputError(
                            f"{row.where}: this takes {length} tokens, more than seq_length, {limit}. Raise "
                            "seq_length, or set rl.overlong to skip."
                        )
                progress.advance(task, len(rows))
        return stats

    if dist.is_initialized():
        files = ranks.on_first_rank(lambda: Files(open_sets(sources, rows_as.options.column_names)))
        with ranks.all_ranks_raise():
            own = check(dist.get_rank(), dist.get_world_size())
        stats, *others = ranks.all_gather_object(own)
    else:
        files = Files(open_sets(sources, rows_as.options.column_names))
        cores = max(1, min(len(os.sched_getaffinity(0)), _MAX_CORES, len(files) // _ROWS_PER_CORE))
        if cores > 1:
            # Reading one row loads the tokenizer now, so that the forks inherit it.
            rows_as.read([row for _, row in islice(files.between(0, len(files)), 1)])
        stats, *others = parallel_map(lambda part, is_cancelled: check(part, cores, is_cancelled), cores)
    for other in others:
        stats.extend(other)
    _require_rows_in_each_set(files, stats, limit)
    for count, where in files.titles():
        stats.note(Note.TITLE, count, where)
    return Index(files, stats)


def _require_rows_in_each_set(files: Files, stats: RowStats, limit: int) -> None:
    """Refuse a data set of which no row was kept."""
    for one, start, stop in zip(files.sets, files.set_starts, files.set_starts[1:], strict=False):
        if bisect_right(stats.kept, start - 1) == bisect_right(stats.kept, stop - 1):
            require(next(files.between(start, stop), None), f"{one.source}: every row is empty. Fill them in.")
            raise InputError(
                f"{one.source}: every row needs more than seq_length, {limit}. Raise it, or lower rl.max_new_tokens."
            )


def _keep(stats: RowStats, number: int, item: object, reward: float | None) -> None:
    """Record a row that fits, with its group and reward if it is a sample."""
    stats.kept.append(number)
    if isinstance(item, Mapping):
        group = NO_GROUP
        if "group" in item:
            group = int.from_bytes(hashlib.sha256(str(item["group"]).encode()).digest()[:7])
        stats.groups.append(group)
        stats.rewards.append(math.nan if reward is None else reward)


def _batches(rows: Iterator[tuple[int, Row]]) -> Iterator[dict[int, Row]]:
    """Yield batches of rows by number. A batch of long rows is smaller, so that memory stays bounded."""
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
