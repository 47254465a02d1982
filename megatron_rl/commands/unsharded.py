"""What `verify` compares with: an uneven batch, and its gradient by plain autograd on a model that is not sharded."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_rl.commands.small_models import VOCAB, Reference
from megatron_rl.models.moe import balancing_scores
from megatron_rl.training.job import Job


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
    if "teacher_topk_ids" in batch and (teaching := job.rl.objective.total().teaching):
        stored = torch.randn(*tokens.shape, VOCAB, generator=generator).log_softmax(-1)
        batch["teacher_topk_logprobs"], batch["teacher_topk_ids"] = stored.topk(min(teaching.top_k, VOCAB))
    return batch


def loss_and_gradients(
    job: Job, model: Reference, teacher: Reference | None, batch: dict[str, Tensor]
) -> tuple[float, dict[str, Tensor]]:
    objective, tokens, temperature = job.rl.objective, batch["tokens"], job.rl.temperature
    fields: dict[str, Any] = {name: values for name, values in batch.items() if name not in ("lengths", "tokens")}
    logits = model.logits(tokens)
    if objective.total().teaching:
        taught = teacher.logits(tokens).detach() if teacher else None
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
    return loss.item(), model.gradients(total)


def _imbalance(model: Reference, tokens_S: Tensor) -> Tensor:
    """One sample's balancing loss, summed over the layers."""
    total = torch.zeros(())
    for router_SE in model.router_logits(tokens_S):
        scores_SE = balancing_scores(router_SE, model.shape["moe_router_score_function"])
        chosen = scores_SE.topk(model.shape.moe_router_topk or 1).indices.flatten()
        load_E = torch.bincount(chosen, minlength=scores_SE.shape[1]) / len(chosen)
        total = total + len(load_E) * (load_E * scores_SE.mean(0)).sum()
    return total
