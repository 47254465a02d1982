"""Plans micro-batches so that samples with a shared prefix stay together."""

import contextlib
import heapq
import math
from collections.abc import Callable

from megatron.core.transformer import TransformerConfig

from megatron_rl.attention.prefixes import Prefixes, Tree
from megatron_rl.base.errors import InputError
from megatron_rl.schedule.batching.binpack import Plan

# Sharing must save this much, since a prefix tree gathers its keys and can't use Transformer Engine's kernels.
_LEAST_SAVING = 0.1


def keys_per_token(config: TransformerConfig) -> float:
    """Estimate how many keys a token must attend to for its attention to cost as much as the rest of a layer."""
    queries = config.num_attention_heads * config.kv_channels
    inner = config.moe_ffn_hidden_size * config.moe_router_topk if config.num_moe_experts else config.ffn_hidden_size
    weights = config.hidden_size * (2 * queries + 2 * config.num_query_groups * config.kv_channels + 3 * inner)
    return weights / (2 * queries)


class SharingPlanner:
    """Splits a batch into prefix trees of at most `budget` tokens, and assigns whole trees to micro-batches.

    `assign` is the bin packer. It gets the trees' sizes and costs, keyed by the trees' numbers.
    """

    def __init__(
        self,
        prefixes: Prefixes,
        assign: Callable[[dict[int, int], dict[int, float]], Plan],
        *,
        budget: int,
        padded: Callable[[int], int],
        keys_per_token: float,
    ) -> None:
        self._prefixes = prefixes
        self._assign = assign
        self._budget = budget
        self._padded = padded
        self._keys_per_token = keys_per_token

    def improve(self, plain: Plan) -> Plan | None:
        """Return a plan with shared prefixes whose slowest rank is clearly faster than in `plain`, or else None."""
        tree = self._prefixes.ordered(index for own in plain for indices in own for index in indices)
        unshared = [sum(self._cost((index,)) for indices in own for index in indices) for own in plain]
        limit = (1 - _LEAST_SAVING) * max(unshared)
        if not tree or self._cost(tree) / len(plain) > limit:
            return None
        trees = self._split_to_fit(tree)
        # More and smaller trees balance better, but compute more twice.
        counts = {len(trees)}
        if len(plain) > 1:
            even = math.ceil(len(trees) / len(plain)) * len(plain)
            counts |= {even, even + len(plain)}
        plans = []
        for count in sorted(counts):
            with contextlib.suppress(InputError):  # This plan needs more micro-batches than were asked for.
                plans.append(self._plan_of(self._split_to_count(trees, count)))
        best = min(plans, key=self._slowest, default=None)
        return best if best is not None and self._slowest(best) <= limit else None

    def _cost(self, tree: Tree) -> float:
        """Estimate the work of a tree, attention included, in units of one token's work outside attention."""
        cost = 0.0
        for index, reused in zip(tree, self._prefixes.reused(tree), strict=True):
            length = self._prefixes.lengths[index]
            cost += (length - reused) * (1 + (length + reused) / 2 / self._keys_per_token)
        return cost

    def _slowest(self, plan: Plan) -> float:
        """Return the cost of the rank with the most work."""
        return max(sum(self._cost(self._prefixes.ordered(indices)) for indices in own) for own in plan)

    def _size(self, tree: Tree) -> int:
        return self._padded(self._prefixes.computed(tree))

    def _split_to_fit(self, tree: Tree) -> list[Tree]:
        """Split a tree until each part is within the budget, and also wherever neighbours share nothing."""
        fitting = []
        waiting = [tree]
        while waiting:
            tree = waiting.pop()
            if len(tree) > 1 and (self._size(tree) > self._budget or 0 in self._prefixes.reused(tree)[1:]):
                waiting += self._prefixes.halves(tree)
            else:
                fitting.append(tree)
        return fitting

    def _split_to_count(self, trees: list[Tree], count: int) -> list[Tree]:
        """Keep halving the costliest tree until there are `count` trees, or only single samples."""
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
        """Assign the trees to micro-batches, and return the plan in terms of their samples."""
        sizes = {number: self._size(tree) for number, tree in enumerate(trees)}
        costs = {number: self._cost(tree) for number, tree in enumerate(trees)}
        plan = []
        for micro_batches in self._assign(sizes, costs):
            plan.append([[index for number in numbers for index in trees[number]] for numbers in micro_batches])
        return plan
