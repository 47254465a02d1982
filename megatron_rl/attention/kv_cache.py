"""What decoding keeps of earlier tokens on this rank, and the context of a decoding step, which reads and extends it.

An attention layer keeps pages of keys and values. A recurrent layer keeps one slot of state for each sequence. Which
sequence has which page or slot is decided in decoding/.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from megatron_rl.attention import paged
from megatron_rl.attention.kernels import AttentionOptions
from megatron_rl.attention.paged import PAGE_TOKENS, PageTable, Span
from megatron_rl.attention.recurrent.recurrence import Recurrence, State
from megatron_rl.attention.recurrent.segments import Segments
from megatron_rl.distributed import ranks
from megatron_rl.distributed.ranks import to_device

BLANK_SLOT = 0  # It holds the state before any token, and no sequence ever takes it.


class KVCache:
    """The pages and slots of this rank's layers. A layer gets its tensors when it first runs, in its own shapes."""

    def __init__(self) -> None:
        self.pages = 1
        self.slots = 1
        self._pairs: dict[int, Tensor] = {}  # by layer: [entries, key heads, the key's and then the value's channels]
        self._states: dict[int, State] = {}

    def pairs(self, layer: int, key_THC: Tensor, value_THC: Tensor) -> Tensor:
        """Return the entries of an attention layer that has keys and values like these."""
        if layer not in self._pairs:
            shape = (self.pages * PAGE_TOKENS, key_THC.shape[1], key_THC.shape[2] + value_THC.shape[2])
            self._pairs[layer] = torch.empty(shape, dtype=key_THC.dtype, device=ranks.device())
        return self._pairs[layer]

    def states(self, layer: int, recurrence: Recurrence, dtype: torch.dtype) -> State:
        """Return the slots of a recurrent layer whose activations have this dtype."""
        if layer not in self._states:
            self._states[layer] = recurrence.new_state(self.slots, dtype)
        return self._states[layer]

    def page_bytes(self) -> list[int]:
        """List the bytes of one page in each attention layer that has run."""
        return [pairs.nbytes // self.pages for pairs in self._pairs.values()]

    def slot_bytes(self) -> list[int]:
        """List the bytes of one slot in each recurrent layer that has run."""
        return [sum(part.nbytes for part in state) // self.slots for state in self._states.values()]

    def grow(self, pages: int, slots: int) -> None:
        """Make room for this many pages and slots. One layer at a time is held twice."""
        if pages <= self.pages and slots <= self.slots:
            return
        self.pages, self.slots = max(pages, self.pages), max(slots, self.slots)
        for layer in self._pairs:
            self._pairs[layer] = _extended(self._pairs[layer], self.pages * PAGE_TOKENS)
        for layer in self._states:
            self._states[layer] = State(*(_extended(part, self.slots) for part in self._states[layer]))
        torch.cuda.empty_cache()  # Or torch would keep the smaller tensors' memory, which NCCL may need.


def _extended(tensor: Tensor, rows: int) -> Tensor:
    if rows == len(tensor):
        return tensor
    larger = tensor.new_empty(rows, *tensor.shape[1:])
    larger[: len(tensor)] = tensor
    return larger


class Cached:
    """The context of one decoding step. Its row holds the spans, those of a single token first, and then padding.

    A sequence that starts within another's page gets copies of those entries: `copied_entries` has the source of each.
    A source may be written in this same step. Likewise, `copied_slots` has the source of each new sequence's state.
    """

    def __init__(
        self,
        cache: KVCache,
        spans: Sequence[Span],
        copied_entries: Mapping[int, int],
        copied_slots: Mapping[int, int],
        width: int,
    ) -> None:
        self._cache = cache
        self._spans = spans
        self._copied_slots = _targets_and_sources(copied_slots)
        self._written: set[int] = set()
        self.table = PageTable(spans)
        self._entry_T = to_device(torch.from_numpy(self.table.entry_T))
        self._copied_entries = _targets_and_sources(copied_entries)
        position_T = self.table.position_T
        self.position_S = to_device(torch.from_numpy(np.pad(position_T, (0, width - len(position_T)))))
        self.position_limit = int(position_T.max(initial=0)) + 1

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, options: AttentionOptions) -> Tensor:
        """Add one layer's new keys and values to the cache, and compute its attention, as [S, heads, channels].

        A layer that reuses an earlier layer's keys and values passes that one's number, and adds nothing.
        """
        pairs = self._cache.pairs(layer, key, value)
        if not self._spans:
            return query.new_zeros(*query.shape[:2], value.shape[2])
        if layer not in self._written:
            self._written.add(layer)
            pairs.index_copy_(0, self._entry_T, torch.cat([key, value], 2)[: len(self._entry_T)])
            _copy_rows(pairs, self._copied_entries)
        return paged.attend(query, pairs, self.table, options)

    def scan(self, inputs_SX: Tensor, layer: int, recurrence: Recurrence) -> Tensor:
        """Run a recurrent layer over each span, from its sequence's state, which this updates. Return [S, channels]."""
        states = self._cache.states(layer, recurrence, inputs_SX.dtype)
        for part in states:
            _copy_rows(part, self._copied_slots)
        slot_B, singles, prefills = self._for_scans
        tokens = len(self._entry_T)
        outputs = []
        if singles:
            outputs.append(recurrence.step(inputs_SX[:singles], states, slot_B[:singles]))
        if prefills is not None:
            initial = State(*(part.index_select(0, slot_B[singles:]) for part in states))
            output, final = prefills.prefill(recurrence, inputs_SX[singles:tokens], initial)
            outputs.append(output)
            for part, rows in zip(states, final, strict=True):
                part.index_copy_(0, slot_B[singles:], rows)
        if tokens < len(inputs_SX):
            outputs.append(inputs_SX.new_zeros(len(inputs_SX) - tokens, recurrence.output_channels))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    @cached_property
    def _for_scans(self) -> tuple[Tensor, int, Segments | None]:
        """Each span's slot, the number of spans of a single token, and the segments of the others."""
        slot_B = to_device(torch.tensor([span.slot for span in self._spans], dtype=torch.long))
        lengths = [span.length for span in self._spans if span.length > 1]
        return slot_B, len(self._spans) - len(lengths), Segments(lengths, [-1] * len(lengths)) if lengths else None


def _targets_and_sources(copied: Mapping[int, int]) -> Tensor | None:
    return to_device(torch.tensor([list(copied), list(copied.values())])) if copied else None


def _copy_rows(tensor: Tensor, copied_2N: Tensor | None) -> None:
    if copied_2N is not None:
        tensor.index_copy_(0, copied_2N[0], tensor.index_select(0, copied_2N[1]))
