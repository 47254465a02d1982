"""Llama, whose block most other families vary."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Family, Shape

_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


class Llama(Family):
    """RMSNorm, RoPE, grouped-query attention and SwiGLU, with no biases."""

    model_type = "llama"
    has_partial_rope = False
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    config_keys = frozenset({
        "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
        "num_key_value_heads", "head_dim", "hidden_act", "max_position_embeddings", "rms_norm_eps",
        "tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window", "layer_types", "rope_parameters",
        "rope_scaling", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings",
    })  # fmt: skip
    fixed_config: ClassVar[Mapping[str, object]] = {"rope_interleaved": False, "use_mrope": False}
    names: ClassVar[Mapping[str, str]] = {
        "embedding": "model.embed_tokens",
        "final_norm": "model.norm",
        "output": "lm_head",
        "layer": "model.layers.{}",
        "attention_norm": "input_layernorm",
        "q": "self_attn.q_proj",
        "k": "self_attn.k_proj",
        "v": "self_attn.v_proj",
        "o": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp": "mlp",
        "gate": "gate_proj",
        "up": "up_proj",
        "down": "down_proj",
    }

    def shape(self, config: PreTrainedConfig) -> Shape:
        rope = config.rope_parameters
        return Shape(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            ffn_hidden_size=getattr(config, "intermediate_size", None) or config.moe_intermediate_size,
            num_attention_heads=config.num_attention_heads,
            num_query_groups=config.num_key_value_heads,
            kv_channels=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            vocab_size=config.vocab_size,
            max_position_embeddings=config.max_position_embeddings,
            norm_epsilon=config.rms_norm_eps,
            rotary_base=rope["rope_theta"],
            use_rope_scaling=rope["rope_type"] == "llama3",
            rope_scaling_factor=rope["factor"] if rope["rope_type"] == "llama3" else None,
            untie_embeddings_and_output_weights=not config.tie_word_embeddings,
            block={"rotary_percent": rope.get("partial_rotary_factor", 1.0)},
        )

    def unsupported(self, config: PreTrainedConfig) -> Iterator[str]:
        shape = self.shape(config)
        if config.hidden_act != "silu":
            yield f"the activation {config.hidden_act}"
        has_biases = getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False)
        if has_biases and not (shape.add_qkv_bias or shape.add_bias_linear):
            yield "attention_bias or mlp_bias"
        if getattr(config, "use_sliding_window", False):
            yield "sliding-window attention"
        if other_layers := set(getattr(config, "layer_types", None) or ()) - set(self.layer_types):
            yield f"layers of type {', '.join(sorted(other_layers))}"
        rope = config.rope_parameters
        if rope["rope_type"] not in ("default", "linear", "llama3", "yarn"):
            yield f"RoPE of type {rope['rope_type']}"
        is_partial = rope.get("partial_rotary_factor", 1.0) != 1.0
        if is_partial and (not self.has_partial_rope or rope["rope_type"] == "yarn"):
            yield "partial RoPE"

    def options(self, shape: Shape) -> dict[str, object]:
        rope: dict[str, object] = {"rope_type": "default", "rope_theta": shape.rotary_base}
        if shape.use_rope_scaling:
            rope |= {"rope_type": "llama3", "factor": shape.rope_scaling_factor, **_LLAMA3_ROPE}
        if self.has_partial_rope:
            rope["partial_rotary_factor"] = shape["rotary_percent"]
        return {
            "rope_parameters": rope,
            "vocab_size": shape.vocab_size,
            "num_hidden_layers": shape.num_layers,
            "hidden_size": shape.hidden_size,
            "intermediate_size": shape.ffn_hidden_size,
            "num_attention_heads": shape.num_attention_heads,
            "num_key_value_heads": shape.num_query_groups,
            "head_dim": shape.kv_channels,
            "max_position_embeddings": shape.max_position_embeddings,
            "rms_norm_eps": shape.norm_epsilon,
            "tie_word_embeddings": not shape.untie_embeddings_and_output_weights,
        }


FAMILY = Llama()
