"""The `distill` loss: a divergence from a teacher over the top-k, the whole vocabulary or the sampled token."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.base.options import at_least, fraction
from megatron_rl.objectives.loss import Loss, register_loss
from megatron_rl.objectives.metrics import Metric
from megatron_rl.objectives.terms import Teaching, Term
from megatron_rl.objectives.tokens import Tokens
from megatron_rl.types.samples import STORED_TOP_K, UNTAUGHT

_CHOOSERS: dict[str, Literal["student", "teacher"]] = {"student_top_k": "student", "teacher_top_k": "teacher"}


@register_loss("distill")
@dataclass(frozen=True, kw_only=True)
class Distill(Loss):
    """A divergence from a teacher's distribution.

    `alpha` 0 is KL(teacher || student), 1 is KL(student || teacher), and between them lies the generalised JSD.
    """

    support: Literal["student_top_k", "teacher_top_k", "full", "sampled"] = "student_top_k"
    alpha: float = 0.5
    top_k: int = 100
    add_tail: bool = True
    is_clip: float | None = None

    def __post_init__(self) -> None:
        fraction(self, "alpha")
        at_least(self, 0, "top_k", "is_clip", strictly=True)
        require(
            self.support != "sampled" or self.alpha == 1,
            "alpha: the sampled token estimates the reverse KL only. Set alpha to 1, or choose another support.",
        )

    @property
    def needs(self) -> tuple[str, ...]:
        needs = ("teacher_logprobs",) if self.support == "sampled" else ()
        return (*needs, "old_logprobs") if self.clips_ratio else needs

    @property
    def clips_ratio(self) -> bool:
        return self.is_clip is not None

    def as_term(self, name: str) -> Term:
        teaching = Teaching(
            support=self.support,
            stored={"teacher_top_k": STORED_TOP_K, "sampled": ("teacher_logprobs",)}.get(self.support),
            top_k=self.top_k,
            top_k_of=_CHOOSERS.get(self.support),
            alpha=self.alpha if self.support == "full" else None,
        )
        optional = ("teacher_spans",) if self.support == "sampled" else ()
        return replace(super().as_term(name), corrected=True, mask="distill_mask", teaching=teaching, optional=optional)

    def per_token(self, tokens: Tokens) -> Tensor:
        if self.support == "sampled":
            gap = tokens.logprobs.detach() - tokens.teacher_logprobs
            if "teacher_spans" in tokens:
                gap = torch.where(tokens.teacher_spans == UNTAUGHT, 0, tokens.span_sum(gap))
            loss = gap * tokens.logprobs
        else:
            if self.support == "full":
                loss = tokens.divergence
            else:
                loss = divergence(
                    self._buckets(tokens.topk_logprobs), self._buckets(tokens.teacher_topk_logprobs), self.alpha
                )
            loss = loss - loss.detach().clamp(max=0)  # Rounding can leave a tiny negative; its gradient is right.
        return loss if self.is_clip is None else loss * tokens.ratio.detach().clamp(max=self.is_clip)

    def _buckets(self, logprobs_NK: Tensor) -> Tensor:
        log_mass_N1 = logprobs_NK.logsumexp(1, keepdim=True)
        if not self.add_tail:
            return logprobs_NK - log_mass_N1
        return torch.cat([logprobs_NK, torch.log(-torch.expm1(log_mass_N1.clamp(max=-1e-7)))], 1)

    def metrics(self, tokens: Tokens) -> dict[str, Metric]:
        if self.support == "sampled":
            return _span_metrics(tokens) if "teacher_spans" in tokens else {}
        values = {"distill/top1_agreement": tokens.top1 == tokens.teacher_top1}
        if self.support != "full":
            values["distill/student_top_k_mass"] = tokens.topk_logprobs.exp().sum(1)
            values["distill/teacher_top_k_mass"] = tokens.teacher_topk_logprobs.exp().sum(1)
        return {name: Metric(value, weights=tokens.distill_mask) for name, value in values.items()}


def _span_metrics(tokens: Tokens) -> dict[str, Metric]:
    size_N = tokens.span_sum(torch.ones_like(tokens.teacher_spans))
    is_untaught_N = tokens.teacher_spans == UNTAUGHT
    return {
        # A span's tokens together weigh 1, so this is a mean over spans.
        "distill/span_tokens": Metric(size_N, weights=(tokens.distill_mask & ~is_untaught_N) / size_N),
        "distill/untaught_fraction": Metric(is_untaught_N, weights=tokens.distill_mask),
    }


def divergence(log_p_NK: Tensor, log_q_NK: Tensor, alpha: float) -> Tensor:
    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(1)

    if alpha in (0, 1):
        return kl(log_p_NK, log_q_NK) if alpha else kl(log_q_NK, log_p_NK)
    log_m_NK = torch.stack([log_p_NK + math.log(1 - alpha), log_q_NK + math.log(alpha)]).logsumexp(0)
    return (1 - alpha) * kl(log_p_NK, log_m_NK) + alpha * kl(log_q_NK, log_m_NK)
