"""Mistral 3: a vision tower with the text model of Mistral Small 3.1, or with that of Ministral 3 and Devstral 2."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.mistral.mistral import Mistral
from megatron_rl.models.families.wrapper import Wrapper


class Ministral3(Mistral):
    """Mistral's block, whose queries grow with their position beyond the length of its pretraining."""

    model_type = "ministral3"
    rope_keys = frozenset({"llama_4_scaling_beta", "original_max_position_embeddings", "max_position_embeddings"})

    def shape(self, config: PreTrainedConfig) -> Shape:
        rope = config.rope_parameters
        beta, interval = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
        return super().shape(config).plus(query_scale_beta=beta or 0.0, query_scale_interval=interval)

    def unsupported(self, config: PreTrainedConfig) -> Iterator[str]:
        yield from super().unsupported(config)
        for key in ("llama_4_scaling_beta", "original_max_position_embeddings"):
            if config.rope_parameters.get(key) is None:
                yield f"rope_parameters without {key}"

    def options(self, shape: Shape) -> dict[str, object]:
        rope = {"rope_type": "default", "rope_theta": shape.rotary_base}
        if interval := shape["query_scale_interval"]:
            rope |= {"llama_4_scaling_beta": shape["query_scale_beta"], "original_max_position_embeddings": interval}
        return super().options(shape) | {"rope_parameters": rope}


FAMILY = Ministral3()
WRAPPERS = (
    Wrapper(
        model_type="mistral3",
        text_types={"mistral": "mistral", "ministral3": "ministral3"},
        towers=("vision_tower", "multi_modal_projector"),
        config_keys=frozenset({
            "image_token_index", "multimodal_projector_bias", "projector_hidden_act", "spatial_merge_size",
            "vision_feature_layer",
        }),
    ),
)  # fmt: skip
