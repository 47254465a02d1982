"""Qwen3-Next, and Qwen3-Coder-Next."""

from collections.abc import Mapping
from typing import ClassVar

from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.qwen.qwen2_moe import (
    EXPERT_KEYS,
    EXPERT_NAMES,
    ROUTING_KEYS,
    options_of_qwens_experts,
    with_qwens_experts,
)
from megatron_rl.models.families.qwen.qwen3_5 import Qwen35

_SEPARATE_PROJECTIONS = ("linear_qkv", "linear_z", "linear_beta", "linear_alpha")


class Qwen3Next(Qwen35):
    """The block of Qwen3.5's mixtures of experts. Its files hold Gated DeltaNet's four projections as two."""

    model_type = "qwen3_next"
    other_types = ()
    config_keys = Qwen35.config_keys | EXPERT_KEYS | ROUTING_KEYS | {"shared_expert_intermediate_size"}
    fixed_config: ClassVar[Mapping[str, object]] = {}
    names: ClassVar[Mapping[str, str]] = {
        **{role: name for role, name in Qwen35.names.items() if role not in _SEPARATE_PROJECTIONS},
        **EXPERT_NAMES,
        "linear_qkvz": "linear_attn.in_proj_qkvz",
        "linear_beta_alpha": "linear_attn.in_proj_ba",
    }

    def shape(self, config: PreTrainedConfig) -> Shape:
        return with_qwens_experts(super().shape(config), config)

    def options(self, shape: Shape) -> dict[str, object]:
        shared = shape["moe_shared_expert_intermediate_size"] or 1  # It always has one.
        return super().options(shape) | options_of_qwens_experts(shape) | {"shared_expert_intermediate_size": shared}


FAMILY = Qwen3Next()
