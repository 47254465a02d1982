"""A weighted sum of losses, with its aggregation, advantage and rollout correction."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.errors import require
from megatron_rl.head.chunk import Request
from megatron_rl.head.functions import Projection, score_rows
from megatron_rl.head.source import precise
from megatron_rl.objectives.advantages import as_advantage
from megatron_rl.objectives.aggregation import Aggregation, sequence_factors
from megatron_rl.objectives.correction import RolloutCorrection
from megatron_rl.objectives.diagnostics import diagnostics
from megatron_rl.objectives.distill import STORED_TOP_K, Distill, head_request, ids_to_score, outputs_of
from megatron_rl.objectives.flow import FlowGRPO
from megatron_rl.objectives.loss import LOSSES, Loss
from megatron_rl.objectives.metrics import Metric, reduce_locally
from megatron_rl.objectives.policy import CISPO, GSPO, PPO
from megatron_rl.objectives.tokens import Tokens, whole
from megatron_rl.options import at_least, convert
from megatron_rl.registry import instantiate

BEHAVIOUR = ("old_logprobs", "sampling_logprobs")
_CONSTANTS = {*BEHAVIOUR, "reference_logprobs", "teacher_logprobs", "advantages", *STORED_TOP_K}


@dataclass
class LossTokens:
    """The loss tokens of a global batch, in order of sequence and position, with all that is known of them."""

    fields: dict[str, Tensor]
    sequence_N: Tensor
    sequences: int
    kept_N: Tensor | None = None  # which of the tokens given survived rejection
    metrics: dict[str, float] = field(default_factory=dict)


class Objective:
    """What to minimise. Give it to `Hooks` or an `Engine`, or call it on tensors.

    `losses` is a name, a `Loss`, a list of these, or a mapping from names to options or to `Loss` objects.
    `advantage` is used when samples bring no `advantages`.
    """

    def __init__(
        self,
        losses: Any = "ppo",
        *,
        aggregation: Aggregation = "token-mean",
        loss_scale_factor: float | None = None,
        advantage: Any = "grpo",
        rollout_correction: Mapping[str, Any] | None = None,
    ) -> None:
        self.losses: dict[str, Loss] = instantiate(LOSSES, Loss, losses, "losses")
        self.aggregation: Aggregation = convert(Aggregation, aggregation, "aggregation")
        self.loss_scale_factor = convert(float | None, loss_scale_factor, "loss_scale_factor")
        self._advantage = as_advantage(advantage)
        self._correction: RolloutCorrection | None = convert(
            RolloutCorrection | None, rollout_correction, "rollout_correction"
        )
        terms = self.losses.values()
        require(terms, "losses: name at least one loss, such as ppo.")
        at_least(self, 0, "loss_scale_factor", strictly=True)
        distills = [loss for loss in terms if isinstance(loss, Distill)]
        require(len(distills) <= 1, "losses: an objective holds at most one distill term. Remove the others.")
        self._distill = distills[0] if distills else None
        self._bypass = self._correction if self._correction and self._correction.bypass_mode else None
        corrected = [loss for loss in terms if _is_corrected(loss)]
        require(corrected or not self._correction, "rollout_correction: no loss here would be corrected. Remove it.")
        require(
            not self._bypass or all(_has_clipped_ratio(loss) for loss in corrected),
            "rollout_correction.bypass_mode: it relies on a clipped ratio to correct for the sampler, as in ppo, "
            "gspo, cispo, flow_grpo, or distill with is_clip. Use one of those, or turn it off.",
        )

    def __repr__(self) -> str:
        return f"Objective({self.losses}, aggregation={self.aggregation!r})"

    def __call__(
        self,
        *,
        loss_mask: Tensor,
        logits: Tensor | Projection | None = None,
        teacher_logits: Tensor | Projection | None = None,
        group: dist.ProcessGroup | None = None,
        vocab_size: int | None = None,
        temperature: float = 1.0,
        **fields: Tensor,
    ) -> tuple[Tensor, dict[str, float]]:
        """The loss and metrics of a whole batch, from aligned tensors [B, T] or [B] named like a sample's fields.

        Give `logprobs`; or `targets` and `logits`, which may be a shard of `group` or a `Projection`.
        """
        require(loss_mask.ndim == 2, f"loss_mask must be [sequences, positions], got {tuple(loss_mask.shape)}.")
        stands_in = "sampling_logprobs" in fields and not self._compares_with_old
        provided = {*fields, "old_logprobs"} if stands_in else set(fields)
        fields |= {name: fields[name].detach() for name in fields.keys() & _CONSTANTS}
        wanted = self._needs(live_teacher=teacher_logits is not None)
        wanted |= {"logprobs": "every loss"} if logits is None else {"targets": "logits"}
        for name, user in wanted.items():
            require(name in provided, f"{name} is missing, and {user} needs it. Pass {name}=...")
        require(
            logits is not None or not self._needs_head, "Distillation over many ids needs logits=... and targets=..."
        )
        rows_N = (loss_mask != 0).flatten().nonzero().squeeze(1)
        sequence_N = rows_N // loss_mask.shape[1]
        flat = {
            name: _at(value, name, loss_mask, rows_N) for name, value in (fields | {"loss_mask": loss_mask}).items()
        }
        if teacher_logits is not None or not self._needs_head:
            flat = {name: value for name, value in flat.items() if name not in STORED_TOP_K}
        if known := [name for name in BEHAVIOUR if name in flat]:
            flat = dict.fromkeys(BEHAVIOUR, flat[known[0]]) | flat
        batch = self._prepare(LossTokens(flat, sequence_N, len(loss_mask)))
        if logits is not None:
            request = Request(group=group, vocab_size=vocab_size, temperature=temperature)
            request = head_request(request, self._distill, live_teacher=teacher_logits is not None)
            rows_N = rows_N if batch.kept_N is None else rows_N[batch.kept_N]
            scores = score_rows(logits, teacher_logits, loss_mask.shape, rows_N, ids_to_score(batch.fields), request)
            batch.fields |= outputs_of(scores)
        loss, metrics = self._evaluate(Tokens(batch.fields, batch.sequence_N, batch.sequences, whole))
        return loss, reduce_locally(metrics) | batch.metrics

    @property
    def _needs_head(self) -> bool:
        """Whether it reads the teacher's distribution, beyond the sampled token."""
        return self._distill is not None and self._distill.support != "sampled"

    @property
    def _compares_with_old(self) -> bool:
        """Whether it corrects for old - sampling log-probs, so that neither may stand in for the other."""
        return self._correction is not None and not self._bypass

    @property
    def _sequence_level(self) -> bool:
        return any(loss.sequence_level for loss in self.losses.values()) or bool(self._bypass and self._bypass.rules)

    def _needs(self, *, live_teacher: bool) -> dict[str, str]:
        """Each sample field that must be there, with who needs it."""
        needs: dict[str, str] = {}
        for name, loss in self.losses.items():
            require(not isinstance(loss.needs, str), f"losses.{name}: `needs` must be a tuple: ({loss.needs!r},).")
            needs |= {need: f"the loss '{name}'" for need in loss.needs if need not in ("logprobs", "entropy")}
        if live_teacher:
            needs.pop("teacher_logprobs", None)
        if self._correction:
            needs |= dict.fromkeys(BEHAVIOUR[bool(self._bypass) :], "rollout_correction")
        if self._distill and self._needs_head and not live_teacher:
            require(
                self._distill.support == "teacher_top_k",
                f"losses.distill: support {self._distill.support} needs a live teacher. Give a teacher, or use "
                "support teacher_top_k with samples that hold the teacher's top-k.",
            )
            needs |= dict.fromkeys(STORED_TOP_K, "the loss 'distill', without a live teacher,")
        return needs

    def _prepare(self, batch: LossTokens) -> LossTokens:
        """All that needs the global batch: the rollout correction, then each token's share of the denominator."""
        fields, sequence_N = dict(batch.fields), batch.sequence_N
        kept_N, metrics = None, dict(batch.metrics)
        if self._bypass:
            fields["old_logprobs"] = fields["sampling_logprobs"]
        elif self._correction:
            tokens = Tokens(fields, sequence_N, batch.sequences, whole)
            kept_N, gap = self._correction.reject(tokens, tokens.old_logprobs)
            metrics |= reduce_locally(gap)
            if self._correction.rollout_is:
                weights_N, size = self._correction.weigh(tokens)
                fields["rollout_is_weights"] = weights_N * fields.get("rollout_is_weights", 1)
                metrics |= size
            fields, sequence_N = {name: value[kept_N] for name, value in fields.items()}, sequence_N[kept_N]

        def shares(mask_N: Tensor) -> Tensor:
            sums_B = mask_N.new_zeros(batch.sequences, dtype=torch.float64).index_add(
                0, sequence_N, mask_N.abs().double()
            )
            return mask_N * sequence_factors(sums_B, self.aggregation, self.loss_scale_factor)[sequence_N]

        fields["share"] = shares(fields["loss_mask"])
        if self._distill:
            taught_N = fields.get("distill_mask", torch.ones_like(fields["loss_mask"])) != 0
            fields["distill_mask"], fields["distill_share"] = taught_N, shares(fields["loss_mask"] * taught_N)
            for name in fields.keys() & {"teacher_logprobs", *STORED_TOP_K}:
                fields[name] = fields[name].clone()
                fields[name][~taught_N] = 0
            if "teacher_topk_ids" in fields:
                fields |= _best_stored(fields, self._distill.top_k)
        return LossTokens(fields, sequence_N, batch.sequences, kept_N, metrics)

    def _evaluate(self, tokens: Tokens) -> tuple[Tensor, dict[str, Metric]]:
        """These tokens' part of the global loss, and of every metric."""
        metrics: dict[str, Metric] = {}
        correction_N = tokens.rollout_is_weights.detach() if "rollout_is_weights" in tokens else 1.0
        if self._bypass:
            by_step = any(isinstance(loss, FlowGRPO) for loss in self.losses.values())
            kept_N, metrics = self._bypass.reject(tokens._stepwise() if by_step else tokens, tokens.logprobs.detach())
            correction_N = kept_N * correction_N
        terms = []
        for name, loss in self.losses.items():
            values_N = loss.per_token(tokens)
            require(
                isinstance(values_N, Tensor) and values_N.shape == tokens.loss_mask.shape,
                f"losses.{name}: per_token must return one value a token, like tokens.logprobs. Don't reduce it.",
            )
            share_N = tokens.distill_share if loss is self._distill else tokens.share
            share_N = share_N * correction_N if _is_corrected(loss) else share_N
            unweighted = (torch.where(share_N != 0, values_N, 0) * share_N).sum()
            terms.append(loss.weight * unweighted)
            metrics[f"loss/{name}"] = Metric(terms[-1], "sum")
            metrics[f"loss/{name}/unweighted"] = Metric(unweighted, "sum")
            with torch.no_grad():
                metrics |= loss.metrics(tokens)
        total = torch.stack(terms).sum()
        with torch.no_grad():
            metrics = {"loss": Metric(total, "sum")} | metrics | diagnostics(tokens)
        return total.to(precise(tokens.logprobs.dtype)), metrics


