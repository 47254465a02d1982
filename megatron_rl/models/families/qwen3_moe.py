"""Qwen3's mixtures of experts."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from torch import Tensor
from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    """Qwen3's block, with routed experts in every layer."""

    model_type = "qwen3_moe"
    names: ClassVar[Mapping[str, str]] = {**Qwen3.names, "router": "mlp.gate", "expert": "mlp.experts.{}"}

    def shape(self, config: PreTrainedConfig) -> Shape:
        return replace(
            super().shape(config),
            num_experts=config.num_experts,
            moe_ffn_hidden_size=config.moe_intermediate_size,
            moe_router_topk=config.num_experts_per_tok,
            moe_router_pre_softmax=not config.norm_topk_prob,
        )

    def unsupported(self, config: PreTrainedConfig) -> dict[str, object]:
        has_dense_layers = config.mlp_only_layers or config.decoder_sparse_step != 1
        return super().unsupported(config) | {"dense layers among its MoE layers": has_dense_layers}

    def holds(self, shape: Shape) -> bool:
        return bool(shape.num_experts) and super().holds(replace(shape, num_experts=None))

    def options(self, shape: Shape) -> dict[str, object]:
        return super().options(shape) | {
            "num_experts": shape.num_experts,
            "moe_intermediate_size": shape.moe_ffn_hidden_size,
            "num_experts_per_tok": shape.moe_router_topk,
            "norm_topk_prob": not shape.moe_router_pre_softmax,
        }

    def by_file_name(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """transformers stacks a layer's experts in memory. In the files each stands alone."""
        views = {}
        for name, tensor in tensors.items():
            stacked = re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name)
            if stacked is None:
                views[name] = tensor
                continue
            kinds = stacked[2].split("_")
            for number, expert in enumerate(tensor):
                for kind, view in zip(kinds, expert.chunk(len(kinds)), strict=True):
                    views[f"{stacked[1]}.{number}.{kind}_proj.weight"] = view
        return views


FAMILY = Qwen3Moe()
