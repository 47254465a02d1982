"""The extension's RoPE, its fused attention, and what ring attention needs for packed rows, in plain torch."""

import itertools
import math

import torch

__all__ = [
    "fused_attn_bwd", "fused_attn_fwd", "fused_rope_backward", "fused_rope_forward", "thd_grad_correction",
    "thd_out_correction", "thd_read_half_tensor", "thd_read_second_half_lse", "thd_second_half_lse_correction",
]  # fmt: skip


def _spans(bounds):
    assert bounds.dtype == torch.int32
    return list(itertools.pairwise(bounds.tolist()))


def _positions(length, cp_size, cp_rank):
    """Of the `length` tokens that one CP rank holds of a sequence."""
    if cp_size == 1:
        return torch.arange(length)
    pieces = torch.arange(length * cp_size).view(2 * cp_size, -1)
    return torch.cat([pieces[cp_rank], pieces[-1 - cp_rank]])


def _rotate(sign, states, angles, starts, layout, interleaved, bounds, cp_size, cp_rank):
    assert starts is None and not interleaved and angles.dtype == torch.float32
    if layout.name == "NVTE_THD":
        positions = [_positions((end - start) // cp_size, cp_size, cp_rank) for start, end in _spans(bounds)]
        angles = angles[torch.cat(positions), 0]
    else:
        assert layout.name == "NVTE_SBHD"
        angles = angles[_positions(len(states), cp_size, cp_rank)]
    turning, rest = states.float().tensor_split([angles.shape[-1]], -1)
    first, second = turning.chunk(2, -1)
    turned = turning * angles.cos() + sign * torch.cat([-second, first], -1) * angles.sin()
    return torch.cat([turned, rest], -1).to(states.dtype)


def fused_rope_forward(*args):
    return _rotate(1, *args)


def fused_rope_backward(*args):
    return _rotate(-1, *args)


def _sequences(layout, mask, bounds, padded_bounds, longest):
    """For each sequence, the index that gives its [positions, heads, channels]."""
    lengths = [end - start for start, end in _spans(bounds)]
    assert max(lengths) <= longest
    if layout.name.startswith("NVTE_SB"):
        return [(slice(length if "PADDING" in mask.name else None), row) for row, length in enumerate(lengths)]
    assert layout.name.startswith("NVTE_T") and "PADDING" in mask.name
    starts = (bounds if padded_bounds is None else padded_bounds)[:-1].tolist()
    return [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]


def _scores(query, key, scale, mask, window):
    """[heads, queries, keys]"""
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    assert tuple(window) == (-1, -1) or window[1] == 0
    if "CAUSAL" not in mask.name:
        assert window[0] == -1
        return scores
    shift = len(key) - len(query) if "BOTTOM_RIGHT" in mask.name else 0
    ago = torch.arange(len(query))[:, None] + shift - torch.arange(len(key))
    return scores.masked_fill((ago < 0) | (ago > (math.inf if window[0] == -1 else window[0])), -math.inf)


def _for_every_head(query, *grouped):
    return [tensor.float().repeat_interleave(query.shape[-2] // tensor.shape[-2], -2) for tensor in grouped]


def fused_attn_fwd(
    longest_q, longest_k, training, scale, dropout, zero_fill, layout, out_format, scale_format, bias_kind, mask,
    softmax, window, bottom_right, bounds_q, bounds_k, q, k, v, dtype, padded_q, padded_k, pages_k, pages_v,
    scores_quantizer, out_quantizer, bias, sinks, *_,
):  # fmt: skip
    """The output; each query's logsumexp, as [tokens, heads, 1] or [rows, heads, positions, 1]; an RNG state; sinks."""
    assert (dropout, bias_kind.name) == (0, "NVTE_NO_BIAS")
    assert (sinks is None) == (softmax.name == "NVTE_VANILLA_SOFTMAX")
    query, key, value = _for_every_head(q, q, k, v)
    out, totals = torch.zeros(*q.shape[:-1], v.shape[-1]), torch.zeros(q.shape[:-1])
    queries = _sequences(layout, mask, bounds_q, padded_q, longest_q)
    for own, seen in zip(queries, _sequences(layout, mask, bounds_k, padded_k, longest_k), strict=True):
        scores = _scores(query[own], key[seen], scale, mask, window)
        total = scores.logsumexp(-1)
        if sinks is not None:
            total = total.logaddexp(sinks.float().view(-1, 1))
        totals[own] = total.T
        out[own] = torch.einsum("hqk,khd->qhd", (scores - total[..., None]).exp(), value[seen])
    totals = totals if q.dim() == 3 else totals.permute(1, 2, 0)
    saved = [totals[..., None].contiguous(), torch.zeros(2, dtype=torch.long)]
    return [out.to(q.dtype), *saved, *([] if sinks is None else [sinks])]


def fused_attn_bwd(
    longest_q, longest_k, scale, dropout, zero_fill, layout, out_format, grad_format, grad_layout, scale_format,
    grad_scale_format, bias_kind, mask, softmax, window, bottom_right, deterministic, bounds_q, bounds_k, q, k, v, out,
    out_grad, dtype, saved, padded_q, padded_k, *_,
):  # fmt: skip
    """From the given output and logsumexp, which in ring attention cover more keys than these."""
    query, key, value, out, out_grad = _for_every_head(q, q, k, v, out, out_grad.view_as(out))
    totals = saved[0][..., 0] if q.dim() == 3 else saved[0][..., 0].permute(2, 0, 1)
    query_grad, key_grad, value_grad = (torch.zeros(tensor.shape) for tensor in (query, key, value))
    queries = _sequences(layout, mask, bounds_q, padded_q, longest_q)
    for own, seen in zip(queries, _sequences(layout, mask, bounds_k, padded_k, longest_k), strict=True):
        shares = (_scores(query[own], key[seen], scale, mask, window) - totals[own].T[..., None]).exp()
        shares_grad = torch.einsum("qhd,khd->hqk", out_grad[own], value[seen])
        scores_grad = scale * shares * (shares_grad - (out_grad[own] * out[own]).sum(-1).T[..., None])
        query_grad[own] = torch.einsum("hqk,khd->qhd", scores_grad, key[seen])
        key_grad[seen] = torch.einsum("hqk,qhd->khd", scores_grad, query[own])
        value_grad[seen] = torch.einsum("hqk,qhd->khd", shares, out_grad[own])
    key_grad, value_grad = (grad.unflatten(-2, (k.shape[-2], -1)).sum(-2) for grad in (key_grad, value_grad))
    sinks_grad = None
    if softmax.name != "NVTE_VANILLA_SOFTMAX":
        sinks = saved[-1]
        by_query = (sinks.float().flatten() - totals).exp() * (out_grad * out).sum(-1)
        sinks_grad = -by_query.flatten(0, -2).sum(0).view_as(sinks).to(sinks.dtype)
    return [query_grad.to(q.dtype), key_grad.to(q.dtype), value_grad.to(q.dtype), None, sinks_grad]


def _half(bounds, which):
    """The tokens in the first (0) or second (1) half of every sequence."""
    return torch.cat([torch.arange(start, end).view(2, -1)[which] for start, end in _spans(bounds)])


def thd_read_half_tensor(tensor, bounds, which):
    return tensor.index_select(-3, _half(bounds, which))


def thd_read_second_half_lse(totals, bounds, packed, length):
    assert packed
    return totals[:, _half(bounds, 1)]


def thd_second_half_lse_correction(totals, step_totals, bounds, packed):
    assert packed
    tokens = _half(bounds, 1)
    totals[:, tokens] = totals[:, tokens].logaddexp(step_totals)


def thd_out_correction(out, step_out, old_totals, totals, step_totals, bounds, second_half, packed):
    assert packed
    tokens = _half(bounds, 1) if second_half else slice(None)
    kept, added = ((part - totals[:, tokens]).exp().T[..., None] for part in (old_totals[:, tokens], step_totals))
    out[tokens] = (kept * out[tokens] + added * step_out).to(out.dtype)


def thd_grad_correction(grad, step_grad, bounds, *actions):
    """One action for each half. `step_grad` holds only the halves that are added or copied."""
    is_whole = set(actions) <= {"add", "copy"}
    for which, action in enumerate(actions):
        tokens = _half(bounds, which)
        if action in ("zero", "copy"):
            grad[tokens] = 0
        if action in ("add", "copy"):
            grad[tokens] += step_grad[tokens] if is_whole else step_grad
