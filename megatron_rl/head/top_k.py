"""Top-k with one tie rule at every shard width: of equal logits, the higher id wins."""

import torch
from torch import Tensor

from megatron_rl.head.source import capped

BLOCK = 32


def best_columns(values_NC: Tensor, k: int) -> Tensor:
    """Find the columns of each row's k largest values, best first. `torch.topk` alone orders ties freely."""
    k, last = min(k, values_NC.shape[1]), values_NC.shape[1] - 1
    if k == 1:
        return last - values_NC.flip(1).argmax(1, keepdim=True)
    if values_NC.dtype == torch.float64:
        return values_NC.sort(dim=1, stable=True).indices.flip(1)[:, :k]
    # One integer key that sorts by value, then by column. Adding 0 turns -0.0 into 0.0.
    bits = (values_NC + 0.0).view(torch.int32)
    bits ^= (bits >> 31) & 0x7FFFFFFF
    keys = bits.long().mul_(2**32).add_(torch.arange(values_NC.shape[1], device=bits.device))
    return keys.topk(k, dim=1).indices


def shard_top_k(logits_NW: Tensor, peaks_NB: Tensor, k: int, cap: float | None) -> Tensor:
    """Find the columns of a shard's k largest logits from its block maxima: they lie in its k best blocks."""
    width = logits_NW.shape[1]
    blocks = best_columns(peaks_NB, k).sort(dim=1).values
    columns = (blocks[:, :, None] * BLOCK + torch.arange(BLOCK, device=blocks.device)).flatten(1)
    if width % BLOCK:
        candidates = capped(logits_NW.gather(1, columns.clamp(max=width - 1)), cap)
        candidates.masked_fill_(columns >= width, -torch.inf)
    else:
        candidates = capped(logits_NW.gather(1, columns), cap)
    return columns.gather(1, best_columns(candidates.to(peaks_NB.dtype), min(k, width)))
