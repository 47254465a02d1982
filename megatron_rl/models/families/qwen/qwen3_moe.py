"""Qwen3's mixtures of experts."""

from collections.abc import Mapping
from typing import ClassVar

from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.qwen.qwen2_moe import (
    EXPERT_KEYS,
    ROUTING_KEYS,
    options_of_qwens_experts,
    with_qwens_experts,
)
from megatron_rl.models.families.qwen.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    """Qwen3's block, with routed experts."""

    model_type = "qwen3_moe"
    config_keys = Qwen3.config_keys | EXPERT_KEYS | ROUTING_KEYS
    fixed_config: ClassVar[Mapping[str, object]] = {**Qwen3.fixed_config, "shared_expert_intermediate_size": 0}
    names: ClassVar[Mapping[str, str]] = {**Qwen3.names, "router": "mlp.gate", "expert": "mlp.experts.{}"}

    def shape(self, config: PreTrainedConfig) -> Shape:
        return with_qwens_experts(super().shape(config), config)

    def options(self, shape: Shape) -> dict[str, object]:
        return super().options(shape) | options_of_qwens_experts(shape)

    def stacks_expert_adapters(self, *, has_vision_model: bool) -> bool:
        return has_vision_model


FAMILY = Qwen3Moe()
