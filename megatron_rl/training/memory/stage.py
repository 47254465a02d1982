"""The part of a model that one rank of a pipeline stage holds."""

import itertools

from megatron_rl.models import parallelism
from megatron_rl.models.extensions.arguments import embedding_parameters
from megatron_rl.models.spec import ModelSpec
from megatron_rl.training.memory.workload import Workload

Parts = dict[str, float]  # bytes, by what takes them


def total(parts: Parts) -> float:
    return sum(parts.values())


class Stage:
    """One rank of a pipeline stage, with the sizes that every part of the estimate needs."""

    def __init__(self, work: Workload, number: int) -> None:
        config = work.config
        self.work = work
        self.config = config
        self.number = number
        self.itemsize = config.dtype.itemsize
        self.tp = config.tensor_model_parallel_size
        self.pp = config.pipeline_model_parallel_size
        self.expert_ranks = config.expert_model_parallel_size * (config.expert_tensor_parallel_size or self.tp)
        self.is_first = number == 0
        self.is_last = number == self.pp - 1
        split = parallelism.split(config, work.shape)
        self.chunks = len(split) // self.pp  # more than one with virtual stages
        self.layers = self._own_layers(split)  # the numbers of the policy's layers on this rank
        self.vocab = parallelism.padded_vocab_size(config, work.shape.vocab_size) / self.tp  # this rank's rows
        self.dense_parameters, self.expert_parameters = self._parameters(work.spec, self.layers)
        self.parameters = self.dense_parameters + self.expert_parameters

    def teacher_parameters(self, spec: ModelSpec) -> float:
        """Count a teacher's parameters on this rank. Its layers are split evenly over the policy's stages."""
        layers = self._own_layers(parallelism.even_split(len(spec.layers), self.chunks * self.pp))
        return sum(self._parameters(spec, layers))

    def _own_layers(self, split: list[int]) -> list[int]:
        """Return the numbers of this rank's layers, given how many layers each chunk of the whole pipeline has."""
        spans = list(itertools.pairwise(itertools.accumulate(split, initial=0)))
        return [layer for start, stop in spans[self.number :: self.pp] for layer in range(start, stop)]

    def _parameters(self, spec: ModelSpec, layers: list[int]) -> tuple[float, float]:
        """Count a model's parameters on this rank, as (all but the routed experts, the routed experts)."""
        shape = spec.shape
        counts = [spec.layers[layer].parameters() for layer in layers]
        dense = sum(count.dense for count in counts) / self.tp
        experts = sum(count.experts for count in counts) / self.expert_ranks
        if self.tp > 1 or shape.most_positions:
            # TP leaves the norms, the routers and learned positions whole.
            rows = 2 * len(layers) + 1 + (shape.num_experts or 0) * len(layers)
            if self.is_first:
                rows += shape.most_positions or 0
            dense += rows * shape.hidden_size
        if self.is_first:
            table, rest = embedding_parameters(shape)
            dense += table / self.tp + rest
        tables = self.is_first + self.is_last  # the embedding and the output layer
        if not shape.untie_embeddings_and_output_weights:
            tables = min(1, tables)
        return dense + tables * self.vocab * shape.hidden_size, experts
