"""Samples -> padded or packed rows -> this context-parallel rank's slice of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_rl.attention.context import ContextParams, zigzag
from megatron_rl.attention.packed import PackedParams
from megatron_rl.attention.prefixes import Prefixes, Tree
from megatron_rl.attention.tree import PrefixTree
from megatron_rl.distributed import ranks
from megatron_rl.distributed.ranks import to_device
from megatron_rl.objectives.metrics import Tally
from megatron_rl.schedule.batching.binpack import Plan
from megatron_rl.types.batch import TokenBatch
from megatron_rl.types.samples import Sample


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def bucketed_width(width: int) -> int:
    """Rounded up to one of four widths between two powers of 2, and to a multiple of 64."""
    return _round_up(width, max(64, 2 ** (width - 1).bit_length() // 8))


in_steps = bucketed_width


def experts_span_replicas(config: TransformerConfig) -> bool:
    return (
        config.tensor_model_parallel_size % (config.expert_model_parallel_size * config.expert_tensor_parallel_size) > 0
    )


def row_multiple(config: TransformerConfig) -> int:
    """What must divide the width of a row on one CP rank."""
    multiple = config.tensor_model_parallel_size if config.sequence_parallel else 1
    if config.fp8 or getattr(config, "fp4", None):
        return multiple * 32  # Their products take rows in blocks.
    return multiple


class Padding:
    """The padded length of each sequence in a micro-batch, under one model's layout."""

    def __init__(self, config: TransformerConfig, *, packing: bool, longest: int | None = None) -> None:
        self.packing = packing
        self.cp_size = parallel_state.get_context_parallel_world_size()
        self.unit = 2 * self.cp_size if self.cp_size > 1 else 1
        self.row_unit = self.unit * row_multiple(config)
        # Pipeline stages that don't tell each other their shapes need one shape throughout.
        unannounced = config.pipeline_model_parallel_size > 1 and not config.variable_seq_lengths
        # So do DP ranks that share experts and all-gather their tokens.
        all_gathered = config.num_moe_experts and config.moe_token_dispatcher_type == "allgather"
        self.fixed = unannounced or bool(all_gathered and experts_span_replicas(config))
        self._longest = longest

    def padded(self, length: int) -> int:
        return _round_up(max(2, length), self.unit)  # cuDNN's attention refuses a length of 1.

    def size(self, lengths: Sequence[int]) -> tuple[int, int]:
        """Rows and their width, before the CP slice."""
        if self.packing:
            return 1, _round_up(self.padded(sum(map(self.padded, lengths))), self.row_unit)
        width = self.padded(max(lengths, default=0))
        if ranks.device().type == "cuda":  # cuDNN's attention builds a graph for each new shape.
            stepped = _round_up(bucketed_width(width), self.row_unit)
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

    column_T: Tensor  # where each sample's tokens lie on this CP rank. A shared token stands once for each sample.
    slot_T: Tensor  # their samples, within the micro-batch
    slots: int
    sequences: int  # of the global batch
    upstream: Tensor
    tally: Tally
    reported: set[int] = field(default_factory=set)  # layers; recomputation visits them twice


class MicroBatch:
    """A model's inputs [rows, positions], cut for CP and on the device, and where their loss tokens lie."""

    samples: list[Sample]
    input_ids: Tensor
    position_ids: Tensor
    packed_seq_params: PackedParams | ContextParams | None
    row_N: Tensor
    column_N: Tensor
    slot_N: Tensor  # into `samples`
    loss_index_N: Tensor  # into the batch's loss tokens
    column_T: Tensor  # of a single row: see `Balance`
    slot_T: Tensor
    position_T: Tensor  # within its sample
    repeats_positions = False  # whether several loss tokens may lie at one position


class SharedMicroBatch(MicroBatch):
    """One row of segments. Each sample reuses the first `reused` tokens of the sample before it."""

    def __init__(self, batch: TokenBatch, tree: Tree, lengths: list[int], reused: Sequence[int], width: int) -> None:
        cp_group = parallel_state.get_context_parallel_group()
        segments = PrefixTree(lengths, reused, width, cp_group.rank(), cp_group.size())
        self.repeats_positions = any(reused)
        entry_T = batch.starts_B[list(tree)][segments.slot_T] + segments.position_T
        loss_index_T = batch.loss_index_T[entry_T + 1]
        here_T = segments.column_T >= 0
        scored_T = here_T & (loss_index_T >= 0)

        self.samples = [batch.samples[index] for index in tree]
        self.input_ids = to_device(segments.lay_out(batch.tokens_T[entry_T]))[None]
        self.position_ids = segments.position_S[None]
        self.packed_seq_params = ContextParams.of(segments)
        self.column_N = segments.column_T[scored_T]
        self.row_N = torch.zeros_like(self.column_N)
        self.slot_N = segments.slot_T[scored_T]
        self.loss_index_N = loss_index_T[scored_T]
        self.column_T = segments.column_T[here_T]
        self.slot_T = segments.slot_T[here_T]
        self.position_T = segments.position_T[here_T]


