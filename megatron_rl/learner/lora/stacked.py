"""PEFT's form for adapters on stacked experts, to and from ours, in which each expert has an A and a B of its own.

PEFT adapts a layer's two stacked parameters, `gate_up_proj` and `down_proj`, and has one A and one B for each. A is
[experts * rank, in], and B is [out, rank * experts]. If both are adapted, the first one's name ends in `base_layer`.
Experts without a gate have `up_proj` in place of `gate_up_proj`.

E counts experts, R the rank, I a matrix's inputs and O its outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

PREFIX = "base_model.model."


@dataclass(frozen=True)
class ExpertStack:
    """One layer's routed experts, which transformers holds in the module `name`."""

    name: str
    experts: int
    width: int
    hidden_size: int
    is_interleaved: bool = False  # whether the rows of gate and up alternate, as in gpt-oss
    is_gated: bool = True

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The shape [out, in] of an expert's part of each stacked parameter."""
        first, rows = ("gate_up_proj", 2 * self.width) if self.is_gated else ("up_proj", self.width)
        return {first: (rows, self.hidden_size), "down_proj": (self.hidden_size, self.width)}


def factor_names(module: str) -> tuple[str, str]:
    """Name a module's A and B as PEFT's files do."""
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


def stack(tensors: dict[str, Tensor], stacks: Sequence[ExpertStack], rank: int) -> dict[str, Tensor]:
    """Stack the experts' adapters, and pad every adapter with zeros to this rank, which keeps the product of A and B.

    Adapters on an expert's gate and up become one of twice their rank. Whatever else in a stack has no adapter gets
    zeros, since vLLM needs both parameters.
    """
    tensors = dict(tensors)
    stacked: dict[str, Tensor] = {}
    like = next(iter(tensors.values()))
    for layer in stacks:
        for parameter, (rows, columns) in layer.shapes.items():
            first_ERI = like.new_zeros(layer.experts, rank, columns)
            second_EOR = like.new_zeros(layer.experts, rows, rank)
            places = {parameter: (slice(None), slice(None))}  # the outputs and the ranks that each module fills
            if parameter == "gate_up_proj":
                places["gate_proj"] = slice(layer.width), slice(rank // 2)
                places["up_proj"] = slice(layer.width, None), slice(rank // 2, None)
            for expert in range(layer.experts):
                for module, (outputs, own) in places.items():
                    first, second = factor_names(f"{layer.name}.{expert}.{module}")
                    if first in tensors:
                        used = len(tensors[first])
                        first_ERI[expert, own][:used] = tensors.pop(first)
                        second_EOR[expert, outputs, own][:, :used] = tensors.pop(second)
            if parameter == "gate_up_proj" and layer.is_interleaved:
                second_EOR = second_EOR.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
            first, second = factor_names(layer.name if parameter == "down_proj" else f"{layer.name}.base_layer")
            stacked |= {first: first_ERI.flatten(0, 1), second: second_EOR.permute(1, 2, 0).flatten(1).contiguous()}
    for name, tensor in tensors.items():
        padding = (0, 0, 0, rank - len(tensor)) if ".lora_A." in name else (0, rank - tensor.shape[1])
        stacked[name] = F.pad(tensor, padding)
    return stacked


def unstack(tensors: dict[str, Tensor], stacks: Sequence[ExpertStack]) -> dict[str, Tensor]:
    """Give each expert its own A and B. A pair that fits neither of its layer's parameters stays as it is."""
    tensors = dict(tensors)
    for layer in stacks:
        parameters = list(layer.shapes.items())
        # The two may have one shape, so each module tries first the parameter that it has if both are adapted.
        for module, candidates in ((f"{layer.name}.base_layer", parameters), (layer.name, parameters[::-1])):
            names = factor_names(module)
            first, second = (tensors.get(name, torch.empty(0)) for name in names)
            rank = first.shape[0] // layer.experts if first.ndim else 0
            for parameter, (rows, columns) in candidates:
                if (first.shape, second.shape) != ((layer.experts * rank, columns), (rows, layer.experts * rank)):
                    continue
                first_ERI = tensors.pop(names[0]).unflatten(0, (layer.experts, rank))
                second_EOR = tensors.pop(names[1]).unflatten(1, (rank, layer.experts)).permute(2, 0, 1)
                if parameter == "gate_up_proj" and layer.is_interleaved:
                    second_EOR = second_EOR.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
                for expert, factors in enumerate(zip(first_ERI, second_EOR, strict=True)):
                    tensors.update(zip(factor_names(f"{layer.name}.{expert}.{parameter}"), factors, strict=True))
                break
    return tensors
