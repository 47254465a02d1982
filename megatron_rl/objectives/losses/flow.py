"""Losses for diffusion and flow policies, whose "tokens" are denoising steps."""

from dataclasses import dataclass, replace

from torch import Tensor

from megatron_rl.base.options import at_least
from megatron_rl.objectives.loss import Loss, register_loss
from megatron_rl.objectives.losses.policy import clipped_surrogate
from megatron_rl.objectives.terms import Term
from megatron_rl.objectives.tokens import Tokens


@register_loss("flow_grpo")
@dataclass(frozen=True, kw_only=True)
class FlowGRPO(Loss):
    """PPO over denoising steps, with a narrow clip and bounded advantages."""

    clip_ratio: float = 1e-4
    adv_clip_max: float = 5.0
    needs = ("old_logprobs", "advantages")
    scales_with_advantage = True
    clips_ratio = True

    def __post_init__(self) -> None:
        at_least(self, 0, "clip_ratio", "adv_clip_max")

    def as_term(self, name: str) -> Term:
        return replace(super().as_term(name), stepwise=True)

    def per_token(self, tokens: Tokens) -> Tensor:
        advantages = tokens.advantages.clamp(-self.adv_clip_max, self.adv_clip_max)
        clipped = tokens.ratio.clamp(1 - self.clip_ratio, 1 + self.clip_ratio)
        return clipped_surrogate(tokens.ratio, clipped, advantages)


@register_loss("gaussian_kl")
@dataclass(frozen=True, kw_only=True)
class GaussianKL(Loss):
    """The KL between two Gaussian steps of one deviation, averaged over elements. The model gives `mean` and `std`."""

    needs = ("reference_mean",)

    def per_token(self, tokens: Tokens) -> Tensor:
        mean, std = tokens.mean, tokens.std
        std = std.reshape(*std.shape, *[1] * (mean.ndim - std.ndim))
        return ((mean - tokens.reference_mean).square() / (2 * std.square())).unsqueeze(-1).flatten(1).mean(1)
