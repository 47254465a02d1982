"""Finds the parts of a built model's layers. In a hybrid model, each layer has a mixer or an MLP, and not both."""

from megatron.core.transformer import MegatronModule
from megatron.core.transformer.identity_op import IdentityOp

from megatron_rl.attention.recurrent.layers import is_recurrent


def decoder_layers(chunk: MegatronModule) -> list[MegatronModule]:
    """List the layers of an unwrapped chunk. A user's model that has no `decoder` has none."""
    return list(getattr(getattr(chunk, "decoder", None), "layers", ()))


def mixer_of(layer: MegatronModule) -> MegatronModule | None:
    """Return the module through which a layer's tokens see each other, or None if the layer is an MLP alone.

    A layer of an unknown kind may do anything, so it counts as its own mixer.
    """
    mixer = getattr(layer, "mixer", getattr(layer, "self_attention", layer))
    return None if isinstance(mixer, IdentityOp) else mixer


def core_attention_of(layer: MegatronModule) -> MegatronModule | None:
    """Return the module that computes a layer's softmax attention, or None if the layer has none."""
    mixer = mixer_of(layer)
    return None if is_recurrent(mixer) else getattr(mixer, "core_attention", None)


def router_of(layer: MegatronModule) -> MegatronModule | None:
    """Return a layer's MoE router, or None if the layer has no experts."""
    return getattr(getattr(layer, "mlp", None), "router", None)


def mixing_classes(chunk: MegatronModule) -> set[type]:
    """Collect the classes that mix an unwrapped chunk's tokens: each layer's `core_attention`, or else its mixer.

    The recurrent mixers that work with every kind of row are left out.
    """
    modules = [core_attention_of(layer) or mixer_of(layer) for layer in decoder_layers(chunk)]
    return {type(module) for module in modules if module is not None and not is_recurrent(module)}
