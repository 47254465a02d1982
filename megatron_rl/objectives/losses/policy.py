"""Policy-gradient losses."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.base.options import at_least
from megatron_rl.objectives.loss import Loss, register_loss
from megatron_rl.objectives.metrics import Metric
from megatron_rl.objectives.terms import Term
from megatron_rl.objectives.tokens import Tokens, clamp_log_ratio
from megatron_rl.types.samples import CLIP_THRESHOLDS, OVERRIDES


@dataclass(frozen=True, kw_only=True)
class _AgainstOld(Loss):
    needs = ("old_logprobs", "advantages")
    scales_with_advantage = True


@dataclass(frozen=True, kw_only=True)
class _AgainstSampler(Loss):
    needs = ("sampling_logprobs", "advantages")
    scales_with_advantage = True


@register_loss("importance_sampling")
@dataclass(frozen=True, kw_only=True)
class ImportanceSampling(_AgainstOld):
    """The policy gradient, corrected by the unclipped ratio."""

    def per_token(self, tokens: Tokens) -> Tensor:
        return -tokens.ratio * tokens.advantages


@dataclass(frozen=True, kw_only=True)
class _Thresholds(_AgainstOld):
    clip_low_threshold: float = 0.8
    clip_high_threshold: float = 1.2
    clips_ratio = True

    def __post_init__(self) -> None:
        require(
            0 <= self.clip_low_threshold <= 1 <= self.clip_high_threshold,
            "clip_low_threshold and clip_high_threshold bound the ratio itself, so they must lie on either side "
            f"of 1, such as 0.8 and 1.2; got {self.clip_low_threshold} and {self.clip_high_threshold}.",
        )

    def as_term(self, name: str) -> Term:
        return replace(super().as_term(name), optional=CLIP_THRESHOLDS)

    def _clip(self, ratio: Tensor, tokens: Tokens) -> Tensor:
        """Bound each ratio by its token's own thresholds, or else by this loss's."""
        low: Tensor | float = self.clip_low_threshold
        high: Tensor | float = self.clip_high_threshold
        if "clip_low_threshold" in tokens:
            low = tokens.clip_low_threshold.nan_to_num(self.clip_low_threshold)
        if "clip_high_threshold" in tokens:
            high = tokens.clip_high_threshold.nan_to_num(self.clip_high_threshold)
        return ratio.clamp(min=low).clamp(max=high)


def clipped_surrogate(ratio: Tensor, clipped_ratio: Tensor, advantages: Tensor) -> Tensor:
    return -torch.minimum(ratio * advantages, clipped_ratio * advantages)


@register_loss("grpo")
@register_loss("ppo")
@dataclass(frozen=True, kw_only=True)
class PPO(_Thresholds):
    """The clipped surrogate. `dual_clip` also bounds the loss of a negative advantage."""

    dual_clip: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 1, "dual_clip", strictly=True)

    def per_token(self, tokens: Tokens) -> Tensor:
        advantages = tokens.advantages
        loss = clipped_surrogate(tokens.ratio, self._clip(tokens.ratio, tokens), advantages)
        if self.dual_clip is None:
            return loss
        return torch.where(advantages < 0, torch.minimum(loss, -self.dual_clip * advantages), loss)


@register_loss("gspo")
@dataclass(frozen=True, kw_only=True)
class GSPO(_Thresholds):
    """The clipped surrogate of the sequence's geometric-mean ratio."""

    sequence_level = True

    def as_term(self, name: str) -> Term:
        return replace(super().as_term(name), optional=OVERRIDES)

    def per_token(self, tokens: Tokens) -> Tensor:
        ratio = torch.exp(_mean_log_ratio(tokens) + (tokens.logprobs - tokens.logprobs.detach()))
        return clipped_surrogate(ratio, self._clip(ratio, tokens), tokens.advantages)


def _mean_log_ratio(tokens: Tokens) -> Tensor:
    """Average each sequence's log-ratios over its `sequence_ratio_mask`, or else over its loss mask."""
    log_ratio = tokens.log_ratio.detach()
    if "sequence_ratio_mask" not in tokens:
        return tokens.sequence_mean(log_ratio)
    marks = tokens.sequence_ratio_mask
    # Marked tokens count equally, so undo the loss mask's weights, which `sequence_sum` applies.
    weights = torch.where(marks.isnan(), 1, (marks != 0) / tokens.loss_mask)
    count = tokens.sequence_sum(weights)
    return tokens.sequence_sum(weights * log_ratio) / torch.where(count != 0, count, 1)


@register_loss("cispo")
@dataclass(frozen=True, kw_only=True)
class CISPO(_Thresholds):
    """REINFORCE weighted by a clipped, detached ratio, so that no token loses its gradient."""

    clip_low_threshold: float = 0.0
    clip_high_threshold: float = 4.0

    def per_token(self, tokens: Tokens) -> Tensor:
        weight = self._clip(tokens.ratio.detach(), tokens)
        return -weight * tokens.logprobs * tokens.advantages


