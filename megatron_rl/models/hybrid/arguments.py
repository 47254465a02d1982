"""What `hybrid_layer_pattern` means for Megatron's other arguments."""

from dataclasses import replace

from megatron_rl.attention.recurrent.layers import GATED_DELTA_NET_VARIANTS, mamba_heads
from megatron_rl.base.errors import require
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.extra_arguments import Block, value_of
from megatron_rl.models.hybrid import pattern


def following_the_pattern(a: Arguments, extra: Block) -> tuple[Arguments, Block]:
    """Derive from `hybrid_layer_pattern` the arguments that it overrules in Megatron, and refuse what it lacks."""
    symbols = pattern.layer_symbols(a.hybrid_layer_pattern or "")
    has_experts = pattern.EXPERTS in symbols
    require(a.num_experts or not has_experts, "num_experts: the 'E' layers of hybrid_layer_pattern need it. Set it.")
    require(
        not (extra.get("multi_latent_attention") and "*" in symbols),
        "multi_latent_attention: in hybrid_layer_pattern, latent attention is '+' and not '*'. Correct one of them.",
    )
    require(
        not a.use_rope_scaling,
        "use_rope_scaling: Megatron's HybridModel ignores it, so weights that it trained never saw it. Remove it.",
    )
    variant = extra.get("experimental_attention_variant")
    require(
        variant in (None, *GATED_DELTA_NET_VARIANTS),
        f"experimental_attention_variant: {variant} is not supported in a hybrid model. Remove it.",
    )
    a = replace(a, num_layers=len(symbols), num_experts=a.num_experts if has_experts else None)
    extra = extra | {"hybrid_layer_pattern": symbols, "multi_latent_attention": "+" in symbols}
    if "M" in symbols and a.hidden_size:  # Megatron's default, written out as Hugging Face's configs have it.
        extra.setdefault("mamba_num_heads", mamba_heads(None, a.hidden_size, value_of(extra, "mamba_head_dim")))
    if a.position_embedding_type == "none" and "+" not in symbols:
        a, extra = replace(a, rotary_base=None), extra | {"rotary_percent": 1.0}  # Scripts set them to no effect.
    return a, extra
