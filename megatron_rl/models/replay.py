"""Router replay: each MoE router takes the experts that the sampler chose, through megatron-core's `RouterReplay`."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from megatron.core import parallel_state
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from torch import Tensor

from megatron_rl.attention.modules import decoder_layers, router_of
from megatron_rl.base.errors import InputError
from megatron_rl.distributed.data_parallel import DataParallelGroup
from megatron_rl.models.moe import moe_layers
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.routed_experts import Routes


def check_replay(config: TransformerConfig, *, packing: bool) -> None:
    """Refuse router replay where the model or its settings can't replay the sampler's routes."""
    if not config.num_moe_experts:
        raise InputError("router_replay: the model has no experts. Remove it.")
    if not packing:
        raise InputError("router_replay: it needs packed rows. Leave packing on, with a model that can be packed.")
    if config.recompute_granularity == "selective" and "moe" in (config.recompute_modules or ()):
        raise InputError(
            "router_replay: a router that is recomputed apart from its layer can't find its routes. Take moe out of "
            "recompute_modules, or recompute whole layers."
        )
    if config.moe_router_fusion:
        raise InputError("router_replay: Megatron's fused router chooses by itself. Turn moe_router_fusion off.")
    if config.moe_router_load_balancing_type == "sinkhorn":
        raise InputError(
            "router_replay: Megatron's sinkhorn router chooses by itself. Choose another "
            "moe_router_load_balancing_type."
        )


def replay_routes(model: Model, *, packing: bool) -> None:
    """Make each of the model's routers take the experts that its micro-batch names."""
    check_replay(model.config, packing=packing)
    model.replays_routes = True
    for layer in moe_layers(model):
        replay = layer.mlp.router.router_replay = _Replay(layer.layer_number - 1, model.config.sequence_parallel)
        layer.register_forward_pre_hook(replay.before_layer, with_kwargs=True)


def chosen_experts(chunk: MegatronModule) -> dict[int, Tensor]:
    """Return by layer the experts [positions on this TP rank, K] of a chunk's latest pass that replayed nothing."""
    replays = [router.router_replay for layer in decoder_layers(chunk) if (router := router_of(layer))]
    return {replay.layer: replay.get_recorded_indices() for replay in replays}


@contextmanager
def experts_in_transformers(model: torch.nn.Module) -> Iterator[dict[int, Tensor]]:
    """Yield a dict that holds, by layer, the experts [rows x positions, K] of a transformers model's latest call."""
    chosen: dict[int, Tensor] = {}
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if found := re.search(r"layers\.(\d+)\.(?:\w+\.)?experts$", name):
                stack.enter_context(module.register_forward_pre_hook(partial(_record_choice, chosen, int(found[1]))))
        yield chosen


def _record_choice(chosen: dict[int, Tensor], layer: int, experts: torch.nn.Module, args: tuple[Tensor, ...]) -> None:
    chosen[layer] = args[1]


def as_routes(chosen: Mapping[int, Tensor], layers: int, rows: int) -> Tensor:
    """Stack the layers' experts into routes [rows, positions, layers, K] on the host, with -1 in the dense layers."""
    dense = torch.full_like(next(iter(chosen.values())), -1)
    experts_TLK = torch.stack([chosen.get(layer, dense) for layer in range(layers)], 1)
    return experts_TLK.unflatten(0, (rows, -1)).short().cpu()


class _Replay(RouterReplay):
    """One router's hook. It replays a micro-batch's routes, and records the router's own choice if there are none."""

    def __init__(self, layer: int, sequence_parallel: bool) -> None:
        super().__init__()
        # Megatron lists the routers of all models in the process, and that list would keep this one alive.
        RouterReplay.global_router_replay_instances.remove(self)
        self.layer = layer
        self._sequence_parallel = sequence_parallel
        self._routes: Routes | None = None

    def before_layer(self, layer: MegatronModule, args: object, kwargs: dict[str, object]) -> None:
        self._routes = getattr(kwargs.get("packed_seq_params"), "routes", None)

    def get_replay_topk(
        self,
        scores_SE: Tensor,
        topk: int,
        num_groups: int | None,
        group_topk: int | None,
        default_compute_topk: Callable[..., tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        self.set_router_replay_action(RouterReplayAction.RECORD)
        own = super().get_replay_topk(scores_SE, topk, num_groups, group_topk, default_compute_topk)
        if self._routes is None:
            return own
        # Not `set_target_indices`, whose queue for recomputation assumes one order of micro-batches.
        self.target_topk_idx = self._targets(self._routes, own[1])
        self.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
        return super().get_replay_topk(scores_SE, topk, num_groups, group_topk, default_compute_topk)

    def _targets(self, routes: Routes, own_SK: Tensor) -> Tensor:
        """Return the given experts, or the router's own for a token that has none, and report how many differ.

        Under sequence parallelism, every TP rank must call it.
        """
        splitters = DataParallelGroup(
            parallel_state.get_tensor_model_parallel_group() if self._sequence_parallel else None
        )
        here = slice(splitters.rank * len(own_SK), (splitters.rank + 1) * len(own_SK))
        given_SK = routes.experts_SLK[here, self.layer].long()
        is_given_S = given_SK[:, 0] >= 0
        if self.layer not in routes.reported:
            routes.reported.add(self.layer)
            replayed_S = routes.holders_S[here] * is_given_S
            changed_S = replayed_S * (own_SK.sort().values != given_SK).any(1)
            routes.report(*splitters.sum(torch.stack([changed_S.sum(), replayed_S.sum()])))
        return torch.where(is_given_S[:, None], given_SK, own_SK)
