"""Draws one token for each row of vocabulary-sharded logits, without gathering them.

A draw chooses a block of ids, and then an id in that block, each by inverse CDF with a random number of its own. In one
CDF over a whole vocabulary, most ids would be narrower than the rounding of the sum before them, so another layout or
batch would often draw another token. The blocks are the same under every layout.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.distributed.ranks import to_device
from megatron_rl.types.sampling import Distribution

_BLOCK = 256


def draw(
    logits_NW: Tensor,
    uniforms: Sequence[float],
    distributions: Sequence[Distribution],
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Draw an id for each row, and return it with its log-prob in the whole distribution, as [N, 2] in float64.

    All TP ranks must call it: three all-reduces, and four more for each cut.
    Every rank's logits have one width, with -inf for padding. A greedy row's log-prob is at temperature 1.
    """

    def per_row(values: Sequence[float]) -> Tensor:
        return to_device(torch.tensor(values, dtype=torch.float64))[:, None]

    rank = 0 if group is None else group.rank()
    logits_NW = logits_NW.float() / per_row([one.temperature or 1.0 for one in distributions]).float()
    logits_NW -= _reduced(logits_NW.amax(1, keepdim=True), group, dist.ReduceOp.MAX)
    whole_NW = kept_NW = logits_NW.exp()
    if any(one.temperature == 0 for one in distributions):
        is_greedy_N1 = per_row([one.temperature for one in distributions]) == 0
        kept_NW = whole_NW.masked_fill(is_greedy_N1 & (logits_NW < 0), 0)  # The best logit is now 0.
    top_ks = [one.top_k if one.top_k and one.temperature else torch.inf for one in distributions]
    if min(top_ks) < torch.inf:
        kept_NW = kept_NW * _among_best(logits_NW, torch.ones_like(kept_NW), per_row(top_ks), group)
    top_ps = [one.top_p if one.top_p < 1 and one.temperature else torch.inf for one in distributions]
    if min(top_ps) < torch.inf:
        total_N1 = _reduced(kept_NW.sum(1, keepdim=True, dtype=torch.float64), group)
        kept_NW = kept_NW * _among_best(logits_NW, kept_NW, per_row(top_ps) * total_N1, group)

    # Of several best tokens, a greedy row takes the first.
    pairs = [_split(u) if one.temperature else (0.0, 0.0) for u, one in zip(uniforms, distributions, strict=True)]
    for_block_N1, for_id_N1 = map(per_row, zip(*pairs, strict=True))
    width, size = kept_NW.shape[1], 1 if group is None else group.size()
    first, offset = divmod(rank * width, _BLOCK)  # A block may lie on several ranks.
    kept_NBI = F.pad(kept_NW, (offset, -(offset + width) % _BLOCK)).unflatten(1, (-1, _BLOCK))
    own, total = kept_NBI.shape[1], math.ceil(size * width / _BLOCK)
    masses_NB = F.pad(kept_NBI.sum(2), (first, total - first - own))
    whole_N1 = (masses_NB if kept_NW is whole_NW else whole_NW).sum(1, keepdim=True)
    masses_NB, whole_N1 = _reduced(torch.cat([masses_NB, whole_N1], 1), group).split([total, 1], 1)
    block_N1 = _inverse_cdf(masses_NB, for_block_N1)
    nearest_N1 = (block_N1 - first).clamp(0, own - 1)
    masses_NI = kept_NBI.take_along_dim(nearest_N1[:, :, None], 1)[:, 0] * (nearest_N1 + first == block_N1)
    masses_NI = _reduced(masses_NI, group)
    within_N1 = _inverse_cdf(masses_NI, for_id_N1)
    logprob_N1 = (masses_NI.gather(1, within_N1).double() / whole_N1).log()
    return torch.cat([(block_N1 * _BLOCK + within_N1).double(), logprob_N1], 1)


def _split(uniform: float) -> tuple[float, float]:
    """Make two independent uniform numbers of one's 53 bits: its last 27, and itself, in which those hardly count."""
    return uniform * 2**26 % 1 + 2**-28, uniform


def _inverse_cdf(masses_NC: Tensor, uniform_N1: Tensor) -> Tensor:
    """Find the column in which each row's running sum passes this fraction of its total."""
    sums_NC = masses_NC.cumsum(1, dtype=torch.float64)
    total_N1 = sums_NC[:, -1:]
    # Rounding can put a target at the very end. It then falls to the last column that has any mass.
    return ((sums_NC <= uniform_N1 * total_N1) & (sums_NC < total_N1)).sum(1, keepdim=True)


def _among_best(logits_NW: Tensor, weights_NW: Tensor, wanted_N1: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Mark the fewest best ids whose weights reach `wanted`, with their equals. Logits are at most 0.

    The bits of a float's size sort as it does, so the threshold is found a byte at a time, from histograms.
    """
    depth_NW = logits_NW.abs().view(torch.int32)
    weights_NW = weights_NW.double()
    threshold_N1 = torch.zeros_like(depth_NW[:, :1])
    for shift, bins in ((23, 256), (15, 256), (7, 256), (0, 128)):
        digit_NW = (depth_NW >> shift) - (threshold_N1 >> shift)
        inside_NW = (digit_NW >= 0) & (digit_NW < bins)
        histogram_NC = weights_NW.new_zeros(len(weights_NW), bins)
        histogram_NC.scatter_add_(1, digit_NW.clamp(0, bins - 1).long(), weights_NW * inside_NW)
        sums_NC = _reduced(histogram_NC, group).cumsum(1)
        digit_N1 = (sums_NC < wanted_N1).sum(1, keepdim=True).clamp(max=bins - 1)
        wanted_N1 = wanted_N1 - (sums_NC - histogram_NC).gather(1, digit_N1)
        threshold_N1 = threshold_N1 + (digit_N1.int() << shift)
    return depth_NW <= threshold_N1


def _reduced(
    values: Tensor, group: dist.ProcessGroup | None, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM
) -> Tensor:
    if group is not None and group.size() > 1:
        dist.all_reduce(values, op, group)
    return values
