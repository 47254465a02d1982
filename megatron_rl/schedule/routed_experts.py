"""Carries the experts that a sampler chose from a sample's `routed_experts` to the positions of a micro-batch.

Axis suffixes: L all layers of the model, dense ones too; K the experts of one token. With -1, the router chooses.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_rl.base.errors import InputError, require
from megatron_rl.distributed.ranks import to_device
from megatron_rl.objectives.metrics import Metric, Tally
from megatron_rl.schedule.batching.packing import MicroBatch
from megatron_rl.types.samples import ROUTES, Sample

_CHANGED, _REPLAYED = "router/changed", "router/replayed"


def with_checked_routes(sample: Sample, config: TransformerConfig) -> Sample:
    """Validate a sample's `routed_experts`, and return the sample with them as a sorted tensor [T, L, K].

    Entry i is for the input token i. The last token is no input, so it needs no entry.
    """
    if ROUTES not in sample:
        return sample
    wanted = (sample.length - 1, config.num_layers, config.moe_router_topk)
    remedy = f"Give whole numbers of shape {wanted}: the tokens but the last, all layers, and each token's experts."
    try:
        routes_TLK = torch.as_tensor(sample[ROUTES]).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{sample.where}: {ROUTES} is no array. {remedy}") from None
    if routes_TLK.ndim == 2 and routes_TLK.shape[1] % config.moe_router_topk == 0:  # as SGLang sends them
        routes_TLK = routes_TLK.unflatten(1, (-1, config.moe_router_topk))
    is_in_pairs = config.is_hybrid_model and all(layer % 2 for layer in _moe_layers(config))
    if is_in_pairs and routes_TLK.ndim == 3 and 2 * routes_TLK.shape[1] == config.num_layers:
        routes_TLK = routes_TLK.repeat_interleave(2, 1)  # A server counts a mixer and the MLP after it as one layer.
    fits = routes_TLK.shape[1:] == wanted[1:] and len(routes_TLK) in (sample.length - 1, sample.length)
    require(
        fits and not routes_TLK.is_floating_point(),
        f"{sample.where}: {ROUTES} holds {routes_TLK.dtype} of shape {tuple(routes_TLK.shape)}. {remedy}",
    )
    routes_TLK = routes_TLK[: sample.length - 1].int().sort().values
    routed_TLK = routes_TLK[:, _moe_layers(config)]
    is_free_TL = (routed_TLK == -1).all(2)
    is_in_range_TL = (routed_TLK[..., 0] >= 0) & (routed_TLK[..., -1] < config.num_moe_experts)
    is_valid_TL = is_in_range_TL & routed_TLK.diff().all(2)  # Sorted experts differ if all neighbours do.
    invalid = (~(is_free_TL | is_valid_TL)).nonzero()
    if len(invalid):
        token = int(invalid[0, 0])
        raise InputError(
            f"{sample.where}: {ROUTES}[{token}] must name {wanted[2]} different experts below "
            f"{config.num_moe_experts} in each MoE layer, or only -1."
        )
    return sample.updated(**{ROUTES: routes_TLK.short()})


def _moe_layers(config: TransformerConfig) -> list[int]:
    """Return the numbers, from 0, of the layers that have experts."""
    pattern = config.moe_layer_freq
    if isinstance(pattern, int):
        return list(range(0, config.num_layers, pattern))
    return [number for number, is_moe in enumerate(pattern) if is_moe]


def routed_inputs(sample: Sample, length: int) -> np.ndarray:
    """Hash each input token's id with its experts, so that two samples share a token only if both agree."""
    ids_T = sample["tokens"][:length].numpy()
    if ROUTES not in sample:
        return ids_T
    routes_TJ = sample[ROUTES][:length].flatten(1).numpy()
    multipliers_J = np.random.default_rng(0).integers(2**63, size=routes_TJ.shape[1])
    return ids_T + routes_TJ @ multipliers_J  # The overflow is meant.


@dataclass(kw_only=True)
class Routes:
    """The experts to replay at this CP rank's positions of one packed micro-batch.

    They travel with each layer's arguments, so that a recomputed layer finds them too.
    """

    experts_SLK: Tensor
    holders_S: Tensor  # how many samples have their token at each position
    tally: Tally
    reported: set[int] = field(default_factory=set)  # the layers in the tally, since recomputation runs one twice

    def report(self, changed: Tensor, replayed: Tensor) -> None:
        """Tally how many tokens a layer replayed, and for how many of those its router would have chosen otherwise."""
        self.tally.add({_CHANGED: Metric(changed, "sum"), _REPLAYED: Metric(replayed, "sum")})


def routes_of(micro_batch: MicroBatch, config: TransformerConfig, tally: Tally) -> Routes:
    """Lay the samples' `routed_experts` out at the positions of a micro-batch, on the device."""
    width = micro_batch.input_ids.shape[1]
    experts_SLK = torch.full((width, config.num_layers, config.moe_router_topk), -1, dtype=torch.int16)
    for slot, sample in enumerate(micro_batch.samples):
        if ROUTES in sample:
            own_T = micro_batch.slot_T == slot
            experts_SLK[micro_batch.column_T[own_T]] = sample[ROUTES][micro_batch.position_T[own_T]]
    holders_S = torch.bincount(micro_batch.column_T, minlength=width)
    return Routes(experts_SLK=to_device(experts_SLK), holders_S=to_device(holders_S), tally=tally)


def with_changed_fraction(metrics: dict[str, float]) -> dict[str, float]:
    """Replace the routers' two counts by their ratio, once the counts of all pipeline stages have been summed."""
    if _REPLAYED in metrics:
        metrics["router/changed_fraction"] = metrics.pop(_CHANGED) / (metrics.pop(_REPLAYED) or 1.0)
    return metrics
