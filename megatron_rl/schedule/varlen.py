"""Causal attention for sequences of any lengths, whose queries are the last of their keys' positions."""

import functools
import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from megatron_rl.errors import brief, warn
from megatron_rl.ranks import to_device

# All but cuDNN's, which torch prefers from Hopper on. It builds a plan for each new shape, and ours seldom repeat.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Lengths:
    """Each sequence's number of queries and of keys, on the host and as bounds on the device."""

    def __init__(self, queries: Sequence[int], keys: Sequence[int]) -> None:
        self.queries = queries
        self.keys = keys
        self.query_bounds = bounds_of(queries)
        self.key_bounds = bounds_of(keys)


def bounds_of(lengths: Sequence[int]) -> Tensor:
    return to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32))


def attend(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float | None) -> Tensor:
    """All are [tokens, heads, channels]. On a GPU in half precision it is one fused call, with no mask."""
    if query.is_cuda and query.dtype != torch.float32 and _flash_works(query.dtype, query.shape[2], value.shape[2]):
        return in_one_call(query, key, value, lengths, scale)
    return by_sequence(query, key, value, lengths, scale)


def in_one_call(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float | None) -> Tensor:
    """The FlashAttention within torch. Its causal mask ends at the lower right, and it takes grouped heads."""
    sizes = (lengths.query_bounds, lengths.key_bounds, max(lengths.queries), max(lengths.keys))
    return torch.ops.aten._flash_attention_forward(query, key, value, *sizes, 0.0, True, False, scale=scale)[0]  # noqa: SLF001


def by_sequence(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float | None) -> Tensor:
    """Neighbours of one shape go together, as rows."""
    runs = [
        (len(list(run)), *shape) for shape, run in itertools.groupby(zip(lengths.queries, lengths.keys, strict=True))
    ]
    query_sizes = [rows * queries for rows, queries, _ in runs]
    key_sizes = [rows * keys for rows, _, keys in runs]
    outputs = []
    for (rows, _, _), *parts in zip(
        runs, query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True
    ):
        q, k, v = (part.unflatten(0, (rows, -1)).transpose(1, 2) for part in parts)
        outputs.append(causal(q, k, v, scale).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


@sdpa_kernel(ATTENTION_BACKENDS)
def causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float = 0.0) -> Tensor:
    """All are [rows, heads, positions, channels]."""
    queries, keys = query.shape[2], key.shape[2]
    if query.is_cuda:  # Not every fused kernel there takes grouped heads.
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    elif queries < keys < 2 * queries:  # A CPU skips the masked half only of a square.
        return causal(F.pad(query, (0, 0, keys - queries, 0)), key, value, scale, dropout)[:, :, -queries:]
    mask: Tensor | None = None
    if queries < keys and query.is_cuda:
        mask = causal_lower_right(queries, keys)
    elif queries < keys:
        mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=query.is_cpu
    )


@functools.cache
def _flash_works(dtype: torch.dtype, key_channels: int, value_channels: int) -> bool:
    """It is no public part of torch, and needs Ampere or later. So it must first agree with the public function."""
    generator = torch.Generator().manual_seed(0)
    sizes = ((8, 4, key_channels), (14, 2, key_channels), (14, 2, value_channels))
    query, key, value = (to_device(torch.randn(size, generator=generator).to(dtype)) for size in sizes)
    lengths = Lengths([5, 3], [5, 9])
    try:
        found = in_one_call(query, key, value, lengths, None)
        torch.testing.assert_close(found, by_sequence(query, key, value, lengths, None), atol=0.05, rtol=0)
    except (RuntimeError, AssertionError) as error:
        warn(
            f"torch's FlashAttention doesn't serve here ({brief(error, 200)}), so shared prefixes take one attention "
            "call a sample. If that is slower, set share_prefixes to false."
        )
        return False
    return True
