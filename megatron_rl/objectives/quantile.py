"""An exact quantile of values that stay on their ranks."""

import math

import numpy as np
import torch
from torch import Tensor

from megatron_rl.distributed.data_parallel import DataParallelGroup

_DIGIT_BITS = 8


def quantile(values_N: Tensor, q: float, count: int, peers: DataParallelGroup) -> float:
    """Interpolate a quantile of `count` float64 values that are spread over the peers, none of them NaN.

    All peers must call it. Eight all-reduces of 4 KiB.
    """
    if peers.size == 1:
        return float(np.quantile(values_N.cpu().numpy(), q))
    position = q * (count - 1)
    neighbours = _select(values_N, [math.floor(position), math.ceil(position)], peers)
    return float(np.quantile(neighbours.cpu().numpy(), position % 1))


def _select(values_N: Tensor, places: list[int], peers: DataParallelGroup) -> Tensor:
    """Find the values at `places` of the sorted whole, a digit at a time, by counting what lies below each guess."""
    keys_N = _in_order(values_N.view(torch.int64)).sort().values
    places_P1 = torch.tensor(places, device=keys_N.device)[:, None]
    digits_D = torch.arange(2**_DIGIT_BITS, device=keys_N.device)
    found_P1 = torch.full_like(places_P1, torch.iinfo(torch.int64).min)
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        guesses_PD = found_P1 + (digits_D << shift)  # The first digit wraps around, from the sign bit.
        below_PD = peers.sum(torch.searchsorted(keys_N, guesses_PD))
        found_P1 = guesses_PD.gather(1, (below_PD <= places_P1).sum(1, keepdim=True) - 1)
    return _in_order(found_P1[:, 0]).view(torch.float64)


def _in_order(bits: Tensor) -> Tensor:
    """Turn a float's bits into an integer that sorts as the float does. The function is its own inverse."""
    return torch.where(bits < 0, bits ^ torch.iinfo(torch.int64).max, bits)
