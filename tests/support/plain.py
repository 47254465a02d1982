"""A megatron-core model as a user builds it, with no Engine, and its gradient by plain autograd on one rank."""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig, multi_token_prediction

from megatron_rl.base import compat
from megatron_rl.distributed import ranks
from support.ranks import use_layout

VOCAB = 40


def plain_model(*, gpt=None, ddp=None, spec=None, **settings):
    """Megatron's default block. Its weights follow from their names, so replicas and stages agree."""
    sizes = {name: size for name, size in settings.items() if name.endswith("parallel_size")}
    use_layout(sizes)
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(**sizes)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    compat.define_missing_names()
    defaults = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "pipeline_dtype": torch.float32}
    defaults |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "finalize_model_grads_func": finalize_model_grads}
    config = TransformerConfig(**defaults | settings)
    layers = spec(config) if spec else get_gpt_layer_local_spec(config.num_moe_experts, moe_grouped_gemm=False)
    options = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    if config.mtp_num_layers:
        # Without Transformer Engine, 0.21 asks here whether a layer is an instance of what is no class.
        multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
        options["mtp_block_spec"] = get_gpt_mtp_block_spec(config, layers, use_transformer_engine=False)
    model = GPTModel(config, layers, VOCAB, 64, **options | (gpt or {})).to(ranks.device())
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(sum(global_name(model, name).encode()))
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 4)
    return DistributedDataParallel(config, DistributedDataParallelConfig(**ddp or {}), model)


def global_name(model, name):
    """With the layer's and the expert's number in the whole model."""
    parts = name.split(".")
    if parts[:2] == ["decoder", "layers"]:
        parts[2] = str(model.decoder.layers[int(parts[2])].layer_number - 1)
    if "local_experts" in parts:
        place = parts.index("local_experts") + 1
        per_rank = model.config.num_moe_experts // model.config.expert_model_parallel_size
        parts[place] = str(parallel_state.get_expert_model_parallel_rank() * per_rank + int(parts[place]))
    return ".".join(parts)


def through_the_schedule(model, step):
    """This rank's gradients."""
    model.zero_grad_buffer()
    get_forward_backward_func()(**step.schedule_arguments)
    return {global_name(model.module, name): p.main_grad.cpu().clone() for name, p in model.module.named_parameters()}


def by_autograd(samples, **settings):
    """The gradient of the mean of -advantage x log-prob, a sample at a time, from the model's own logits."""
    model, terms = plain_model(**settings).module, []
    for sample in samples:
        ids = torch.tensor([sample["tokens"]], device=ranks.device())
        positions = torch.arange(ids.shape[1] - 1, device=ids.device)[None]
        logprobs = model(ids[:, :-1], positions, None)[0].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
        terms.append(-sample["advantages"] * logprobs)
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(torch.cat(terms).mean(), parameters, materialize_grads=True)
    return {name: gradient.cpu() for name, gradient in zip(names, gradients, strict=True)}
