"""The arithmetic of causal attention: the softmax, the sliding window and the sinks.

A sequence may have more keys than queries. Its queries then stand at the last of its keys' positions.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from megatron_rl.base.errors import brief, warn
from megatron_rl.distributed.ranks import to_device

# All but cuDNN's, which torch prefers from Hopper on. It builds a plan for each new shape, and ours seldom repeat.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

MOST_FLASH_CHANNELS = 256  # in a head. For wider ones, torch has only its memory-efficient kernel.
_QUERY_BLOCK = 1024  # the most queries under one explicit mask, so that the mask stays small


@dataclass(frozen=True)
class AttentionOptions:
    """The softmax scale, the sliding window and the sinks of one layer's attention."""

    scale: float | None = None
    window: int | None = None  # how many earlier keys a query sees
    sinks_H: Tensor | None = None  # for each head, the logit of one more key, whose value is 0

    @classmethod
    def of(
        cls, config: TransformerConfig, layer_number: int, scale: float | None, sinks_H: Tensor | None
    ) -> "AttentionOptions":
        """Return the options of the layer with this number, which Megatron counts from 1."""
        has_window = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        return cls(scale, config.window_size[0] if has_window else None, sinks_H)


class Lengths:
    """Each sequence's number of queries and of keys, on the host and as bounds on the device."""

    def __init__(self, queries: Sequence[int], keys: Sequence[int]) -> None:
        self.queries = queries
        self.keys = keys
        self.query_bounds = bounds_of(queries)
        self.key_bounds = bounds_of(keys)


def bounds_of(lengths: Sequence[int]) -> Tensor:
    """Return 0 and the running totals of the lengths, on the device, as variable-length kernels take them."""
    return to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32))


def attend(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, options: AttentionOptions) -> Tensor:
    """Attend within sequences that lie end to end as [tokens, heads, channels], in one fused call where possible."""
    if _may_fuse(query, options):
        return in_one_call(query, key, value, lengths, options)
    if query.is_cuda and query.shape[-1] > MOST_FLASH_CHANNELS and torch.is_grad_enabled():
        # Otherwise backward would keep a shared prefix's keys once for each sample and each query head.
        return checkpoint(
            by_sequence, query, key, value, lengths, options, use_reentrant=False, preserve_rng_state=False
        )
    return by_sequence(query, key, value, lengths, options)


def _may_fuse(query: Tensor, options: AttentionOptions) -> bool:
    if not query.is_cuda or query.dtype == torch.float32 or query.shape[-1] > MOST_FLASH_CHANNELS:
        return False
    return _flash_works(query.dtype, query.shape[-1], options.window is not None, options.sinks_H is not None)


def in_one_call(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, options: AttentionOptions) -> Tensor:
    """Attend with torch's FlashAttention. Its causal mask ends at the lower right, and it takes grouped heads."""
    channels = value.shape[2]
    if channels < key.shape[2]:  # The kernel takes one width, and some models' values are narrower than their keys.
        value = F.pad(value, (0, key.shape[2] - channels))
    return _Flash.apply(query, key, value, options.sinks_H, lengths, options)[..., :channels]


