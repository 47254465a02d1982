"""Find the linear layers that can take an adapter, under their names in transformers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_rl.learner.lora.stacked import ExpertStack
from megatron_rl.models.families.family import Family
from megatron_rl.models.spec import ModelSpec
from megatron_rl.weights.export import blank_model

# The roles of the matrices that take no adapter.
_NOT_ADAPTED = ("embedding", "per_layer_embedding", "positions", "router", "shared_expert_gate")
# These take one only if a target names them. PEFT refuses to load an adapter on Mamba's output projection.
_ON_REQUEST = ("output", "mamba_out")
_MLP = ("gate", "up", "down", "latent_in", "latent_out")


@dataclass(frozen=True)
class Linear:
    """What one adapter covers: a plain matrix, or several of one size whose rows follow each other."""

    shape: tuple[int, ...]  # [out, in]
    parts: tuple[str, ...]  # the names of the plain matrices
    is_default: bool


def find_linears(spec: ModelSpec) -> tuple[dict[str, Linear], list[ExpertStack]]:
    """Return the model's linear layers by name, and the layers whose experts' adapters are stacked in PEFT's files."""
    family = spec.require_family("lora")
    stacks_adapters = family.stacks_expert_adapters(has_vision_model=spec.has_vision_model)
    linears, stacks = {}, []
    for name, tensor in blank_model(spec, torch.float32, torch.device("meta")).state_dict().items():
        plain = family.views(name, tensor)
        matrices = {part: view for part, view in plain.items() if part.endswith(".weight") and view.ndim == 2}
        if not matrices or any(_has_role(family, part, _NOT_ADAPTED) for part in matrices):
            continue
        if tensor.ndim == 2:  # GPT-2 holds q, k and v in one module.
            is_default = not _has_role(family, name, _ON_REQUEST)
            linears[name.removesuffix(".weight")] = _linear(matrices, is_default=is_default)
            continue
        is_gate_up = stacks_adapters and name.endswith(".gate_up_proj")
        # By default an adapter covers a matrix as the family's files hold it.
        prefers_fused = is_gate_up and not family.stores_plain_tensors
        for part, view in matrices.items():
            linears[part.removesuffix(".weight")] = _linear({part: view}, is_default=not prefers_fused)
        if is_gate_up:
            owner, pairs = name.removesuffix(".gate_up_proj"), list(matrices.items())
            for expert in range(len(tensor)):
                pair = dict(pairs[2 * expert : 2 * expert + 2])
                linears[f"{owner}.{expert}.gate_up_proj"] = _linear(pair, is_default=prefers_fused)
            first_up = pairs[1][1]
            width, hidden_size = first_up.shape
            stacks.append(ExpertStack(owner, len(tensor), width, hidden_size, first_up.storage_offset() == 1))
        elif stacks_adapters and name.endswith(".up_proj"):
            experts, width, hidden_size = tensor.shape
            stacks.append(ExpertStack(name.removesuffix(".up_proj"), experts, width, hidden_size, is_gated=False))
    return linears, stacks


def choose_linears(spec: ModelSpec, *, attention: bool, mlp: bool, output: bool) -> list[str]:
    """Name the linear layers of these kinds. Experts count as the MLP, and recurrent layers as attention."""
    family = spec.require_family("lora")
    chosen = []
    for name, linear in find_linears(spec)[0].items():
        weight = linear.parts[0]
        # GPT-2 has a c_proj in its attention too.
        is_mlp = ".experts." in name or (_has_role(family, weight, _MLP) and not _has_role(family, weight, ("o",)))
        if _has_role(family, weight, ("output",)):
            chosen += [name] if output else []
        elif linear.is_default and (mlp if is_mlp else attention):
            chosen.append(name)
    return chosen


def _linear(matrices: dict[str, Tensor], *, is_default: bool) -> Linear:
    rows, columns = next(iter(matrices.values())).shape
    return Linear((len(matrices) * rows, columns), tuple(matrices), is_default)


def _has_role(family: Family, weight: str, roles: tuple[str, ...]) -> bool:
    endings = tuple(f".{family.names[role].removesuffix('.weight')}.weight" for role in roles if role in family.names)
    return f".{weight}".endswith(endings)
