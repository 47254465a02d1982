"""A critic, as the passes see it: final hidden states to one value for each loss token."""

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
    """One float32 row of weights and then a bias, whole on every rank, and outside Megatron's DDP. It starts at 0."""

    def __init__(self, hidden_size: int) -> None:
        self.weight = torch.zeros(hidden_size + 1, dtype=torch.float32, device=ranks.device(), requires_grad=True)

    def __call__(self, source: Source, upstream: Tensor) -> Tensor:
        """Every TP rank works out the same values, and their gradients are summed, so each sends back its part."""
        part = 1 / parallel_state.get_tensor_model_parallel_world_size()
        states_NH = _with_gradient_times(select_rows(source.values, source.rows).float(), part)
        weight = _with_gradient_times(self.weight, part / upstream)
        return states_NH @ weight[:-1] + weight[-1]

    def gradient(self) -> Tensor:
        """The sum of all ranks' parts. Collective."""
        own = torch.zeros_like(self.weight) if self.weight.grad is None else self.weight.grad.clone()
        return DataParallelGroup(torch.distributed.group.WORLD).sum(own)


def _with_gradient_times(values: Tensor, factor: Tensor | float) -> Tensor:
    return values.detach() + (values - values.detach()) * factor


@dataclass(frozen=True)
class ValueModel:
    """A head on a `model` of its own, or with none on the policy."""

    head: ValueHead
    model: Model | None = None
    accumulating: Callable[[], AbstractContextManager[None]] = nullcontext  # goes around that model's backward pass
