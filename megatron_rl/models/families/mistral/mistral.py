"""Mistral."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.llama import Llama


class Mistral(Llama):
    """Llama's block, perhaps with a sliding window in every layer."""

    model_type = "mistral"
    layer_types = ("full_attention", "sliding_attention")
    config_keys = Llama.config_keys | {"sliding_window"}

    def shape(self, config: PreTrainedConfig) -> Shape:
        shape = super().shape(config)
        # transformers' window counts the token itself, and Megatron's doesn't.
        return shape.plus(window_size=[config.sliding_window - 1, 0]) if config.sliding_window else shape

    def unsupported(self, config: PreTrainedConfig) -> Iterator[str]:
        yield from super().unsupported(config)
        if config.sliding_window and "full_attention" in (getattr(config, "layer_types", None) or ()):
            yield "a window in some layers alone"

    def options(self, shape: Shape) -> dict[str, object]:
        return super().options(shape) | {"sliding_window": shape["window_size"] and shape["window_size"][0] + 1}


FAMILY = Mistral()