def as_objective(spec: Any) -> Objective:
    return spec if isinstance(spec, Objective) else Objective(spec)


def _is_corrected(loss: Loss) -> bool:
    return "advantages" in loss.needs or isinstance(loss, Distill)


def _has_clipped_ratio(loss: Loss) -> bool:
    return loss.is_clip is not None if isinstance(loss, Distill) else isinstance(loss, PPO | GSPO | CISPO | FlowGRPO)


def _at(value: Tensor, name: str, loss_mask: Tensor, rows_N: Tensor) -> Tensor:
    if value.shape in (loss_mask.shape[:1], (len(loss_mask), 1)):
        value = value.reshape(-1, 1).expand_as(loss_mask)
    require(
        value.shape[:2] == loss_mask.shape,
        f"{name} has shape {tuple(value.shape)}. Give one entry a token, {tuple(loss_mask.shape)}, or one a sequence.",
    )
    value = value.flatten(0, 1)[rows_N]
    return value if name in ("targets", "teacher_topk_ids") else value.to(precise(value.dtype))


def _best_stored(fields: dict[str, Tensor], k: int) -> dict[str, Tensor]:
    logprobs_NK = fields["teacher_topk_logprobs"]
    require(
        logprobs_NK.shape[1] >= k or not fields["distill_mask"].any(),
        f"distill: top_k is {k}, but the samples hold the teacher's top {logprobs_NK.shape[1]}. Lower top_k.",
    )
    order_NK = logprobs_NK.sort(dim=1, descending=True, stable=True).indices[:, :k]
    return {name: fields[name].gather(1, order_NK) for name in STORED_TOP_K}
