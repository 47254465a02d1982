"""One description of the model, a Hugging Face config: read from a folder, or made from Megatron's arguments."""

import json
from dataclasses import fields
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_rl.errors import InputError, require
from megatron_rl.models.arguments import ArchitectureArguments, Arguments
from megatron_rl.models.hub import hub_file
from megatron_rl.models.tokenizer import load_tokenizer

HFConfig = Any
_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def read_config(model: str, where: str = "hf_model") -> HFConfig:
    path = hub_file(model, "config.json", where)
    if path is None:
        raise InputError(f"{where}: {model} has no config.json. Give a Hugging Face model's folder or hub name.")
    try:
        family = json.loads(path.read_text(encoding="utf-8")).get("model_type")
        config = transformers.AutoConfig.from_pretrained(path.parent) if family in _FAMILIES else None
    except Exception as error:
        raise InputError(f"{where}: cannot read {path}: {error}. Download or export the model again.") from None
    require(family, f"{where}: {model} is no Hugging Face model. If it is a run's folder, export it, or use `load`.")
    require(config, f"{where}: {model} is of type '{family}'. The supported types are {', '.join(_FAMILIES)}.")
    _check_supported(config, f"{where}: {model}")
    return config


def _check_supported(config: HFConfig, where: str) -> None:
    rope = config.rope_parameters
    unsupported = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        "attention_bias or mlp_bias": getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False),
        "sliding-window attention": getattr(config, "use_sliding_window", False),
        "quantized weights": getattr(config, "quantization_config", None),
        "dense layers among its MoE layers": getattr(config, "mlp_only_layers", None)
        or getattr(config, "decoder_sparse_step", 1) != 1,
        f"RoPE of type {rope['rope_type']}": rope["rope_type"] not in ("default", "linear", "llama3", "yarn"),
        "partial RoPE": rope.get("partial_rotary_factor", 1.0) != 1.0,
    }
    for feature, used in unsupported.items():
        require(not used, f"{where} uses {feature}, which is not supported. Build the model yourself and use Hooks.")


def describe(config: HFConfig) -> ArchitectureArguments:
    """A Hugging Face config in Megatron's words."""
    rope, is_moe = config.rope_parameters, config.model_type == "qwen3_moe"
    return ArchitectureArguments(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        kv_channels=head_size(config),
        vocab_size=config.vocab_size,
        max_position_embeddings=config.max_position_embeddings,
        normalization="RMSNorm",
        norm_epsilon=config.rms_norm_eps,
        swiglu=True,
        add_bias_linear=False,
        add_qkv_bias=config.model_type == "qwen2",
        qk_layernorm=config.model_type.startswith("qwen3"),
        position_embedding_type="rope",
        rotary_base=rope["rope_theta"],
        use_rope_scaling=rope["rope_type"] == "llama3",
        rope_scaling_factor=rope["factor"] if rope["rope_type"] == "llama3" else None,
        untie_embeddings_and_output_weights=not config.tie_word_embeddings,
        num_experts=config.num_experts if is_moe else None,
        moe_ffn_hidden_size=config.moe_intermediate_size if is_moe else None,
        moe_router_topk=config.num_experts_per_tok if is_moe else None,
        moe_router_pre_softmax=not config.norm_topk_prob if is_moe else None,
    )


def head_size(config: HFConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_frequencies(config: HFConfig) -> tuple[Tensor, float]:
    """The inverse frequencies, and the factor on queries and keys: from transformers, whatever the scaling."""
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size(config), 2).float() / head_size(config)), 1.0


def architecture(arguments: Arguments) -> HFConfig:
    if arguments.hf_model is None:
        return _from_arguments(arguments)
    config = read_config(arguments.hf_model)
    actual = describe(config)
    # A pretraining config may name a shorter context, and the tokenizer's size in place of the embedding's.
    free = ("max_position_embeddings", "group_query_attention", "vocab_size")
    for name in (option.name for option in fields(ArchitectureArguments) if option.name not in free):
        given, found = getattr(arguments, name), getattr(actual, name)
        require(
            given is None or given == found or (found is None and name != "num_experts"),
            f"{name}: it is {given}, but hf_model {arguments.hf_model} has {found}. Correct one of them.",
        )
    return config


def _from_arguments(a: Arguments) -> HFConfig:
    require(a.num_layers, "hf_model: no model is given. Set hf_model, or describe one with num_layers and the like.")
    for name in ("hidden_size", "num_attention_heads"):
        require(getattr(a, name), f"{name}: a model without hf_model needs it. Set it.")
    block = {"normalization": "RMSNorm", "swiglu": True, "position_embedding_type": "rope", "add_bias_linear": False}
    for name, wanted in block.items():
        require(
            getattr(a, name) == wanted,
            f"{name}: set it to {wanted}. The Engine builds Llama and Qwen blocks, not Megatron's default GPT-2 "
            "block; use Hooks with any other model.",
        )
    family = "qwen3_moe" if a.num_experts else "qwen3" if a.qk_layernorm else "qwen2" if a.add_qkv_bias else "llama"
    require(a.qk_layernorm or not a.num_experts, "num_experts: the supported MoE is Qwen3's, with qk_layernorm.")
    require(not (a.qk_layernorm and a.add_qkv_bias), "add_qkv_bias: no supported model has it with qk_layernorm.")
    require(
        a.group_query_attention or a.num_query_groups in (None, 1, a.num_attention_heads),
        "num_query_groups: Megatron ignores it without group_query_attention. Set that to true, or remove this.",
    )
    assert a.hidden_size and a.num_attention_heads
    require(
        a.kv_channels or a.hidden_size % a.num_attention_heads == 0,
        "num_attention_heads: it must divide hidden_size, unless kv_channels is set.",
    )
    ffn_size = a.ffn_hidden_size or int(4 * a.hidden_size * 2 / 3 / 64) * 64
    require(ffn_size, "ffn_hidden_size: set it; the default rounds to 0 for so small a model.")
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": a.rotary_base or 10000.0}
    if a.use_rope_scaling:
        rope |= {"rope_type": "llama3", "factor": a.rope_scaling_factor or 8.0, **_LLAMA3_ROPE}
    options = {
        "vocab_size": a.vocab_size or _tokenizer_size(a),
        "num_hidden_layers": a.num_layers,
        "hidden_size": a.hidden_size,
        "intermediate_size": ffn_size,
        "num_attention_heads": a.num_attention_heads,
        "num_key_value_heads": (a.num_query_groups or 1) if a.group_query_attention else a.num_attention_heads,
        "head_dim": a.kv_channels or a.hidden_size // a.num_attention_heads,
        "max_position_embeddings": a.max_position_embeddings or 4096,
        "rms_norm_eps": a.norm_epsilon or 1e-5,
        "rope_parameters": rope,
        "tie_word_embeddings": not a.untie_embeddings_and_output_weights,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if a.num_experts:
        options["num_experts"], options["num_experts_per_tok"] = a.num_experts, a.moe_router_topk or 2
        options["moe_intermediate_size"] = a.moe_ffn_hidden_size or ffn_size
        options["norm_topk_prob"] = not a.moe_router_pre_softmax
    try:
        return transformers.AutoConfig.for_model(family, **options)
    except Exception as error:
        raise InputError(f"hidden_size: these arguments describe no valid {family} model: {error}") from None


def _tokenizer_size(arguments: Arguments) -> int:
    require(arguments.tokenizer_model, "vocab_size: set it, or name a tokenizer with tokenizer_model.")
    return len(load_tokenizer(arguments))
