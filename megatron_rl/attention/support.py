"""What a built model's attention allows, judged from its config and its modules. The model may be a user's own."""

from collections.abc import Sequence

from megatron.core import parallel_state
from megatron.core.transformer import MegatronModule, TransformerConfig

from megatron_rl.attention.modules import decoder_layers, mixer_of, mixing_classes
from megatron_rl.attention.packed import Attention
from megatron_rl.attention.recurrent.layers import GATED_DELTA_NET_VARIANTS
from megatron_rl.base import compat
from megatron_rl.base.errors import require
from megatron_rl.distributed import ranks


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


_PLAIN_ATTENTION = (
    _full_name(Attention),
    "megatron.core.transformer.dot_product_attention.DotProductAttention",
    "megatron.core.extensions.transformer_engine.TEDotProductAttention",
)


def is_plain_attention(kind: type) -> bool:
    """Say whether a class of `core_attention` is known to be plain causal attention, which a context can replace."""
    return _full_name(kind) in _PLAIN_ATTENTION


def prefix_tree_unsupported_setting(config: TransformerConfig) -> str | None:
    """Name the setting, if any, with which a prefix tree's attention would differ from the model's own."""
    if getattr(config, "attn_logit_softcapping", None):
        return "attn_logit_softcapping"
    if config.multi_latent_attention and config.apply_rope_fusion:
        return "apply_rope_fusion with multi_latent_attention"
    if config.experimental_attention_variant not in (None, *GATED_DELTA_NET_VARIANTS):
        return "experimental_attention_variant"
    for name in ("attention_dropout", "mrope_section", "fused_single_qkv_rope", "qk_clip"):
        if getattr(config, name, None):
            return name
    return None


def prefers_prefix_tree(chunks: Sequence[MegatronModule], *, packing: bool) -> bool:
    """Say whether a model on a GPU should get a `PrefixTree` even where its samples share nothing.

    `chunks` are unwrapped. All ranks of a pipeline must call it, since their stages must lay a row out alike.
    """
    config = chunks[0].config
    if ranks.device().type != "cuda" or prefix_tree_unsupported_setting(config):
        return False
    classes = {type(chunk) for chunk in chunks}
    for chunk in chunks:
        classes |= mixing_classes(chunk) | {type(mixer) for mixer in map(mixer_of, decoder_layers(chunk)) if mixer}
    own = {_full_name(kind) for kind in classes}
    if not all(is_plain_attention(kind) for chunk in chunks for kind in mixing_classes(chunk)):
        own.add("a mixer that knows no prefix trees")
    names = own.union(*ranks.all_gather_object(own, parallel_state.get_pipeline_model_parallel_group()))
    if not all(name.startswith(("megatron.", "megatron_rl.")) for name in names):
        return False
    if any(name.endswith(".TEDotProductAttention") for name in names):
        # Transformer Engine's ring attention has no windows, and many of its releases no fused sinks for packed rows.
        has_sinks = config.softmax_type != "vanilla"
        return has_sinks or (config.context_parallel_size > 1 and config.window_size is not None)
    # Megatron's unfused RoPE for packed rows makes the host wait in every layer.
    return packing and _full_name(Attention) in names


def check_delta_net_gradients(config: TransformerConfig) -> None:
    """Refuse Gated DeltaNet where Megatron fails to sum the gradient of its output norm over TP."""
    is_split = config.tensor_model_parallel_size > 1 and not config.sequence_parallel
    require(
        not (is_split and config.experimental_attention_variant in GATED_DELTA_NET_VARIANTS)
        or compat.megatron_minor() >= 21,
        "sequence_parallel: without it, this megatron-core gives Gated DeltaNet's output norm a wrong gradient under "
        "TP. Turn it on, or upgrade to megatron-core 0.21.",
    )


def check_attention_gradients(config: TransformerConfig, chunks: Sequence[MegatronModule]) -> None:
    """Refuse latent attention wherever Megatron fails to sum the gradient of the keys' common RoPE part over TP."""
    if not config.multi_latent_attention or config.tensor_model_parallel_size == 1:
        return
    require(
        config.sequence_parallel,
        "sequence_parallel: without it, latent attention has a wrong gradient under TP. Turn it on.",
    )
    for chunk in chunks:
        for module in chunk.modules():
            projection = getattr(module, "linear_kv_down_proj", None)
            if projection is None or not type(module).__module__.startswith("megatron."):
                continue
            require(
                len(projection.weight) == config.kv_lora_rank + config.qk_pos_emb_head_dim,
                "Megatron's latent attention has a wrong gradient where linear_kv_down_proj is sharded over TP, as in "
                "its local layer spec. Use local_layer_spec, or Transformer Engine's spec.",
            )
