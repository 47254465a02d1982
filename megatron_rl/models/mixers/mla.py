"""Multi-head latent attention, as in DeepSeek-V3."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import (
    MegatronModule,
    MLATransformerConfig,
    ModuleSpec,
    TransformerConfig,
    multi_latent_attention,
)
from torch import Tensor

from megatron_rl.models.mixers.mixer import CacheShape, Divisibility, Settings, SoftmaxAttention

_ARGUMENT_PREFIXES = (
    "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rope_type", "beta_",
    "original_max_position_embeddings", "attention_latent_",
)  # fmt: skip
_COPIED_TO_CONFIG = (
    "q_lora_rank", "kv_lora_rank", "rotary_percent", "rotary_scaling_factor", "mscale", "mscale_all_dim",
)  # fmt: skip


class MLA(SoftmaxAttention):
    """Attention whose keys and values are expanded from one low-rank vector, with one RoPE key for all heads."""

    name = "latent attention"
    symbol = "+"
    precedence = 1
    needs_sequence_parallel = True
    has_own_rope = True
    config_class = MLATransformerConfig
    flags: ClassVar[Mapping[str, tuple[object, object]]] = {
        "q_lora_rank": (int | None, None),
        "kv_lora_rank": (int, 32),
        "attention_latent_norm_epsilon": (float | None, None),
    }
    layer_spec_options: ClassVar[Mapping[str, object]] = {"multi_latent_attention": True}
    module_roles: ClassVar[Mapping[str, str]] = {
        "self_attention.linear_q_proj": "q",
        "self_attention.linear_q_down_proj": "q_down",
        "self_attention.q_layernorm": "q_norm",
        "self_attention.linear_q_up_proj.layer_norm": "q_norm",
        "self_attention.linear_q_up_proj": "q_up",
        "self_attention.linear_kv_down_proj": "kv_down",
        "self_attention.kv_layernorm": "kv_norm",
        "self_attention.linear_kv_up_proj.layer_norm": "kv_norm",
        "self_attention.linear_kv_up_proj": "kv_up",
        "self_attention.linear_proj": "o",
    }
    fused_norms = (
        ("self_attention.q_layernorm.", "self_attention.linear_q_up_proj.layer_norm_"),
        ("self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj.layer_norm_"),
    )

    @classmethod
    def is_chosen(cls, settings: Settings, layer: int) -> bool:
        return bool(settings("multi_latent_attention"))

    @classmethod
    def module_spec(cls, config: TransformerConfig, default: ModuleSpec, norm: type[torch.nn.Module]) -> ModuleSpec:
        _define_missing_classes()
        default.module = LatentAttention
        if config.qk_layernorm:
            default.submodules.kv_layernorm = norm
            if config.q_lora_rank:
                default.submodules.q_layernorm = norm
        return default

    @classmethod
    def unused_arguments(cls, settings: Settings) -> tuple[str, ...]:
        if not settings("multi_latent_attention"):
            return _ARGUMENT_PREFIXES
        if settings("rotary_scaling_factor") == 1:
            return ("mscale", "beta_", "original_max_position_embeddings")
        return ()

    @classmethod
    def implied_arguments(cls, settings: Settings) -> dict[str, object]:
        if settings("multi_latent_attention") and settings("rotary_scaling_factor") == 1:
            return {"rope_type": "rope"}  # Megatron's default is YaRN.
        return {}

    @classmethod
    def head_sizes(cls, settings: Settings, heads: int) -> dict[str, int]:
        return {"num_query_groups": heads, "kv_channels": settings("v_head_dim")}

    def parameters(self) -> int:
        shape = self.shape
        hidden, heads = shape.hidden_size, shape.num_attention_heads
        query_rank, kv_rank = shape["q_lora_rank"] or 0, shape["kv_lora_rank"]
        rope_channels = shape["qk_pos_emb_head_dim"]
        queries = hidden * query_rank + (query_rank or hidden) * heads * (shape["qk_head_dim"] + rope_channels)
        kv_down = hidden * (kv_rank + rope_channels)
        kv_up = kv_rank * heads * (shape["qk_head_dim"] + shape["v_head_dim"])
        norms = shape.norm_parameters(query_rank + kv_rank) if shape.qk_layernorm else 0
        return queries + kv_down + kv_up + norms + self._output_parameters()

    def cache_shape(self) -> CacheShape:
        """Describe the expanded keys and values, which are cached in place of the low-rank vector."""
        shape = self.shape
        key_channels = shape["qk_head_dim"] + shape["qk_pos_emb_head_dim"]
        return CacheShape(shape.num_attention_heads, key_channels, shape["v_head_dim"])

    def query_channels(self) -> float:
        return self.cache_shape().channels * 2 / 3

    def tp_constraints(self, tp: int, cp: int) -> list[Divisibility]:
        constraints = super().tp_constraints(tp, cp)
        for name in ("q_lora_rank", "kv_lora_rank", "qk_pos_emb_head_dim"):
            constraints.append(Divisibility("tensor_model_parallel_size", tp, name, self.shape[name] or 0))
        return constraints

    def config_options(self) -> dict[str, object]:
        options = {name: self.shape[name] for name in _COPIED_TO_CONFIG}
        return options | {"rotary_base": self.shape.rotary_base, "apply_rope_fusion": False}

    def adjust_model(self, model: torch.nn.Module) -> None:
        """Give the norms of the low-rank vectors their own epsilon, whether they are fused or not."""
        if epsilon := self.shape["attention_latent_norm_epsilon"]:
            for name, module in model.named_modules():
                if name.endswith(("q_layernorm", "kv_layernorm", "_up_proj")):
                    module.eps = epsilon

    def small_arguments(self, tp: int, cp: int) -> dict[str, object]:
        return {
            "q_lora_rank": None if self.shape["q_lora_rank"] is None else 8 * tp,
            "kv_lora_rank": 8 * tp,
            "qk_head_dim": 16,
            "qk_pos_emb_head_dim": max(16, tp),
            "v_head_dim": 16,
        }


class LatentAttention(multi_latent_attention.MLASelfAttention):
    """Megatron's latent attention, made to work with Megatron's local linear layers."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        if self.config.sequence_parallel:
            self.linear_kv_down_proj.register_forward_hook(_as_if_duplicated)

    def _resolve_qk_norm_config(self, submodules: object) -> dict[str, object]:
        """Use the submodules as given. Without `q_lora_rank`, 0.21 would ask Transformer Engine for the query layer."""
        return vars(submodules)


def _as_if_duplicated(layer: MegatronModule, args: object, output: tuple[Tensor, None]) -> tuple[Tensor, None]:
    """Turn a projection's output from a slice of the features into a slice of the positions. Every TP rank calls it.

    Megatron sums the gradient of the common RoPE key over TP only when it gets all features.
    """
    whole = tensor_parallel.gather_from_tensor_model_parallel_region(output[0])
    return tensor_parallel.scatter_to_sequence_parallel_region(whole), None


def _define_missing_classes() -> None:
    """Define two classes that Megatron passes to `isinstance`, and that are None without Transformer Engine."""
    names = vars(multi_latent_attention)
    for name in ("QuantizedTensor", "TELinear"):
        if not isinstance(names.get(name), type):
            names[name] = type(name, (), {})


MIXER = MLA
