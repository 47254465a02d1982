"""The critic's part in a pass: it turns final hidden states into one value for each loss token."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.attention.tree import select_rows
from megatron_rl.distributed import ranks
from megatron_rl.distributed.data_parallel import DataParallelGroup
from megatron_rl.head.source import Source
from megatron_rl.schedule.model import Model


class ValueHead:
    """A linear head with one output, whole on every rank and outside Megatron's DDP.

    `weight` holds its float32 weights and then its bias. All start at 0.
    """

    def __init__(self, hidden_size: int) -> None:
        self.weight = torch.zeros(hidden_size + 1, dtype=torch.float32, device=ranks.device(), requires_grad=True)

    def __call__(self, source: Source, upstream: Tensor) -> Tensor:
        """Compute the value at each loss token. `upstream` is divided out of the head's own gradient.

        Every TP rank computes the same values, and their gradients are summed, so each sends back only its fraction.
        """
        part = 1 / parallel_state.get_tensor_model_parallel_world_size()
        states_NH = select_rows(source.values, source.rows)[:, : len(self.weight) - 1]  # without an adapter's columns
        states_NH = _with_gradient_times(states_NH.float(), part)
        weight = _with_gradient_times(self.weight, part / upstream)
        return states_NH @ weight[:-1] + weight[-1]

    def gradient(self) -> Tensor:
        """Return the head's gradient, summed over all ranks. Every rank must call it."""
        own = torch.zeros_like(self.weight) if self.weight.grad is None else self.weight.grad.clone()
        return DataParallelGroup(torch.distributed.group.WORLD).sum(own)


def _with_gradient_times(values: Tensor, factor: Tensor | float) -> Tensor:
    """Return the same values, with their gradient multiplied by `factor`."""
    return values.detach() + (values - values.detach()) * factor


@dataclass(frozen=True)
class ValueModel:
    """A critic: a value head on a `model` of its own, or on the policy if `model` is None."""

    head: ValueHead
    model: Model | None = None
    accumulating: Callable[[], AbstractContextManager[None]] = nullcontext  # goes around that model's backward pass
