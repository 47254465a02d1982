"""`megatron-rl verify`: the user's layout and objective on a small model, against one unsharded process."""

import copy
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_rl import ranks
from megatron_rl.batch import as_samples
from megatron_rl.engine import Engine
from megatron_rl.models import layout
from megatron_rl.models.architecture import HFConfig
from megatron_rl.models.arguments import ArchitectureArguments
from megatron_rl.models.hugging_face import by_file_name
from megatron_rl.objectives.objective import Objective
from megatron_rl.training.job import Job
from megatron_rl.training.report import say

_VOCAB = 251  # A prime, so that every TP size pads it.
_REPLACED = {option.name for option in dataclasses.fields(ArchitectureArguments)} | {
    "hf_model", "load", "teacher", "tokenizer_type", "tokenizer_model",
    "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers",
}  # fmt: skip
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def verify(config: str | Path, *overrides: str) -> dict[str, float]:
    """Each parameter's relative gradient error. Raises AssertionError on a mismatch. Call it on every rank."""
    errors, tolerance = compare(Job(str(config), overrides))
    if wrong := [name for name, error in errors.items() if not error <= tolerance]:
        raise AssertionError(f"{len(wrong)} of {len(errors)} differ by more than {tolerance:g}, first {wrong[0]}.")
    return errors


def verify_command(job: Job) -> int:
    errors, tolerance = compare(job)
    for name, error in errors.items():
        say(f"{error:9.1e}  {'ok' if error <= tolerance else 'MISMATCH':8}  {name}")
    wrong = sum(not error <= tolerance for error in errors.values())
    say(f"{wrong} of {len(errors)} differ by more than {tolerance:g}." if wrong else f"All agree within {tolerance:g}.")
    return int(wrong > 0)


def compare(job: Job) -> tuple[dict[str, float], float]:
    c, objective = job.config, job.rl.objective
    ranks.join_world(c.distributed_timeout_minutes)
    stages = layout.virtual_stages(c, job.model) and 2
    options = c.engine_options
    # Transformer Engine's packed attention needs half precision. Otherwise float32 gives the sharper test.
    half = layout.uses_transformer_engine(c) and (c.bf16 or c.fp16)
    options = {name: value for name, value in options.items() if name not in _REPLACED} | {
        "bf16": half and c.bf16,
        "fp16": half and c.fp16,
        "loss_scale": 256 if half and c.fp16 else None,
        "num_layers_per_virtual_pipeline_stage": stages and 1,
        "recompute_num_layers": c.recompute_num_layers and 1,
        "make_vocab_size_divisible_by": 8,
        "max_tokens_per_micro_batch": job.rl.max_tokens_per_micro_batch and 64,
    }
    layers = max(2, c.pipeline_model_parallel_size * (stages or 1))
    with tempfile.TemporaryDirectory() as folder:  # Each rank writes its own, equal, copy.
        student = _small_model(job, job.model, layers, Path(folder, "student"), seed=0)
        teacher = job.rl.teacher and _small_model(
            job, job.teacher_model or job.model, layers, Path(folder, "teacher"), seed=1
        )
        engine = Engine(f"{folder}/student", teacher={"hf_model": f"{folder}/teacher"} if teacher else None, **options)
    batch = _batch(
        student,
        objective,
        job.rl.temperature,
        bool(teacher),
        2 * layout.data_parallel_size(c, torch.distributed.get_world_size()) + 5,
    )
    samples = [
        {name: values[row, :length] for name, values in batch.items() if name != "lengths"}
        for row, length in enumerate(batch["lengths"])
    ]
    loss = engine.forward_backward(as_samples(samples), objective)["loss"]
    wanted_loss, wanted = _reference(job, student, teacher, batch)
    found = engine.gradients()
    floor = max(float(gradient.norm()) for gradient in wanted.values()) / 100 or 1.0
    errors = {
        name: float((found[name] - wanted[name]).norm()) / max(float(wanted[name].norm()), floor) for name in found
    }
    return {"loss": abs(loss - wanted_loss) / max(abs(wanted_loss), 1.0)} | errors, _TOLERANCE[
        c.dtype if half else torch.float32
    ]


