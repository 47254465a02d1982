"""Adapters in a checkpoint and in a PEFT folder."""

from dataclasses import dataclass
from pathlib import Path

from megatron_rl import ranks
from megatron_rl.errors import require
from megatron_rl.files import require_unused, staged
from megatron_rl.models import checkpoint
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.checkpoint import Entries, Manifest, Stateful
from megatron_rl.models.hugging_face import write_tensors
from megatron_rl.models.lora.plan import WEIGHTS, LoraPlan
from megatron_rl.models.shards import Shard
from megatron_rl.models.whole import WholeTensors
from megatron_rl.schedule.model import Model


@dataclass
class AdapterWeights(Stateful):
    """It stands in place of the policy's weights. The base stays where the run found it."""

    model: Model
    plan: LoraPlan
    arguments: Arguments

    def entries(self) -> Entries:
        trained = {parameter: parameter.detach() for parameter in self.model.parameters() if parameter.requires_grad}
        return checkpoint.sharded(self.model, "", trained)

    def manifest(self) -> Manifest:
        a = self.arguments
        load = a.load and str(Path(a.load).expanduser().resolve())
        base = {"load": load, "seed": a.seed, "init_method_std": a.init_method_std}
        return {"lora": self.plan.summary(), "base": base}

    def check(self, directory: Path, manifest: Manifest) -> None:
        require(
            manifest.get("lora") == self.plan.summary(),
            f"lora: {directory} was trained with other adapters, or none. Set lora as it was there.",
        )

    def load(self, directory: Path, manifest: Manifest) -> None:
        checkpoint.load(directory, self.entries(), "load_state")


def write_adapter(directory: Path, shards: list[Shard], plan: LoraPlan, base_model: str | None) -> None:
    """Collective."""
    ranks.on_first_rank(lambda: require_unused(directory))
    whole = WholeTensors([shard for shard in shards if shard.weight.requires_grad])
    buckets = whole.dealt(dict.fromkeys(whole.specs, 0))
    tensors = {name: tensor.cpu() for bucket in buckets for name, tensor in bucket.items()}

    def write() -> None:
        with staged(directory, folder=True) as staging:
            write_tensors(staging / WEIGHTS, tensors)
            plan.write_config(staging, base_model)

    ranks.on_first_rank(write)
