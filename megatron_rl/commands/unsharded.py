"""What `verify` compares with: an uneven batch, and its gradient by plain autograd on a model that is not sharded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_rl.commands.small_models import VOCAB, Reference
from megatron_rl.models.moe import balancing_scores
from megatron_rl.training.job import Job


@dataclass(frozen=True)
class SmallCritic:
    """A value head, on a `model` of its own or on the policy."""

    head: Tensor
    model: Reference | None


@torch.no_grad()
def uneven_batch(job: Job, model: Reference, *, count: int) -> dict[str, Tensor]:
    """Padded [B, T] fields, with very uneven `lengths` and one sample that is fully masked."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, 48, (count,), generator=generator)
    tokens = torch.randint(VOCAB, (count, int(lengths.max())), generator=generator)
    tokens[2:, :16] = tokens[2, :16]  # Enough of a shared prefix to be worth sharing.
    mask = pad_sequence([torch.arange(length) >= max(1, length // 3) for length in lengths.tolist()], batch_first=True)
    mask[1] = False
    logprobs = model.logits(tokens).div(job.rl.temperature).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    batch = {"lengths": lengths, "tokens": tokens, "loss_mask": mask.float()}
    for name in sorted({"advantages", "sampling_logprobs", *job.rl.inputs.needs}):
        if "logprobs" in name:
            # Log-ratios lie well inside or outside any usual clip, where rounding can't flip them.
            steps = torch.tensor([-0.7, -0.03, 0.02, 0.04, 0.6])[torch.randint(5, tokens.shape, generator=generator)]
            batch[name] = (logprobs + steps).clamp(max=-1e-3)
        else:
            batch[name] = torch.randn(tokens.shape, generator=generator)
    if job.rl.objective.total().couples:
        batch["reward"] = torch.randn(count, generator=generator)
    if job.rl.router_replay:  # Its own, so that a route which reaches the wrong token or layer shows.
        batch["routed_experts"] = model.routes(tokens)
    if "teacher_topk_ids" in batch and (teaching := job.rl.objective.total().teaching):
        stored = torch.randn(*tokens.shape, VOCAB, generator=generator).log_softmax(-1)
        batch["teacher_topk_logprobs"], batch["teacher_topk_ids"] = stored.topk(min(teaching.top_k, VOCAB))
    return batch


def as_samples(job: Job, batch: dict[str, Tensor]) -> list[dict[str, object]]:
    """Several teachers take the rows in turn."""
    names = list(job.rl.teachers or [None])
    return [
        {name: values[row, :length] if values.ndim > 1 else values[row] for name, values in batch.items()}
        | {"group": row // 2, "teacher": names[row % len(names)]}
        for row, length in enumerate(batch["lengths"])
    ]


def loss_and_gradients(
    job: Job, model: Reference, teachers: Sequence[Reference], critic: SmallCritic | None, batch: dict[str, Tensor]
) -> tuple[float, dict[str, Tensor]]:
    objective, tokens, temperature = job.rl.objective, batch["tokens"], job.rl.temperature
    unread = ("lengths", "tokens", "routed_experts")
    fields: dict[str, Any] = {name: values for name, values in batch.items() if name not in unread}
    logits = model.logits(tokens)
    if critic is not None:
        values = (critic.model or model).values(tokens, critic.head)
        fields["values"] = values.detach().requires_grad_()
    if objective.total().teaching:
        rows_B = torch.arange(len(tokens))
        taught = None
        if teachers:
            taught = torch.stack([one.logits(tokens).detach() for one in teachers])[rows_B % len(teachers), rows_B]
        fields |= {"logits": logits, "teacher_logits": taught, "targets": tokens, "temperature": temperature}
    else:
        everything = (logits / temperature).log_softmax(-1)
        fields["logprobs"] = everything.gather(2, tokens[..., None])[..., 0]
        fields["entropy"] = -(everything.exp() * everything).sum(-1)
    total = loss = objective(**fields)[0]
    if job.config.aux_loss_coeff and job.architecture.shape.num_experts:
        imbalances = [
            _imbalance(model, ids[: length - 1]) for ids, length in zip(tokens, batch["lengths"], strict=True)
        ]
        total = loss + job.config.aux_loss_coeff * torch.stack(imbalances).mean()
    if critic is None:
        return loss.item(), model.gradients(total)
    # By the chain rule, since one reference may stand for both the policy and the critic's model.
    through_values = (torch.autograd.grad(loss, fields["values"], retain_graph=True)[0] * values).sum()
    gradients = {"critic.value_head": torch.autograd.grad(through_values, critic.head, retain_graph=True)[0]}
    if critic.model is None:
        return loss.item(), gradients | model.gradients(total + through_values)
    gradients |= {f"critic.{name}": found for name, found in critic.model.gradients(through_values).items()}
    return loss.item(), gradients | model.gradients(total)


def _imbalance(model: Reference, tokens_S: Tensor) -> Tensor:
    """One sample's balancing loss, summed over the layers."""
    total = torch.zeros(())
    for router_SE in model.router_logits(tokens_S):
        scores_SE = balancing_scores(router_SE, model.shape["moe_router_score_function"])
        chosen = scores_SE.topk(model.shape.moe_router_topk or 1).indices.flatten()
        load_E = torch.bincount(chosen, minlength=scores_SE.shape[1]) / len(chosen)
        total = total + len(load_E) * (load_E * scores_SE.mean(0)).sum()
    return total
