"""The ways in which a layer mixes tokens. Each file here that defines `MIXER` adds one kind, and is found by itself.

Other code asks a layer's mixer what it needs to know, and names no kind.
"""

import importlib
import pkgutil

from megatron_rl.models.mixers.mixer import Mixer, Settings, SoftmaxAttention

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
MIXERS: list[type[Mixer]] = [module.MIXER for module in _MODULES if hasattr(module, "MIXER")]
MIXERS.sort(key=lambda kind: kind.precedence, reverse=True)


def mixer_kind(settings: Settings, layer: int) -> type[Mixer] | None:
    """Choose the kind of mixer for one layer, counted from 0. Return None for a layer that is an MLP alone."""
    if pattern := settings("hybrid_layer_pattern"):
        return next((kind for kind in MIXERS if kind.symbol == pattern[layer]), None)
    return next(kind for kind in MIXERS if kind.is_chosen(settings, layer))


def attention_kind(settings: Settings) -> type[SoftmaxAttention]:
    """Choose the model's kind of softmax attention, which is in every layer that no other mixer takes."""
    return next(kind for kind in MIXERS if issubclass(kind, SoftmaxAttention) and kind.is_chosen(settings, 0))