class PlainMicroBatch(MicroBatch):
    """Each sample in a row or a span of its own. A `forward` function gets this."""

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
        self._template = batch.template
        self._slot_BS, self._position_BS = torch.where(real_BS, slot_BS, -1), position_BS
        self.row_N, self.column_N = (loss_index_BS >= 0).nonzero(as_tuple=True)
        self.loss_index_N = loss_index_BS[self.row_N, self.column_N]
        self.slot_N = slot_BS[self.row_N, self.column_N]
        self.column_T = real_BS[0].nonzero()[:, 0]
        self.slot_T = slot_BS[0, self.column_T]
        self.position_T = position_BS[0, self.column_T]

        self.input_ids = to_device(batch.tokens_T[torch.where(real_BS, entry_BS, -1)])
        self.position_ids = to_device(position_BS)
        self.packed_seq_params = PackedParams.of(spans) if padding.packing else None

    def inputs(self, name: str) -> Tensor:
        """A sample field, lined up with `input_ids`. Padding is 0."""
        return self._lay_out(name, 0)

    def targets(self, name: str = "tokens") -> Tensor:
        """A sample field, lined up with what each position predicts."""
        return self._lay_out(name, 1)

    def _lay_out(self, name: str, shift: int) -> Tensor:
        like = (self.samples or self._template)[0].per_token(name)
        laid_out = like.new_zeros(*self._slot_BS.shape, *like.shape[1:])
        for slot, sample in enumerate(self.samples):
            here_BS = self._slot_BS == slot
            laid_out[here_BS] = sample.per_token(name)[self._position_BS[here_BS] + shift]
        return to_device(laid_out)


@dataclass(frozen=True, kw_only=True)
class _Load:
    """What one holder of samples has planned."""

    sizes: list[tuple[int, int]]
    sequences: int
    given: int
    saved: int


class MicroBatches:
    """A batch in the micro-batches of a plan: the size of every rank's, and the content of this rank's.

    With `prefixes`, the samples of a micro-batch share what they can. One that has nothing to share is laid out as
    Megatron does if `packs`, and otherwise as segments too. Building one gathers the sizes from the batch's peers.
    """

    def __init__(
        self,
        batch: TokenBatch,
        lengths: list[int],
        plan: Plan,
        padding: Padding,
        prefixes: Prefixes | None = None,
        *,
        packs: bool = True,
    ) -> None:
        self._batch = batch
        self._lengths = lengths
        self._padding = padding
        self._prefixes = prefixes
        self._packs = packs
        planned = [indices for own in plan for indices in own]
        reports = batch.peers.gather(
            _Load(
                sizes=[self._size(indices) for indices in planned],
                sequences=sum(length > 0 for length in lengths),
                given=sum(lengths[index] for indices in planned for index in indices),
                saved=sum(self._saved(indices) for indices in planned),
            )
        )
        sizes = [size for report in reports for size in report.sizes]
        self.largest = (max(rows for rows, _ in sizes), max(width for _, width in sizes))
        if padding.fixed:
            sizes = [self.largest] * len(sizes)
        self.positions = sum(rows * width for rows, width in sizes)  # on all ranks, padding included
        self.sequences = sum(report.sequences for report in reports)
        self.given = sum(report.given for report in reports)
        self.computed = self.given - sum(report.saved for report in reports)
        rank = parallel_state.get_data_parallel_rank()
        self.own = plan[rank if batch.peers.group is None else 0]
        self._sizes = sizes[rank * len(self.own) : (rank + 1) * len(self.own)]

    def __len__(self) -> int:
        return len(self.own)

    def _saved(self, indices: list[int]) -> int:
        return 0 if self._prefixes is None else sum(self._prefixes.reused(self._prefixes.ordered(indices)))

    def _size(self, indices: list[int]) -> tuple[int, int]:
        lengths = [self._lengths[index] for index in indices]
        saved = self._saved(indices)
        return self._padding.size([sum(lengths) - saved] if saved else lengths)

    def micro_batch(self, number: int) -> MicroBatch:
        indices, size = self.own[number], self._sizes[number]
        if self._packs and not self._saved(indices):
            lengths = [self._lengths[index] for index in indices]
            return PlainMicroBatch(self._batch, indices, lengths, self._padding, size)
        tree = tuple(indices) if self._prefixes is None else self._prefixes.ordered(indices)
        reused = [0] * len(tree) if self._prefixes is None else self._prefixes.reused(tree)
        return SharedMicroBatch(self._batch, tree, [self._lengths[index] for index in tree], reused, size[1])
