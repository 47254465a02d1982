"""`Objective`: a weighted sum of losses, with its aggregation, advantage and rollout correction."""

from collections.abc import Collection, Container, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.base.errors import InputError, require
from megatron_rl.base.options import at_least, convert
from megatron_rl.base.registry import instantiate
from megatron_rl.head.chunk import Request
from megatron_rl.head.functions import Projection, score_rows
from megatron_rl.head.source import precise
from megatron_rl.objectives.advantages import as_advantage
from megatron_rl.objectives.aggregation import Aggregation
from megatron_rl.objectives.correction import RolloutCorrection
from megatron_rl.objectives.inputs import Inputs, Role, unmet
from megatron_rl.objectives.loss import LOSSES, Loss
from megatron_rl.objectives.metrics import reduce_metrics
from megatron_rl.objectives.terms import ids_to_score, outputs_of
from megatron_rl.objectives.tokens import Tokens, whole
from megatron_rl.objectives.weighted_sum import WeightedSum
from megatron_rl.types.kept import KeptIds, read_kept_ids
from megatron_rl.types.samples import BEHAVIOUR, IDS, SAMPLING_TOP_K, STORED_TOP_K, TOP_K, Sample

_CONSTANTS = {
    *BEHAVIOUR,
    "reference_logprobs",
    "teacher_logprobs",
    "advantages",
    "old_values",
    "returns",
    *TOP_K,
}


