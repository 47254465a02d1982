"""Qwen3's dense models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.llama import Llama


class Qwen3(Llama):
    """Llama's block, with a norm on each head's query and key."""

    model_type = "qwen3"
    names: ClassVar[Mapping[str, str]] = {**Llama.names, "q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}

    def shape(self, config: PreTrainedConfig) -> Shape:
        return replace(super().shape(config), qk_layernorm=True)


FAMILY = Qwen3()