class _Flash(torch.autograd.Function):
    """FlashAttention, with sinks in linear memory.

    A sink only adds to each query's logsumexp. So it scales the output, and given that output and that logsumexp,
    FlashAttention's own backward is exact.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks_H: Tensor | None,
        lengths: Lengths,
        options: AttentionOptions,
    ) -> Tensor:
        ctx.sizes = (lengths.query_bounds, lengths.key_bounds, max(lengths.queries), max(lengths.keys))
        ctx.keywords = {"scale": options.scale}
        if options.window is not None:
            ctx.keywords |= {"window_size_left": options.window, "window_size_right": 0}
        flash = torch.ops.aten._flash_attention_forward  # noqa: SLF001
        output, logsumexp_HT, *ctx.random_state, _ = flash(
            query, key, value, *ctx.sizes, 0.0, True, False, **ctx.keywords
        )
        if sinks_H is not None:
            sinks_H1 = sinks_H.float()[:, None]
            output.mul_(torch.sigmoid(logsumexp_HT - sinks_H1).T[:, :, None])
            logsumexp_HT = torch.logaddexp(logsumexp_HT, sinks_H1)
        ctx.save_for_backward(query, key, value, output, logsumexp_HT, sinks_H)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp_HT, sinks_H = ctx.saved_tensors
        flash = torch.ops.aten._flash_attention_backward  # noqa: SLF001
        saved = (query, key, value, output, logsumexp_HT)
        grads = flash(grad.contiguous(), *saved, *ctx.sizes, 0.0, True, *ctx.random_state, **ctx.keywords)
        sinks_grad_H = None
        if ctx.needs_input_grad[3]:
            weights_HT = torch.exp(sinks_H.float()[:, None] - logsumexp_HT)
            along_output_TH = (grad.float() * output).sum(2)
            sinks_grad_H = -(weights_HT * along_output_TH.T).sum(1).to(sinks_H.dtype)
        return *grads, sinks_grad_H, None, None


def by_sequence(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, options: AttentionOptions) -> Tensor:
    """Attend with torch's public function: one call for each run of neighbouring sequences of the same shape."""
    shapes = zip(lengths.queries, lengths.keys, strict=True)
    runs = [(len(list(run)), *shape) for shape, run in itertools.groupby(shapes)]
    query_sizes = [rows * queries for rows, queries, _ in runs]
    key_sizes = [rows * keys for rows, _, keys in runs]
    outputs = []
    for (rows, _, _), *parts in zip(
        runs, query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True
    ):
        q, k, v = (part.unflatten(0, (rows, -1)).transpose(1, 2) for part in parts)
        outputs.append(_with_sdpa(q, k, v, options).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def causal(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, dropout: float = 0.0) -> Tensor:
    """Attend within rows of one length. The inputs and the result are [rows, heads, positions, channels]."""
    needs_mask = options.sinks_H is not None or options.window is not None
    if dropout or not needs_mask or not _may_fuse(query, options):
        return _with_sdpa(query, key, value, options, dropout)
    rows = len(query)
    lengths = Lengths([query.shape[2]] * rows, [key.shape[2]] * rows)
    query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    return in_one_call(query, key, value, lengths, options).unflatten(0, (rows, -1)).transpose(1, 2)


@sdpa_kernel(ATTENTION_BACKENDS)
def _with_sdpa(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, dropout: float = 0.0) -> Tensor:
    """Attend over [rows, heads, positions, channels] with `scaled_dot_product_attention`."""
    queries, keys = query.shape[2], key.shape[2]
    if query.is_cuda:  # Not every fused kernel there takes grouped heads.
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    if options.sinks_H is not None or (options.window is not None and options.window < keys - 1):
        return _masked(query, key, value, options, dropout)
    if query.is_cpu and queries < keys < 2 * queries:  # A CPU skips the masked half only of a square.
        return _with_sdpa(F.pad(query, (0, 0, keys - queries, 0)), key, value, options, dropout)[:, :, -queries:]
    mask: Tensor | None = None
    if queries < keys and query.is_cuda:
        mask = causal_lower_right(queries, keys)
    elif queries < keys:
        mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=options.scale, enable_gqa=query.is_cpu
    )


def _masked(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, dropout: float) -> Tensor:
    """Attend under an explicit mask, for a window or sinks: a block of queries at a time, over the keys in reach."""
    channels, value_channels = query.shape[3], value.shape[3]
    scale = options.scale or channels**-0.5
    if options.sinks_H is not None:
        # The sink is a key with a channel of its own, in which each query holds its head's logit.
        # Fused kernels need the channels to be a multiple of 8.
        logits = (options.sinks_H / scale).to(query.dtype)[:, None, None].expand(*query.shape[:3], 1)
        query = F.pad(torch.cat([query, logits], 3), (0, 7))
        key, value = F.pad(key, (0, 8)), F.pad(value, (0, 8))

    @sdpa_kernel(ATTENTION_BACKENDS)
    def attend_block(block: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        earlier = keys.shape[2] - block.shape[2]
        mask = torch.ones(block.shape[2], keys.shape[2], dtype=torch.bool, device=block.device).tril(earlier)
        if options.window is not None:
            mask = mask.triu(earlier - options.window)
        if options.sinks_H is not None:
            keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
            mask = F.pad(mask, (0, 1), value=True)
            keys[:, :, -1, channels] = 1
        return F.scaled_dot_product_attention(block, keys, values, mask, dropout, scale=scale, enable_gqa=block.is_cpu)

    outputs = []
    start = key.shape[2] - query.shape[2]
    for block in query.split(_QUERY_BLOCK, 2):
        stop = start + block.shape[2]
        first = 0 if options.window is None else max(0, start - options.window)
        parts = (block, key[:, :, first:stop], value[:, :, first:stop])
        if torch.is_grad_enabled() and query.shape[2] > _QUERY_BLOCK:  # Keeping every block's mask would be quadratic.
            outputs.append(checkpoint(attend_block, *parts, use_reentrant=False, preserve_rng_state=dropout > 0))
        else:
            outputs.append(attend_block(*parts))
        start = stop
    return torch.cat(outputs, 2)[..., :value_channels]


@functools.cache
def _flash_works(dtype: torch.dtype, channels: int, has_window: bool, has_sinks: bool) -> bool:
    """Check torch's FlashAttention against the public function, since it is private and needs Ampere or later."""
    generator = torch.Generator().manual_seed(0)
    sizes = ((8, 4, channels), (14, 2, channels), (14, 2, channels), (4,))
    query, key, value, sinks_H = (to_device(torch.randn(size, generator=generator).to(dtype)) for size in sizes)
    lengths = Lengths([5, 3], [5, 9])
    options = AttentionOptions(window=2 if has_window else None, sinks_H=sinks_H if has_sinks else None)
    try:
        with torch.no_grad():
            found = in_one_call(query, key, value, lengths, options)
            torch.testing.assert_close(found, by_sequence(query, key, value, lengths, options), atol=0.05, rtol=0)
    except (RuntimeError, AssertionError) as error:
        warn(f"torch's FlashAttention doesn't serve here ({brief(error, 200)}), so attention takes one call a sample.")
        return False
    return True
