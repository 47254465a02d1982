"""Which model to build: read from a Hugging Face folder, or made from Megatron's arguments."""

import contextlib
import copy
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from megatron_rl.base.errors import InputError, brief, raise_all, require, warn
from megatron_rl.base.hub import hub_file, read_json
from megatron_rl.base.options import convert
from megatron_rl.models import extra_arguments
from megatron_rl.models.arguments import ArchitectureArguments, Arguments
from megatron_rl.models.config_keys import unknown_settings
from megatron_rl.models.families import FAMILIES
from megatron_rl.models.families.family import Family, Shape
from megatron_rl.text.tokenizer import as_ids, load_tokenizer
from megatron_rl.weights.hf_reader import has_its_own_head

_NO_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
# A pretraining config may name a shorter context, and the tokenizer's size in place of the embedding's.
_FREE = ("max_position_embeddings", "group_query_attention", "vocab_size")
_USE_MEGATRON = (
    "If you have it as a Megatron checkpoint, describe it with Megatron's arguments and name that in `load`."
)


@dataclass(frozen=True)
class Twin:
    """The same model in transformers."""

    family: Family
    config: transformers.PreTrainedConfig
    has_vision_model: bool = False  # in its folder, beside the text model that `config` describes


@dataclass(frozen=True)
class ModelSpec:
    """A model without its weights: its `shape` in Megatron's words, and its `twin` if it has one."""

    shape: Shape
    twin: Twin | None = None

    @property
    def kind(self) -> str:
        return self.twin.family.model_type if self.twin else "a GPT with no Hugging Face twin"

    @property
    def end_ids(self) -> list[int]:
        return as_ids(self.twin.config.eos_token_id) if self.twin else []

    def require_hf_config(self, purpose: str) -> Twin:
        if self.twin is None:
            raise InputError(
                f"{purpose}: it needs a Hugging Face twin, and no supported family has this model's block. Do without "
                "it, or name the twin in hf_model. Training, the sharded sampler and checkpoints need none."
            )
        return self.twin

    def scaled_rope(self) -> tuple[Tensor, float] | None:
        """A twin's inverse frequencies and its factor on queries and keys, if it scales them."""
        kind = getattr(self.twin and self.twin.config, "rope_parameters", {}).get("rope_type", "default")
        if self.twin is None or kind == "default" or self.shape["multi_latent_attention"]:
            return None
        return ROPE_INIT_FUNCTIONS[kind](self.twin.config)


def read_model_spec(
    model: str, where: str = "hf_model", *, reads_weights: bool = True, checks_keys: bool = True
) -> ModelSpec:
    """Translate a folder's config.json. Without `reads_weights`, no weights are downloaded to check a tied head."""
    path = hub_file(model, "config.json", where)
    if path is None and hub_file(model, "adapter_config.json", where):
        raise InputError(f"{where}: {model} is a PEFT adapter. Name its base here, and the adapter in lora.adapter.")
    require(path, f"{where}: {model} has no config.json. Give a Hugging Face model's folder or hub name.")
    stored = read_json(model, "config.json", where)
    kind = stored.get("model_type")
    require(kind, f"{where}: {model} is no Hugging Face model. If it is a run's folder, export it, or use `load`.")
    family = FAMILIES.get(str(kind))
    if family is None:
        raise InputError(
            f"{where}: {model} is of type '{kind}'. The supported types are {', '.join(FAMILIES)}. "
            + _advice_for_other_type(stored)
        )
    try:
        config = family.read_config(copy.deepcopy(stored))
    except Exception as error:
        raise InputError(f"{where}: cannot read {path}: {error}. Download or export the model again.") from None
    for feature, used in family.unsupported(config).items():
        require(not used, f"{where}: {model} uses {feature}, which is not supported. {_USE_MEGATRON}")
    if checks_keys and (unknown := list(unknown_settings(stored, family, config))):
        raise InputError(
            f"{where}: the config.json of {model} has settings that the {family.model_type} model here would ignore: "
            f"{'; '.join(unknown)}. If they don't change what the model computes, remove them in a local copy."
        )
    if config.tie_word_embeddings and has_its_own_head(model, family, download=reads_weights):
        warn(
            f"{where}: {model} sets tie_word_embeddings, but its lm_head differs from its embedding. They are kept "
            "untied, as transformers does. Set tie_word_embeddings to false in its config.json."
        )
        config.tie_word_embeddings = False
    return ModelSpec(family.shape(config), Twin(family, config, has_vision_model="text_config" in stored))


def _advice_for_other_type(stored: dict[str, Any]) -> str:
    if stored.keys() & {"text_config", "vision_config", "audio_config"}:
        return (
            "This one has a vision or audio model, which can't be trained here. If its text model is of one of those "
            "types, save that alone with transformers. Otherwise choose another model."
        )
    is_decoder = str(stored["model_type"]) in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "auto_map" in stored
    if stored.get("is_encoder_decoder") or not is_decoder:
        return "Choose a decoder-only language model of one of those types."
    return f"Choose one of those, or add a family as docs/models.md describes. {_USE_MEGATRON}"


