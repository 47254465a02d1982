"""Qwen2 and Qwen2.5."""

from dataclasses import replace

from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.llama import Llama

WINDOW_KEYS = {"sliding_window", "max_window_layers"}  # Both apply only with use_sliding_window, which is refused.


class Qwen2(Llama):
    """Llama's block, with biases on queries, keys and values."""

    model_type = "qwen2"
    config_keys = Llama.config_keys | WINDOW_KEYS

    def shape(self, config: PreTrainedConfig) -> Shape:
        return replace(super().shape(config), add_qkv_bias=True)


FAMILY = Qwen2()
