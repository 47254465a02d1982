"""Qwen3-VL, whose text models are Qwen3 and Qwen3's mixtures of experts."""

from megatron_rl.models.families.wrapper import Wrapper

WRAPPERS = (
    Wrapper(model_type="qwen3_vl", text_types={"qwen3_vl_text": "qwen3"}, towers=("visual",)),
    Wrapper(
        model_type="qwen3_vl_moe",
        text_types={"qwen3_vl_moe_text": "qwen3_moe"},
        towers=("visual",),
        fixed_text_config={"norm_topk_prob": True},
        transposes_experts=True,
    ),
)
