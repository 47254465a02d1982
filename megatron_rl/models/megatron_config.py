"""Makes a `TransformerConfig` from the run's arguments and a `ModelSpec`."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend
from torch import Tensor

from megatron_rl.base import compat
from megatron_rl.base.errors import InputError, require, suggest
from megatron_rl.models import extra_arguments
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.extensions.arguments import extends_layers
from megatron_rl.models.families.family import Shape
from megatron_rl.models.spec import ModelSpec

_SAME_NAME = (
    "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size", "fp16",
    "calculate_per_token_loss", "recompute_granularity", "moe_router_dtype",
)  # fmt: skip
_SHAPE = (
    "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels",
    "normalization", "add_bias_linear", "add_qkv_bias", "qk_layernorm",
)  # fmt: skip
_YARN = ("original_max_position_embeddings", "beta_fast", "beta_slow", "correction_range_round_to_int")
_FOR_YARN = ("rotary_scaling_factor", "mscale", "mscale_all_dim")


def transformer_config(
    a: Arguments, spec: ModelSpec, split: list[int], *, use_transformer_engine: bool
) -> TransformerConfig:
    """Make Megatron's config, with `split` layers on each stage. It needs no process group."""
    shape = spec.shape
    options = {name: getattr(a, name) for name in _SAME_NAME} | {name: getattr(shape, name) for name in _SHAPE}
    options |= (
        _pipeline(a, split) | _activation(shape, use_transformer_engine) | _experts(a, shape, use_transformer_engine)
    )
    if a.recompute_granularity == "full":
        options |= {"recompute_method": a.recompute_method, "recompute_num_layers": a.recompute_num_layers}
    options |= {
        "sequence_parallel": a.sequence_parallel and a.tensor_model_parallel_size > 1,
        "transformer_impl": "transformer_engine" if use_transformer_engine else "local",
        "bf16": bool(a.bf16),
        "params_dtype": a.dtype,
        "layernorm_epsilon": shape.norm_epsilon,
        "gradient_accumulation_fusion": a.gradient_accumulation_fusion and use_transformer_engine,
        "moe_token_dispatcher_type": "alltoall",  # allgather refuses variable lengths, even in a dense model.
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method": _mark_unset,
        "output_layer_init_method": _mark_unset,
        "embedding_init_method": _mark_unset,
    }
    extra = {name: value for name, value in shape.block.items() if name not in (*extra_arguments.FLAGS, *_FOR_YARN)}
    for name in extra.keys() & options.keys():
        raise InputError(f"transformer_config: {name} follows from the run's other arguments. Remove it.")
    if "window_size" in extra:
        extra["window_size"] = tuple(extra["window_size"])
    if scaled := spec.scaled_rope():  # YaRN scales queries and keys alike, which is to scale their product.
        options["softmax_scale"] = scaled[1] ** 2 / math.sqrt(shape.kv_channels)
    if use_transformer_engine:
        options |= {"apply_rope_fusion": shape.position_embedding_type == "rope"} | _speed(a)
    if shape.pattern:
        options |= {"is_hybrid_model": True, "moe_layer_freq": [int(layer.has_experts) for layer in spec.layers]}
    if extends_layers(shape):
        options["hetereogenous_dist_checkpoint"] = True  # Layers may differ in size, so they can't be stacked.
    if shape["moe_branch_norms"]:
        options["moe_shared_expert_overlap"] = False  # It would run the shared expert without its norms.
    for mixer in spec.mixers:
        options |= mixer.config_options()
    try:
        config = spec.attention.config_class(**options | extra)
    except (AssertionError, ValueError) as error:
        raise InputError(f"Megatron refuses these arguments: {error}") from None
    if shape.position_embedding_type == "yarn" and not spec.attention.has_own_rope:
        vars(config).update({f"yarn_{name}": shape[f"yarn_{name}"] for name in _YARN})
        vars(config).update({f"yarn_{name}": shape[name] for name in _FOR_YARN})
    return config


