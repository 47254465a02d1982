"""The loss that a critic learns by."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_rl.base.options import at_least
from megatron_rl.objectives.loss import Loss, register_loss
from megatron_rl.objectives.metrics import Metric
from megatron_rl.objectives.terms import Term
from megatron_rl.objectives.tokens import Tokens


@register_loss("value")
@dataclass(frozen=True, kw_only=True)
class Value(Loss):
    """Half the squared error of the critic's values. A value gains nothing by moving more than `clip` from its old."""

    clip: float | None = 0.5

    def __post_init__(self) -> None:
        at_least(self, 0, "clip", strictly=True)

    @property
    def needs(self) -> tuple[str, ...]:
        return ("returns",) if self.clip is None else ("returns", "old_values")

    def as_term(self, name: str) -> Term:
        return replace(super().as_term(name), reads_values=True)

    def _errors(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Return the errors of the critic's values, and of those values when clipped."""
        clipped = tokens.values
        if self.clip is not None:
            clipped = clipped.clamp(tokens.old_values - self.clip, tokens.old_values + self.clip)
        return (tokens.values - tokens.returns).square(), (clipped - tokens.returns).square()

    def per_token(self, tokens: Tokens) -> Tensor:
        return torch.maximum(*self._errors(tokens)) / 2

    def metrics(self, tokens: Tokens) -> dict[str, Metric]:
        plain, clipped = self._errors(tokens)
        return {"critic/value_mean": Metric(tokens.values), "critic/clip_fraction": Metric(clipped > plain)}
