"""Models with their weights: the starting policy, and a teacher."""

from dataclasses import dataclass

from megatron_rl import ranks
from megatron_rl.models import checkpoint, weights
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.build import build_model
from megatron_rl.schedule.model import Model


@dataclass(frozen=True)
class Builder:
    """All of its models share one layout and one padded vocabulary, so that their shards line up."""

    arguments: Arguments
    architecture: Architecture
    padded_vocab_size: int

    def blank(self) -> Model:
        return build_model(self.arguments, self.architecture, self.padded_vocab_size)

    def initial(self) -> Model:
        """From `load`, or else `hf_model`, or else the seed."""
        a = self.arguments
        model = self.blank()
        if a.load is not None:
            directory = checkpoint.find_checkpoint(a.load, "load")
            checkpoint.load_model(directory, model, self.architecture.shape.vocab_size, "load")
        else:
            read = weights.file_reader(a.hf_model) if a.hf_model else weights.random_reader(a.seed, a.init_method_std)
            ranks.on_every_rank(lambda: weights.load_weights(model, self.architecture, read))
        return model

    def teacher(self, architecture: Architecture, hf_model: str) -> Model:
        model = build_model(self.arguments.with_even_stages(), architecture, self.padded_vocab_size)
        read = weights.file_reader(hf_model, "teacher.hf_model")
        ranks.on_every_rank(lambda: weights.load_weights(model, architecture, read))
        return model.frozen()
