"""Models with their weights: the starting policy, and a teacher."""

from dataclasses import dataclass, replace

from megatron_rl.distributed import ranks
from megatron_rl.models import parallelism
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.build import Provider, build_model
from megatron_rl.models.spec import ModelSpec
from megatron_rl.schedule.model import Model
from megatron_rl.weights import checkpoint, load
from megatron_rl.weights.hf_reader import SafetensorsReader
from megatron_rl.weights.shards import shards_of


@dataclass(frozen=True)
class Builder:
    """All of its models share one layout and one padded vocabulary, so that their shards line up."""

    arguments: Arguments
    architecture: ModelSpec
    padded_vocab_size: int
    provider: Provider | None = None

    def blank(self) -> Model:
        split = parallelism.split(self.arguments, self.architecture.shape)
        return build_model(self.arguments, self.architecture, self.padded_vocab_size, split, self.provider)

    def initial(self) -> Model:
        """From `load`, or else `hf_model`, or else the seed."""
        a = self.arguments
        model = self.blank()
        if a.load is not None:
            directory = checkpoint.find_checkpoint(a.load, "load")
            checkpoint.load_model(directory, model, self.architecture.shape.vocab_size, "load")
        elif a.hf_model is not None:
            _read_folder(model, self.architecture, a.hf_model, "hf_model")
        else:
            drawn = [shard for shard in shards_of(model, self.architecture) if shard.weight.isnan().any()]
            load.load_weights(drawn, load.RandomReader(a.seed, a.init_method_std))
        return model

    def teacher(self, architecture: ModelSpec, hf_model: str) -> Model:
        """It shares the student's stages, whatever its depth."""
        stages = len(parallelism.split(self.arguments, self.architecture.shape))
        split = parallelism.even_split(architecture.shape.num_layers, stages)
        parallelism.check_release(architecture.shape)
        model = build_model(replace(self.arguments, spec=None), architecture, self.padded_vocab_size, split)
        _read_folder(model, architecture, hf_model, "teacher.hf_model")
        return model.frozen()


def _read_folder(model: Model, architecture: ModelSpec, folder: str, where: str) -> None:
    family = architecture.require_hf_config(where).family

    def read() -> None:
        stored = SafetensorsReader(folder, family, where)
        stored.check()
        load.load_weights(shards_of(model, architecture), stored)

    with ranks.all_ranks_raise():
        read()


def check_weights(folder: str, architecture: ModelSpec, where: str, *, download: bool) -> None:
    """Refuse weight files that can't be loaded. Without `download`, check only what is on this machine."""
    SafetensorsReader(folder, architecture.require_hf_config(where).family, where, download=download).check()
