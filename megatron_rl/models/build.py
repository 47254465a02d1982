"""Starts megatron-core's process groups, and builds Megatron's model from the arguments and a `ModelSpec`."""

import inspect
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.module import Float16Module

from megatron_rl.attention.query_scale import scale_queries
from megatron_rl.base import compat
from megatron_rl.base.errors import require
from megatron_rl.base.registry import import_object
from megatron_rl.distributed import ranks
from megatron_rl.distributed.cpu import enable_cpu
from megatron_rl.head import torch_kernels
from megatron_rl.head.chunk import fused_kernels
from megatron_rl.models import model_class, parallelism
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.extensions.build import extend_layers, extend_model
from megatron_rl.models.families.family import Shape
from megatron_rl.models.layers import local_layer_spec, te_layer_spec
from megatron_rl.models.megatron_config import transformer_config
from megatron_rl.models.mixers import MIXERS
from megatron_rl.models.spec import ModelSpec
from megatron_rl.schedule.model import Model

T = TypeVar("T")
Provider = Callable[..., MegatronModule]


def initialize(a: Arguments, spec: ModelSpec, *, packing: bool) -> None:
    """Check the layout, and start Megatron's process groups unless they exist. Every rank must call it."""
    parallelism.check_layout(a, spec.shape)
    parallelism.check_release(spec.shape)
    parallelism.check_attention(a, packing=packing)
    enable_cpu()
    ranks.join_world(a.distributed_timeout_minutes)
    parallelism.data_parallel_size(a, dist.get_world_size())
    sizes = {
        "tensor_model_parallel": a.tensor_model_parallel_size,
        "pipeline_model_parallel": a.pipeline_model_parallel_size,
        "virtual_pipeline_model_parallel": parallelism.virtual_stages(a, spec.shape),
        "context_parallel": a.context_parallel_size,
        "expert_model_parallel": a.expert_model_parallel_size,
        "expert_tensor_parallel": a.expert_tensor_parallel_size or a.tensor_model_parallel_size,
    }
    if not parallel_state.model_parallel_is_initialized():
        options = {f"{name}_size": size for name, size in sizes.items()}
        parallel_state.initialize_model_parallel(distributed_timeout_minutes=a.distributed_timeout_minutes, **options)
    for name, size in sizes.items():
        current = getattr(parallel_state, f"get_{name}_world_size")()
        require(
            current == size,
            f"{name}_size: it is {size}, but this process's Megatron groups have {current}. Use one layout, or call "
            "parallel_state.destroy_model_parallel() between two.",
        )
    tensor_parallel.model_parallel_cuda_manual_seed(a.seed)
    if torch.cuda.is_available() and fused_kernels(ranks.device()) is torch_kernels:
        torch.compiler.set_stance("force_eager")  # Megatron's compiled functions would need Triton too.


def build_model(
    a: Arguments, spec: ModelSpec, padded_vocab_size: int, split: list[int], provider: Provider | None = None
) -> Model:
    """Build this rank's chunks, one for each virtual stage, with weights that are not yet set. Every rank must call it.

    `split` has the number of layers on each stage.
    """
    config = transformer_config(a, spec, split, use_transformer_engine=parallelism.uses_transformer_engine(a))
    stages = config.virtual_pipeline_model_parallel_size
    chunks = []
    for stage in range(stages) if stages else [None]:
        layer_spec = megatron_layer_spec(a, spec.shape, config, stage)
        arguments = model_class.model_arguments(spec.shape, layer_spec, split) | {
            "config": config,
            "vocab_size": padded_vocab_size,
            "pre_process": parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            "post_process": parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            "vp_stage": stage,
        }
        with compat.building_without_apex() as built:
            model = _call(provider, arguments) if provider else model_class.constructor(spec.shape)(**arguments)
            model_class.check_provided(model, spec.shape)
            extend_model(model, spec.shape)
            built.append(model)
        _adjust(model.to(ranks.device()), spec)
        chunks.append(Float16Module(config, model) if a.bf16 or a.fp16 else model)
    return Model(chunks, fused=model_class.has_megatrons_forward(model, spec.shape))


def _adjust(model: MegatronModule, spec: ModelSpec) -> None:
    """Apply to a new model what Megatron's config can't express, and mend what Megatron gets wrong."""
    if scaled := spec.scaled_rope():
        model.rotary_pos_emb.inv_freq = scaled[0].to(ranks.device())
    if beta := spec.shape["query_scale_beta"]:
        require(spec.shape["query_scale_interval"], "query_scale_interval: query_scale_beta needs it. Set it.")
        scale_queries(model, beta, spec.shape["query_scale_interval"])
    for mixer in spec.mixers:
        mixer.adjust_model(model)
    float32_endings = tuple(ending for kind in MIXERS for ending in kind.float32_parameters)
    for name, parameter in model.named_parameters():
        if name.endswith(float32_endings) and model.config.params_dtype != torch.float32:
            parameter.data = parameter.data.float()
            vars(parameter)["keep_in_fp32"] = True  # Float16Module then leaves it alone.
    if model.config.add_bias_linear:
        compat.mend_expert_biases(model)
    for parameter in model.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    if model.config.expert_tensor_parallel_size != model.config.tensor_model_parallel_size:
        compat.reduce_experts_over_their_own_replicas(model)


def own_spec(a: Arguments) -> object:
    """Import what Megatron's `spec` names: a layer spec, or a function that makes one. Return None if it is not set."""
    return import_object(":".join(a.spec or []), "spec") if a.has_own_spec else None


def megatron_layer_spec(a: Arguments, shape: Shape, config: TransformerConfig, stage: int | None) -> object:
    """Choose the spec of one virtual stage's layers: the user's own, ours in plain torch, or Transformer Engine's."""
    if (own := own_spec(a)) is not None:
        return _call(own, {"config": config, "vp_stage": stage}) if inspect.isfunction(own) else own
    layer_spec = local_layer_spec if config.transformer_impl == "local" else te_layer_spec
    return extend_layers(layer_spec(config, vp_stage=stage), shape, config, stage)


def _call(function: Callable[..., T], arguments: dict[str, object]) -> T:
    """Call a user's function with the arguments that it names, or with all of them if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return function(**arguments)
    for name, parameter in parameters.items():
        require(
            name in arguments or parameter.default is not parameter.empty,
            f"{function.__name__}: it takes '{name}', which we don't have. It may take {', '.join(arguments)}.",
        )
    return function(**{name: value for name, value in arguments.items() if name in parameters})
