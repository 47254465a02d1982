"""Which model to build: read from a Hugging Face folder, or made from Megatron's arguments."""

import json
from dataclasses import dataclass, fields
from functools import cached_property

import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_rl.errors import InputError, require, warn
from megatron_rl.models.arguments import ArchitectureArguments, Arguments
from megatron_rl.models.families import FAMILIES
from megatron_rl.models.families.family import Family, Shape
from megatron_rl.models.hub import has_its_own_head, hub_file
from megatron_rl.models.tokenizer import load_tokenizer

_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


@dataclass(frozen=True)
class Architecture:
    """A model without its weights: its `shape` in Megatron's words, and the same as a Hugging Face config."""

    family: Family
    hf_config: transformers.PreTrainedConfig

    @cached_property
    def shape(self) -> Shape:
        return self.family.shape(self.hf_config)

    def rope(self) -> tuple[Tensor, float]:
        """The inverse frequencies, and the factor on queries and keys: from transformers, whatever the scaling."""
        kind = self.hf_config.rope_parameters["rope_type"]
        if kind != "default":
            return ROPE_INIT_FUNCTIONS[kind](self.hf_config)
        channels = self.shape.kv_channels
        return 1.0 / self.shape.rotary_base ** (torch.arange(0, channels, 2).float() / channels), 1.0


def read_architecture(model: str, where: str = "hf_model", *, reads_weights: bool = True) -> Architecture:
    path = hub_file(model, "config.json", where)
    if path is None:
        raise InputError(f"{where}: {model} has no config.json. Give a Hugging Face model's folder or hub name.")
    try:
        kind = json.loads(path.read_text(encoding="utf-8")).get("model_type")
        config = transformers.AutoConfig.from_pretrained(path.parent) if kind in FAMILIES else None
    except Exception as error:
        raise InputError(f"{where}: cannot read {path}: {error}. Download or export the model again.") from None
    require(kind, f"{where}: {model} is no Hugging Face model. If it is a run's folder, export it, or use `load`.")
    require(config, f"{where}: {model} is of type '{kind}'. The supported types are {', '.join(FAMILIES)}.")
    for feature, used in FAMILIES[kind].unsupported(config).items():
        require(
            not used,
            f"{where}: {model} uses {feature}, which is not supported. Build the model yourself and use Hooks.",
        )
    assert config is not None
    tensors = (f"{FAMILIES[kind].names[role]}.weight" for role in ("embedding", "output"))
    if reads_weights and config.tie_word_embeddings and has_its_own_head(model, *tensors):
        warn(
            f"{where}: {model} sets tie_word_embeddings, but its lm_head differs from its embedding. They are kept "
            "untied, as transformers does. Set tie_word_embeddings to false in its config.json."
        )
        config.tie_word_embeddings = False
    return Architecture(FAMILIES[kind], config)


def find_architecture(arguments: Arguments, *, reads_weights: bool = True) -> Architecture:
    if arguments.hf_model is None:
        return _from_arguments(arguments)
    architecture = read_architecture(arguments.hf_model, reads_weights=reads_weights)
    # A pretraining config may name a shorter context, and the tokenizer's size in place of the embedding's.
    free = ("max_position_embeddings", "group_query_attention", "vocab_size")
    for name in (option.name for option in fields(ArchitectureArguments) if option.name not in free):
        given, found = getattr(arguments, name), getattr(architecture.shape, name)
        require(
            given is None or given == found or (found is None and name != "num_experts"),
            f"{name}: it is {given}, but hf_model {arguments.hf_model} has {found}. Correct one of them.",
        )
    return architecture


def _from_arguments(a: Arguments) -> Architecture:
    shape = _shape_of(a)
    require(a.qk_layernorm or not a.num_experts, "num_experts: the supported MoE is Qwen3's, with qk_layernorm.")
    require(not (a.qk_layernorm and a.add_qkv_bias), "add_qkv_bias: no supported model has it with qk_layernorm.")
    family = next(family for family in FAMILIES.values() if family.holds(shape))
    rope: dict[str, object] = {"rope_type": "default", "rope_theta": shape.rotary_base}
    if a.use_rope_scaling:
        rope |= {"rope_type": "llama3", "factor": a.rope_scaling_factor or 8.0, **_LLAMA3_ROPE}
    options = family.options(shape) | {"rope_parameters": rope, "bos_token_id": None, "eos_token_id": None}
    try:
        return Architecture(family, transformers.AutoConfig.for_model(family.model_type, **options))
    except Exception as error:
        raise InputError(f"hidden_size: these arguments describe no valid {family.model_type} model: {error}") from None


def _shape_of(a: Arguments) -> Shape:
    require(a.num_layers, "hf_model: no model is given. Set hf_model, or describe one with num_layers and the like.")
    for name in ("hidden_size", "num_attention_heads"):
        require(getattr(a, name), f"{name}: a model without hf_model needs it. Set it.")
    block = {"normalization": "RMSNorm", "swiglu": True, "position_embedding_type": "rope", "add_bias_linear": False}
    for name, wanted in block.items():
        require(
            getattr(a, name) == wanted,
            f"{name}: set it to {wanted} if your model is a Llama or Qwen, whose blocks the Engine builds. For "
            "Megatron's default GPT-2 block, or any other, that would make another model: use Hooks.",
        )
    require(
        a.group_query_attention or a.num_query_groups in (None, 1, a.num_attention_heads),
        "num_query_groups: Megatron ignores it without group_query_attention. Set that to true, or remove this.",
    )
    assert a.num_layers and a.hidden_size and a.num_attention_heads
    require(
        a.kv_channels or a.hidden_size % a.num_attention_heads == 0,
        "num_attention_heads: it must divide hidden_size, unless kv_channels is set.",
    )
    ffn_size = a.ffn_hidden_size or int(4 * a.hidden_size * 2 / 3 / 64) * 64
    require(ffn_size, "ffn_hidden_size: set it; the default rounds to 0 for so small a model.")
    return Shape(
        num_layers=a.num_layers,
        hidden_size=a.hidden_size,
        ffn_hidden_size=ffn_size,
        num_attention_heads=a.num_attention_heads,
        num_query_groups=(a.num_query_groups or 1) if a.group_query_attention else a.num_attention_heads,
        kv_channels=a.kv_channels or a.hidden_size // a.num_attention_heads,
        vocab_size=a.vocab_size or _tokenizer_size(a),
        max_position_embeddings=a.max_position_embeddings or 4096,
        norm_epsilon=a.norm_epsilon or 1e-5,
        add_qkv_bias=bool(a.add_qkv_bias),
        qk_layernorm=bool(a.qk_layernorm),
        rotary_base=a.rotary_base or 10000.0,
        untie_embeddings_and_output_weights=bool(a.untie_embeddings_and_output_weights),
        num_experts=a.num_experts,
        moe_ffn_hidden_size=a.moe_ffn_hidden_size or ffn_size,
        moe_router_topk=a.moe_router_topk or 2,
        moe_router_pre_softmax=bool(a.moe_router_pre_softmax),
    )


def _tokenizer_size(arguments: Arguments) -> int:
    require(arguments.tokenizer_model, "vocab_size: set it, or name a tokenizer with tokenizer_model.")
    return len(load_tokenizer(arguments))
