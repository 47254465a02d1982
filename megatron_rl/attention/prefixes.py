"""What samples have in common, found from their tokens alone, and plans that keep it together."""

import contextlib
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from megatron.core.transformer import TransformerConfig

from megatron_rl.base.errors import InputError
from megatron_rl.schedule.batching.binpack import Plan

# A shared row's attention gathers its keys, and can't use Transformer Engine's kernels.
_LEAST_SAVING = 0.1

Tree = tuple[int, ...]  # samples that are neighbours in sorted order


class Prefixes:
    """The samples in sorted order, which is a depth-first walk of the tree of their prefixes.

    So whatever a sample shares with any sample before it, it shares with the one just before it. That holds for every
    subset too.
    """

    def __init__(self, inputs: Sequence[np.ndarray]) -> None:
        self.lengths = [len(ids) for ids in inputs]
        order = sorted(range(len(inputs)), key=lambda index: inputs[index].astype(np.int64).tobytes())
        self._place = {index: place for place, index in enumerate(order)}
        self._common = np.array([_common(inputs[a], inputs[b]) for a, b in itertools.pairwise(order)], dtype=np.int64)

    def ordered(self, indices: Iterable[int]) -> Tree:
        return tuple(sorted(indices, key=self._place.__getitem__))

    def reused(self, tree: Tree) -> list[int]:
        """How many tokens each sample has in common with the one before it."""
        places = [self._place[index] for index in tree]
        common = [int(self._common[before:place].min()) for before, place in itertools.pairwise(places)]
        return [0, *common] if tree else []

    def computed(self, indices: Iterable[int]) -> int:
        tree = self.ordered(indices)
        return sum(self.lengths[index] for index in tree) - sum(self.reused(tree))

    def halves(self, tree: Tree) -> tuple[Tree, Tree]:
        """Cut where the fewest tokens are then computed twice, and of those places nearest to the middle."""
        reused = self.reused(tree)
        cut = min(range(1, len(tree)), key=lambda place: (reused[place], abs(2 * place - len(tree))))
        return tree[:cut], tree[cut:]


def _common(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def keys_per_token(config: TransformerConfig) -> float:
    """How many keys a token attends to for the same work as it takes in the rest of a layer."""
    queries = config.num_attention_heads * config.kv_channels
    inner = config.moe_ffn_hidden_size * config.moe_router_topk if config.num_moe_experts else config.ffn_hidden_size
    weights = config.hidden_size * (2 * queries + 2 * config.num_query_groups * config.kv_channels + 3 * inner)
    return weights / (2 * queries)


class SharingPlanner:
    """Deals whole trees to micro-batches. `deal` is the plain planner: it takes sizes and costs by number."""

    def __init__(
        self,
        prefixes: Prefixes,
        deal: Callable[[dict[int, int], dict[int, float]], Plan],
        *,
        budget: int,
        padded: Callable[[int], int],
        keys_per_token: float,
    ) -> None:
        self._prefixes = prefixes
        self._deal = deal
        self._budget = budget
        self._padded = padded
        self._keys_per_token = keys_per_token

    def improve(self, plain: Plan) -> Plan | None:
        """A plan whose slowest rank is clearly faster than `plain`'s, if there is one."""
        tree = self._prefixes.ordered(index for own in plain for indices in own for index in indices)
        unshared = [sum(self._cost((index,)) for indices in own for index in indices) for own in plain]
        limit = (1 - _LEAST_SAVING) * max(unshared)
        if not tree or self._cost(tree) / len(plain) > limit:
            return None
        trees = self._fitting(tree)
        # More and smaller trees balance better, but compute more twice.
        even = -(-len(trees) // len(plain)) * len(plain)
        plans = []
        for count in sorted({len(trees), even, even + len(plain)}) if len(plain) > 1 else [len(trees)]:
            with contextlib.suppress(InputError):  # It needs more micro-batches than were asked for.
                plans.append(self._plan_of(self._split_to(trees, count)))
        best = min(plans, key=self._slowest, default=None)
        return best if best is not None and self._slowest(best) <= limit else None

    def _cost(self, tree: Tree) -> float:
        """In tokens, with attention counted at its worth."""
        cost = 0.0
        for index, reused in zip(tree, self._prefixes.reused(tree), strict=True):
            length = self._prefixes.lengths[index]
            cost += (length - reused) * (1 + (length + reused) / 2 / self._keys_per_token)
        return cost

    def _slowest(self, plan: Plan) -> float:
        return max(sum(self._cost(self._prefixes.ordered(indices)) for indices in own) for own in plan)

    def _size(self, tree: Tree) -> int:
        return self._padded(self._prefixes.computed(tree))

    def _fitting(self, tree: Tree) -> list[Tree]:
        """Trees within the budget, and cut wherever that is free."""
        fitting = []
        waiting = [tree]
        while waiting:
            tree = waiting.pop()
            if len(tree) > 1 and (self._size(tree) > self._budget or 0 in self._prefixes.reused(tree)[1:]):
                waiting += self._prefixes.halves(tree)
            else:
                fitting.append(tree)
        return fitting

    def _split_to(self, trees: list[Tree], count: int) -> list[Tree]:
        """Halve the costliest until there are `count`."""
        heap = sorted((-self._cost(tree), tree) for tree in trees)
        leaves: list[Tree] = []
        while heap and len(heap) + len(leaves) < count:
            _, tree = heapq.heappop(heap)
            if len(tree) == 1:
                leaves.append(tree)
            else:
                for half in self._prefixes.halves(tree):
                    heapq.heappush(heap, (-self._cost(half), half))
        return leaves + [tree for _, tree in heap]

    def _plan_of(self, trees: list[Tree]) -> Plan:
        dealt = self._deal(dict(enumerate(map(self._size, trees))), dict(enumerate(map(self._cost, trees))))
        return [[[index for number in numbers for index in trees[number]] for numbers in own] for own in dealt]
