"""Paged attention as one Triton kernel, for single tokens and prefills alike.

A program takes one key head and a block of one sequence's queries, with all their query heads. It reads each key once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.attention.kernels import AttentionOptions
from megatron_rl.attention.paged import PAGE_TOKENS, PageTable

_LEAST_TILE = 16  # of `tl.dot`
_TILE_BYTES = 2**15  # of queries, and of keys with their values. Small GPUs have 99 KiB of shared memory.
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 2}


@triton.jit
def attention_kernel(
    query: tl.tensor,
    cache: tl.tensor,
    output: tl.tensor,
    blocks: tl.tensor,
    pages: tl.tensor,
    sinks: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_CHANNELS: tl.constexpr,
    VALUE_CHANNELS: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    HAS_SINKS: tl.constexpr,
) -> None:
    block, head = blocks + 4 * tl.program_id(0), tl.program_id(1)
    first_row, length, start, first_page = tl.load(block), tl.load(block + 1), tl.load(block + 2), tl.load(block + 3)
    end = start + length
    lane = tl.arange(0, QUERIES)
    token = tl.minimum(lane // GROUP, length - 1)  # Spare lanes repeat the last token, and store nothing.
    row, query_head = (first_row + token).to(tl.int64), head * GROUP + lane % GROUP
    key_channel, value_channel = tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    in_key, in_value = key_channel < KEY_CHANNELS, value_channel < VALUE_CHANNELS
    queries = query + row * row_stride + query_head * head_stride
    q = tl.load(queries[:, None] + key_channel[None, :], mask=in_key[None, :], other=0.0)

    if HAS_SINKS:
        peak = tl.load(sinks + query_head).to(tl.float32)
        total = tl.full((QUERIES,), 1.0, tl.float32)
    else:
        peak = tl.full((QUERIES,), -1e30, tl.float32)  # Finite, since a window may hide a whole tile from a query.
        total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, VALUE_TILE), tl.float32)
    first_key = 0
    if WINDOW >= 0:
        first_key = tl.maximum(start - WINDOW, 0)
    for tile in range(first_key, end, KEYS):
        position = tile + tl.arange(0, KEYS)
        written = tl.minimum(position, end - 1)  # The rest of a page may hold NaNs, which a weight of 0 would keep.
        entry = tl.load(pages + first_page + written // PAGE).to(tl.int64) * PAGE + written % PAGE
        pairs = cache + (entry * HEADS + head) * (KEY_CHANNELS + VALUE_CHANNELS)
        k = tl.load(pairs[None, :] + key_channel[:, None], mask=in_key[:, None], other=0.0)
        v = tl.load(pairs[:, None] + KEY_CHANNELS + value_channel[None, :], mask=in_value[None, :], other=0.0)
        scores = tl.dot(q, k, input_precision="ieee") * scale
        ago = (start + token)[:, None] - position[None, :]
        is_seen = ago >= 0
        if WINDOW >= 0:
            is_seen = is_seen & (ago <= WINDOW)
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        shrink, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        total = shrink * total + tl.sum(weights, axis=1)
        mixed = shrink[:, None] * mixed + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = new_peak

    outputs = output + (row * HEADS * GROUP + query_head) * VALUE_CHANNELS
    result = (mixed / total[:, None]).to(output.dtype.element_ty)
    is_real = lane < length * GROUP
    tl.store(outputs[:, None] + value_channel[None, :], result, mask=is_real[:, None] & in_value[None, :])


def constants(query: Tensor, cache: Tensor, options: AttentionOptions, *, has_prefill: bool) -> dict[str, int]:
    """Choose the kernel's compile-time arguments. A kind of layer has two sets, whatever the step's size."""
    group, key_channels = query.shape[1] // cache.shape[1], query.shape[2]
    value_channels = cache.shape[2] - key_channels
    key_tile, value_tile, least_queries = (
        max(_LEAST_TILE, triton.next_power_of_2(size)) for size in (key_channels, value_channels, group)
    )
    most = _TILE_BYTES // (2 * max(key_tile, value_tile) * query.element_size())
    keys = min(64, max(_LEAST_TILE, most))
    return {
        "HEADS": cache.shape[1],
        "GROUP": group,
        "KEY_CHANNELS": key_channels,
        "VALUE_CHANNELS": value_channels,
        "KEY_TILE": key_tile,
        "VALUE_TILE": value_tile,
        "QUERIES": max(least_queries, min(64, 2 * most)) if has_prefill else least_queries,
        "KEYS": keys,
        "PAGE": PAGE_TOKENS,
        "WINDOW": -1 if options.window is None else options.window,
        "HAS_SINKS": options.sinks_H is not None,
    }


def attend(query: Tensor, cache: Tensor, table: PageTable, options: AttentionOptions) -> Tensor:
    """Compute what `paged.with_torch` does, in one launch that copies no key."""
    if query.stride(2) != 1:
        query = query.contiguous()
    fixed = constants(query, cache, options, has_prefill=table.longest > 1)
    blocks_N4 = table.blocks(fixed["QUERIES"] // fixed["GROUP"])
    new = query.new_zeros if len(table.entry_T) < len(query) else query.new_empty
    output = new(*query.shape[:2], cache.shape[2] - query.shape[2])
    tensors = (query, cache, output, blocks_N4, table.pages, query if options.sinks_H is None else options.sinks_H)
    scale = options.scale or query.shape[2] ** -0.5
    with torch.cuda.device_of(query):  # Triton launches on the current device, wherever the tensors are.
        launch = attention_kernel[(len(blocks_N4), cache.shape[1])]
        launch(*tensors, query.stride(0), query.stride(1), float(scale), **fixed, **LAUNCH_OPTIONS)
    return output
