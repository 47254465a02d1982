"""Which row is drawn at each position of an endless stream. It has no state, so a position alone resumes it."""

import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from megatron_rl.data.index import NO_GROUP


class Mixture:
    """Sets take turns, each as often as its weight says, and each goes through its own epochs."""

    def __init__(self, sets: Sequence[range], weights: Sequence[float], groups: Sequence[int] = ()) -> None:
        """Each set is a range of indices. `groups` has an entry for each index, or none at all."""
        self._sets = sets
        self._weights = [Fraction(str(weight)) for weight in weights]
        self._groups = np.asarray(groups, dtype=np.int64)
        self._orders: dict[int, tuple[tuple[int, int], np.ndarray]] = {}
        # A turn is as many rows as a group has, so that another set doesn't cut into one.
        self._turn = 1
        if len(sets) > 1 and len(groups):
            self._turn = math.lcm(*(int(np.gcd.reduce(np.bincount(self._units(rows)))) for rows in sets))

    def indices(self, start: int, count: int, seed: int | None) -> list[int]:
        """With a seed, each epoch is shuffled anew."""
        first, skipped = divmod(start, self._turn)
        turns = self._turns(first)
        found: list[int] = []
        while len(found) < skipped + count:
            number, turn = next(turns)
            found += [self._index(number, turn * self._turn + row, seed) for row in range(self._turn)]
        return found[skipped : skipped + count]

    def _turns(self, first: int) -> Iterator[tuple[int, int]]:
        """From the turn `first` on: whose it is, and how many that set has had. A set's turn k comes at the time
        (k + 1/2) / weight, which keeps every stretch of the stream close to the weights."""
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
        rows = self._sets[number]
        epoch, offset = divmod(position, len(rows))
        if seed is None:
            return rows[offset]
        if number not in self._orders or self._orders[number][0] != (seed, epoch):
            generator = np.random.default_rng([seed, epoch, number] if number else [seed, epoch])
            self._orders[number] = (seed, epoch), self._shuffled(rows, generator)
        return rows[self._orders[number][1][offset]]

    def _shuffled(self, rows: range, generator: np.random.Generator) -> np.ndarray:
        """A group's members come together, in the order of the file."""
        if not len(self._groups):
            return generator.permutation(len(rows))
        units = self._units(rows)
        return np.argsort(generator.permutation(units.max() + 1)[units], kind="stable")

    def _units(self, rows: range) -> np.ndarray:
        """A number for each row, which only the members of a group share."""
        groups = self._groups[rows.start : rows.stop]
        return np.unique(np.where(groups == NO_GROUP, -1 - np.arange(len(rows)), groups), return_inverse=True)[1]
