"""Attention over keys and values that lie in pages of a cache: one Triton kernel on a GPU, and plain torch elsewhere.

A cache is [entries, H, C], with each token's key and then its value along C. Page `n` is the `PAGE_TOKENS` entries from
`n * PAGE_TOKENS` on.

Axis suffixes: B sequences, Q their queries, L their keys, H key heads, G the query heads of each, C channels.
"""

import functools
import importlib
import itertools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.attention.kernels import AttentionOptions
from megatron_rl.base import compat
from megatron_rl.base.errors import brief, warn
from megatron_rl.distributed.ranks import to_device

PAGE_TOKENS = 16
_QUERY_BLOCK = 256  # the most queries of a sequence in one call of torch's, so that the mask stays small


class Span(NamedTuple):
    """The tokens of one sequence in a step: `length` of them, from position `start` on."""

    start: int
    length: int
    pages: "array[int]"  # of the whole sequence, as int32
    slot: int = 0  # of its state in the recurrent layers


@dataclass
class _Call:
    """Neighbouring rows of a step that torch attends to in one call."""

    rows: slice
    position_BQ: Tensor
    entries: Tensor  # [B x L]. Beyond its end, a sequence repeats its last entry.
    _masks: dict[int | None, Tensor] = field(default_factory=dict)  # by window

    def mask(self, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        """Return what to add to the scores, as [B, 1, Q x G, L]. For single queries, all layers share a small one."""
        if window in self._masks:
            return self._masks[window]
        count, queries = self.position_BQ.shape
        key_position_L = torch.arange(len(self.entries) // count, device=self.entries.device)
        ago_B1QL = self.position_BQ[:, None, :, None] - key_position_L
        is_hidden_B1QL = ago_B1QL < 0 if window is None else (ago_B1QL < 0) | (ago_B1QL > window)
        mask_B1QL = torch.zeros_like(is_hidden_B1QL, dtype=dtype).masked_fill_(is_hidden_B1QL, -torch.inf)
        if queries > 1:
            return mask_B1QL.repeat_interleave(group, 2)
        self._masks[window] = mask_B1QL
        return mask_B1QL


class PageTable:
    """Says where in the cache the tokens of a step's sequences lie. The spans are end to end in the step's row."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._pages = np.frombuffer(bytearray().join(span.pages for span in spans), dtype=np.int32)
        self._start_B = np.array([span.start for span in spans], dtype=np.int64)
        self._length_B = np.array([span.length for span in spans], dtype=np.int64)
        self._first_row_B = self._length_B.cumsum() - self._length_B
        self._first_page_B = np.cumsum([0, *(len(span.pages) for span in spans)])[:-1]
        self._blocks: dict[int, Tensor] = {}
        self.longest = int(self._length_B.max(initial=0))
        span_T = np.repeat(np.arange(len(spans)), self._length_B)
        self.position_T = np.arange(len(span_T)) + (self._start_B - self._first_row_B)[span_T]
        self.entry_T = self.entries(span_T, self.position_T)

    def entries(self, span: int | np.ndarray, position: np.ndarray) -> np.ndarray:
        """Return the cache's entries for these positions of the spans with these indices."""
        page = self._pages[self._first_page_B[span] + position // PAGE_TOKENS].astype(np.int64)
        return page * PAGE_TOKENS + position % PAGE_TOKENS

    @functools.cached_property
    def pages(self) -> Tensor:
        """The pages of all sequences, end to end on the device."""
        return to_device(torch.from_numpy(self._pages))

    def blocks(self, size: int) -> Tensor:
        """Cut the spans into blocks of up to `size` tokens, as rows of (row, length, position, index into `pages`)."""
        if size not in self._blocks:
            span_N, offset_N, length_N = self._cut(size)
            starts = [self._first_row_B[span_N] + offset_N, self._start_B[span_N] + offset_N]
            blocks_N4 = np.stack([starts[0], length_N, starts[1], self._first_page_B[span_N]], 1)
            self._blocks[size] = to_device(torch.from_numpy(blocks_N4.astype(np.int32)))
        return self._blocks[size]

    @functools.cached_property
    def calls(self) -> list[_Call]:
        """Divide the rows among torch's calls. Single tokens go together if their sequences are of similar lengths."""
        span_N, offset_N, length_N = self._cut(_QUERY_BLOCK)
        end_N = self._start_B[span_N] + offset_N + length_N

        def kind(block: int) -> int:
            return (int(end_N[block]) // 128).bit_length() if length_N[block] == 1 else -1 - block

        calls, row = [], 0
        for _, run in itertools.groupby(range(len(span_N)), kind):
            blocks = list(run)
            rows = slice(row, row + int(length_N[blocks].sum()))
            key_position_L = np.arange(end_N[blocks].max())
            entry_BL = self.entries(span_N[blocks, None], np.minimum(key_position_L, end_N[blocks, None] - 1))
            position_BQ = torch.from_numpy(self.position_T[rows]).view(len(blocks), -1)
            calls.append(_Call(rows, to_device(position_BQ), to_device(torch.from_numpy(entry_BL).flatten())))
            row = rows.stop
        return calls

    def _cut(self, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cut the spans into blocks of up to `size` tokens. Return each block's span, offset in it, and length."""
        count_B = -(-self._length_B // size)
        span_N = np.repeat(np.arange(len(count_B)), count_B)
        offset_N = (np.arange(len(span_N)) - (count_B.cumsum() - count_B)[span_N]) * size
        return span_N, offset_N, np.minimum(size, self._length_B[span_N] - offset_N)


Kernel = Callable[[Tensor, Tensor, PageTable, AttentionOptions], Tensor]


def attend(query: Tensor, cache: Tensor, table: PageTable, options: AttentionOptions) -> Tensor:
    """Attend from queries [S, heads, channels] to a cache that holds their own keys too. Padding gets zeros."""
    if not query.is_cuda:
        return with_torch(query, cache, table, options)
    has_sinks = options.sinks_H is not None
    kernel = _gpu_kernel(query.dtype, query.shape[1:], cache.shape[1:], options.window, has_sinks)
    return kernel(query, cache, table, options)


def with_torch(query: Tensor, cache: Tensor, table: PageTable, options: AttentionOptions) -> Tensor:
    """Attend by copying each sequence's keys and values out of the cache."""
    heads, channels = cache.shape[1], query.shape[2]
    group = query.shape[1] // heads
    outputs = []
    for call in table.calls:
        count, queries = call.position_BQ.shape
        pairs_BHLC = cache.index_select(0, call.entries).view(count, -1, *cache.shape[1:]).transpose(1, 2)
        keys, values = pairs_BHLC.tensor_split([channels], 3)
        # A key head's query heads count as further queries, so that no key is repeated for them.
        query_BHQC = query[call.rows].view(count, queries, heads, group, channels).transpose(1, 2).flatten(2, 3)
        parts = (query_BHQC, keys, values, call.mask(options.window, group, query.dtype))
        if query.is_cpu and options.sinks_H is None:
            output_BHQC = F.scaled_dot_product_attention(*parts, scale=options.scale)
        else:
            output_BHQC = _by_products(*parts, options)
        output_BQHGC = output_BHQC.unflatten(2, (queries, group)).transpose(1, 2)
        outputs.append(output_BQHGC.reshape(count * queries, heads * group, -1))
    if padding := len(query) - len(table.entry_T):
        outputs.append(query.new_zeros(padding, query.shape[1], cache.shape[2] - channels))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Attend over [B, H, positions, C] with explicit float32 scores. The queries alternate among their G heads."""
    scores = compat.float_product(query.flatten(0, 1), key.flatten(0, 1).mT).unflatten(0, query.shape[:2])
    scores *= options.scale or query.shape[3] ** -0.5
    scores += mask
    if options.sinks_H is not None:
        sinks_HG = options.sinks_H.float().view(query.shape[1], -1)
        sinks_BHQ1 = sinks_HG.repeat(len(query), 1, query.shape[2] // sinks_HG.shape[1])[..., None]
        scores = torch.cat([scores, sinks_BHQ1], 3)
    return scores.softmax(3)[..., : key.shape[2]].to(value.dtype) @ value


@functools.cache
def _gpu_kernel(
    dtype: torch.dtype, query_shape: torch.Size, entry_shape: torch.Size, window: int | None, has_sinks: bool
) -> Kernel:
    """Return the Triton kernel if it runs here, and agrees with torch, for this kind of layer. Or else torch's."""
    generator = torch.Generator().manual_seed(0)
    sizes = ((4, *query_shape), (2 * PAGE_TOKENS, *entry_shape), query_shape[:1])
    query, cache, sinks_H = (to_device(torch.randn(size, generator=generator).to(dtype)) for size in sizes)
    options = AttentionOptions(window=window, sinks_H=sinks_H if has_sinks else None)
    try:
        kernel = importlib.import_module("megatron_rl.attention.paged_triton").attend
        for length in (1, 3):  # A step with a prefill has a kernel of its own.
            arguments = (query, cache, PageTable([Span(PAGE_TOKENS, length, array("i", [1, 0]))]), options)
            torch.testing.assert_close(kernel(*arguments), with_torch(*arguments), atol=0.05, rtol=0)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warn(
            f"Triton's paged attention doesn't serve here ({brief(error, 200)}), so sampling uses slower torch "
            "kernels. Triton needs a C compiler, which CC can name."
        )
        return with_torch
    return kernel