class Objective:
    """A weighted sum of losses to minimise. Give it to `Hooks` or an `Engine`, or call it on tensors.

    `losses` is a name, a `Loss`, a list of these, or a mapping from names to options or to `Loss` objects.
    `advantage` is used when samples bring no `advantages`.
    """

    def __init__(
        self,
        losses: object = "ppo",
        *,
        aggregation: Aggregation = "token-mean",
        loss_scale_factor: float | None = None,
        advantage: object = "grpo",
        rollout_correction: Mapping[str, object] | None = None,
    ) -> None:
        self.losses: dict[str, Loss] = instantiate(LOSSES, Loss, losses, "losses")
        self.aggregation: Aggregation = convert(Aggregation, aggregation, "aggregation")
        self.loss_scale_factor = convert(float | None, loss_scale_factor, "loss_scale_factor")
        self.advantage = as_advantage(advantage)
        self.correction = convert(RolloutCorrection | None, rollout_correction, "rollout_correction")
        at_least(self, 0, "loss_scale_factor", strictly=True)
        self.total()  # It refuses terms that don't go together.

    def __repr__(self) -> str:
        return f"Objective({self.losses}, aggregation={self.aggregation!r})"

    def total(self) -> WeightedSum:
        return WeightedSum(
            terms=[loss.as_term(name) for name, loss in self.losses.items()],
            aggregation=self.aggregation,
            loss_scale_factor=self.loss_scale_factor,
            correction=self.correction,
        )

    def inputs(self, models: Collection[Role] = (), given: Container[str] = (), *, on_policy: bool = False) -> Inputs:
        return Inputs(self.total(), self.advantage, models=models, given=given, on_policy=on_policy)

    def __call__(
        self,
        *,
        loss_mask: Tensor,
        logits: Tensor | Projection | None = None,
        teacher_logits: Tensor | Projection | None = None,
        kept_ids: Tensor | None = None,
        group: dist.ProcessGroup | None = None,
        vocab_size: int | None = None,
        temperature: float = 1.0,
        **fields: Tensor,
    ) -> tuple[Tensor, dict[str, float]]:
        """Compute a whole batch's loss and metrics, from aligned tensors [B, T] or [B] named like a sample's fields.

        Give `logprobs`; or `targets` and `logits`, which may be a shard of `group` or a `Projection`. With logits,
        `kept_ids` [B, T, K] are the ids that each token was drawn from, padded with -1.
        """
        require(loss_mask.ndim == 2, f"loss_mask must be [sequences, positions], got {tuple(loss_mask.shape)}.")
        total = self.total()
        models: list[Role] = [] if teacher_logits is None else ["teacher"]
        inputs = Inputs(total, None, models=models)
        reads_distribution = total.teaching is not None and total.teaching.reads_distribution
        _check_given(inputs, fields, has_logits=logits is not None)
        require(
            logits is not None or not reads_distribution, "Distillation over many ids needs logits=... and targets=..."
        )
        require(
            logits is not None or "sampling_topk_ids" not in inputs.needs,
            "A loss over the sampler's top-k needs logits=... and targets=...",
        )
        require(
            kept_ids is None or (logits is not None and not total.couples),
            "kept_ids need logits=..., and dpo can't use them. Leave them out if the log-probs are renormalised.",
        )
        if "sampling_topk_ids" not in inputs.needs:
            fields = {name: values for name, values in fields.items() if name not in SAMPLING_TOP_K}
        if teacher_logits is not None or not reads_distribution:
            fields = {name: values for name, values in fields.items() if name not in STORED_TOP_K}

        rows_N = (loss_mask != 0).flatten().nonzero().squeeze(1)
        fields["loss_mask"] = loss_mask
        columns = {name: _at(values, name, loss_mask, rows_N) for name, values in fields.items()}
        if known := [name for name in BEHAVIOUR if name in columns]:
            columns = dict.fromkeys(BEHAVIOUR, columns[known[0]]) | columns
        weighed = total.weigh(columns, rows_N // loss_mask.shape[1], len(loss_mask))
        columns = weighed.fields
        if logits is not None:
            request = inputs.request(Request(group=group, vocab_size=vocab_size, temperature=temperature))
            rows_N = rows_N if weighed.kept_N is None else rows_N[weighed.kept_N]
            kept = None if kept_ids is None else _kept_at(kept_ids, columns["targets"], loss_mask, rows_N)
            scores = score_rows(logits, teacher_logits, loss_mask.shape, rows_N, ids_to_score(columns), request, kept)
            columns = inputs.with_outputs(columns, outputs_of(scores, columns))
        if total.couples:
            require("reward" in fields, "reward is missing, and dpo needs one for each sequence. Pass reward=...")
            rewards = fields["reward"].flatten().tolist()
            samples = [Sample({"reward": reward, "group": 0}, "the batch") for reward in rewards]
            weighed = total.coupled(replace(weighed, fields=columns), samples, columns["logprobs"].detach())
            columns = weighed.fields
        loss, metrics = total.evaluate(
            Tokens(columns, weighed.sequence_N, len(loss_mask), whole), weighed.token_weights
        )
        return loss, reduce_metrics(metrics) | weighed.metrics


def as_objective(spec: object) -> Objective:
    return spec if isinstance(spec, Objective) else Objective(spec)


def _check_given(inputs: Inputs, fields: Container[str], *, has_logits: bool) -> None:
    users = {name: need.user for name, need in unmet(inputs.needs, fields).items()}
    users |= {"targets": "logits"} if has_logits else {"logprobs": "every loss"}
    for name, user in users.items():
        if name not in fields:
            raise InputError(f"{name} is missing, and {user} needs it. Pass {name}=...")


def _kept_at(kept_ids: Tensor, targets_N: Tensor, loss_mask: Tensor, rows_N: Tensor) -> KeptIds:
    require(
        kept_ids.shape[:-1] == loss_mask.shape,
        f"kept_ids has shape {tuple(kept_ids.shape)}. Give a row of ids for each token of {tuple(loss_mask.shape)}.",
    )
    ids_NK = kept_ids.flatten(0, 1)[rows_N].cpu()
    live_N = torch.ones(len(ids_NK), dtype=torch.bool)
    return read_kept_ids(ids_NK[ids_NK >= 0], (ids_NK >= 0).sum(1), targets_N.cpu(), live_N, "the loss tokens")


def _at(values: Tensor, name: str, loss_mask: Tensor, rows_N: Tensor) -> Tensor:
    if values.shape in (loss_mask.shape[:1], (len(loss_mask), 1)):
        values = values.reshape(-1, 1).expand_as(loss_mask)
    require(
        values.shape[:2] == loss_mask.shape,
        f"{name} has shape {tuple(values.shape)}. Give one entry a token, {tuple(loss_mask.shape)}, or one a sequence.",
    )
    values = values.flatten(0, 1)[rows_N]
    values = values.detach() if name in _CONSTANTS else values
    return values if name in IDS else values.to(precise(values.dtype))
