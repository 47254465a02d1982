"""Grouped-query attention, which includes plain multi-head attention."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from megatron.core.transformer import ModuleSpec, TransformerConfig

from megatron_rl.models.extensions.arguments import projected_roles
from megatron_rl.models.mixers.mixer import CacheShape, Settings, SoftmaxAttention


class GQA(SoftmaxAttention):
    """Attention in which each group of query heads has one key head and one value head. It is the default mixer."""

    name = "grouped-query attention"
    symbol = "*"
    precedence = 0
    module_roles: ClassVar[Mapping[str, str]] = {
        "self_attention.linear_qkv.layer_norm": "attention_norm",
        "self_attention.q_layernorm": "q_norm",
        "self_attention.k_layernorm": "k_norm",
        "self_attention.linear_proj": "o",
    }
    tensor_roles: ClassVar[Mapping[str, str]] = {"self_attention.core_attention.softmax_offset": "sinks"}
    fused_norms = (("input_layernorm.", "self_attention.linear_qkv.layer_norm_"),)

    @classmethod
    def is_chosen(cls, settings: Settings, layer: int) -> bool:
        return True

    @classmethod
    def module_spec(cls, config: TransformerConfig, default: ModuleSpec, norm: type[torch.nn.Module]) -> ModuleSpec:
        if config.qk_layernorm:
            default.submodules.q_layernorm = norm
            default.submodules.k_layernorm = norm
        return default

    def parameters(self) -> int:
        shape = self.shape
        query_rows = shape.num_attention_heads * shape.kv_channels
        gate_rows = query_rows if shape["attention_output_gate"] else 0
        has_bias = shape.add_qkv_bias or shape.add_bias_linear
        roles = projected_roles(shape)
        key_and_value_rows = (len(roles) - 1) * shape.num_query_groups * shape.kv_channels
        projection = (query_rows + gate_rows + key_and_value_rows) * (shape.hidden_size + has_bias)
        norms = (1 + ("k" in roles)) * shape.norm_parameters(shape.kv_channels) if shape.qk_layernorm else 0
        return projection + norms + self._output_parameters()

    def cache_shape(self) -> CacheShape:
        return CacheShape(self.shape.num_query_groups, self.shape.kv_channels, self.shape.kv_channels)

    def query_channels(self) -> float:
        return self.shape.num_attention_heads * self.shape.kv_channels


MIXER = GQA
