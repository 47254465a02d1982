"""Qwen1.5's and Qwen2's mixtures of experts."""

from collections.abc import Mapping
from typing import ClassVar

from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.llama import Llama
from megatron_rl.models.families.qwen.qwen2 import Qwen2
from megatron_rl.models.layer_spec import layers_of

EXPERT_NAMES = {
    "router": "mlp.gate",
    "expert": "mlp.experts.{}",
    "shared_expert": "mlp.shared_expert",
    "shared_expert_gate": "mlp.shared_expert_gate.weight",
}
EXPERT_KEYS = {"num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"}
ROUTING_KEYS = {"norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"}


def with_qwens_experts(shape: Shape, config: PreTrainedConfig) -> Shape:
    """Add Qwen's experts and router to a shape. The configs of later generations lack some of the keys."""
    dense, period = getattr(config, "mlp_only_layers", None) or [], getattr(config, "decoder_sparse_step", 1)
    shared = getattr(config, "shared_expert_intermediate_size", None) or None
    return shape.plus(
        num_experts=config.num_experts,
        moe_ffn_hidden_size=config.moe_intermediate_size,
        moe_router_topk=config.num_experts_per_tok,
        moe_router_pre_softmax=not getattr(config, "norm_topk_prob", True),
        moe_layer_freq=[int(layer not in dense and (layer + 1) % period == 0) for layer in range(shape.num_layers)],
        moe_shared_expert_intermediate_size=shared,
        moe_shared_expert_gate=bool(shared),
    )


def options_of_qwens_experts(shape: Shape) -> dict[str, object]:
    """Translate a shape's experts and router into the keys of Qwen's config."""
    return {
        "num_experts": shape.num_experts,
        "moe_intermediate_size": shape.moe_ffn_hidden_size,
        "num_experts_per_tok": shape.moe_router_topk,
        "norm_topk_prob": not shape.moe_router_pre_softmax,
        "mlp_only_layers": [index for index, layer in enumerate(layers_of(shape)) if not layer.has_experts],
    }


class Qwen2Moe(Llama):
    """Qwen2's block, with routed experts and a gated shared one."""

    model_type = "qwen2_moe"
    config_keys = Qwen2.config_keys | EXPERT_KEYS | ROUTING_KEYS | {"shared_expert_intermediate_size", "qkv_bias"}
    names: ClassVar[Mapping[str, str]] = {**Llama.names, **EXPERT_NAMES}

    def shape(self, config: PreTrainedConfig) -> Shape:
        return with_qwens_experts(super().shape(config), config).plus(add_qkv_bias=config.qkv_bias)

    def options(self, shape: Shape) -> dict[str, object]:
        shared = shape["moe_shared_expert_intermediate_size"] or 1  # It always has one.
        own = {"shared_expert_intermediate_size": shared, "qkv_bias": shape.add_qkv_bias}
        return super().options(shape) | options_of_qwens_experts(shape) | own


FAMILY = Qwen2Moe()
