"""The sequence-level balancing loss of MoE routers, with the global batch's denominator.

Megatron's own counts padding and averages by micro-batch, so it changes with the layout. This module applies its
formula to each sample's real tokens, and averages over the samples of the global batch.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer import MegatronModule
from torch import Tensor

from megatron_rl.attention.modules import decoder_layers, router_of
from megatron_rl.distributed.ranks import to_device
from megatron_rl.objectives.metrics import Metric
from megatron_rl.schedule.batching.packing import Balance
from megatron_rl.schedule.model import Model


def moe_layers(model: Model) -> list[MegatronModule]:
    """List this rank's layers that have a router."""
    layers = [layer for chunk in model.unwrapped_chunks() for layer in decoder_layers(chunk)]
    return [layer for layer in layers if router_of(layer)]


def balance_experts(model: Model, coefficient: float) -> None:
    """Add the balancing loss to the backward pass of each of the model's routers."""
    model.balances_experts = True
    for layer in moe_layers(model):
        hooks = _LayerHooks(layer.layer_number, coefficient)
        # The micro-batch comes with the layer's arguments, so a recomputed layer finds its own.
        layer.register_forward_pre_hook(hooks.before_layer, with_kwargs=True)
        layer.mlp.router.register_forward_hook(hooks.after_router)


def balancing_scores(logits_SE: Tensor, score_function: str) -> Tensor:
    """Turn a router's logits into scores that sum to 1 over the experts."""
    if score_function == "softmax":
        return logits_SE.softmax(1)
    scores_SE = logits_SE.sigmoid() if score_function == "sigmoid" else F.softplus(logits_SE).sqrt()
    return scores_SE / (scores_SE.sum(1, keepdim=True) + 1e-20)


class _LayerHooks:
    """One layer's two hooks. The first finds the micro-batch that is passing through, and the second adds its loss."""

    def __init__(self, number: int, coefficient: float) -> None:
        self.number, self.coefficient = number, coefficient
        self.balance: Balance | None = None

    def before_layer(self, layer: MegatronModule, args: object, kwargs: dict[str, object]) -> None:
        self.balance = getattr(kwargs.get("packed_seq_params"), "balance", None)

    def after_router(
        self, router: MegatronModule, args: tuple[Tensor, ...], output: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        """Attach the balancing loss to the router's output. Every TP and CP rank must call it."""
        balance = self.balance
        if balance is None or not balance.slots or not torch.is_grad_enabled():
            return output
        scores_SE = balancing_scores(router.gating(args[0]).flatten(0, 1).float(), router.score_function)
        column_T = balance.column_T
        if router.config.sequence_parallel:
            column_T = column_T - parallel_state.get_tensor_model_parallel_rank() * len(scores_SE)
        here_T = (column_T >= 0) & (column_T < len(scores_SE))
        slot_T = to_device(balance.slot_T[here_T])
        scores_TE = scores_SE[to_device(column_T[here_T])]
        chosen_TE = torch.zeros_like(scores_TE).scatter_(1, scores_TE.topk(router.topk).indices, 1.0)

        def by_sequence(values_TE: Tensor) -> Tensor:
            return values_TE.new_zeros(balance.slots, values_TE.shape[1]).index_add(0, slot_T, values_TE)

        counts_BE = by_sequence(chosen_TE)
        dist.all_reduce(counts_BE, group=parallel_state.get_tensor_and_context_parallel_group())
        lengths_B = counts_BE.sum(1) / router.topk
        losses_B = (counts_BE * by_sequence(scores_TE)).sum(1) * scores_SE.shape[1] / (router.topk * lengths_B.square())
        loss = losses_B.sum() * self.coefficient / balance.sequences
        if self.number not in balance.reported:
            balance.reported.add(self.number)
            total = loss.detach().clone()
            dist.all_reduce(total, group=parallel_state.get_tensor_model_parallel_group())
            balance.tally.add({"moe_aux_loss": Metric(total, "sum")})
        return _WithLoss.apply(output[0], loss * balance.upstream), *output[1:]


class _WithLoss(torch.autograd.Function):
    """Passes `activation` through, and starts backward through `loss` when backward reaches it."""

    @staticmethod
    def forward(ctx: Any, activation: Tensor, loss: Tensor) -> Tensor:
        ctx.one = torch.ones_like(loss)
        return activation.view_as(activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, ctx.one
