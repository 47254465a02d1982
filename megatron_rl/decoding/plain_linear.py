"""Spares a decoding step the autograd functions and checks in Megatron's own linear layers.

A step has few rows, so that Python takes about a fifth of the host's time.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import MegatronModule
from torch import Tensor


@contextmanager
def plain_linear_layers(chunks: Sequence[MegatronModule]) -> Iterator[None]:
    """Make each of Megatron's own linear layers that holds its whole weight call `F.linear`. Its hooks still run."""
    layers: list[Any] = [module for chunk in chunks for module in chunk.decoder.modules()]
    layers = [layer for layer in layers if type(layer) in (ColumnParallelLinear, RowParallelLinear)]
    layers = [layer for layer in layers if layer.weight.shape == (layer.output_size, layer.input_size)]
    layers = [layer for layer in layers if "forward" not in vars(layer)]  # A user may have replaced it.
    for layer in layers:
        layer.forward = functools.partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _forward(layer: ColumnParallelLinear | RowParallelLinear, states: Tensor) -> tuple[Tensor, Tensor | None]:
    output, bias = F.linear(states, layer.weight), layer.bias
    return (output, bias) if bias is None or layer.skip_bias_add else (output + bias, None)
