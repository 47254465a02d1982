"""Kimi K2.5 and K2.6, whose text model is DeepSeek-V3's."""

from megatron_rl.models.families.wrapper import Wrapper

WRAPPERS = (
    Wrapper(
        model_type="kimi_k25",
        text_types={"deepseek_v3": "deepseek_v3", "kimi_k2": "deepseek_v3"},
        towers=("vision_tower", "mm_projector"),
        config_keys=frozenset({
            "ignore_index", "use_unified_vision_chunk", "video_placeholder", "projection_hidden_size",
            "projection_layer_norm_eps",
        }),
    ),
)  # fmt: skip
