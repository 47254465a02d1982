"""Samples -> padded or packed rows -> this context-parallel rank's slice of them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.samples import Sample
from megatron_rl.schedule.batch import Sequences


def to_device(tensor: Tensor) -> Tensor:
    """From pinned memory, so that the host does not wait for the GPU."""
    device = ranks.device()
    return tensor if tensor.device == device else tensor.pin_memory().to(device, non_blocking=True)


def zigzag(length: int, rank: int, size: int) -> Tensor:
    """The positions of a CP rank, in Megatron's order: pieces `rank` and `2 * size - 1 - rank` of `2 * size`."""
    positions = torch.arange(length)
    return positions if size == 1 else positions.view(2 * size, -1)[[rank, 2 * size - 1 - rank]].flatten()


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Shape:
    """The padded length of each sequence in a micro-batch, under one model's layout."""

    def __init__(self, config: Any, *, packing: bool) -> None:
        self.packing = packing
        self.cp_size = parallel_state.get_context_parallel_world_size()
        self.unit = 2 * self.cp_size if self.cp_size > 1 else 1
        self.row_unit = self.unit * (config.tensor_model_parallel_size if config.sequence_parallel else 1)
        if config.fp8 or getattr(config, "fp4", None):
            self.row_unit *= 32  # Their products take rows in blocks.
        # Pipeline stages that don't tell each other their shapes need one shape throughout.
        self.fixed = config.pipeline_model_parallel_size > 1 and not config.variable_seq_lengths

    def padded(self, length: int) -> int:
        return _round_up(max(2, length), self.unit)  # cuDNN's attention refuses a length of 1.

    def size(self, lengths: Sequence[int]) -> tuple[int, int]:
        """Rows and their width, before the CP slice."""
        if self.packing:
            return 1, _round_up(self.padded(sum(map(self.padded, lengths))), self.row_unit)
        return max(1, len(lengths)), _round_up(self.padded(max(lengths, default=0)), self.row_unit)

    def spans(self, lengths: Sequence[int], rows: int, width: int) -> list[int]:
        """One for each sample, then for any sequences that are only filler."""
        if not self.packing:
            return [width] * rows
        spans = [self.padded(length) for length in lengths]
        # No filler outgrows the longest sample, so that it costs no more attention and needs no further positions.
        longest, left = max([self.padded(self.row_unit), *spans]), width - sum(spans)
        return spans + [min(longest, left - start) for start in range(0, left, longest)]


@dataclass
class Packed(PackedSeqParams):
    """Megatron's parameters, with what the local layers would otherwise have to fetch from the device."""

    spans: tuple[int, ...] = ()
    balance: Any = None


class MicroBatch:
    """What a `forward` function gets. Its tensors are [rows, positions, ...], cut for CP and on the device."""

    def __init__(
        self,
        samples: Sequence[Sample],
        sequences: Sequences,
        indices: list[int],
        shape: Shape,
        size: tuple[int, int],
    ) -> None:
        lengths = [sequences.lengths[index] for index in indices]
        spans = shape.spans(lengths, *size)
        rank = parallel_state.get_context_parallel_rank()
        positions = [zigzag(span, rank, shape.cp_size) for span in spans]
        slot_BS = torch.repeat_interleave(torch.tensor([len(part) for part in positions])).view(size[0], -1)
        position_BS = torch.cat(positions).view(size[0], -1)
        filler = [0] * (len(spans) - len(indices))
        real_BS = position_BS < torch.tensor(lengths + filler)[slot_BS]
        entry_BS = torch.cat([sequences.starts[indices], torch.tensor(filler, dtype=torch.long)])[slot_BS] + position_BS
        loss_index_BS = sequences.loss_index[torch.where(real_BS, entry_BS + 1, -1)]

        self._samples = [samples[index] for index in indices]
        self._template = samples[:1]
        self._slot_BS, self._position_BS = torch.where(real_BS, slot_BS, -1), position_BS
        self._row_N, self._column_N = (loss_index_BS >= 0).nonzero(as_tuple=True)
        self._loss_index_N = loss_index_BS[self._row_N, self._column_N]  # into the global batch's loss tokens
        self._slot_N = slot_BS[self._row_N, self._column_N]

        self.input_ids = to_device(sequences.tokens[torch.where(real_BS, entry_BS, -1)])
        self.position_ids = to_device(position_BS)
        self.packed_seq_params = _packed(spans) if shape.packing else None

    def inputs(self, name: str) -> Tensor:
        """A sample field, lined up with `input_ids`. Padding is 0."""
        return self._lay_out(name, 0)

    def targets(self, name: str = "tokens") -> Tensor:
        """A sample field, lined up with what each position predicts."""
        return self._lay_out(name, 1)

    def _lay_out(self, name: str, shift: int) -> Tensor:
        like = (self._samples or self._template)[0].per_token(name)
        laid_out = like.new_zeros(*self._slot_BS.shape, *like.shape[1:])
        for slot, sample in enumerate(self._samples):
            here_BS = self._slot_BS == slot
            laid_out[here_BS] = sample.per_token(name)[self._position_BS[here_BS] + shift]
        return to_device(laid_out)


def _packed(spans: list[int]) -> Packed:
    # Padding counts as the end of its own sequence, where causal attention can't see it.
    bounds = to_device(torch.tensor([0, *itertools.accumulate(spans)], dtype=torch.int32))
    # No `_padded` bounds: Transformer Engine 2.12 would wait for the GPU in every layer, to compare them with these.
    return Packed(
        qkv_format="thd",
        cu_seqlens_q=bounds,
        cu_seqlens_kv=bounds,
        max_seqlen_q=max(spans),
        max_seqlen_kv=max(spans),
        spans=tuple(spans),
    )
