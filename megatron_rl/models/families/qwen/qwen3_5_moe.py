"""The text model of Qwen3.5's mixtures of experts."""

from collections.abc import Mapping
from typing import ClassVar

from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.qwen.qwen2_moe import EXPERT_KEYS, EXPERT_NAMES, with_qwens_experts
from megatron_rl.models.families.qwen.qwen3_5 import Qwen35
from megatron_rl.models.families.wrapper import Wrapper


class Qwen35Moe(Qwen35):
    """Qwen3.5's block, with routed experts and a gated shared one in every layer."""

    model_type = "qwen3_5_moe_text"
    other_types = ("qwen3_5_moe",)
    config_keys = Qwen35.config_keys | EXPERT_KEYS | {"shared_expert_intermediate_size"}
    fixed_config: ClassVar[Mapping[str, object]] = {
        **Qwen35.fixed_config,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
    }
    names: ClassVar[Mapping[str, str]] = {**Qwen35.names, **EXPERT_NAMES}

    def shape(self, config: PreTrainedConfig) -> Shape:
        return with_qwens_experts(super().shape(config), config)

    def options(self, shape: Shape) -> dict[str, object]:
        return super().options(shape) | {
            "num_experts": shape.num_experts,
            "moe_intermediate_size": shape.moe_ffn_hidden_size,
            "num_experts_per_tok": shape.moe_router_topk,
            "shared_expert_intermediate_size": shape["moe_shared_expert_intermediate_size"] or 1,
        }

    def stacks_expert_adapters(self, *, has_vision_model: bool) -> bool:
        return True


FAMILY = Qwen35Moe()
WRAPPERS = (Wrapper(model_type="qwen3_5_moe", text_types={"qwen3_5_moe_text": "qwen3_5_moe_text"}, towers=("visual",)),)
