"""Gemma 3, alone as its smallest models are published, and beside a vision tower."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from megatron_rl.models.extensions.arguments import windowed
from megatron_rl.models.families.family import Family, Shape
from megatron_rl.models.families.llama import Llama
from megatron_rl.models.families.wrapper import Wrapper

WINDOWED, GLOBAL = "sliding_attention", "full_attention"
# For each kind of layer, the types of RoPE that it may have, with the keys that each reads beside its base.
_ROPE_TYPES: dict[str, dict[str, set[str]]] = {
    WINDOWED: {"default": set()},
    GLOBAL: {"default": set(), "linear": {"factor"}, "proportional": {"factor", "partial_rotary_factor"}},
}


class Gemma(Family):
    """What Gemma 3 and 4 share: norms before and after each part, GeGLU, and two kinds of layer with their own RoPE."""

    config_keys = frozenset({
        "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
        "num_key_value_heads", "head_dim", "hidden_activation", "max_position_embeddings", "rms_norm_eps",
        "tie_word_embeddings", "attention_bias", "sliding_window", "layer_types", "rope_parameters",
        "final_logit_softcapping", "use_bidirectional_attention",
    })  # fmt: skip
    rope_keys = frozenset(_ROPE_TYPES)
    fixed_config: ClassVar[Mapping[str, object]] = {"cache_implementation": "hybrid", "hidden_act": "gelu_pytorch_tanh"}
    names: ClassVar[Mapping[str, str]] = {
        **Llama.names,
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "post_attention_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "post_mlp_norm": "post_feedforward_layernorm",
    }

    def shape(self, config: PreTrainedConfig) -> Shape:
        values = config.to_dict()  # Gemma 4's config hides as attributes the sizes that differ by layer.
        rope = config.rope_parameters[GLOBAL]
        return Shape(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            ffn_hidden_size=values["intermediate_size"],
            num_attention_heads=values["num_attention_heads"],
            num_query_groups=values["num_key_value_heads"],
            kv_channels=values["head_dim"],
            vocab_size=config.vocab_size,
            max_position_embeddings=config.max_position_embeddings,
            norm_epsilon=config.rms_norm_eps,
            swiglu=False,
            qk_layernorm=True,
            rotary_base=config.rope_parameters[WINDOWED]["rope_theta"],
            untie_embeddings_and_output_weights=not config.tie_word_embeddings,
        ).plus(
            tanh_geglu=True,
            post_norms=True,
            scale_embeddings=True,
            final_logit_softcapping=config.final_logit_softcapping,
            window_size=[(values["sliding_window"] or 1) - 1, 0],
            window_attn_skip_freq=[int(kind == WINDOWED) for kind in config.layer_types],
            global_rotary_base=rope["rope_theta"],
            global_rope_scaling_factor=rope.get("factor", 1.0),
            global_rotary_proportion=rope.get("partial_rotary_factor", 1.0),
        )

    def unsupported(self, config: PreTrainedConfig) -> Iterator[str]:
        if config.hidden_activation != "gelu_pytorch_tanh":
            yield f"the activation {config.hidden_activation}"
        if config.attention_bias:
            yield "attention_bias"
        if config.use_bidirectional_attention not in (None, False, "vision"):  # Text is causal beside images.
            yield "use_bidirectional_attention"
        if other_layers := set(config.layer_types) - _ROPE_TYPES.keys():
            yield f"layers of type {', '.join(sorted(other_layers))}"
        if WINDOWED in config.layer_types and not config.to_dict()["sliding_window"]:
            yield f"layers of type {WINDOWED} with no sliding_window"
        for kind, types in _ROPE_TYPES.items():
            rope = config.rope_parameters.get(kind) or {}
            rope_type = rope.get("rope_type")
            if rope_type not in types or "rope_theta" not in rope:
                yield f"RoPE of type {rope_type}, or with no rope_theta, in its {kind} layers"
            for key in sorted(rope.keys() - types.get(str(rope_type), set()) - {"rope_type", "rope_theta"}):
                if rope[key] not in (None, rope_type):  # `type` is the older name of `rope_type`.
                    yield f"{key} with RoPE of type {rope_type} in its {kind} layers"

    def options(self, shape: Shape) -> dict[str, object]:
        rope: dict[str, Any] = {"rope_type": "default", "rope_theta": shape["global_rotary_base"]}
        if shape["global_rope_scaling_factor"] != 1:
            rope |= {"rope_type": "linear", "factor": shape["global_rope_scaling_factor"]}
        if shape["global_rotary_proportion"] != 1:
            rope |= {"rope_type": "proportional", "partial_rotary_factor": shape["global_rotary_proportion"]}
        return Llama().options(shape) | {
            "rope_parameters": {WINDOWED: {"rope_type": "default", "rope_theta": shape.rotary_base}, GLOBAL: rope},
            "sliding_window": (shape["window_size"] or [0])[0] + 1,
            "layer_types": [WINDOWED if has_window else GLOBAL for has_window in windowed(shape)],
            "final_logit_softcapping": shape["final_logit_softcapping"],
        }


class Gemma3(Gemma):
    """Gemma's block, with norms whose weights are centred on 0."""

    model_type = "gemma3_text"
    config_keys = Gemma.config_keys | {
        "query_pre_attn_scalar", "attn_logit_softcapping", "sliding_window_pattern", "rope_theta", "rope_scaling",
        "rope_local_base_freq",
    }  # fmt: skip

    def shape(self, config: PreTrainedConfig) -> Shape:
        scale = config.query_pre_attn_scalar**-0.5
        return super().shape(config).plus(layernorm_zero_centered_gamma=True, softmax_scale=scale)

    def unsupported(self, config: PreTrainedConfig) -> Iterator[str]:
        yield from super().unsupported(config)
        if config.attn_logit_softcapping:
            yield "attn_logit_softcapping"

    def options(self, shape: Shape) -> dict[str, object]:
        scalar = round(shape["softmax_scale"] ** -2) if shape["softmax_scale"] else shape.kv_channels
        return super().options(shape) | {"query_pre_attn_scalar": scalar}


FAMILY = Gemma3()
WRAPPERS = (
    Wrapper(
        model_type="gemma3",
        text_types={"gemma3_text": "gemma3_text"},
        towers=("vision_tower", "multi_modal_projector"),
        config_keys=frozenset({"boi_token_index", "eoi_token_index", "image_token_index", "mm_tokens_per_image"}),
        fixed_text_config={"final_logit_softcapping": None},  # transformers' wrapper would leave the cap out.
    ),
)
