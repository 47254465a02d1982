"""Losses that need no advantage."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from megatron_rl.objectives.loss import Loss, register_loss
from megatron_rl.objectives.tokens import Tokens, clamp_log_ratio


@dataclass(frozen=True, kw_only=True)
class NegativeLogProb(Loss):
    """Minus the log-prob that `Engine.forward` gives, which is over a token's kept ids if it has any."""

    def per_token(self, tokens: Tokens) -> Tensor:
        return -tokens.logprobs


@register_loss("cross_entropy")
@dataclass(frozen=True, kw_only=True)
class CrossEntropy(NegativeLogProb):
    """The supervised loss. The mask may hold weights."""

    whole_vocabulary = True


@register_loss("entropy")
@dataclass(frozen=True, kw_only=True)
class Entropy(Loss):
    """Minus the entropy of the whole distribution, so that a positive weight is a bonus."""

    whole_vocabulary = True

    def per_token(self, tokens: Tokens) -> Tensor:
        return -tokens.entropy


@register_loss("kl")
@dataclass(frozen=True, kw_only=True)
class KL(Loss):
    """A one-sample estimate of the KL to the reference policy. With `+`, the gradient is that of k2."""

    estimator: Literal["k1", "k2", "k3", "abs", "k1+", "k3+"] = "k3"
    needs = ("reference_logprobs",)

    def per_token(self, tokens: Tokens) -> Tensor:
        d = clamp_log_ratio(tokens.logprobs - tokens.reference_logprobs)
        k2 = d.square() / 2
        if self.estimator in ("k2", "abs"):
            return k2 if self.estimator == "k2" else d.abs()
        value = d if self.estimator.startswith("k1") else (torch.expm1(-d) + d).clamp(max=10)
        return value.detach() + (k2 - k2.detach()) if self.estimator.endswith("+") else value
