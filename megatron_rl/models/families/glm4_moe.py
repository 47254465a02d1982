"""GLM-4.5, with its Air model and its successors of the same type."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from transformers import PreTrainedConfig

from megatron_rl.models.families import deepseek_v3
from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.llama import Llama
from megatron_rl.models.families.qwen.qwen3 import Qwen3


class Glm4Moe(Qwen3):
    """Grouped-query attention with partial RoPE, and DeepSeek-V3's experts."""

    model_type = "glm4_moe"
    has_partial_rope = True
    config_keys = Llama.config_keys | deepseek_v3.EXPERT_KEYS | {"use_qk_norm"}
    fixed_config: ClassVar[Mapping[str, object]] = deepseek_v3.FIXED_ROUTING
    names: ClassVar[Mapping[str, str]] = {**Qwen3.names, **deepseek_v3.EXPERT_NAMES}

    def shape(self, config: PreTrainedConfig) -> Shape:
        shape = deepseek_v3.with_deepseeks_experts(super().shape(config), config)
        return shape.plus(add_qkv_bias=config.attention_bias, qk_layernorm=config.use_qk_norm)

    def unsupported(self, config: PreTrainedConfig) -> Iterator[str]:
        yield from super().unsupported(config)
        yield from deepseek_v3.unsupported_routing(config)

    def options(self, shape: Shape) -> dict[str, object]:
        own = {"attention_bias": shape.add_qkv_bias, "use_qk_norm": shape.qk_layernorm}
        return super().options(shape) | deepseek_v3.options_of_deepseeks_experts(shape) | own


FAMILY = Glm4Moe()
