"""Whether a model can use packed rows and prefix trees, where the user's own layers or a teacher have a say."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from megatron.core import parallel_state

from megatron_rl.attention.modules import mixing_classes
from megatron_rl.attention.recurrent.layers import is_recurrent_class
from megatron_rl.attention.support import prefix_tree_unsupported_setting
from megatron_rl.base.errors import require
from megatron_rl.distributed import ranks
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.build import megatron_layer_spec
from megatron_rl.models.megatron_config import transformer_config
from megatron_rl.models.mixers.mixer import Feature
from megatron_rl.models.spec import ModelSpec
from megatron_rl.schedule.batching.planner import PassOptions
from megatron_rl.schedule.model import Model

# For each feature, what rules it out, or None if it is supported.
UnsupportedReasons = dict[Feature, str | None]

_ATTENTION_CLASSES: dict[Feature, set[str]] = {
    "packing": {"Attention", "TEDotProductAttention"},
    "prefix_tree": {"Attention", "TEDotProductAttention", "DotProductAttention"},
}


def unsupported_reasons(model: Model, spec: ModelSpec) -> UnsupportedReasons:
    """Find what rules each feature out in a built model. Every rank must call it.

    The user's own layers may have any attention, on any stage.
    """
    if spec.unsupported_reason("prefix_tree"):
        return {feature: spec.unsupported_reason(feature) for feature in _ATTENTION_CLASSES}
    names = {_class_name(kind) for chunk in model.unwrapped_chunks() for kind in mixing_classes(chunk)}
    names = names.union(*ranks.all_gather_object(names))
    return {
        "packing": _unsupported_class(names, "packing"),
        "prefix_tree": _unsupported_class(names, "prefix_tree") or prefix_tree_unsupported_setting(model.config),
    }


def own_layers_unsupported_reason(a: Arguments, spec: ModelSpec, feature: Feature) -> str | None:
    """Predict from the user's layer spec what `unsupported_reasons` will find. It needs no process group."""
    if not a.has_own_spec:
        return None
    one_stage = replace(a, pipeline_model_parallel_size=1)  # A single call then gives every layer.
    config = transformer_config(one_stage, spec, [spec.shape.num_layers], use_transformer_engine=False)
    parallel_state.set_pipeline_model_parallel_rank(0)
    names = set()
    try:
        block: Any = megatron_layer_spec(a, spec.shape, config, None)
        for layer in getattr(block, "layer_specs", [block]):
            attention = layer.submodules.self_attention
            core_attention = getattr(getattr(attention, "submodules", None), "core_attention", attention)
            module = getattr(core_attention, "module", core_attention)
            if isinstance(module, type) and not is_recurrent_class(module):
                names.add(_class_name(module))
    except Exception:  # The user's function may need the ranks or Transformer Engine. The built model decides then.
        return None
    finally:
        parallel_state.set_pipeline_model_parallel_rank(None)
    return _unsupported_class(names, feature)


def without_unsupported(
    options: PassOptions, reasons: UnsupportedReasons, teachers: Sequence[ModelSpec]
) -> PassOptions:
    """Turn off packing and shared prefixes where a model can't use them. Both only reach the same result faster."""
    packing_reason = reasons["packing"]
    for teacher in teachers:
        packing_reason = packing_reason or teacher.unsupported_reason("packing")
    require(
        not (packing_reason and options.max_tokens_per_micro_batch),
        f"max_tokens_per_micro_batch: it needs packed rows, which {packing_reason} rules out. Use micro_batch_size.",
    )
    return replace(
        options,
        packing=options.packing and not packing_reason,
        share_prefixes=options.share_prefixes and not reasons["prefix_tree"],
    )


def _unsupported_class(names: Iterable[str], feature: Feature) -> str | None:
    """Pick an attention class that lacks the feature. All ranks pick the same one."""
    return min(set(names) - _ATTENTION_CLASSES[feature], default=None)


def _class_name(attention: type) -> str:
    is_ours = attention.__module__.startswith(("megatron.", "megatron_rl."))
    return attention.__name__ if is_ours else f"your own {attention.__name__}"
