"""Score centering (arXiv 2609.20807): REINFORCE, less the score that the sampler's distribution gives on average."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.base.options import at_least
from megatron_rl.objectives.loss import Loss, register_loss
from megatron_rl.objectives.metrics import Metric
from megatron_rl.objectives.tokens import Tokens, clamp_log_ratio
from megatron_rl.types.samples import SAMPLING_TOP_K
from megatron_rl.types.sampling import ABSENT

_LEAST_TAIL = 1e-6  # Below this, 1 less a sum of float32 probabilities is rounding noise.


@register_loss("score_centered")
@dataclass(frozen=True, kw_only=True)
class ScoreCentered(Loss):
    """REINFORCE less the sampler's expected score, so that a stale or mismatched sampler causes no drift.

    The expectation is exact over the sampler's `top_k` ids. Beyond them, the sampler is taken to be proportional to the
    policy. With `importance_weights`, each id counts by its ratio, or not at all if that lies outside the bounds.
    """

    top_k: int = 8
    importance_weights: bool = True
    min_ratio: float = 0.5
    max_ratio: float = 5.0
    needs = ("sampling_logprobs", "advantages", *SAMPLING_TOP_K)
    scales_with_advantage = True

    def __post_init__(self) -> None:
        at_least(self, 1, "top_k")
        require(
            0 <= self.min_ratio < 1 < self.max_ratio,
            "min_ratio and max_ratio bound the ratio itself, so they must lie on either side of 1, such as 0.5 and 5; "
            f"got {self.min_ratio} and {self.max_ratio}.",
        )
        require(
            self.importance_weights
            or (self.min_ratio, self.max_ratio) == (ScoreCentered.min_ratio, ScoreCentered.max_ratio),
            "min_ratio and max_ratio bound the importance weights, which are off. Remove them.",
        )

    @property
    def sampling_top_k(self) -> int:
        return self.top_k

    def _weight(self, log_ratio: Tensor) -> Tensor:
        """Return the weight of an id whose probability under the policy has this log-ratio to the sampler's."""
        if not self.importance_weights:
            return torch.ones_like(log_ratio)
        ratio = clamp_log_ratio(log_ratio).exp()
        return ratio * ((ratio >= self.min_ratio) & (ratio <= self.max_ratio))

    def per_token(self, tokens: Tokens) -> Tensor:
        log_p_NK, log_q_NK = tokens.logprobs_at_sampling_topk, tokens.sampling_topk_logprobs
        with torch.no_grad():
            p_NK, q_NK = log_p_NK.exp() * (log_q_NK > ABSENT), log_q_NK.exp()
            tail_ratio_N1 = _tail(p_NK) / _tail(q_NK)
            # Scores average to 0 under the policy, so the tail's part is minus the top k's, scaled to the sampler's.
            tail_N1 = self._weight(tail_ratio_N1.log()) / tail_ratio_N1
            coefficients_NK = q_NK * self._weight(log_p_NK - log_q_NK) - tail_N1 * p_NK
            weight_N = self._weight(tokens.logprobs - tokens.sampling_logprobs)
        return -tokens.advantages * (weight_N * tokens.logprobs - (coefficients_NK * log_p_NK).sum(1))

    def metrics(self, tokens: Tokens) -> dict[str, Metric]:
        return {
            "score_centered/top_k_mass": Metric(tokens.sampling_topk_logprobs.exp().sum(1)),
            "score_centered/masked_fraction": Metric(self._weight(tokens.logprobs - tokens.sampling_logprobs) == 0),
        }


def _tail(probabilities_NK: Tensor) -> Tensor:
    return (1 - probabilities_NK.sum(1, keepdim=True)).clamp(min=_LEAST_TAIL)