@torch.no_grad()
def _mark_unset(weight: Tensor) -> Tensor:
    """Fill with NaN a weight that Megatron would draw. We draw it afterwards, alike under every layout."""
    return weight.fill_(math.nan)


def _activation(shape: Shape, use_transformer_engine: bool) -> dict[str, object]:
    """Return the config's fields for the MLP's activation."""
    chosen = {
        "swiglu": F.silu if shape.swiglu else None,
        "quick_geglu": quick_gelu if shape["quick_geglu"] else None,
        "tanh_geglu": partial(F.gelu, approximate="tanh") if shape["tanh_geglu"] else None,
        "squared_relu": squared_relu if shape["squared_relu"] else None,
        "openai_gelu": partial(F.gelu, approximate="tanh") if shape["openai_gelu"] else None,
    }
    names = [name for name, function in chosen.items() if function]
    if len(names) > 1:
        raise InputError(f"{names[1]}: {names[0]} is set too, but a model has one activation. Keep one of them.")
    is_plain_swiglu = shape.swiglu and not (shape.add_bias_linear or shape["activation_func_clamp_value"])
    return {
        "activation_func": chosen[names[0]] if names else F.gelu,
        "gated_linear_unit": shape.is_gated,
        "bias_activation_fusion": use_transformer_engine and is_plain_swiglu and not shape["glu_linear_offset"],
    }


def _experts(a: Arguments, shape: Shape, use_transformer_engine: bool) -> dict[str, object]:
    """Return the config's fields for the routers and the experts."""
    if not shape.num_experts:
        return {}
    is_biased = shape["moe_router_enable_expert_bias"]
    return {
        "num_moe_experts": shape.num_experts,
        "moe_ffn_hidden_size": shape.moe_ffn_hidden_size,
        "moe_router_topk": shape.moe_router_topk,
        "moe_router_pre_softmax": bool(shape.moe_router_pre_softmax),
        "moe_router_dtype": a.moe_router_dtype or ("fp32" if is_biased else None),
        "moe_router_load_balancing_type": "none",  # moe.py adds the balancing loss in Megatron's place.
        "moe_router_bias_update_rate": 0.0,  # It would move the policy by what no gradient asked for.
        "moe_grouped_gemm": a.moe_grouped_gemm and use_transformer_engine,
        "moe_permute_fusion": a.moe_permute_fusion and use_transformer_engine and compat.fuses_permutation(),
        "expert_model_parallel_size": a.expert_model_parallel_size,
        "expert_tensor_parallel_size": a.expert_tensor_parallel_size,
    }


def _pipeline(a: Arguments, split: list[int]) -> dict[str, object]:
    """Return the config's fields for a pipeline with `split` layers on each stage."""
    virtual = len(split) // a.pipeline_model_parallel_size
    options: dict[str, object] = {
        "virtual_pipeline_model_parallel_size": virtual if virtual > 1 else None,
        "pipeline_dtype": a.dtype,
        # Interleaved stages talk as Megatron's own defaults have them: overlapped, and in one shape.
        "variable_seq_lengths": virtual == 1,
        "batch_p2p_comm": virtual == 1,
        "overlap_p2p_comm": virtual > 1,
    }
    if len(set(split)) == 1:
        return options
    stages = [["decoder"] * layers for layers in split]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return options | {"pipeline_model_parallel_layout": stages}


def _speed(a: Arguments) -> dict[str, object]:
    """Return the config's fields for the user's speed flags, which need Transformer Engine."""
    given = dict(a.transformer_config)
    backend = given.pop("attention_backend", None)
    options = extra_arguments.speed(given)
    if options.get("moe_token_dispatcher_type") == "allgather":
        del options["moe_token_dispatcher_type"]
    if backend is not None:
        backends = AttnBackend.__members__
        require(backend in backends, f"attention_backend: unknown backend '{backend}'. {suggest(backend, backends)}")
        options["attention_backend"] = backends[str(backend)]
    return options
