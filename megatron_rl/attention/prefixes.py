"""Finds the prefixes that samples share, from their tokens alone."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

Tree = tuple[int, ...]  # the indices of some samples, in the order of `Prefixes.ordered`


class Prefixes:
    """Sorts samples by their tokens, which gives a depth-first walk of the tree of their prefixes.

    Whatever a sample then shares with any earlier sample, it shares with the one just before it. That holds for every
    subset of the samples too.
    """

    def __init__(self, inputs: Sequence[np.ndarray]) -> None:
        self.lengths = [len(ids) for ids in inputs]
        order = sorted(range(len(inputs)), key=lambda index: inputs[index].astype(np.int64).tobytes())
        self._place = {index: place for place, index in enumerate(order)}
        common = [_common_length(inputs[a], inputs[b]) for a, b in itertools.pairwise(order)]
        self._common = np.array(common, dtype=np.int64)

    def ordered(self, indices: Iterable[int]) -> Tree:
        """Sort the indices of some samples by those samples' tokens."""
        return tuple(sorted(indices, key=self._place.__getitem__))

    def reused(self, tree: Tree) -> list[int]:
        """Count the leading tokens that each sample of a tree shares with the sample before it."""
        places = [self._place[index] for index in tree]
        common = [int(self._common[before:place].min()) for before, place in itertools.pairwise(places)]
        return [0, *common] if tree else []

    def computed(self, indices: Iterable[int]) -> int:
        """Count the tokens of these samples, with each shared token counted once."""
        tree = self.ordered(indices)
        return sum(self.lengths[index] for index in tree) - sum(self.reused(tree))

    def halves(self, tree: Tree) -> tuple[Tree, Tree]:
        """Split a tree where the fewest tokens are then computed twice. A tie goes to the place nearest the middle."""
        reused = self.reused(tree)
        split = min(range(1, len(tree)), key=lambda place: (reused[place], abs(2 * place - len(tree))))
        return tree[:split], tree[split:]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
