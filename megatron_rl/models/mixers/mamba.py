"""Mamba-2, the state space layer of Nemotron-H."""

import dataclasses
import itertools
import re
from collections.abc import Container, Mapping
from typing import ClassVar

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import ModuleSpec, TransformerConfig

from megatron_rl.attention.recurrent.layers import MAMBA_CONV_WIDTH, MambaMixer, mamba_heads
from megatron_rl.models.mixers.mixer import Divisibility, Feature, FileRows, Mixer, RecurrentShape, Settings

_STORED_IN_PARTS = re.compile(r"mixer\.(in_proj|conv1d)\.(?:weight|bias)\.(\w+)")


class Mamba(Mixer):
    """A recurrent mixer, whose state has a fixed size and decays at a rate that each token chooses."""

    name = "Mamba-2"
    symbol = "M"
    precedence = 3
    module_roles: ClassVar[Mapping[str, str]] = {
        "norm": "attention_norm",
        "mixer.in_proj.layer_norm": "attention_norm",
        "mixer.norm": "mamba_norm",
        "mixer.out_proj": "mamba_out",
    }
    tensor_roles: ClassVar[Mapping[str, str]] = {
        "mixer.A_log": "mamba_decay",
        "mixer.dt_bias": "mamba_step_bias",
        "mixer.D": "mamba_skip",
    }
    fused_norms = (("norm.", "mixer.in_proj.layer_norm_"),)
    float32_parameters = (".A_log", ".mixer.D")  # as Megatron builds them

    @classmethod
    def is_chosen(cls, settings: Settings, layer: int) -> bool:
        return False  # Only `hybrid_layer_pattern` asks for it.

    @classmethod
    def module_spec(cls, config: TransformerConfig, default: ModuleSpec, norm: type[torch.nn.Module]) -> ModuleSpec:
        from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules

        submodules = MambaMixerSubmodules(tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear)
        return ModuleSpec(MambaMixer, submodules=submodules)

    @classmethod
    def te_module_spec(cls, config: TransformerConfig, default: ModuleSpec) -> ModuleSpec:
        return dataclasses.replace(default, module=MambaMixer)

    @classmethod
    def unused_arguments(cls, settings: Settings) -> tuple[str, ...]:
        return () if "M" in (settings("hybrid_layer_pattern") or "") else ("mamba_",)

    @property
    def heads(self) -> int:
        return mamba_heads(self.shape["mamba_num_heads"], self.shape.hidden_size, self.shape["mamba_head_dim"])

    def parameters(self) -> int:
        rows = self._projection_rows()
        projections = self.shape.hidden_size * (sum(rows.values()) + rows["x"])
        convolution = sum(self._convolution_rows().values()) * (MAMBA_CONV_WIDTH + 1)
        return projections + convolution + 3 * self.heads + rows["x"]  # with A_log, D, dt_bias and the norm

    def flops(self, length: float) -> float:
        return 0.0  # The state's update doesn't grow with the length, and is small beside the projections.

    def tp_constraints(self, tp: int, cp: int) -> list[Divisibility]:
        groups = self.shape["mamba_num_groups"]
        return [
            Divisibility("tensor_model_parallel_size", tp, "mamba_num_groups", groups),
            Divisibility("tensor_model_parallel_size x context_parallel_size", tp * cp, "mamba_num_heads", self.heads),
            Divisibility("mamba_num_groups", groups, "mamba_num_heads", self.heads),
        ]

    def unsupported_reason(self, feature: Feature) -> str | None:
        return None

    def recurrent_shape(self) -> RecurrentShape:
        channels, shape = sum(self._convolution_rows().values()), self.shape
        key_channels, value_channels = shape["mamba_state_dim"], shape["mamba_head_dim"]
        return RecurrentShape(channels, MAMBA_CONV_WIDTH, self.heads, key_channels, value_channels, "mamba_ssm")

    def small_arguments(self, tp: int, cp: int) -> dict[str, object]:
        return {"mamba_num_heads": 2 * tp * cp, "mamba_num_groups": tp, "mamba_head_dim": 16, "mamba_state_dim": 16}

    def file_rows(self, key: str, rows: int, roles: Container[str]) -> FileRows | None:
        match = _STORED_IN_PARTS.fullmatch(key)
        if match is None:
            return None
        module, part = match.groups()
        role, parts = "mamba_in", self._projection_rows()
        if module == "conv1d":
            role, parts = "mamba_conv", self._convolution_rows()
        starts = dict(zip(parts, itertools.accumulate(parts.values(), initial=0), strict=False))
        return FileRows(role, starts[part], sum(parts.values()))

    def _convolution_rows(self) -> dict[str, int]:
        keys = self.shape["mamba_num_groups"] * self.shape["mamba_state_dim"]
        return {"x": self.heads * self.shape["mamba_head_dim"], "B": keys, "C": keys}

    def _projection_rows(self) -> dict[str, int]:
        rows = self._convolution_rows()
        return {"z": rows["x"], **rows, "dt": self.heads}


MIXER = Mamba
