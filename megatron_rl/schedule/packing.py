"""Samples -> padded or packed rows -> this context-parallel rank's slice of them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.batch import TokenBatch
from megatron_rl.objectives.metrics import Tally
from megatron_rl.schedule.plan import Plan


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


def in_steps(width: int) -> int:
    """Rounded up to one of four widths between two powers of 2, and to a multiple of 64."""
    return _round_up(width, max(64, 2 ** (width - 1).bit_length() // 8))


def _experts_span_replicas(config: TransformerConfig) -> bool:
    return (
        config.tensor_model_parallel_size % (config.expert_model_parallel_size * config.expert_tensor_parallel_size) > 0
    )


class Padding:
    """The padded length of each sequence in a micro-batch, under one model's layout."""

    def __init__(self, config: TransformerConfig, *, packing: bool, longest: int | None = None) -> None:
        self.packing = packing
        self.cp_size = parallel_state.get_context_parallel_world_size()
        self.unit = 2 * self.cp_size if self.cp_size > 1 else 1
        self.row_unit = self.unit * (config.tensor_model_parallel_size if config.sequence_parallel else 1)
        if config.fp8 or getattr(config, "fp4", None):
            self.row_unit *= 32  # Their products take rows in blocks.
        # Pipeline stages that don't tell each other their shapes need one shape throughout.
        unannounced = config.pipeline_model_parallel_size > 1 and not config.variable_seq_lengths
        # So do DP ranks that share experts and all-gather their tokens.
        all_gathered = config.num_moe_experts and config.moe_token_dispatcher_type == "allgather"
        self.fixed = unannounced or bool(all_gathered and _experts_span_replicas(config))
        self._longest = longest

    def padded(self, length: int) -> int:
        return _round_up(max(2, length), self.unit)  # cuDNN's attention refuses a length of 1.

    def size(self, lengths: Sequence[int]) -> tuple[int, int]:
        """Rows and their width, before the CP slice."""
        if self.packing:
            return 1, _round_up(self.padded(sum(map(self.padded, lengths))), self.row_unit)
        width = self.padded(max(lengths, default=0))
        if ranks.device().type == "cuda":  # cuDNN's attention builds a graph for each new shape.
            stepped = _round_up(in_steps(width), self.row_unit)
            # Learned positions end at the model's longest sequence.
            width = max(width, min(stepped, (self._longest or stepped) // self.row_unit * self.row_unit))
        return max(1, len(lengths)), _round_up(width, self.row_unit)

    def spans(self, lengths: Sequence[int], rows: int, width: int) -> list[int]:
        """One for each sample, then for any sequences that are only filler."""
        if not self.packing:
            return [width] * rows
        spans = [self.padded(length) for length in lengths]
        # No filler outgrows the longest sample, so that it costs no more attention and needs no further positions.
        longest, left = max([self.padded(self.row_unit), *spans]), width - sum(spans)
        return spans + [min(longest, left - start) for start in range(0, left, longest)]


@dataclass(kw_only=True)
class Balance:
    """What an MoE router needs to give each sequence's balancing loss its share of the global batch."""

    slot_S: Tensor  # each position's sequence within the micro-batch; -1 for padding
    slots: int
    sequences: int  # of the global batch
    upstream: Tensor
    tally: Tally
    reported: set[int] = field(default_factory=set)  # layers; recomputation visits them twice


@dataclass
class Packed(PackedSeqParams):
    """Megatron's parameters, with what the local layers would otherwise have to fetch from the device."""

    spans: tuple[int, ...] = ()
    balance: Balance | None = None


class MicroBatch:
    """What a `forward` function gets. Its tensors are [rows, positions, ...], cut for CP and on the device."""

    def __init__(
        self, batch: TokenBatch, indices: list[int], lengths: list[int], padding: Padding, size: tuple[int, int]
    ) -> None:
        spans = padding.spans(lengths, *size)
        rank = parallel_state.get_context_parallel_rank()
        positions = [zigzag(span, rank, padding.cp_size) for span in spans]
        slot_BS = torch.repeat_interleave(torch.tensor([len(part) for part in positions])).view(size[0], -1)
        position_BS = torch.cat(positions).view(size[0], -1)
        filler = [0] * (len(spans) - len(indices))
        real_BS = position_BS < torch.tensor(lengths + filler)[slot_BS]
        entry_BS = torch.cat([batch.starts_B[indices], torch.tensor(filler, dtype=torch.long)])[slot_BS] + position_BS
        loss_index_BS = batch.loss_index_T[torch.where(real_BS, entry_BS + 1, -1)]

        self.samples = [batch.samples[index] for index in indices]
        self._template = batch.samples[:1]
        self.slot_BS, self._position_BS = torch.where(real_BS, slot_BS, -1), position_BS
        self.row_N, self.column_N = (loss_index_BS >= 0).nonzero(as_tuple=True)
        self.loss_index_N = loss_index_BS[self.row_N, self.column_N]  # into the global batch's loss tokens
        self.slot_N = slot_BS[self.row_N, self.column_N]

        self.input_ids = to_device(batch.tokens_T[torch.where(real_BS, entry_BS, -1)])
        self.position_ids = to_device(position_BS)
        self.packed_seq_params = _packed(spans) if padding.packing else None

    def inputs(self, name: str) -> Tensor:
        """A sample field, lined up with `input_ids`. Padding is 0."""
        return self._lay_out(name, 0)

    def targets(self, name: str = "tokens") -> Tensor:
        """A sample field, lined up with what each position predicts."""
        return self._lay_out(name, 1)

    def _lay_out(self, name: str, shift: int) -> Tensor:
        like = (self.samples or self._template)[0].per_token(name)
        laid_out = like.new_zeros(*self.slot_BS.shape, *like.shape[1:])
        for slot, sample in enumerate(self.samples):
            here_BS = self.slot_BS == slot
            laid_out[here_BS] = sample.per_token(name)[self._position_BS[here_BS] + shift]
        return to_device(laid_out)


class Cut:
    """A batch in the micro-batches of a plan: the size of every rank's, and the content of this rank's."""

    def __init__(self, batch: TokenBatch, lengths: list[int], plan: Plan, padding: Padding) -> None:
        sizes = [[padding.size([lengths[index] for index in indices]) for indices in own] for own in plan]
        self.largest = (max(rows for own in sizes for rows, _ in own), max(width for own in sizes for _, width in own))
        if padding.fixed:
            sizes = [[self.largest] * len(own) for own in sizes]
        self.positions = sum(rows * width for own in sizes for rows, width in own)  # on all ranks, padding included
        self.sequences = sum(length > 0 for length in lengths)
        rank = parallel_state.get_data_parallel_rank()
        self._batch = batch
        self._lengths = lengths
        self._padding = padding
        self._plan = plan[rank]
        self._sizes = sizes[rank]

    def __len__(self) -> int:
        return len(self._plan)

    def micro_batch(self, number: int) -> MicroBatch:
        indices = self._plan[number]
        lengths = [self._lengths[index] for index in indices]
        return MicroBatch(self._batch, indices, lengths, self._padding, self._sizes[number])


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
