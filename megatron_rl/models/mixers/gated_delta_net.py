"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

import dataclasses
import re
from collections.abc import Container, Mapping
from typing import ClassVar

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import ModuleSpec, TransformerConfig

from megatron_rl.attention.recurrent import layers
from megatron_rl.base.errors import MissingHereError, require
from megatron_rl.models.mixers.mixer import (
    Divisibility,
    Feature,
    FileRows,
    Mixer,
    PatternRule,
    RecurrentShape,
    Settings,
)

_STORED_IN_PARTS = re.compile(r"self_attention\.(in_proj|conv1d)\.weight\.(\w+)")


def is_in_megatron() -> bool:
    """Say whether the installed megatron-core is recent enough for Gated DeltaNet."""
    return any(field.name == "gdn_kernel_backend" for field in dataclasses.fields(TransformerConfig))


def _all_but_every_nth(layer: int, period: int) -> bool:
    return (layer + 1) % period > 0


class GatedDeltaNet(Mixer):
    """A recurrent mixer, whose state has a fixed size and is updated by a gated delta rule."""

    name = "Gated DeltaNet"
    symbol = "G"
    precedence = 2
    patterns: ClassVar[Mapping[str, PatternRule]] = {"linear_attention_freq": _all_but_every_nth}
    variants = layers.GATED_DELTA_NET_VARIANTS
    module_roles: ClassVar[Mapping[str, str]] = {
        "self_attention.in_proj.layer_norm": "attention_norm",
        "self_attention.out_norm": "linear_norm",
        "self_attention.out_proj": "linear_out",
    }
    tensor_roles: ClassVar[Mapping[str, str]] = {
        "self_attention.A_log": "linear_decay",
        "self_attention.dt_bias": "linear_step_bias",
    }
    # Megatron centres this norm's weight on 0 like the others, and the files don't.
    value_offsets: ClassVar[Mapping[str, float]] = {"linear_norm": 1.0}
    fused_norms = (("input_layernorm.", "self_attention.in_proj.layer_norm_"),)
    # The decay is the exponential of an exponential of A_log. Qwen3.5 stores both of these in float32.
    float32_parameters = (".A_log", ".out_norm.weight")

    @classmethod
    def is_chosen(cls, settings: Settings, layer: int) -> bool:
        pattern = settings("linear_attention_freq")
        if not settings("experimental_attention_variant") or pattern is None:
            return False
        return _all_but_every_nth(layer, pattern) if isinstance(pattern, int) else bool(pattern[layer])

    @classmethod
    def module_spec(cls, config: TransformerConfig, default: ModuleSpec, norm: type[torch.nn.Module]) -> ModuleSpec:
        from megatron.core.ssm import gated_delta_net

        variant = config.experimental_attention_variant
        require(
            variant in (None, *cls.variants), f"experimental_attention_variant: {variant} needs Transformer Engine."
        )
        submodules = gated_delta_net.GatedDeltaNetSubmodules(
            in_proj=tensor_parallel.ColumnParallelLinear, out_norm=norm, out_proj=tensor_parallel.RowParallelLinear
        )
        return ModuleSpec(layers.GatedDeltaNet, submodules=submodules)

    @classmethod
    def te_module_spec(cls, config: TransformerConfig, default: ModuleSpec) -> ModuleSpec:
        if not layers.is_recurrent_class(default.module):  # Megatron has other variants of it.
            return default
        return dataclasses.replace(default, module=layers.GatedDeltaNet)

    @classmethod
    def unused_arguments(cls, settings: Settings) -> tuple[str, ...]:
        is_used = settings("experimental_attention_variant") or "G" in (settings("hybrid_layer_pattern") or "")
        return () if is_used else ("linear_",)

    def parameters(self) -> int:
        shape = self.shape
        heads = shape["linear_num_value_heads"]
        keys, values = self._channels()
        projections = shape.hidden_size * (2 * keys + 3 * values + 2 * heads)
        convolution = (2 * keys + values) * shape["linear_conv_kernel_dim"]
        return projections + convolution + 2 * heads + shape.norm_parameters(shape["linear_value_head_dim"])

    def flops(self, length: float) -> float:
        return 0.0  # The state's update doesn't grow with the length, and is small beside the projections.

    def tp_constraints(self, tp: int, cp: int) -> list[Divisibility]:
        setting = "tensor_model_parallel_size x context_parallel_size"
        return [Divisibility(setting, tp * cp, "linear_num_key_heads", self.shape["linear_num_key_heads"])]

    def unsupported_reason(self, feature: Feature) -> str | None:
        return None

    def recurrent_shape(self) -> RecurrentShape:
        keys, values = self._channels()
        sizes = ("conv_kernel_dim", "num_value_heads", "key_head_dim", "value_head_dim")
        width, heads, key_channels, value_channels = (self.shape[f"linear_{name}"] for name in sizes)
        return RecurrentShape(2 * keys + values, width, heads, key_channels, value_channels, "fla")

    def check_installed(self) -> None:
        if not is_in_megatron():
            raise MissingHereError(
                "experimental_attention_variant: linear attention needs megatron-core 0.21, and so Python 3.12. "
                "Upgrade."
            )

    def small_arguments(self, tp: int, cp: int) -> dict[str, object]:
        return {
            "linear_num_key_heads": tp * cp,
            "linear_num_value_heads": 2 * tp * cp,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
        }

    def file_rows(self, key: str, rows: int, roles: Container[str]) -> FileRows | None:
        match = _STORED_IN_PARTS.fullmatch(key)
        if match is None:
            return None
        module, part = match.groups()
        keys, values = self._channels()
        starts = {"query": 0, "key": keys, "value": 2 * keys, "z": 2 * keys + values}
        if module == "conv1d":
            return FileRows("linear_conv", starts[part], 2 * keys + values)
        if "linear_qkvz" in roles:  # Qwen3-Next has two tensors, each with one block for each key head.
            blocks = self.shape["linear_num_key_heads"]
            if part in starts:
                return FileRows("linear_qkvz", starts[part] // blocks, 2 * (keys + values), blocks)
            return FileRows("linear_beta_alpha", rows // blocks if part == "alpha" else 0, 2 * rows, blocks)
        if part in ("z", "beta", "alpha"):
            return FileRows(f"linear_{part}", 0, rows)
        return FileRows("linear_qkv", starts[part], 2 * keys + values)

    def _channels(self) -> tuple[int, int]:
        """Count one token's channels over all heads, as (keys, values)."""
        keys = self.shape["linear_num_key_heads"] * self.shape["linear_key_head_dim"]
        values = self.shape["linear_num_value_heads"] * self.shape["linear_value_head_dim"]
        return keys, values


MIXER = GatedDeltaNet
