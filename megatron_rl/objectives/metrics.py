"""Metrics that declare their reduction, so that any cut of the batch gives the same number."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from megatron_rl.errors import require

Reduction = Literal["mean", "sum", "min", "max", "quantile"]


@dataclass(frozen=True)
class Metric:
    """Per-token `values`, and how they reduce over the global batch. Over no tokens at all, a metric is 0."""

    values: Tensor
    reduce: Reduction = "mean"
    _: KW_ONLY
    weights: Tensor | None = None  # of a mean
    q: float = 0.5  # of a quantile, which is interpolated linearly

    def __post_init__(self) -> None:
        require(self.reduce in get_args(Reduction), f"Metric: reduce must be one of {get_args(Reduction)}.")
        require(0 <= self.q <= 1, f"Metric: q must be between 0 and 1, got {self.q}.")


Partial = dict[tuple[str, Reduction, float], list[float]]


class Tally:
    """Collects metrics on their device, without a host synchronisation, until the step ends."""

    def __init__(self) -> None:
        self._parts: dict[tuple[str, Reduction, float], list[Tensor]] = {}

    def add(self, metrics: Mapping[str, Metric]) -> None:
        for name, metric in metrics.items():
            require(isinstance(metric, Metric), f"The metric '{name}' must be a Metric, such as Metric(values).")
            self._parts.setdefault((name, metric.reduce, metric.q), []).append(_condense(metric))

    def partial(self) -> Partial:
        """Plain numbers, to be sent to other ranks."""
        return {key: torch.cat(parts).tolist() for key, parts in self._parts.items()}


def _condense(metric: Metric) -> Tensor:
    values = metric.values.detach().double().flatten()
    if metric.reduce == "mean":
        weights = torch.ones_like(values) if metric.weights is None else metric.weights.detach().double().flatten()
        return torch.stack([torch.where(weights != 0, values * weights, 0).sum(), weights.sum()])
    if metric.reduce == "quantile" or not len(values):
        return values
    return getattr(values, metric.reduce)().reshape(1)


def merge(partials: Iterable[Partial]) -> dict[str, float]:
    """A key need not be in every part."""
    joined: Partial = {}
    for partial in partials:
        for key, numbers in partial.items():
            joined.setdefault(key, []).extend(numbers)
    merged = {}
    for (name, reduction, q), numbers in joined.items():
        require(name not in merged, f"The metric '{name}' is declared with two reductions. Rename one of them.")
        values = np.array(numbers)
        if not len(values):
            merged[name] = 0.0
        elif reduction == "mean":
            merged[name] = float(values[0::2].sum() / (values[1::2].sum() or 1.0))
        else:
            merged[name] = float(np.quantile(values, q) if reduction == "quantile" else getattr(values, reduction)())
    return merged


def reduce_locally(metrics: Mapping[str, Metric]) -> dict[str, float]:
    tally = Tally()
    tally.add(metrics)
    return merge([tally.partial()])
