"""Makes a model's `Shape` from Megatron's arguments, where no Hugging Face config describes it."""

from dataclasses import replace
from functools import partial
from typing import Literal

from megatron_rl.base.errors import require
from megatron_rl.base.options import convert
from megatron_rl.models import extra_arguments
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.families.family import Shape
from megatron_rl.models.hybrid.arguments import following_the_pattern
from megatron_rl.models.mixers import attention_kind
from megatron_rl.text.tokenizer import load_tokenizer


def shape_of(a: Arguments, extra: extra_arguments.Block) -> Shape:
    """Make the shape that Megatron's arguments describe, with Megatron's defaults for those that are not set."""
    if a.hybrid_layer_pattern is not None:
        a, extra = following_the_pattern(a, extra)
    require(a.num_layers, "hf_model: no model is given. Set hf_model, or describe one with num_layers and the like.")
    for name in ("hidden_size", "num_attention_heads"):
        require(getattr(a, name), f"{name}: a model without hf_model needs it. Set it.")
    assert a.num_layers and a.hidden_size and a.num_attention_heads
    settings = partial(extra_arguments.value_of, extra)
    head_sizes = attention_kind(settings).head_sizes(settings, a.num_attention_heads)
    if not head_sizes:
        require(
            a.group_query_attention or a.num_query_groups in (None, 1, a.num_attention_heads),
            "num_query_groups: Megatron ignores it without group_query_attention. Set that to true, or remove this.",
        )
        require(
            a.kv_channels or a.hidden_size % a.num_attention_heads == 0,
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
    shape = shape.plus(**head_sizes)
    if a.num_experts:
        is_softmax = settings("moe_router_score_function") == "softmax"
        shape = shape.plus(
            num_experts=a.num_experts,
            moe_ffn_hidden_size=a.moe_ffn_hidden_size or ffn_size,
            moe_router_topk=a.moe_router_topk or 2,
            moe_router_pre_softmax=bool(a.moe_router_pre_softmax) if is_softmax else None,
        )
    has_other_activation = a.swiglu or any(map(extra.get, ("quick_geglu", "tanh_geglu", "squared_relu")))
    if a.bias_gelu_fusion and has_biases and not has_other_activation:
        extra = extra | {"openai_gelu": True}  # Megatron's fused kernel, its default, computes the tanh form.
    return replace(shape, block=extra)


def _tokenizer_size(arguments: Arguments) -> int:
    require(
        arguments.tokenizer_model or arguments.vocab_file,
        "vocab_size: set it, or name a tokenizer with tokenizer_model.",
    )
    return len(load_tokenizer(arguments))
