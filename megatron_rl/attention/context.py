"""The interface between a model's layers and the layout of the row that they are given."""

from dataclasses import dataclass
from typing import Protocol

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_rl.attention.kernels import AttentionOptions
from megatron_rl.attention.recurrent.recurrence import Recurrence


class SequenceContext(Protocol):
    """Knows which tokens come before each token of a row: other tokens in the row, or those of a cache too."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, options: AttentionOptions) -> Tensor:
        """Compute one layer's attention. The inputs and the result are [S, heads, channels].

        Under context parallelism, every CP rank must call it.
        """

    def scan(self, inputs_SX: Tensor, layer: int, recurrence: Recurrence) -> Tensor:
        """Compute one recurrent layer's convolution and recurrence, as [S, channels].

        Under context parallelism, every CP rank must call it.
        """


class PositionedContext(SequenceContext, Protocol):
    """A context that also gives each token's position, because Megatron can't count the positions from the row."""

    position_S: Tensor  # on the device
    position_limit: int  # above every position


@dataclass
class ContextParams(PackedSeqParams):
    """Carries a context to every layer, recomputed ones too. Megatron takes the row for an unpacked one."""

    context: PositionedContext | None = None
    balance: object = None  # for the MoE routers, as in `PackedParams`
    routes: object = None

    @classmethod
    def of(cls, context: PositionedContext) -> "ContextParams":
        """Wrap a context as the `packed_seq_params` of a model's forward pass."""
        # Megatron keeps a table of RoPE angles for each size, and cuts it in two pieces for each CP rank.
        size = 2 * parallel_state.get_context_parallel_world_size() * 2 ** context.position_limit.bit_length()
        return cls(qkv_format="sbhd", max_seqlen_q=size, max_seqlen_kv=size, context=context)


def zigzag(length: int, rank: int, size: int) -> Tensor:
    """Return the positions that a CP rank holds, in Megatron's order: pieces `rank` and `-1 - rank` of `2 * size`."""
    positions = torch.arange(length)
    if size == 1:
        return positions
    return positions.view(2 * size, -1)[[rank, 2 * size - 1 - rank]].flatten()
