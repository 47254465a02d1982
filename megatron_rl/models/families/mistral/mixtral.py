"""Mixtral."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor
from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.mistral.mistral import Mistral


class Mixtral(Mistral):
    """Mistral's block, with routed experts in every layer."""

    model_type = "mixtral"
    config_keys = Mistral.config_keys | {"num_local_experts", "num_experts", "num_experts_per_tok"}
    names: ClassVar[Mapping[str, str]] = {
        **Mistral.names,
        "router": "block_sparse_moe.gate",
        "expert": "block_sparse_moe.experts.{}",
        "gate": "w1",
        "up": "w3",
        "down": "w2",
    }

    def shape(self, config: PreTrainedConfig) -> Shape:
        shape = super().shape(config)
        return shape.plus(
            num_experts=config.num_local_experts,
            moe_ffn_hidden_size=config.intermediate_size,
            moe_router_topk=config.num_experts_per_tok,
            moe_router_pre_softmax=False,
        )

    def options(self, shape: Shape) -> dict[str, object]:
        return super().options(shape) | {
            "num_local_experts": shape.num_experts,
            "intermediate_size": shape.moe_ffn_hidden_size,
            "num_experts_per_tok": shape.moe_router_topk,
        }

    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        return super().views(name.replace(".mlp.gate.", ".block_sparse_moe.gate."), tensor)


FAMILY = Mixtral()
