"""Qwen3's dense models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.llama import Llama
from megatron_rl.models.families.qwen.qwen2 import WINDOW_KEYS


class Qwen3(Llama):
    """Llama's block, with a norm on each head's query and key."""

    model_type = "qwen3"
    config_keys = Llama.config_keys | WINDOW_KEYS
    fixed_config: ClassVar[Mapping[str, object]] = {"use_qk_norm": True, "qkv_bias": False}
    names: ClassVar[Mapping[str, str]] = {**Llama.names, "q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}

    def shape(self, config: PreTrainedConfig) -> Shape:
        return replace(super().shape(config), qk_layernorm=True)


FAMILY = Qwen3()
