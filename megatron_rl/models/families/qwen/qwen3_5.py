"""The text model of Qwen3.5's dense models."""

from collections.abc import Mapping
from typing import ClassVar

from transformers import PreTrainedConfig

from megatron_rl.models.families.family import Shape
from megatron_rl.models.families.llama import Llama
from megatron_rl.models.families.qwen.qwen3 import Qwen3
from megatron_rl.models.families.wrapper import Wrapper
from megatron_rl.models.layer_spec import layers_of
from megatron_rl.models.mixers.gated_delta_net import GatedDeltaNet

_LINEAR = (
    "linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads",
    "linear_num_value_heads",
)  # fmt: skip


class Qwen35(Qwen3):
    """Gated DeltaNet in most layers, and gated attention in the rest. Its norms' weights are centred on 0."""

    model_type = "qwen3_5_text"
    other_types: ClassVar[tuple[str, ...]] = ("qwen3_5",)
    has_partial_rope = True
    layer_types = ("full_attention", "linear_attention")
    config_keys = Llama.config_keys | {*_LINEAR, "full_attention_interval"}
    fixed_config: ClassVar[Mapping[str, object]] = {
        "attn_output_gate": True,
        "output_gate_type": "swish",
        "mlp_only_layers": [],
    }
    names: ClassVar[Mapping[str, str]] = {
        **Qwen3.names,
        "linear_qkv": "linear_attn.in_proj_qkv",
        "linear_z": "linear_attn.in_proj_z",
        "linear_beta": "linear_attn.in_proj_b",
        "linear_alpha": "linear_attn.in_proj_a",
        "linear_conv": "linear_attn.conv1d",
        "linear_norm": "linear_attn.norm",
        "linear_out": "linear_attn.out_proj",
        "linear_decay": "linear_attn.A_log",
        "linear_step_bias": "linear_attn.dt_bias",
    }
    float32_tensors = ("linear_attn.A_log", "linear_attn.norm.weight")

    def shape(self, config: PreTrainedConfig) -> Shape:
        shape = super().shape(config)
        return shape.plus(
            layernorm_zero_centered_gamma=True,
            attention_output_gate=True,
            experimental_attention_variant="gated_delta_net",
            linear_attention_freq=[int(kind == "linear_attention") for kind in config.layer_types],
            **{name: getattr(config, name) for name in _LINEAR},
        )

    def options(self, shape: Shape) -> dict[str, object]:
        mixers = [layer.mixer for layer in layers_of(shape)]
        kinds = ["linear_attention" if isinstance(mixer, GatedDeltaNet) else "full_attention" for mixer in mixers]
        return super().options(shape) | {"layer_types": kinds} | {name: shape[name] for name in _LINEAR}


FAMILY = Qwen35()
WRAPPERS = (Wrapper(model_type="qwen3_5", text_types={"qwen3_5_text": "qwen3_5_text"}, towers=("visual",)),)
