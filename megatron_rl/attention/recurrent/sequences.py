"""Sequences that lie end to end, in the forms that the kernels of a recurrence take."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.attention.kernels import bounds_of
from megatron_rl.distributed.ranks import to_device

FLA_CHUNK = 64

# Takes tensors [N, L, ...] and the rows' first states, and returns the outputs [N, L, ...] and the final states.
RowKernel = Callable[[Sequence[Tensor], Tensor], tuple[Tensor, Tensor]]


class _Rows(NamedTuple):
    """Where sequences lie in batches of padded rows. The indices are on the device."""

    shapes: list[tuple[int, int]]  # the rows and the width of each batch
    token: Tensor  # the token at each position of all batches, or T for padding
    position_T: Tensor
    sequence: Tensor  # the sequence in each row of all batches
    row_N: Tensor


class Sequences:
    """The lengths of sequences that lie end to end. All layers share the indices that are made from them."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = lengths

    @cached_property
    def bounds(self) -> Tensor:
        """0 and the running totals of the lengths."""
        return bounds_of(self.lengths)

    @cached_property
    def sequence_T(self) -> Tensor:
        """Each token's sequence."""
        return to_device(torch.repeat_interleave(torch.tensor(self.lengths)).int())

    @cached_property
    def chunks(self) -> Tensor:
        """Each chunk's sequence and its number there. flash-linear-attention would wait for the GPU to list them."""
        counts = [-(-length // FLA_CHUNK) for length in self.lengths]
        pairs = [(sequence, number) for sequence, count in enumerate(counts) for number in range(count)]
        return to_device(torch.tensor(pairs, dtype=torch.int32))

    def in_rows(self, kernel: RowKernel, inputs: Sequence[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
        """Run a kernel that needs rows of one length, on tensors [T, ...] and a state for each sequence.

        Sequences of similar lengths form one batch, and are padded with zeros.
        """
        if len(set(self.lengths)) == 1:
            output, final = kernel([part.unflatten(0, (len(self.lengths), -1)) for part in inputs], states)
            return output.flatten(0, 1), final
        rows = self._rows
        sizes = [count * width for count, width in rows.shapes]
        padded = [F.pad(part, (0, 0) * (part.ndim - 1) + (0, 1)).index_select(0, rows.token) for part in inputs]
        states_by_batch = states.index_select(0, rows.sequence).split([count for count, _ in rows.shapes])
        outputs, finals = [], []
        for shape, first, *parts in zip(rows.shapes, states_by_batch, *(p.split(sizes) for p in padded), strict=True):
            output, final = kernel([part.unflatten(0, shape) for part in parts], first)
            outputs.append(output.flatten(0, 1))
            finals.append(final)
        return torch.cat(outputs).index_select(0, rows.position_T), torch.cat(finals).index_select(0, rows.row_N)

    @cached_property
    def _rows(self) -> _Rows:
        lengths = self.lengths
        *starts, total = itertools.accumulate(lengths, initial=0)
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        batches = [order[:1]]
        for index in order[1:]:
            if 3 * lengths[index] < 2 * lengths[batches[-1][0]]:  # Padding stays below a third of a row.
                batches.append([])
            batches[-1].append(index)
        shapes, tokens = [], []
        for batch in batches:
            position_L = torch.arange(lengths[batch[0]])
            start_N1, length_N1 = torch.tensor([(starts[index], lengths[index]) for index in batch]).split(1, 1)
            shapes.append((len(batch), len(position_L)))
            tokens.append(torch.where(position_L < length_N1, start_N1 + position_L, total).flatten())
        token, sequence = torch.cat(tokens), torch.tensor(order)
        return _Rows(shapes, *map(to_device, (token, token.argsort()[:total], sequence, sequence.argsort())))
