"""Store adapters in a checkpoint or in a PEFT folder."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from megatron_rl.base.errors import brief, require, warn
from megatron_rl.base.files import require_unused, staged
from megatron_rl.distributed import ranks
from megatron_rl.learner.lora.adapters import adapters_of, set_reference
from megatron_rl.learner.lora.plan import LoraPlan
from megatron_rl.models.arguments import Arguments
from megatron_rl.schedule.model import Model
from megatron_rl.weights import checkpoint
from megatron_rl.weights.checkpoint import Entries, Manifest, Stateful
from megatron_rl.weights.gather import WeightGatherer
from megatron_rl.weights.shards import Shard


@dataclass
class AdapterWeights(Stateful):
    """The adapters, which a checkpoint holds in place of the policy's weights. It only records where the base is."""

    model: Model
    plan: LoraPlan
    arguments: Arguments

    def __post_init__(self) -> None:
        # The run that `load` names may train on, so note now which of its checkpoints is the base.
        load = self.arguments.load
        self._base_checkpoint = checkpoint.find_checkpoint(load, "load").resolve() if load else None

    def entries(self) -> Entries:
        trained = {parameter: parameter.detach() for parameter in self.model.parameters() if parameter.requires_grad}
        return checkpoint.sharded(self.model, "", trained)

    def manifest(self) -> Manifest:
        a = self.arguments
        load = self._base_checkpoint and str(self._base_checkpoint)
        base = {"load": load, "seed": a.seed, "init_method_std": a.init_method_std}
        return {"lora": self.plan.summary(), "base": base}

    def check(self, directory: Path, manifest: Manifest) -> None:
        require("lora" in manifest, f"lora: {directory} was trained without adapters. Leave lora out.")
        require(
            manifest["lora"] == self.plan.summary(),
            f"lora: {directory} was trained with other adapters: {brief(manifest['lora'], 400)}. Set lora to match.",
        )
        # Folders may move, so only the kind of base and its iteration are compared.
        a, base = self.arguments, manifest["base"]
        was_random = not (base["load"] or manifest["hf_model"])
        require(
            bool(base["load"]) == bool(a.load) and was_random == (not a.load and not a.hf_model),
            f"lora: {directory} was trained on another base, with load {base['load']} and hf_model "
            f"{manifest['hf_model']}. Name the same weights.",
        )
        if self._base_checkpoint and Path(base["load"]).name.startswith("iter_"):
            require(
                Path(base["load"]).name == self._base_checkpoint.name,
                f"load: {directory} was trained on {base['load']}, not on {self._base_checkpoint}. Name that one.",
            )
        require(
            not was_random or (base["seed"], base["init_method_std"]) == (a.seed, a.init_method_std),
            f"lora: {directory} was trained on a random base, from seed {base['seed']} and init_method_std "
            f"{base['init_method_std']}. Set the same.",
        )

    def load(self, directory: Path, manifest: Manifest) -> None:
        checkpoint.load(directory, self.entries(), "load_state")


@dataclass
class ReferenceAdapters(Stateful):
    """The adapters that training began from, if they came from a folder. On a resume, the checkpoint's are used."""

    model: Model
    is_adapted: bool

    def entries(self) -> Entries:
        frozen: dict[Tensor, Tensor] = {}
        for adapter in adapters_of(self.model):
            if adapter.reference is not None:
                frozen[adapter.lora_A], frozen[adapter.lora_B] = adapter.reference
        return checkpoint.sharded(self.model, "reference.", frozen)

    def manifest(self) -> Manifest:
        return {"reference_adapter": self.is_adapted}

    def load(self, directory: Path, manifest: Manifest) -> None:
        self.is_adapted = manifest["reference_adapter"]
        set_reference(self.model, is_adapted=self.is_adapted)
        if self.is_adapted:
            checkpoint.load(directory, self.entries(), "load_state")


def write_adapter(directory: Path, shards: list[Shard], plan: LoraPlan, hf_model: str | None, load: str | None) -> None:
    """Write a PEFT folder, which names `hf_model` as its base unless `load` replaced that. Every rank must call it."""
    ranks.on_first_rank(lambda: require_unused(directory))
    whole = WeightGatherer([shard for shard in shards if shard.weight.requires_grad])
    buckets = whole.gather_buckets(dict.fromkeys(whole.specs, 0))
    tensors = {name: tensor.cpu() for bucket in buckets for name, tensor in bucket.items()}

    def write() -> None:
        with staged(directory, folder=True) as staging:
            plan.write(staging, tensors, None if load else hf_model)
        if load:
            warn(
                f"{directory} names no base model, since it was trained on the weights in load, {load}. Export those "
                "too, with `megatron-rl export` or with Engine(hf_model, load=...).export(folder), and load the "
                "adapter on that folder."
            )

    ranks.on_first_rank(write)
