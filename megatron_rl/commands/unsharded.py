"""What `verify` compares with: a small transformers model, an uneven batch, and their gradients on one process."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from megatron_rl.models.architecture import Architecture
from megatron_rl.models.arguments import Arguments
from megatron_rl.training.job import Job

_VOCAB = 251  # A prime, so that every TP size pads it.


def small_model(
    a: Arguments, architecture: Architecture, folder: Path, *, layers: int, dtype: torch.dtype, seed: int
) -> PreTrainedModel:
    """The same family and features, as narrow as the layout allows. It is float32, with weights that fit `dtype`."""
    tp = a.tensor_model_parallel_size
    shape = replace(
        architecture.shape,
        vocab_size=_VOCAB,
        num_layers=layers,
        hidden_size=32 * tp,
        ffn_hidden_size=48 * tp,
        kv_channels=16,
        num_attention_heads=tp * min(2, architecture.shape.num_attention_heads // architecture.shape.num_query_groups),
        num_query_groups=tp,
    )
    if shape.num_experts:
        experts = 4 * a.expert_model_parallel_size
        shape = replace(
            shape,
            num_experts=experts,
            # In half precision, rounding would send some tokens to other experts, so there each goes to all.
            moe_router_topk=2 if dtype == torch.float32 else experts,
            moe_ffn_hidden_size=16 * (a.expert_tensor_parallel_size or tp),
        )
    small = copy.deepcopy(architecture.hf_config)
    small.update(architecture.family.options(shape) | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")))
    if getattr(small, "layer_types", None):
        small.layer_types = small.layer_types[:1] * layers
    model = transformers.AutoModelForCausalLM.from_config(small, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float("norm" in name), small.hidden_size**-0.5, generator=generator)
        parameter.detach().copy_(parameter.to(dtype))
    small.save_pretrained(folder)  # The model's own method would write on rank 0 alone.
    tensors = architecture.family.by_file_name(dict(model.named_parameters()))
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return model


@torch.no_grad()
def uneven_batch(job: Job, model: PreTrainedModel, *, count: int) -> dict[str, Tensor]:
    """Padded [B, T] fields, with very uneven `lengths` and one sample that is fully masked."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, 48, (count,), generator=generator)
    tokens = torch.randint(_VOCAB, (count, int(lengths.max())), generator=generator)
    tokens[2:, :16] = tokens[2, :16]  # Enough of a shared prefix to be worth sharing.
    mask = pad_sequence([torch.arange(length) >= max(1, length // 3) for length in lengths.tolist()], batch_first=True)
    mask[1] = False
    logprobs = _logits(model, tokens).div(job.rl.temperature).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    batch = {"lengths": lengths, "tokens": tokens, "loss_mask": mask.float()}
    for name in sorted({"advantages", "sampling_logprobs", *job.rl.inputs.needs}):
        if "logprobs" in name:
            # Log-ratios lie well inside or outside any usual clip, where rounding can't flip them.
            steps = torch.tensor([-0.7, -0.03, 0.02, 0.04, 0.6])[torch.randint(5, tokens.shape, generator=generator)]
            batch[name] = (logprobs + steps).clamp(max=-1e-3)
        else:
            batch[name] = torch.randn(tokens.shape, generator=generator)
    if "teacher_topk_ids" in batch and (teaching := job.rl.objective.total().teaching):
        stored = torch.randn(*tokens.shape, _VOCAB, generator=generator).log_softmax(-1)
        batch["teacher_topk_logprobs"], batch["teacher_topk_ids"] = stored.topk(min(teaching.top_k, _VOCAB))
    return batch


def loss_and_gradients(
    job: Job, model: PreTrainedModel, teacher: PreTrainedModel | None, batch: dict[str, Tensor]
) -> tuple[float, dict[str, Tensor]]:
    objective, tokens, temperature = job.rl.objective, batch["tokens"], job.rl.temperature
    fields: dict[str, Any] = {name: values for name, values in batch.items() if name not in ("lengths", "tokens")}
    logits = _logits(model, tokens)
    if objective.total().teaching:
        taught = _logits(teacher, tokens).detach() if teacher else None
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
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(total, parameters, materialize_grads=True)
    return loss.item(), job.architecture.family.by_file_name(dict(zip(names, gradients, strict=True)))


def _logits(model: PreTrainedModel, tokens_BT: Tensor) -> Tensor:
    """Entry i predicts token i. Entry 0 has no loss."""
    return model(tokens_BT).logits.roll(1, 1)


def _imbalance(model: PreTrainedModel, tokens_S: Tensor) -> Tensor:
    """One sample's balancing loss, summed over the layers."""
    total = torch.zeros(())
    for router_SE in model(tokens_S[None], output_router_logits=True).router_logits:
        chosen = router_SE.topk(model.config.num_experts_per_tok).indices.flatten()
        load_E = torch.bincount(chosen, minlength=router_SE.shape[1]) / len(chosen)
        total = total + len(load_E) * (load_E * router_SE.softmax(1).mean(0)).sum()
    return total