@register_loss("sapo")
@dataclass(frozen=True, kw_only=True)
class SAPO(_AgainstOld):
    """The PPO surrogate with a sigmoid gate in place of the clip."""

    tau_pos: float = 1.0
    tau_neg: float = 1.05

    def __post_init__(self) -> None:
        at_least(self, 0, "tau_pos", "tau_neg", strictly=True)

    def per_token(self, tokens: Tokens) -> Tensor:
        tau = torch.full_like(tokens.ratio, self.tau_neg).masked_fill(tokens.advantages > 0, self.tau_pos)
        return -4 / tau * torch.sigmoid(tau * (tokens.ratio - 1)) * tokens.advantages


@register_loss("topr")
@dataclass(frozen=True, kw_only=True)
class TOPR(_AgainstOld):
    """Plain REINFORCE on good samples; on the others, a ratio that is capped at 1."""

    advantage_threshold: float = 0.0
    level: Literal["token", "sequence"] = "token"

    @property
    def sequence_level(self) -> bool:
        return self.level == "sequence"

    def _ratio_and_alpha(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        log_ratio = tokens.log_ratio.detach()
        ratio = (clamp_log_ratio(tokens.sequence_sum(log_ratio)) if self.sequence_level else log_ratio).exp()
        return ratio, torch.where(tokens.advantages <= self.advantage_threshold, ratio.clamp(max=1), 1)

    def per_token(self, tokens: Tokens) -> Tensor:
        return -self._ratio_and_alpha(tokens)[1] * tokens.advantages * tokens.logprobs

    def metrics(self, tokens: Tokens) -> dict[str, Metric]:
        ratio, alpha = self._ratio_and_alpha(tokens)
        return {"avg_alpha": Metric(alpha), "avg_ratio": Metric(ratio)}


@register_loss("dro")
@dataclass(frozen=True, kw_only=True)
class DRO(_AgainstSampler):
    """REINFORCE with a quadratic penalty on the distance from the sampler."""

    beta: float = 0.05
    scales_with_advantage = False
    ratio_against_sampler = False  # It has no ratio at all.

    def __post_init__(self) -> None:
        at_least(self, 0, "beta")

    def per_token(self, tokens: Tokens) -> Tensor:
        return -tokens.logprobs * tokens.advantages + 0.5 * self.beta * _sampler_log_ratio(tokens).square()


def _sampler_log_ratio(tokens: Tokens) -> Tensor:
    return clamp_log_ratio(tokens.logprobs - tokens.sampling_logprobs)


def drift(tokens: Tokens) -> Tensor:
    """Measure how far each token's probability has moved from the sampler's."""
    return tokens.logprobs.detach().exp() - tokens.sampling_logprobs.exp()


def _within(tokens: Tokens, distance: Tensor, threshold: float) -> Tensor:
    """Mark the tokens that keep their gradient: all but those past the threshold that it would push further."""
    return ~((tokens.advantages * drift(tokens) > 0) & (distance > threshold))


@register_loss("dppo")
@dataclass(frozen=True, kw_only=True)
class DPPO(_AgainstSampler):
    """Importance sampling inside a trust region on the probability itself, not on its ratio."""

    tv_threshold: float = 0.1

    def __post_init__(self) -> None:
        at_least(self, 0, "tv_threshold")

    def per_token(self, tokens: Tokens) -> Tensor:
        keep = _within(tokens, drift(tokens).abs(), self.tv_threshold)
        return -_sampler_log_ratio(tokens).exp() * tokens.advantages * keep


@register_loss("dppo_binary_tv")
@dataclass(frozen=True, kw_only=True)
class DPPOBinaryTV(_AgainstSampler):
    """DPPO as REINFORCE with a capped, detached ratio."""

    delta: float = 0.15
    ratio_cap: float = 10.0

    def __post_init__(self) -> None:
        at_least(self, 0, "delta", "ratio_cap")

    def _distance(self, tokens: Tokens) -> Tensor:
        return drift(tokens).abs()

    def per_token(self, tokens: Tokens) -> Tensor:
        weight = _sampler_log_ratio(tokens).detach().exp().clamp(max=self.ratio_cap)
        return -tokens.advantages * weight * tokens.logprobs * _within(tokens, self._distance(tokens), self.delta)


@register_loss("dppo_binary_kl")
@dataclass(frozen=True, kw_only=True)
class DPPOBinaryKL(DPPOBinaryTV):
    """DPPO as REINFORCE, whose distance is the KL between the Bernoulli distributions "this token or another"."""

    def _distance(self, tokens: Tokens) -> Tensor:
        current, sampled = tokens.logprobs.detach(), tokens.sampling_logprobs
        rest, sampled_rest = (-torch.expm1(current)).clamp(min=1e-8), (-torch.expm1(sampled)).clamp(min=1e-8)
        return sampled.exp() * (sampled - current) + sampled_rest * (sampled_rest / rest).log()
