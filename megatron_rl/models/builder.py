"""Models with their weights: the starting policy, and a teacher."""

from dataclasses import dataclass, replace

from megatron_rl import ranks
from megatron_rl.models import checkpoint, layout, weights
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.build import Provider, build_model
from megatron_rl.models.shards import shards_of
from megatron_rl.models.stored import Stored
from megatron_rl.schedule.model import Model


@dataclass(frozen=True)
class Builder:
    """All of its models share one layout and one padded vocabulary, so that their shards line up."""

    arguments: Arguments
    architecture: Architecture
    padded_vocab_size: int
    provider: Provider | None = None

    def blank(self) -> Model:
        split = layout.split(self.arguments, self.architecture.shape)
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
            weights.load_weights(drawn, weights.random_reader(a.seed, a.init_method_std))
        return model

    def teacher(self, architecture: Architecture, hf_model: str) -> Model:
        """It shares the student's stages, whatever its depth."""
        stages = len(layout.split(self.arguments, self.architecture.shape))
        split = layout.even_split(architecture.shape.num_layers, stages)
        layout.check_release(architecture.shape)
        model = build_model(replace(self.arguments, spec=None), architecture, self.padded_vocab_size, split)
        _read_folder(model, architecture, hf_model, "teacher.hf_model")
        return model.frozen()


def _read_folder(model: Model, architecture: Architecture, folder: str, where: str) -> None:
    family = architecture.twin_for(where).family

    def read() -> None:
        stored = Stored(folder, family, where)
        stored.check()
        weights.load_weights(shards_of(model, architecture), stored.plain)

    ranks.on_every_rank(read)


def check_weights(folder: str, architecture: Architecture, where: str, *, download: bool) -> None:
    """Refuse weight files that can't be loaded. Without `download`, check only what is on this machine."""
    Stored(folder, architecture.twin_for(where).family, where, download=download).check()
