"""Which of packing, shared prefixes and the sharded sampler a model's attention allows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from megatron_rl import compat, ranks
from megatron_rl.errors import require
from megatron_rl.models.families.family import Shape
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.planner import PassOptions
from megatron_rl.schedule.segments import segments_obstacle

_PACKING = ("Attention", "TEDotProductAttention")
_PLAIN = (*_PACKING, "DotProductAttention")


@dataclass(frozen=True)
class Abilities:
    """For each, what stands in its way, if anything does."""

    against_packing: str | None = None
    against_segments: str | None = None  # which both shared prefixes and the sharded sampler are made of

    def narrowed(self, options: PassOptions, teachers: Sequence[Shape]) -> PassOptions:
        """Both are only faster ways to the same result, so they are turned off where they can't serve."""
        obstacle = next(filter(None, (one.against_packing for one in (self, *map(abilities_of_shape, teachers)))), None)
        require(
            not (obstacle and options.max_tokens_per_micro_batch),
            f"max_tokens_per_micro_batch: it needs packed rows, which {obstacle} rules out. Use micro_batch_size.",
        )
        shares = options.share_prefixes and not self.against_segments
        return replace(options, packing=options.packing and not obstacle, share_prefixes=shares)


def abilities_of_shape(shape: Shape) -> Abilities:
    if any(shape.linear_layers):
        against_packing = None if compat.fuses_linear_attention() else "linear attention without flash-linear-attention"
        return Abilities(against_packing, "linear attention")
    odd = [name for name in ("experimental_attention_variant", "attn_logit_softcapping") if shape[name]]
    return Abilities(None, odd[0] if odd else None)


def abilities_of(model: Model, shape: Shape) -> Abilities:
    """Collective. A user's own layers may have any attention, on any stage."""
    known = abilities_of_shape(shape)
    if known.against_segments:
        return known
    attentions = [layer.self_attention for core in model.cores() for layer in core.decoder.layers]
    own = {type(getattr(attention, "core_attention", attention)) for attention in attentions}
    is_ours = ("megatron.", "megatron_rl.")
    names = {kind.__name__ if kind.__module__.startswith(is_ours) else f"your own {kind.__name__}" for kind in own}
    names = names.union(*ranks.gather(names))
    against_segments = min(names.difference(_PLAIN), default=segments_obstacle(model.config))
    return Abilities(min(names.difference(_PACKING), default=None), against_segments)
