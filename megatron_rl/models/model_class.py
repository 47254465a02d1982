"""The one file that knows Megatron's two model classes: the deprecated `GPTModel`, and its successor `HybridModel`.

A shape with a `hybrid_layer_pattern` is a `HybridModel`, and any other is a `GPTModel`. Where megatron-core has no
`GPTModel` any more, a `HybridModel` holds the same block of layers, so the weights' names and checkpoints don't change.
"""

import importlib
from collections.abc import Callable
from typing import Any

from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.transformer import MegatronModule, ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor

from megatron_rl.base import compat
from megatron_rl.base.errors import MissingHereError, brief, require
from megatron_rl.models.families.family import Shape
from megatron_rl.models.hybrid.pattern import with_stages

# HybridModel came with 0.18, but until this release its final norm could only be Transformer Engine's.
_FIRST_HYBRID_MINOR = 21


def check_installed(shape: Shape) -> None:
    """Raise `MissingHereError` if the installed megatron-core is too old to build a model of this shape."""
    if shape.pattern and compat.megatron_minor() < _FIRST_HYBRID_MINOR:
        raise MissingHereError(
            f"hybrid_layer_pattern: a hybrid model needs megatron-core 0.{_FIRST_HYBRID_MINOR}, and so Python 3.12, "
            f"but this is 0.{compat.megatron_minor()}. Upgrade."
        )


def model_arguments(shape: Shape, layer_spec: object, split: list[int]) -> dict[str, object]:
    """Return the keywords of the shape's class that describe the architecture, and that its config doesn't hold."""
    common = {
        "max_sequence_length": shape.max_position_embeddings,
        "share_embeddings_and_output_weights": not shape.untie_embeddings_and_output_weights,
        "position_embedding_type": shape.position_embedding_type,
        "rotary_base": shape.rotary_base,
        "rotary_percent": shape["rotary_percent"],
        "seq_len_interpolation_factor": shape["rotary_seq_len_interpolation_factor"],
    }
    if shape.pattern:
        return common | {"hybrid_stack_spec": layer_spec, "hybrid_layer_pattern": with_stages(shape.pattern, split)}
    scaling = {"rope_scaling": shape.use_rope_scaling, "rope_scaling_factor": shape.rope_scaling_factor or 8.0}
    return common | scaling | {"transformer_layer_spec": layer_spec}


def constructor(shape: Shape) -> Callable[..., MegatronModule]:
    """Return what builds one chunk of a model of this shape, from `model_arguments` and the chunk's own."""
    return _hybrid_class() if shape.pattern else _gpt_class() or _gpt_as_hybrid_model


def check_provided(model: object, shape: Shape) -> None:
    """Refuse what a user's `model_provider` returned, unless it is of the class that the arguments describe."""
    expected = _base_class(shape)
    other = "leave hybrid_layer_pattern out" if shape.pattern else "set hybrid_layer_pattern for a HybridModel"
    require(
        isinstance(model, expected),
        f"model_provider: it returned {brief(model)}. Return a {expected.__name__}, or {other}.",
    )


def has_megatrons_forward(model: MegatronModule, shape: Shape) -> bool:
    """Say whether a model keeps its base class's pass. A subclass with its own may do anything to its logits."""
    base = _base_class(shape)
    return all(getattr(type(model), name, None) is getattr(base, name, None) for name in ("forward", "_postprocess"))


def _base_class(shape: Shape) -> type[MegatronModule]:
    return _hybrid_class() if shape.pattern else _gpt_class() or _hybrid_class()


def _hybrid_class() -> type[MegatronModule]:
    return importlib.import_module("megatron.core.models.hybrid.hybrid_model").HybridModel


def _gpt_class() -> type[MegatronModule] | None:
    try:
        from megatron.core.models.gpt.gpt_model import GPTModel
    except ImportError:
        return None
    return GPTModel


def _gpt_as_hybrid_model(
    *,
    config: TransformerConfig,
    transformer_layer_spec: object,
    rope_scaling: bool,
    rope_scaling_factor: float,
    **common: Any,
) -> MegatronModule:
    """Build from `GPTModel`'s arguments a `HybridModel` that has `GPTModel`'s block of layers and its RoPE."""
    block = ModuleSpec(_WholeLayers, params={"spec": transformer_layer_spec, "vp_stage": common["vp_stage"]})
    # The block finds its own layers, so the pattern's stages are empty.
    stages = config.pipeline_model_parallel_size * (config.virtual_pipeline_model_parallel_size or 1)
    model = _hybrid_class()(config, block, hybrid_layer_pattern=with_stages("", [0] * stages), **common)
    if hasattr(model, "rotary_pos_emb"):
        model.rotary_pos_emb.rotary_interleaved = config.rotary_interleaved
        if rope_scaling and common["position_embedding_type"] == "rope":
            options = {name: common[name] for name in ("rotary_percent", "rotary_base")}
            scaled = RotaryEmbedding(
                config.kv_channels, rope_scaling=True, rope_scaling_factor=rope_scaling_factor, **options
            )
            model.rotary_pos_emb.inv_freq = scaled.inv_freq
    return model


class _WholeLayers(TransformerBlock):
    """`GPTModel`'s block, which takes the arguments that `HybridModel` gives its stack, and drops those of hybrids."""

    def __init__(self, config: TransformerConfig, **given: Any) -> None:
        names = ("spec", "pre_process", "post_process", "pg_collection", "vp_stage")
        super().__init__(config, **{name: given[name] for name in names})

    def forward(self, **given: Any) -> Tensor:
        names = ("hidden_states", "attention_mask", "rotary_pos_emb", "packed_seq_params", "padding_mask")
        return super().forward(**{name: given[name] for name in names})
