"""Choose the modules that get an adapter, and name them as PEFT's files do."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from megatron_rl.base.errors import require, suggest
from megatron_rl.base.options import at_least, at_most
from megatron_rl.learner.lora.peft_folder import (
    CONFIG,
    NESTED_TEXT_MODEL,
    PREFIX,
    TEXT_MODEL,
    load_tensors,
    read_folder,
)
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.spec import ModelSpec
from megatron_rl.weights.export import blank_model
from megatron_rl.weights.load import MappingReader, WeightReader, generator_for

# The roles of the matrices that take no adapter.
_NOT_ADAPTED = ("embedding", "positions", "router", "shared_expert_gate")


@dataclass(frozen=True, kw_only=True)
class LoraOptions:
    """The keys under `rl.lora`."""

    rank: int = 16
    """The inner size of each adapter, up to 4096."""
    alpha: float | None = None
    """An adapter's output is scaled by alpha / rank. By default it is twice the rank."""
    targets: list[str] = field(default_factory=list)
    """The ends of module names, as in PEFT, or `experts`. By default, all linear layers but the output layer."""
    adapter: str | None = None
    """A PEFT folder or hub name to start from. It gives the rank, alpha and targets, and it is the reference."""

    def __post_init__(self) -> None:
        at_least(self, 0, "rank", "alpha", strictly=True)
        at_most(self, 4096, "rank")
        is_described = self.targets or self.alpha or self.rank != LoraOptions.rank
        require(not (self.adapter and is_described), "adapter: it gives the rank, alpha and targets. Remove those.")


@dataclass(frozen=True)
class LoraPlan:
    """The rank, scale and modules of one set of adapters."""

    modules: dict[str, tuple[int, ...]]  # the shape [out, in] of each adapted module, by its name in transformers
    targets: list[str]  # as PEFT's config names them
    rank: int
    scale: float
    file: Path | None = None  # of the adapter to start from
    has_vision_model: bool = False  # whether the class that the base's folder names has one

    @property
    def parameters(self) -> int:
        """The number of trained parameters, over all ranks."""
        return self.rank * sum(map(sum, self.modules.values()))

    def summary(self) -> dict[str, object]:
        """Return the settings that a checkpoint records, and that a resumed run must match."""
        return {"rank": self.rank, "scale": self.scale, "targets": self.targets}

    def reader(self, seed: int) -> WeightReader:
        """Return the source of the adapters' first values: the PEFT folder if there is one, or else the seed."""
        if self.file is None:
            return _FreshAdapters(seed)
        return MappingReader(load_tensors(self.file))

    def exported_name(self, name: str) -> str:
        """Rename a module, or an adapter's tensor, for the class that the base's folder names."""
        for prefix in (PREFIX, ""):
            if self.has_vision_model and name.startswith(prefix + TEXT_MODEL):
                return prefix + NESTED_TEXT_MODEL + name.removeprefix(prefix + TEXT_MODEL)
        return name

    def write_config(self, directory: Path, base_model: str | None) -> None:
        """Write PEFT's adapter_config.json into a folder."""
        config: dict[str, object] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
        }
        alpha = self.scale * self.rank
        config |= {"r": self.rank, "lora_alpha": int(alpha) if alpha.is_integer() else alpha}
        # With whole names, PEFT refuses the text model's class, where it would otherwise load none of the tensors.
        targets = [self.exported_name(name) for name in self.modules] if self.has_vision_model else self.targets
        (directory / CONFIG).write_text(json.dumps(config | {"target_modules": targets}, indent=2) + "\n")


@dataclass(frozen=True)
class _FreshAdapters:
    """Draws adapters as PEFT starts them, from the seed and the tensor's name alone: A is uniform, and B is 0."""

    seed: int

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if ".lora_B." in name:
            return torch.zeros(shape)
        return (2 * torch.rand(shape, generator=generator_for(self.seed, name)) - 1) / math.sqrt(shape[1])


def plan_lora(options: LoraOptions | None, a: Arguments, spec: ModelSpec) -> tuple[LoraPlan | None, ModelSpec]:
    """Plan the adapters that the options ask for, and return the spec of the model to build under them.

    If a tied output layer is adapted, that spec is untied, since the layer then differs from the embedding.
    """
    if options is None:
        return None, spec
    family = spec.require_family("lora")
    require(
        spec.shape.num_query_groups % a.tensor_model_parallel_size == 0,
        "lora: every TP rank needs a query group of its own. Lower tensor_model_parallel_size.",
    )
    head = family.names["output"]
    linears = _linear_modules(spec)
    if options.adapter:
        size = (spec.shape.vocab_size, spec.shape.hidden_size)
        folder = read_folder(options.adapter, linears, {family.names["embedding"]: size, head: size})
        file, rank, scale, chosen = folder.file, folder.rank, folder.scale, folder.modules
    else:
        file, rank, scale = None, options.rank, (options.alpha or 2 * options.rank) / options.rank
        chosen = _matching(options.targets, linears) if options.targets else linears.keys() - {head}
    require(chosen, f"lora: {spec.kind} has no linear layer that an adapter fits. Train all of its weights.")
    ends = sorted({name.rpartition(".")[2] for name in chosen})
    targets = ends if _matching(ends, linears) == chosen else sorted(chosen)
    if head in chosen and not spec.shape.untie_embeddings_and_output_weights:
        spec = spec.with_untied_head()
    modules = {name: linears[name] for name in sorted(chosen)}
    return LoraPlan(modules, targets, rank, scale, file, spec.has_vision_model), spec


def _linear_modules(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Find the shape [out, in] of each linear layer that can take an adapter, by its name in transformers."""
    family = spec.require_family("lora")
    held = blank_model(spec, torch.float32, torch.device("meta")).state_dict()
    tensors = family.plain(held)
    if not family.stores_plain_tensors:  # PEFT has no name for a part of a tensor that the files hold fused.
        tensors = {name: tensor for name, tensor in held.items() if name in tensors}
    excluded = tuple(f".{family.names[role].removesuffix('.weight')}" for role in _NOT_ADAPTED if role in family.names)
    linears = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if kind == "weight" and tensor.ndim == 2 and not f".{module}".endswith(excluded):
            linears[module] = tuple(tensor.shape)
    return linears


def _matching(targets: list[str], linears: Mapping[str, object]) -> set[str]:
    """Select the linear layers whose names end in one of the targets. Refuse a target that matches none."""
    chosen: set[str] = set()
    for target in targets:
        found = {
            name
            for name in linears
            if f".{name}".endswith(f".{target}") or (target == "experts" and ".experts." in name)
        }
        known = {name.rpartition(".")[2] for name in linears}
        require(found, f"lora.targets: the model has no linear layer '{target}'. {suggest(target, known)}")
        chosen |= found
    return chosen
