"""The layers that a shape describes: each has a mixer and an MLP, or in a hybrid model one of the two."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from megatron_rl.models.extensions.arguments import layer_parameters, layer_shape, windowed
from megatron_rl.models.hybrid.pattern import DENSE, EXPERTS
from megatron_rl.models.mixers import attention_kind, mixer_kind
from megatron_rl.models.mixers.mixer import Mixer, SoftmaxAttention

if TYPE_CHECKING:
    from megatron_rl.models.families.family import Shape


class ParameterCount(NamedTuple):
    """A number of parameters, in the two parts that are sharded over different ranks."""

    dense: int  # all but the routed experts
    experts: int


@dataclass(frozen=True)
class Dense:
    """An MLP that every token goes through."""

    shape: "Shape"

    def parameters(self) -> ParameterCount:
        return ParameterCount(_mlp_parameters(self.shape, self.shape.ffn_hidden_size), 0)


@dataclass(frozen=True)
class MoE:
    """A router with its routed experts, and perhaps a shared expert."""

    shape: "Shape"

    def parameters(self) -> ParameterCount:
        shape = self.shape
        assert shape.num_experts and shape.moe_ffn_hidden_size
        dense = shape.num_experts * (shape.hidden_size + shape.add_bias_linear)  # the router
        if shared_width := shape["moe_shared_expert_intermediate_size"]:
            dense += _mlp_parameters(shape, shared_width) + shape.hidden_size * shape["moe_shared_expert_gate"]
        if latent := shape["moe_latent_size"]:  # The routed experts then work between two projections.
            dense += 2 * latent * shape.hidden_size + (latent + shape.hidden_size) * shape.add_bias_linear
        return ParameterCount(dense, shape.num_experts * _mlp_parameters(shape, shape.moe_ffn_hidden_size, latent))


@dataclass(frozen=True)
class LayerSpec:
    """One layer's mixer, MLP and attention window. It is derived from the model's `Shape`, and never saved."""

    mixer: Mixer | None
    mlp: Dense | MoE | None
    window: int | None
    """The number of earlier tokens that a token attends to, or None for all of them."""

    @property
    def has_experts(self) -> bool:
        return isinstance(self.mlp, MoE)

    def parameters(self) -> ParameterCount:
        """Count the parameters of the mixer, the MLP, the norm before each, and any extensions."""
        mixer = self.mixer.parameters() if self.mixer else 0
        mlp = self.mlp.parameters() if self.mlp else ParameterCount(0, 0)
        norms = sum(part.shape.norm_parameters(part.shape.hidden_size) for part in (self.mixer, self.mlp) if part)
        added = layer_parameters(self.mlp.shape, has_experts=self.has_experts) if self.mlp else 0
        return ParameterCount(mixer + mlp.dense + norms + added, mlp.experts)


def layers_of(shape: "Shape") -> tuple[LayerSpec, ...]:
    """List a shape's layers in order."""
    with_experts = shape.block.get("moe_layer_freq", [bool(shape.num_experts)] * shape.num_layers)
    with_window = windowed(shape)
    layers = []
    for index in range(shape.num_layers):
        kind = mixer_kind(shape.__getitem__, index)
        own = layer_shape(shape, index)
        mixer = kind(own) if kind else None
        mlp: Dense | MoE | None = MoE(own) if with_experts[index] else Dense(own)
        if shape.pattern:
            mlps: dict[str, Dense | MoE] = {DENSE: Dense(own), EXPERTS: MoE(own)}
            mlp = mlps.get(shape.pattern[index])
        window = shape["window_size"][0] if with_window[index] else None
        layers.append(LayerSpec(mixer, mlp, window))
    return tuple(layers)


def attention_of(shape: "Shape") -> SoftmaxAttention:
    """Return the softmax attention that a shape has in every layer that no other mixer takes."""
    return attention_kind(shape.__getitem__)(shape)


def mixers_of(shape: "Shape") -> list[Mixer]:
    """List one mixer of each kind that a shape has, from the lowest precedence up.

    The softmax attention is always among them, since Megatron checks its arguments even where no layer has it.
    """
    kinds = {type(layer.mixer) for layer in layers_of(shape) if layer.mixer}
    kinds.add(attention_kind(shape.__getitem__))
    return [kind(shape) for kind in sorted(kinds, key=lambda kind: kind.precedence)]


def _mlp_parameters(shape: "Shape", width: int, channels: int | None = None) -> int:
    channels = channels or shape.hidden_size
    rows = width * (2 if shape.is_gated else 1)
    biases = rows + channels if shape.add_bias_linear else 0
    return channels * (rows + width) + biases
