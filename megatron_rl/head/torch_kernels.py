"""The passes over a chunk of logits, in plain torch. `triton_kernels` has the same three functions.

A `norm_N2` holds each row's global maximum and the log of its sum of exp(logit - maximum). Logits are stored
uncapped, and each pass applies their cap as it reads them. `caps` holds the student's cap and the teacher's.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_rl.head.source import Caps, capped, precise

# On a CPU, each few rows go through all of a pass's operations while they are in the cache.
_CPU_TILE_ELEMENTS = 2**19
_GPU_TILE_ELEMENTS = 2**25
_BITS = math.log2(math.e)  # Powers of 2 take a third of the time that powers of e do.


def _tiles(logits_NW: Tensor, buffers: int) -> Iterator[tuple[slice, Tensor]]:
    count, width = logits_NW.shape
    step = max(2, (_CPU_TILE_ELEMENTS if logits_NW.is_cpu else _GPU_TILE_ELEMENTS) // width)
    scratch = logits_NW.new_empty(buffers, min(step, count), width, dtype=precise(logits_NW.dtype))
    for start in range(0, count, step):
        yield slice(start, start + step), scratch[:, : count - start]


def statistics(logits_NW: Tensor, block: int | None, cap: float | None) -> tuple[Tensor, Tensor | None]:
    """Each row's maximum m, sum of e^(z-m) and sum of (z-m)e^(z-m); and the maximum of every `block` columns."""
    count, width = logits_NW.shape
    stats_3N = logits_NW.new_empty(3, count, dtype=precise(logits_NW.dtype))
    peaks = stats_3N.new_empty(count, math.ceil(width / block)) if block else None
    for rows, (shifted, exps) in _tiles(logits_NW, 2):
        tile = capped(logits_NW[rows].to(stats_3N.dtype), cap)
        if block and peaks is not None:
            whole = width // block
            peaks[rows, :whole] = tile[:, : whole * block].unflatten(1, (whole, block)).amax(2)
            if width % block:
                peaks[rows, whole] = tile[:, whole * block :].amax(1)
        peak = torch.amax(tile if peaks is None else peaks[rows], 1, out=stats_3N[0, rows])
        torch.exp2(torch.sub(tile, peak[:, None], out=shifted).mul_(_BITS), out=exps)
        torch.sum(exps, 1, out=stats_3N[1, rows])
        torch.sum(exps.mul_(shifted), 1, out=stats_3N[2, rows])
    stats_3N[2] /= _BITS
    return stats_3N.T, peaks


def _log_softmax(logits: Tensor, norm_N2: Tensor) -> Tensor:
    return (logits - norm_N2[:, :1]).sub_(norm_N2[:, 1:])


def _divergence_terms(log_p: Tensor, log_q: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Compute each id's term of the divergence, and its slope by log p less a multiple of p that softmax cancels."""
    if alpha == 0:
        q = log_q.exp()
        return q * (log_q - log_p), -q
    if alpha == 1:
        share = log_p.exp() * (log_p - log_q)
        return share, share
    log_m = torch.logaddexp(log_p + math.log(1 - alpha), log_q + math.log(alpha))
    slope = (1 - alpha) * log_p.exp() * (log_p - log_m)
    return slope + alpha * log_q.exp() * (log_q - log_m), slope


def divergence(
    logits_NW: Tensor, norm_N2: Tensor, teacher_NW: Tensor, teacher_norm_N2: Tensor, alpha: float, caps: Caps
) -> Tensor:
    """This shard's part of the full-vocabulary divergence, and of the sum of its slopes: [N, 2]."""
    sums_N2 = torch.empty_like(norm_N2)
    for rows, _ in _tiles(logits_NW, 0):
        log_p = _log_softmax(capped(logits_NW[rows], caps[0]), norm_N2[rows])
        log_q = _log_softmax(capped(teacher_NW[rows], caps[1]), teacher_norm_N2[rows])
        sums_N2[rows] = torch.stack([term.sum(1) for term in _divergence_terms(log_p, log_q, alpha)], 1)
    return sums_N2


def cap_slope(logits: Tensor, cap: float) -> Tensor:
    """Compute the derivative of the capped logits by the uncapped ones. 1 - tanh^2 would cancel near the cap."""
    return (logits / cap).cosh_().pow_(-2)


def gradient(
    logits_NW: Tensor,
    norm_N2: Tensor,
    factors_N3: Tensor,
    *,
    with_entropy: bool,
    teacher: tuple[Tensor, Tensor, float] | None,
    caps: Caps,
) -> None:
    """Overwrite the logits with e^x (a + b x) + c slope, where x = z - max and `factors_N3` holds a, b, c.

    If the student has a cap, z is the capped logit, and the result is multiplied by the cap's own slope.
    """
    for rows, (scratch,) in _tiles(logits_NW, 1):
        tile, (a, b, c) = logits_NW[rows].to(norm_N2.dtype), factors_N3[rows].split(1, dim=1)
        if caps[0]:
            through_cap = cap_slope(tile, caps[0])
            tile.div_(caps[0]).tanh_().mul_(caps[0])
        if teacher is not None:
            log_q = _log_softmax(capped(teacher[0][rows], caps[1]), teacher[1][rows])
            _, slope = _divergence_terms(_log_softmax(tile, norm_N2[rows]), log_q, teacher[2])
        tile.sub_(norm_N2[rows, :1]).mul_(_BITS)
        factor = torch.mul(tile, b / _BITS, out=scratch).add_(a) if with_entropy else a
        tile.exp2_().mul_(factor)
        if teacher is not None:
            tile.addcmul_(slope, c)
        if caps[0]:
            tile.mul_(through_cap)
        if tile.dtype != logits_NW.dtype:
            logits_NW[rows] = tile
