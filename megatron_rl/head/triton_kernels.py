"""The passes of `torch_kernels` as Triton kernels: one program a row, one read of the logits a pass."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.head.source import Caps

_TILE = 4096
_WARPS = 8


@triton.jit
def _load_with_slope(
    row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, CAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load logits and cap them, unless CAP is 0. Also return their derivative by the stored ones."""
    inside = columns < WIDTH
    z = tl.load(row + columns, mask=inside, other=0.0).to(tl.float32)
    slope = tl.full(z.shape, 1.0, tl.float32)
    if CAP > 0:
        decay = tl.exp(tl.abs(z) * (-2.0 / CAP))  # tanh and its slope both follow from this, which can't overflow.
        share = 1 / (1 + decay)
        z = tl.where(z < 0, -CAP, CAP) * (1 - decay) * share
        slope = 4 * decay * share * share
    # Finite, so that a column beyond the row adds 0 * x and not 0 * inf; set in float32, which can hold it.
    return tl.where(inside, z, -1e20), slope


@triton.jit
def _load(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    z, _ = _load_with_slope(row, columns, WIDTH, CAP)
    return z


@triton.jit
def statistics_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    stats: tl.tensor,
    peaks: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)  # row * stride passes 2**31 at 14,000 rows of a large vocabulary.
    peak = tl.full((), -1e20, tl.float32)
    total = tl.zeros((), tl.float32)
    moment = tl.zeros((), tl.float32)
    for start in range(0, WIDTH, TILE):
        z = _load(logits + row * stride, start + tl.arange(0, TILE), WIDTH, CAP)
        if BLOCK > 0:
            blocks = start // BLOCK + tl.arange(0, TILE // BLOCK)
            block_peaks = tl.max(tl.reshape(z, (TILE // BLOCK, BLOCK)), axis=1)
            tl.store(peaks + row * ((WIDTH + BLOCK - 1) // BLOCK) + blocks, block_peaks, mask=blocks * BLOCK < WIDTH)
        new_peak = tl.maximum(peak, tl.max(z, axis=0))
        shrink = tl.exp(peak - new_peak)
        exps = tl.exp(z - new_peak)
        moment = shrink * (moment + (peak - new_peak) * total) + tl.sum(exps * (z - new_peak), axis=0)
        total = shrink * total + tl.sum(exps, axis=0)
        peak = new_peak
    tl.store(stats + row * 3, peak)
    tl.store(stats + row * 3 + 1, total)
    tl.store(stats + row * 3 + 2, moment)


@triton.jit
def _divergence_terms(log_p: tl.tensor, log_q: tl.tensor, ALPHA: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if ALPHA == 0:
        slope = -tl.exp(log_q)
        share = slope * (log_p - log_q)
    elif ALPHA == 1:
        slope = tl.exp(log_p) * (log_p - log_q)
        share = slope
    else:
        top = tl.maximum(log_p, log_q)
        log_m = top + tl.log((1 - ALPHA) * tl.exp(log_p - top) + ALPHA * tl.exp(log_q - top))
        slope = (1 - ALPHA) * tl.exp(log_p) * (log_p - log_m)
        share = slope + ALPHA * tl.exp(log_q) * (log_q - log_m)
    return share, slope


@triton.jit
def _log_softmax(z: tl.tensor, norm: tl.tensor) -> tl.tensor:
    return (z - tl.load(norm)) - tl.load(norm + 1)


@triton.jit
def divergence_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    norm: tl.tensor,
    teacher: tl.tensor,
    teacher_stride: tl.tensor,
    teacher_norm: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    ALPHA: tl.constexpr,
    CAP: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    shares = tl.zeros((TILE,), tl.float32)
    slopes = tl.zeros((TILE,), tl.float32)
    for start in range(0, WIDTH, TILE):
        columns = start + tl.arange(0, TILE)
        log_p = _log_softmax(_load(logits + row * stride, columns, WIDTH, CAP), norm + row * 2)
        log_q = _log_softmax(_load(teacher + row * teacher_stride, columns, WIDTH, TEACHER_CAP), teacher_norm + row * 2)
        share, slope = _divergence_terms(log_p, log_q, ALPHA)
        shares += share
        slopes += slope
    tl.store(sums + row * 2, tl.sum(shares, axis=0))
    tl.store(sums + row * 2 + 1, tl.sum(slopes, axis=0))


@triton.jit
def gradient_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    norm: tl.tensor,
    teacher: tl.tensor,
    teacher_stride: tl.tensor,
    teacher_norm: tl.tensor,
    factors: tl.tensor,
    WIDTH: tl.constexpr,
    ALPHA: tl.constexpr,
    CAP: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Overwrite one tile of logits with their gradient. A negative ALPHA means that there is no teacher."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    z, through_cap = _load_with_slope(logits + row * stride, columns, WIDTH, CAP)
    x = z - tl.load(norm + row * 2)
    grad = tl.exp(x) * (tl.load(factors + row * 3) + tl.load(factors + row * 3 + 1) * x)
    if ALPHA >= 0:
        log_q = _log_softmax(_load(teacher + row * teacher_stride, columns, WIDTH, TEACHER_CAP), teacher_norm + row * 2)
        _, slope = _divergence_terms(_log_softmax(z, norm + row * 2), log_q, ALPHA)
        grad += tl.load(factors + row * 3 + 2) * slope
    if CAP > 0:
        grad *= through_cap
    tl.store(logits + row * stride + columns, grad.to(logits.dtype.element_ty), mask=columns < WIDTH)


def _launch(kernel: Callable[..., None], logits_NW: Tensor, /, *arguments: Tensor | int, **constants: float) -> None:
    with torch.cuda.device_of(logits_NW):  # Triton launches on the current device, wherever the tensors are.
        kernel(logits_NW, *arguments, WIDTH=logits_NW.shape[1], TILE=_TILE, num_warps=_WARPS, **constants)


def _rows(logits_NW: Tensor, norm_N2: Tensor) -> tuple[Tensor, int, Tensor]:
    return logits_NW, logits_NW.stride(0), norm_N2.contiguous()


def _constants(alpha: float, caps: Caps) -> dict[str, float]:
    return {"ALPHA": float(alpha), "CAP": caps[0] or 0.0, "TEACHER_CAP": caps[1] or 0.0}


def statistics(logits_NW: Tensor, block: int | None, cap: float | None) -> tuple[Tensor, Tensor | None]:
    count, width = logits_NW.shape
    stats_N3 = logits_NW.new_empty(count, 3, dtype=torch.float32)
    peaks = stats_N3.new_empty(count, math.ceil(width / block)) if block else None
    arguments = (logits_NW, logits_NW.stride(0), stats_N3, stats_N3 if peaks is None else peaks)
    _launch(statistics_kernel[(count,)], *arguments, BLOCK=block or 0, CAP=cap or 0.0)
    return stats_N3, peaks


def divergence(
    logits_NW: Tensor, norm_N2: Tensor, teacher_NW: Tensor, teacher_norm_N2: Tensor, alpha: float, caps: Caps
) -> Tensor:
    count = len(logits_NW)
    sums_N2 = norm_N2.new_empty(count, 2)
    arguments = (*_rows(logits_NW, norm_N2), *_rows(teacher_NW, teacher_norm_N2), sums_N2)
    _launch(divergence_kernel[(count,)], *arguments, **_constants(alpha, caps))
    return sums_N2


def gradient(
    logits_NW: Tensor,
    norm_N2: Tensor,
    factors_N3: Tensor,
    *,
    with_entropy: bool,
    teacher: tuple[Tensor, Tensor, float] | None,
    caps: Caps,
) -> None:
    count, width = logits_NW.shape
    teacher_NW, teacher_norm_N2, alpha = teacher or (logits_NW, norm_N2, -1.0)
    arguments = (*_rows(logits_NW, norm_N2), *_rows(teacher_NW, teacher_norm_N2), factors_N3.contiguous())
    _launch(gradient_kernel[(count, math.ceil(width / _TILE))], *arguments, **_constants(alpha, caps))
