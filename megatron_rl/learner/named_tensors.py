"""Read a trained model's gradients, and set its weights, as whole tensors by name. Both suit small models only."""

from collections.abc import Mapping

from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.learner.optimizer import Optimizer
from megatron_rl.models.spec import ModelSpec
from megatron_rl.weights.export import file_layout
from megatron_rl.weights.gather import WeightGatherer
from megatron_rl.weights.load import MappingReader, load_weights
from megatron_rl.weights.shards import shards_of


def gradients_of(optimizer: Optimizer, spec: ModelSpec) -> dict[str, Tensor]:
    """Gather the optimizer's gradients onto every rank's host, without the loss scale. Every rank must call this."""
    optimizer.gather_gradients()
    scale = optimizer.megatron.get_loss_scale()
    shards = list(shards_of(optimizer.model, spec))
    if spec.family is None:
        gatherer = WeightGatherer(shards, of_gradients=True)
    else:
        layout, views = file_layout(spec), spec.family.views
        gatherer = WeightGatherer(shards, layout=layout, views=views, of_gradients=True)
    return {name: (tensor / scale).cpu() for name, tensor in gatherer.all_gather()}


def set_weights(optimizer: Optimizer, spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
    """Set all weights and master weights from tensors named as in `gradients_of`. Every rank must call this."""
    shards = list(shards_of(optimizer.model, spec))
    plain = spec.family.plain(weights) if spec.family else weights
    for name, (shape, _) in WeightGatherer(shards).specs.items():
        require(name in plain and plain[name].shape == shape, f"set_weights: there is no {name} of shape {shape}.")
    load_weights(shards, MappingReader(plain))
    optimizer.megatron.reload_model_params()
