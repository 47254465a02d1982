"""Decides which row is drawn at each position of an endless stream, so that a position alone resumes a run."""

import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from megatron_rl.data.index import NO_GROUP


class Mixture:
    """Interleaves data sets. Each takes turns as often as its weight says, and goes through its own epochs."""

    def __init__(self, sets: Sequence[range], weights: Sequence[float], groups: Sequence[int] = ()) -> None:
        """Each set is a range of indices. `groups` has an entry for each index, or none at all."""
        self._sets = sets
        self._weights = [Fraction(str(weight)) for weight in weights]
        self._groups = np.asarray(groups, dtype=np.int64)
        self._orders: dict[int, tuple[tuple[int, int], np.ndarray]] = {}
        # A turn is as many rows as a group has, so that another set doesn't cut into one.
        self._rows_per_turn = 1
        if len(sets) > 1 and len(groups):
            for rows in sets:
                group_sizes = np.bincount(self._group_numbers(rows))
                self._rows_per_turn = math.lcm(self._rows_per_turn, int(np.gcd.reduce(group_sizes)))

    def indices(self, start: int, count: int, seed: int | None) -> list[int]:
        """List the rows at `count` positions from `start` on. With a seed, each epoch is shuffled anew."""
        first, skipped = divmod(start, self._rows_per_turn)
        turns = self._turns(first)
        found: list[int] = []
        while len(found) < skipped + count:
            number, turn = next(turns)
            found += [self._index(number, turn * self._rows_per_turn + row, seed) for row in range(self._rows_per_turn)]
        return found[skipped : skipped + count]

    def _turns(self, first: int) -> Iterator[tuple[int, int]]:
        """Yield, for each turn from `first` on, the set's number and how many turns that set has had before.

        A set's turn k comes at the time (k + 1/2) / weight, which keeps every stretch of the stream close to the
        weights.
        """
        half = Fraction(1, 2)
        shortly_before = max(0, first - len(self._sets)) / sum(self._weights)
        had = [math.floor(shortly_before * weight + half) for weight in self._weights]
        queue = sorted(((had[number] + half) / weight, number) for number, weight in enumerate(self._weights))
        position = sum(had)
        while True:
            time, number = queue[0]
            heapq.heapreplace(queue, (time + 1 / self._weights[number], number))
            if position >= first:
                yield number, had[number]
            had[number] += 1
            position += 1

    def _index(self, number: int, position: int, seed: int | None) -> int:
        """Return the row at a position in one set's own stream."""
        rows = self._sets[number]
        epoch, offset = divmod(position, len(rows))
        if seed is None:
            return rows[offset]
        if number not in self._orders or self._orders[number][0] != (seed, epoch):
            generator = np.random.default_rng([seed, epoch, number] if number else [seed, epoch])
            self._orders[number] = (seed, epoch), self._shuffled(rows, generator)
        return rows[self._orders[number][1][offset]]

    def _shuffled(self, rows: range, generator: np.random.Generator) -> np.ndarray:
        """Draw an order for a set's rows. A group's members stay together, in the order of the file."""
        if not len(self._groups):
            return generator.permutation(len(rows))
        group_numbers = self._group_numbers(rows)
        place_of_group = generator.permutation(group_numbers.max() + 1)
        return np.argsort(place_of_group[group_numbers], kind="stable")

    def _group_numbers(self, rows: range) -> np.ndarray:
        """Number the groups of a set, and return each row's number. A row without a group is a group of one."""
        groups = self._groups[rows.start : rows.stop]
        own_labels = -1 - np.arange(len(rows))  # No group's hash is negative.
        labels = np.where(groups == NO_GROUP, own_labels, groups)
        return np.unique(labels, return_inverse=True)[1]
