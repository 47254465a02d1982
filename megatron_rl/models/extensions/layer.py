"""Megatron's transformer layer, with its own sizes and RoPE, post-norms, and what it takes from earlier layers."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig, TransformerLayer
from torch import Tensor

from megatron_rl.models.extensions.arguments import kv_source, layer_shape, windowed
from megatron_rl.models.extensions.carried import Carried
from megatron_rl.models.extensions.parts import NormBuilder, PerLayerGate, make_norm
from megatron_rl.models.families.family import Shape

Output = tuple[Tensor, None]  # of a mixer or an MLP, which has no bias


@dataclass(frozen=True)
class Stage:
    """What the extended layers of one pipeline stage have in common."""

    shape: Shape
    layers: range  # their indices in the whole model
    carried: Carried
    norm: NormBuilder


class ExtendedLayer(TransformerLayer):
    """Wraps Megatron's forward pass, so that its recomputation, fused kernels and experts all stay as they are."""

    def __init__(self, config: TransformerConfig, *, stage: Stage, index: int, **options: Any) -> None:
        shape = layer_shape(stage.shape, index)
        config = copy.copy(config)
        for name in ("kv_channels", "num_query_groups", "ffn_hidden_size"):
            setattr(config, name, getattr(shape, name))
        super().__init__(config=config, **options)
        self._stage, self._index = stage, index
        self._kv_source = kv_source(stage.shape, index)

        # With two kinds of RoPE, the model's table has the windowed layers' frequencies and then the global ones'.
        self._frequencies = None
        if shape["global_rotary_base"]:
            first = 0 if windowed(shape)[index] else stage.shape.kv_channels // 2
            self._frequencies = slice(first, first + shape.kv_channels // 2)
        if shape["post_norms"]:
            self.post_attention_layernorm = make_norm(stage.norm, config)
            self.post_mlp_layernorm = make_norm(stage.norm, config)
            self.self_attention.register_forward_hook(self._after_attention)
            self.mlp.register_forward_hook(self._after_mlp)
        size = shape["per_layer_embedding_size"]
        self.per_layer = PerLayerGate(config, size, stage.norm) if size else None
        scalar = torch.ones(1, dtype=config.params_dtype) if shape["layer_scalar"] else None
        self.register_buffer("layer_scalar", scalar)

    def _after_attention(self, module: torch.nn.Module, arguments: object, output: Output) -> Output:
        return self.post_attention_layernorm(output[0]), None

    def _after_mlp(self, module: torch.nn.Module, arguments: object, output: Output) -> Output:
        return self.post_mlp_layernorm(output[0]), None

    def forward(
        self, hidden_states: Tensor, *, context: Any = None, rotary_pos_emb: Any = None, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Run the layer. `context` is the carried tensor, if the model has one. All TP and CP ranks must call it."""
        carried, layers, index = self._stage.carried, self._stage.layers, self._index
        if carried.rows > 1 and index == layers[0]:
            hidden_states, context = carried.split(hidden_states)
        if self._frequencies is not None:
            angles = rotary_pos_emb[..., self._frequencies]
            rotary_pos_emb = torch.cat([angles, angles], -1)
        if self._kv_source != index:
            self.self_attention.reused = carried.keys_and_values(context, self._kv_source)

        hidden_states, _ = super().forward(hidden_states, rotary_pos_emb=rotary_pos_emb, **options)

        if index in carried.kv_columns:
            context = carried.with_keys_and_values(context, index, self.self_attention.kept)
            self.self_attention.kept = None
        if self.per_layer is not None:
            hidden_states = hidden_states + self.per_layer(hidden_states, carried.embedding(context, index))
        if self.layer_scalar is not None:
            hidden_states = hidden_states * self.layer_scalar
        if carried.rows > 1 and index == layers[-1]:
            return carried.join(hidden_states, context), None
        return hidden_states, context