def find_model_spec(a: Arguments, *, reads_weights: bool = True, has_provider: bool = False) -> ModelSpec:
    further = extra_arguments.typed(a.transformer_config)
    if a.hf_model is None:
        shape = _shape_of(a, further)
        return ModelSpec(shape, None if a.has_own_spec or has_provider else find_twin(shape))
    architecture = read_model_spec(a.hf_model, reads_weights=reads_weights)
    shape = architecture.shape
    given = {option.name: getattr(a, option.name) for option in fields(ArchitectureArguments)}
    pairs = {name: (value, getattr(shape, name)) for name, value in given.items() if name not in _FREE}
    pairs |= {name: (shape.plus(**further)[name], shape[name]) for name in further}
    if a.position_embedding_type == "yarn" and architecture.scaled_rope():
        del pairs["position_embedding_type"]  # The folder's own numbers serve.
    raise_all(
        f"{name}: it is {brief(value)}, but hf_model {a.hf_model} has {brief(found)}. Correct one of them."
        for name, (value, found) in pairs.items()
        if value not in (None, found) and (found is not None or name == "num_experts" or name in further)
    )
    return architecture


def twin_in(family: Family, shape: Shape, **options: object) -> Twin:
    return Twin(
        family, transformers.AutoConfig.for_model(family.model_type, **_NO_TOKENS | family.options(shape) | options)
    )


def find_twin(shape: Shape) -> Twin | None:
    """The first family through whose config the shape comes back as it was."""
    for family in sorted(set(FAMILIES.values()), key=lambda family: (family.model_type != "llama", family.model_type)):
        with contextlib.suppress(Exception):  # A config refuses what its family can't hold, each in its own way.
            twin = twin_in(family, shape)
            found = family.shape(twin.config)
            if all(shape.expert_layers):
                found = found.plus(ffn_hidden_size=shape.ffn_hidden_size)  # No layer uses it.
            if found == shape and not any(family.unsupported(twin.config).values()):
                return twin
    return None


def _shape_of(a: Arguments, further: extra_arguments.Block) -> Shape:
    """With Megatron's defaults."""
    require(a.num_layers, "hf_model: no model is given. Set hf_model, or describe one with num_layers and the like.")
    for name in ("hidden_size", "num_attention_heads"):
        require(getattr(a, name), f"{name}: a model without hf_model needs it. Set it.")
    assert a.num_layers and a.hidden_size and a.num_attention_heads
    is_latent = further.get("multi_latent_attention")
    require(
        is_latent or a.group_query_attention or a.num_query_groups in (None, 1, a.num_attention_heads),
        "num_query_groups: Megatron ignores it without group_query_attention. Set that to true, or remove this.",
    )
    require(
        is_latent or a.kv_channels or a.hidden_size % a.num_attention_heads == 0,
        "num_attention_heads: it must divide hidden_size, unless kv_channels is set.",
    )
    ffn_size = a.ffn_hidden_size or (int(4 * a.hidden_size * 2 / 3 / 64) * 64 if a.swiglu else 4 * a.hidden_size)
    require(ffn_size, "ffn_hidden_size: set it; the default rounds to 0 for so small a model.")
    positions = a.position_embedding_type or "learned_absolute"
    convert(Literal["learned_absolute", "rope", "yarn", "none"], positions, "position_embedding_type")
    convert(Literal["LayerNorm", "RMSNorm"] | None, a.normalization, "normalization")
    has_biases = a.add_bias_linear is not False
    shape = Shape(
        num_layers=a.num_layers,
        hidden_size=a.hidden_size,
        ffn_hidden_size=ffn_size,
        num_attention_heads=a.num_attention_heads,
        num_query_groups=(a.num_query_groups or 1) if a.group_query_attention else a.num_attention_heads,
        kv_channels=a.kv_channels or a.hidden_size // a.num_attention_heads,
        vocab_size=a.vocab_size or _tokenizer_size(a),
        max_position_embeddings=a.max_position_embeddings or 4096,
        normalization=a.normalization or "LayerNorm",
        norm_epsilon=a.norm_epsilon or 1e-5,
        swiglu=bool(a.swiglu),
        add_bias_linear=has_biases,
        add_qkv_bias=bool(a.add_qkv_bias) and not has_biases,
        qk_layernorm=bool(a.qk_layernorm),
        position_embedding_type=positions,
        rotary_base=a.rotary_base or 10000.0,
        use_rope_scaling=bool(a.use_rope_scaling),
        rope_scaling_factor=(a.rope_scaling_factor or 8.0) if a.use_rope_scaling else None,
        untie_embeddings_and_output_weights=bool(a.untie_embeddings_and_output_weights),
    )
    if is_latent:
        shape = shape.plus(
            num_query_groups=a.num_attention_heads, kv_channels=extra_arguments.value_of(further, "v_head_dim")
        )
    if a.num_experts:
        is_softmax = extra_arguments.value_of(further, "moe_router_score_function") == "softmax"
        shape = shape.plus(
            num_experts=a.num_experts,
            moe_ffn_hidden_size=a.moe_ffn_hidden_size or ffn_size,
            moe_router_topk=a.moe_router_topk or 2,
            moe_router_pre_softmax=bool(a.moe_router_pre_softmax) if is_softmax else None,
        )
    has_other_activation = a.swiglu or further.get("quick_geglu") or further.get("squared_relu")
    if a.bias_gelu_fusion and has_biases and not has_other_activation:
        further = further | {"openai_gelu": True}  # Megatron's fused kernel, its default, computes the tanh form.
    return replace(shape, block=further)


def _tokenizer_size(arguments: Arguments) -> int:
    require(
        arguments.tokenizer_model or arguments.vocab_file,
        "vocab_size: set it, or name a tokenizer with tokenizer_model.",
    )
    return len(load_tokenizer(arguments))
