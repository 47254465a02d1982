"""Which of packing, shared prefixes and the sharded sampler a model's attention allows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatron.core import parallel_state

from megatron_rl.attention.support import prefix_tree_unsupported_setting
from megatron_rl.base import compat
from megatron_rl.base.errors import require
from megatron_rl.distributed import ranks
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.build import megatron_layer_spec
from megatron_rl.models.families.family import Shape
from megatron_rl.models.megatron_config import transformer_config
from megatron_rl.models.spec import ModelSpec
from megatron_rl.schedule.batching.planner import PassOptions
from megatron_rl.schedule.model import Model

_PACKING = ("Attention", "TEDotProductAttention")
_PLAIN = (*_PACKING, "DotProductAttention")


@dataclass(frozen=True)
class Abilities:
    """For each, what stands in its way, if anything does."""

    packing_unsupported_reason: str | None = None
    prefix_tree_unsupported_reason: str | None = None  # which both shared prefixes and the sharded sampler are made of

    def narrowed(self, options: PassOptions, teachers: Sequence[Shape]) -> PassOptions:
        """Both are only faster ways to the same result, so they are turned off where they can't serve."""
        obstacle = next(
            filter(None, (one.packing_unsupported_reason for one in (self, *map(abilities_of_shape, teachers)))), None
        )
        require(
            not (obstacle and options.max_tokens_per_micro_batch),
            f"max_tokens_per_micro_batch: it needs packed rows, which {obstacle} rules out. Use micro_batch_size.",
        )
        shares = options.share_prefixes and not self.prefix_tree_unsupported_reason
        return replace(options, packing=options.packing and not obstacle, share_prefixes=shares)


def abilities_of_shape(shape: Shape) -> Abilities:
    if any(shape.linear_layers):
        packing_unsupported_reason = (
            None if compat.fuses_linear_attention() else "linear attention without flash-linear-attention"
        )
        return Abilities(packing_unsupported_reason, "linear attention")
    odd = [name for name in ("experimental_attention_variant", "attn_logit_softcapping") if shape[name]]
    return Abilities(None, odd[0] if odd else None)


def abilities_of(model: Model, shape: Shape) -> Abilities:
    """Collective. A user's own layers may have any attention, on any stage."""
    known = abilities_of_shape(shape)
    if known.prefix_tree_unsupported_reason:
        return known
    attentions = [layer.self_attention for core in model.unwrapped_chunks() for layer in core.decoder.layers]
    names = {_name_of(type(getattr(attention, "core_attention", attention))) for attention in attentions}
    names = names.union(*ranks.all_gather_object(names))
    prefix_tree_unsupported_reason = min(
        names.difference(_PLAIN), default=prefix_tree_unsupported_setting(model.config)
    )
    return Abilities(min(names.difference(_PACKING), default=None), prefix_tree_unsupported_reason)


def abilities_of_spec(a: Arguments, architecture: ModelSpec) -> Abilities:
    """Read from the user's layer spec what `abilities_of` will find in the built model. It needs no process group."""
    if not a.has_own_spec:
        return Abilities()
    # As one stage, so that a single call gives every layer.
    whole = replace(a, pipeline_model_parallel_size=1)
    config = transformer_config(whole, architecture, [architecture.shape.num_layers], use_transformer_engine=False)
    parallel_state.set_pipeline_model_parallel_rank(0)
    try:
        spec: Any = megatron_layer_spec(a, config, None)
        attentions = [layer.submodules.self_attention for layer in getattr(spec, "layer_specs", [spec])]
        kinds = [getattr(getattr(one, "submodules", None), "core_attention", one) for one in attentions]
        classes = [getattr(kind, "module", kind) for kind in kinds]
    except Exception:  # The user's function may need the ranks or Transformer Engine. The built model decides then.
        return Abilities()
    finally:
        parallel_state.set_pipeline_model_parallel_rank(None)
    names = {_name_of(kind) for kind in classes if isinstance(kind, type)}
    return Abilities(min(names.difference(_PACKING), default=None), min(names.difference(_PLAIN), default=None))


def _name_of(attention: type) -> str:
    is_ours = attention.__module__.startswith(("megatron.", "megatron_rl."))
    return attention.__name__ if is_ours else f"your own {attention.__name__}"