def _small_model(job: Job, config: HFConfig, layers: int, folder: Path, seed: int) -> Any:
    """The same family and features, as narrow and as shallow as the layout allows."""
    c, small = job.config, copy.deepcopy(config)
    tp = c.tensor_model_parallel_size
    small.vocab_size, small.num_hidden_layers, small.head_dim = _VOCAB, layers, 16
    small.num_attention_heads = tp * min(2, config.num_attention_heads // config.num_key_value_heads)
    small.num_key_value_heads, small.hidden_size, small.intermediate_size = tp, 32 * tp, 48 * tp
    small.pad_token_id = small.bos_token_id = small.eos_token_id = None
    if getattr(small, "layer_types", None):
        small.layer_types = small.layer_types[:1] * layers
    if config.model_type == "qwen3_moe":
        small.num_experts, small.num_experts_per_tok = 4 * c.expert_model_parallel_size, 2
        small.moe_intermediate_size = 16 * (c.expert_tensor_parallel_size or tp)
    model = transformers.AutoModelForCausalLM.from_config(small, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float("norm" in name), small.hidden_size**-0.5, generator=generator)
    small.save_pretrained(folder)  # The model's own method would write on rank 0 alone.
    tensors = by_file_name(dict(model.named_parameters()))
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return model


@torch.no_grad()
def _batch(model: Any, objective: Objective, temperature: float, live_teacher: bool, count: int) -> dict[str, Tensor]:
    """Padded [B, T] fields, with very uneven lengths and one sample that is fully masked."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, 48, (count,), generator=generator)
    tokens = torch.randint(_VOCAB, (count, int(lengths.max())), generator=generator)
    mask = pad_sequence([torch.arange(length) >= max(1, length // 3) for length in lengths.tolist()], batch_first=True)
    mask[1] = False
    logprobs = _aligned(model, tokens).div(temperature).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    batch = {"lengths": lengths, "tokens": tokens, "loss_mask": mask.float()}
    for name in sorted(
        {"advantages", "sampling_logprobs", *objective._needs(live_teacher=live_teacher and bool(objective._distill))}
    ):
        # Log-ratios lie well inside or outside any usual clip, where rounding can't flip them.
        steps = torch.tensor([-0.7, -0.03, 0.02, 0.04, 0.6])[torch.randint(5, tokens.shape, generator=generator)]
        batch[name] = (
            (logprobs + steps).clamp(max=-1e-3)
            if "logprobs" in name
            else torch.randn(tokens.shape, generator=generator)
        )
    if "teacher_topk_ids" in batch and objective._distill:
        stored = torch.randn(*tokens.shape, _VOCAB, generator=generator).log_softmax(-1)
        batch["teacher_topk_logprobs"], batch["teacher_topk_ids"] = stored.topk(min(objective._distill.top_k, _VOCAB))
    return batch


def _aligned(model: Any, tokens_BT: Tensor) -> Tensor:
    """Logits whose entry i predicts token i. Entry 0 has no loss."""
    return model(tokens_BT).logits.roll(1, 1)


def _reference(job: Job, model: Any, teacher: Any, batch: dict[str, Tensor]) -> tuple[float, dict[str, Tensor]]:
    objective, tokens, temperature = job.rl.objective, batch["tokens"], job.rl.temperature
    fields: dict[str, Any] = {name: values for name, values in batch.items() if name not in ("lengths", "tokens")}
    logits = _aligned(model, tokens)
    if objective._distill:
        taught = _aligned(teacher, tokens).detach() if teacher else None
        fields |= {"logits": logits, "teacher_logits": taught, "targets": tokens, "temperature": temperature}
    else:
        everything = (logits / temperature).log_softmax(-1)
        fields |= {
            "logprobs": everything.gather(2, tokens[..., None])[..., 0],
            "entropy": -(everything.exp() * everything).sum(-1),
        }
    loss, _ = objective(**fields)
    total = loss
    for row, length in (
        enumerate(batch["lengths"]) if job.config.aux_loss_coeff and model.config.model_type == "qwen3_moe" else []
    ):
        for router_SE in model(tokens[row : row + 1, : length - 1], output_router_logits=True).router_logits:
            load_E = torch.bincount(router_SE.topk(2).indices.flatten(), minlength=router_SE.shape[1]) / (
                2 * len(router_SE)
            )
            total = (
                total
                + job.config.aux_loss_coeff / len(tokens) * len(load_E) * (load_E * router_SE.softmax(1).mean(0)).sum()
            )
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(total, parameters, materialize_grads=True)
    return loss.item(), by_file_name(dict(zip(names, gradients, strict=True)))
