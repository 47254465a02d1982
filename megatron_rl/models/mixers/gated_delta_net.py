"""Gated DeltaNet, the linear attention of Qwen3.5."""

import dataclasses
import importlib
import importlib.util
import os
import re
from collections.abc import Mapping
from typing import ClassVar

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import ModuleSpec, TransformerConfig

from megatron_rl.base.errors import MissingHereError
from megatron_rl.models.mixers.mixer import Divisibility, Feature, FileRows, Mixer, PatternRule, Settings

_STORED_IN_PARTS = re.compile(r"self_attention\.(in_proj|conv1d)\.weight\.(\w+)")


def is_in_megatron() -> bool:
    """Say whether the installed megatron-core has a Gated DeltaNet that we can use."""
    return any(field.name == "gdn_kernel_backend" for field in dataclasses.fields(TransformerConfig))


def has_fused_kernels() -> bool:
    """Say whether flash-linear-attention can run here."""
    return importlib.util.find_spec("fla") is not None and torch.cuda.is_available()


def _all_but_every_nth(layer: int, period: int) -> bool:
    return (layer + 1) % period > 0


class GatedDeltaNet(Mixer):
    """A recurrent mixer, whose state has a fixed size and is updated by a gated delta rule."""

    name = "Gated DeltaNet"
    precedence = 2
    patterns: ClassVar[Mapping[str, PatternRule]] = {"linear_attention_freq": _all_but_every_nth}
    variants = ("gated_delta_net", "gdn")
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

        submodules = gated_delta_net.GatedDeltaNetSubmodules(
            in_proj=tensor_parallel.ColumnParallelLinear, out_norm=norm, out_proj=tensor_parallel.RowParallelLinear
        )
        return ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=submodules)

    @classmethod
    def unused_arguments(cls, settings: Settings) -> tuple[str, ...]:
        return () if settings("experimental_attention_variant") else ("linear_",)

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
        if feature == "packing":
            return None if has_fused_kernels() else "linear attention without flash-linear-attention"
        return "linear attention"

    def check_installed(self) -> None:
        if not is_in_megatron():
            raise MissingHereError(
                "experimental_attention_variant: linear attention needs megatron-core 0.21, and so Python 3.12. "
                "Upgrade."
            )

    def config_options(self) -> dict[str, object]:
        """Choose Megatron's torch kernels where flash-linear-attention can't run, and let Megatron accept that."""
        if not is_in_megatron() or has_fused_kernels():
            return {}
        # Megatron asks for flash-linear-attention whichever kernels it uses.
        vars(importlib.import_module("megatron.core.ssm.gated_delta_net.common"))["HAVE_FLA"] = True
        os.environ.setdefault("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")  # Transformer Engine's deterministic mode
        return {"gdn_kernel_backend": "torch", "deterministic_mode": True}

    def small_arguments(self, tp: int, cp: int) -> dict[str, object]:
        return {
            "linear_num_key_heads": tp * cp,
            "linear_num_value_heads": 2 * tp * cp,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
        }

    def file_rows(self, key: str, rows: int) -> FileRows | None:
        match = _STORED_IN_PARTS.fullmatch(key)
        if match is None:
            return None
        module, part = match.groups()
        keys, values = self._channels()
        starts = {"query": 0, "key": keys, "value": 2 * keys}
        if part not in starts:  # z, beta and alpha each have a tensor of their own.
            return FileRows(f"linear_{part}", 0, rows)
        role = "linear_conv" if module == "conv1d" else "linear_qkv"
        return FileRows(role, starts[part], 2 * keys + values)

    def _channels(self) -> tuple[int, int]:
        """Count one token's channels over all heads, as (keys, values)."""
        keys = self.shape["linear_num_key_heads"] * self.shape["linear_key_head_dim"]
        values = self.shape["linear_num_value_heads"] * self.shape["linear_value_head_dim"]
        return keys, values


MIXER = GatedDeltaNet
