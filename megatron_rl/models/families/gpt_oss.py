"""OpenAI's gpt-oss."""

import re
from collections.abc import Iterator, Mapping
from typing import ClassVar

from torch import Tensor
from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.llama import Llama
from megatron_rl.models.layer_spec import layers_of


class GptOss(Llama):
    """Windows in every other layer, attention sinks, biases everywhere, and experts with a clamped gate."""

    model_type = "gpt_oss"
    stores_plain_tensors = False
    layer_types = ("full_attention", "sliding_attention")
    config_keys = Llama.config_keys | {
        "sliding_window", "num_local_experts", "num_experts", "num_experts_per_tok", "swiglu_limit", "swiglu_alpha",
        "experts_per_token", "initial_context_length",  # These two repeat other keys, in the names of OpenAI's code.
    }  # fmt: skip
    names: ClassVar[Mapping[str, str]] = {
        **Llama.names,
        "sinks": "self_attn.sinks",
        "router": "mlp.router",
        "expert": "mlp.experts.{}",
    }

    def shape(self, config: PreTrainedConfig) -> Shape:
        shape = super().shape(config)
        return shape.plus(
            add_bias_linear=True,
            swiglu=False,
            quick_geglu=True,
            glu_linear_offset=1.0,
            activation_func_clamp_value=getattr(config, "swiglu_limit", 7.0),
            softmax_type="learnable",
            window_size=[config.sliding_window - 1, 0],
            window_attn_skip_freq=[int(kind == "sliding_attention") for kind in config.layer_types],
            num_experts=config.num_local_experts,
            moe_ffn_hidden_size=config.intermediate_size,
            moe_router_topk=config.num_experts_per_tok,
            moe_router_pre_softmax=False,
        )

    def unsupported(self, config: PreTrainedConfig) -> Iterator[str]:
        yield from super().unsupported(config)
        if not config.attention_bias:
            yield "attention_bias: false"
        if getattr(config, "swiglu_alpha", 1.702) != 1.702:
            yield "a swiglu_alpha other than 1.702"

    def options(self, shape: Shape) -> dict[str, object]:
        kinds = ["full_attention" if layer.window is None else "sliding_attention" for layer in layers_of(shape)]
        return super().options(shape) | {
            "swiglu_limit": shape["activation_func_clamp_value"],
            "sliding_window": (shape["window_size"] or [0])[0] + 1,
            "layer_types": kinds,
            "num_local_experts": shape.num_experts,
            "intermediate_size": shape.moe_ffn_hidden_size,
            "num_experts_per_tok": shape.moe_router_topk,
        }

    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Split a layer's experts, which are stacked and transposed, with alternating rows of gate and up."""
        stacked = re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?", name)
        if stacked is None:
            return {name: tensor}
        roles = stacked[2].split("_")
        kind = "bias" if stacked[3] else "weight"
        return {
            f"{stacked[1]}.{number}.{role}_proj.{kind}": expert[first :: len(roles)]
            for number, expert in enumerate(tensor if stacked[3] else tensor.mT)
            for first, role in enumerate(roles)
        }


FAMILY = GptOss()
