"""Faster matrix products for a decoding step of few rows on a CPU.

A BLAS library copies its right operand into a layout of its own, which for a few rows takes as long as the product.
With the weight on the left, oneDNN reads it where it lies.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import MegatronModule
from torch import Tensor

from megatron_rl.base import compat

_MOST_ROWS = 32
_LEAST_WEIGHTS = 2**17  # For fewer, the call's own cost counts more.


def linear(states: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.linear` without a gradient, in whichever way is faster."""
    rows = states.numel() // states.shape[-1]
    if not (_may_gain(weight) and 1 < rows <= _MOST_ROWS):
        return F.linear(states, weight)
    transposed = compat.onednn_linear(weight, states.reshape(rows, -1).contiguous())
    return transposed.T.contiguous().view(*states.shape[:-1], -1)


@contextmanager
def weights_on_the_left(chunks: Sequence[MegatronModule]) -> Iterator[None]:
    """Make those of Megatron's own linear layers use `linear` that may gain by it, and that TP does not split."""
    layers: list[Any] = [module for chunk in chunks for module in chunk.decoder.modules()]
    layers = [layer for layer in layers if type(layer) in (ColumnParallelLinear, RowParallelLinear)]
    layers = [layer for layer in layers if layer.tp_group.size() == 1 and _may_gain(layer.weight)]
    layers = [layer for layer in layers if "forward" not in vars(layer)]  # A user may have replaced it.
    for layer in layers:
        layer.forward = functools.partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _may_gain(weight: Tensor) -> bool:
    is_large = weight.numel() >= _LEAST_WEIGHTS
    return weight.is_cpu and weight.dtype == torch.float32 and is_large and torch.backends.mkldnn.is_available()


def _forward(layer: ColumnParallelLinear | RowParallelLinear, states: Tensor) -> tuple[Tensor, Tensor | None]:
    output, bias = linear(states, layer.weight), layer.bias
    return (output, bias) if bias is None or layer.skip_bias_add else (output + bias, None)
