"""A live teacher, carried as its final hidden states and its output weight shard, never as logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.errors import require
from megatron_rl.head.source import Source
from megatron_rl.schedule.micro_batch import MicroBatch, to_device
from megatron_rl.schedule.output_layer import Hidden, hidden_source
from megatron_rl.schedule.step import Visit


@dataclass(frozen=True)
class Mixture:
    """A teacher whose logits are a weighted sum of several models'."""

    parts: Sequence[tuple[float, Sequence[Any]]]


class TeacherStates:
    """Filled by the teacher's forward pass, which has the student's samples in the student's micro-batches.

    Behind a prompt of its own, a loss token lies on another CP rank for the teacher than for the student. So states
    are filed by the token's index in the global batch, and shared over CP.
    """

    def __init__(self, share: float, sequence_N: Tensor, plan: list[list[int]]) -> None:
        self._share, self._sequence_N, self._plan = share, sequence_N, plan
        self._stored: dict[int, tuple[Tensor, Tensor, Tensor, float]] = {}

    def __call__(self, visit: Visit) -> None:
        require(isinstance(visit.output, Hidden), "A live teacher must be a GPTModel with Megatron's own output layer.")
        source = hidden_source(visit.output, visit.batch, None)
        indices_B = torch.tensor(sorted(self._plan[visit.number]), dtype=torch.long)
        starts, stops = (
            torch.searchsorted(self._sequence_N, indices_B, right=right).tolist() for right in (False, True)
        )
        index_N = torch.cat([indices_B[:0], *map(torch.arange, starts, stops)])
        states_NH = source.values.new_zeros(len(index_N), source.values.shape[1])
        states_NH[to_device(torch.searchsorted(index_N, visit.batch._loss_index_N))] = source.values[source.rows]
        if len(index_N) and parallel_state.get_context_parallel_world_size() > 1:
            dist.all_reduce(states_NH, group=parallel_state.get_context_parallel_group())
        # On the host until the student gets there: a whole step's states could fill the GPU.
        self._stored[visit.number] = (
            index_N,
            states_NH.to("cpu", non_blocking=True),
            visit.output.weight,
            source.scale,
        )

    def take(self, number: int, batch: MicroBatch) -> Source:
        index_N, states_NH, weight, scale = self._stored.pop(number)
        rows_N = to_device(torch.searchsorted(index_N, batch._loss_index_N))
        return Source(to_device(states_NH), weight.detach(), rows_N, scale * self._share)
