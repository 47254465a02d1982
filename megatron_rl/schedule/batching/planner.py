"""From a batch to its micro-batches, under one model's layout: who gets which samples, and what they share."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from megatron.core import parallel_state

from megatron_rl.attention.hooks import install_attention_hooks
from megatron_rl.attention.prefixes import Prefixes
from megatron_rl.attention.support import prefers_prefix_tree, prefix_tree_unsupported_setting
from megatron_rl.base.errors import require
from megatron_rl.base.options import at_least
from megatron_rl.schedule.batching.binpack import Plan, plan_micro_batches
from megatron_rl.schedule.batching.packing import MicroBatches, Padding
from megatron_rl.schedule.batching.sharing import SharingPlanner, keys_per_token
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.output_layer import unwrap
from megatron_rl.schedule.routed_experts import routed_inputs
from megatron_rl.types.batch import TokenBatch


@dataclass(frozen=True, kw_only=True)
class PassOptions:
    """How passes are cut and scored. docs/hooks.md describes each."""

    micro_batch_size: int = 1
    vocab_size: int | None = None
    temperature: float = 1.0
    packing: bool = False
    share_prefixes: bool = False
    max_tokens_per_micro_batch: int | None = None
    chunk_size: int | None = None
    one_pass: bool = True
    skip_zero_advantages: bool = False
    most_positions: int | None = None  # of a model with learned positions

    def __post_init__(self) -> None:
        at_least(self, 0, "micro_batch_size", "max_tokens_per_micro_batch", "temperature", "chunk_size", strictly=True)
        require(
            self.packing or self.max_tokens_per_micro_batch is None,
            "max_tokens_per_micro_batch: it needs packing. Set that.",
        )


@dataclass(frozen=True)
class MicroBatchPlan:
    """A plan, and whether it counts on its micro-batches to share their prefixes."""

    plan: Plan
    shares: bool

    @property
    def count(self) -> int:
        """Of each rank's micro-batches."""
        return len(self.plan[0])


def joined(parts: Sequence[MicroBatchPlan]) -> MicroBatchPlan:
    """On each rank, the micro-batches of one part after those of another."""
    by_rank = zip(*(part.plan for part in parts), strict=True)
    return MicroBatchPlan([list(itertools.chain(*own)) for own in by_rank], any(part.shares for part in parts))


class Planner:
    """For the first `lengths` inputs of each sample. All ranks that hold the same samples work out the same."""

    def __init__(self, model: Model, options: PassOptions, batch: TokenBatch, lengths: list[int]) -> None:
        self._model = model
        self._options = options
        self._batch = batch
        self._lengths = lengths
        self._may_share = options.share_prefixes and prefix_tree_unsupported_setting(model.config) is None

    @cached_property
    def _prefixes(self) -> Prefixes:
        if self._model.replays_routes:
            return Prefixes(list(map(routed_inputs, self._batch.samples, self._lengths)))
        return Prefixes(self._batch.inputs(self._lengths))

    def deal(self, indices: Iterable[int], count: int | None = None, *, may_share: bool = True) -> MicroBatchPlan:
        """Those of the samples that have any input, in `count` micro-batches a rank, or in as few as will do."""
        peers = self._batch.peers
        with peers.all_ranks_raise():
            dealt = self._deal(indices, count, may_share=may_share)
        # Peers need one number of micro-batches, and rows of one kind in case they need one shape.
        counts, sharing = zip(*peers.gather((dealt.count, dealt.shares)), strict=True)
        return MicroBatchPlan([own + [[] for _ in range(max(counts) - len(own))] for own in dealt.plan], any(sharing))

    def _deal(self, indices: Iterable[int], count: int | None, *, may_share: bool) -> MicroBatchPlan:
        options = self._options
        padding = self._padding(packing=options.packing)
        sizes = {index: padding.padded(self._lengths[index]) for index in indices if self._lengths[index]}
        budget = options.max_tokens_per_micro_batch
        budget = budget and max(1, budget // padding.row_unit) * padding.row_unit
        plain = self._plan(sizes, packing=options.packing, budget=budget, count=count)
        if not (self._may_share and may_share):
            return MicroBatchPlan(plain, shares=False)

        # With no budget, a shared micro-batch may be as large as the fullest would have been, and no larger.
        fullest = max(_positions(padding, [sizes[index] for index in held]) for own in plain for held in own)
        planner = SharingPlanner(
            self._prefixes,
            lambda trees, costs: self._plan(trees, packing=True, budget=budget or fullest, count=count, costs=costs),
            budget=budget or fullest,
            padded=padding.padded,
            keys_per_token=keys_per_token(self._model.config),
        )
        shared = planner.improve(plain)
        return MicroBatchPlan(shared or plain, shares=shared is not None)

    def cut(self, dealt: MicroBatchPlan) -> MicroBatches:
        """Lay out the plan's micro-batches. Every rank must call it."""
        packing = self._options.packing
        cores = [unwrap(chunk) for chunk in self._model.chunks]
        always_segments = self._model.forward is None and prefers_prefix_tree(cores, packing=packing)
        if not dealt.shares and not always_segments:
            return MicroBatches(self._batch, self._lengths, dealt.plan, self._padding(packing=packing))
        for core in cores:
            install_attention_hooks(core)
        prefixes = self._prefixes if dealt.shares else None
        packs = packing and not always_segments
        return MicroBatches(self._batch, self._lengths, dealt.plan, self._padding(packing=True), prefixes, packs=packs)

    def _padding(self, *, packing: bool) -> Padding:
        return Padding(self._model.config, packing=packing, longest=self._model.setting("max_sequence_length"))

    def _plan(
        self,
        sizes: Mapping[int, int],
        *,
        packing: bool,
        budget: int | None,
        count: int | None,
        costs: Mapping[int, float] | None = None,
    ) -> Plan:
        interleaved = len(self._model.chunks) > 1
        return plan_micro_batches(
            sizes,
            dp_size=parallel_state.get_data_parallel_world_size() // self._batch.peers.size,
            micro_batch_size=self._options.micro_batch_size,
            packing=packing,
            max_tokens=budget,
            multiple_of=self._model.config.microbatch_group_size_per_vp_stage if interleaved else 1,
            count=count,
            costs=costs,
        )


def _positions(padding: Padding, lengths: Sequence[int]) -> int:
    rows, width = padding.size(lengths)
    return rows * width
