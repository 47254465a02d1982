"""Bin packing: decides which samples go into which micro-batch of which data-parallel rank."""

import heapq
import math
from collections.abc import Mapping

from megatron_rl.base.errors import require

Plan = list[list[list[int]]]  # [data-parallel rank, or this one alone][micro-batch] -> sample indices


def plan_micro_batches(
    lengths: Mapping[int, int],
    *,
    dp_size: int,
    micro_batch_size: int,
    packing: bool,
    max_tokens: int | None = None,
    multiple_of: int = 1,
    count: int | None = None,
    costs: Mapping[int, float] | None = None,
) -> Plan:
    """Assign samples, given by index and length, to the micro-batches of `dp_size` ranks.

    Every rank gets the same number of micro-batches, at least one, and some may be empty. That number is `count` if it
    is given, and otherwise a multiple of `multiple_of`. Ranks are balanced by `costs`, or else by length.
    """
    order = sorted(lengths, key=lambda index: -lengths[index])
    if max_tokens is None:
        least = len(order) / micro_batch_size
    else:
        total = sum(lengths.values())
        least = min(len(order), total / max_tokens)  # A sample that passes the budget goes alone.
    needed = max(1, math.ceil(least / dp_size / multiple_of)) * multiple_of
    while True:
        bins = _fill(order, lengths, max(needed, count or 0) * dp_size, micro_batch_size, packing, max_tokens)
        if max_tokens is None or all(len(b) <= 1 or sum(lengths[i] for i in b) <= max_tokens for b in bins):
            break
        needed += multiple_of
    require(
        count is None or needed <= count,
        f"num_microbatches is {count}, but this batch needs {needed}. Raise it or micro_batch_size.",
    )
    # Micro-batches that run side by side are of like size, and the ranks take turns at the largest.
    bins.sort(key=lambda indices: -sum((costs or lengths)[index] for index in indices))
    plan: Plan = [[] for _ in range(dp_size)]
    for number, indices in enumerate(bins):
        turn, place = divmod(number, dp_size)
        rank = dp_size - 1 - place if turn % 2 else place
        plan[rank].append(indices)
    return plan


def _fill(
    order: list[int], lengths: Mapping[int, int], count: int, size: int, packing: bool, max_tokens: int | None
) -> list[list[int]]:
    """Put the samples, longest first, into `count` bins. With packing, each goes to the lightest bin with room."""
    if not packing:  # Samples of like length pad least.
        return [order[start * size : (start + 1) * size] for start in range(count)]
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for index in order:
        load, number = heapq.heappop(loads)
        bins[number].append(index)
        if max_tokens is not None or len(bins[number]) < size:
            heapq.heappush(loads, (load + lengths[index], number))
    return bins
