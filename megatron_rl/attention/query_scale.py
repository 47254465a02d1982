"""Ministral 3's factor on each query, which grows in steps with the query's position."""

from functools import partial

import torch
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.attention.context import zigzag
from megatron_rl.distributed import ranks


def scale_queries(model: torch.nn.Module, beta: float, interval: int) -> None:
    """Make each attention multiply its queries by 1 + beta * log(1 + position // interval)."""
    for name, module in model.named_modules():
        if name.endswith(".core_attention"):
            module.register_forward_pre_hook(partial(_scale, beta, interval), with_kwargs=True)


def _scale(
    beta: float, interval: int, attention: torch.nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, object]
) -> tuple[tuple[Tensor, ...], dict[str, object]] | None:
    """Scale the queries, whose first axis has this CP rank's positions, as a pre-hook of `core_attention`."""
    query, params = args[0], kwargs.get("packed_seq_params")
    if (context := getattr(params, "context", None)) is not None:
        position_S = context.position_S
    else:
        rank, size = parallel_state.get_context_parallel_rank(), parallel_state.get_context_parallel_world_size()
        spans = getattr(params, "spans", None) or [len(query) * size]
        if max(spans) <= interval:  # The factor is 1 throughout.
            return None
        position_S = ranks.to_device(torch.cat([zigzag(span, rank, size) for span in spans]))
    factor_S = 1 + beta * torch.log1p((position_S // interval).float())
    return (query * factor_S.to(query.dtype).view(-1, *[1] * (query.ndim - 1)), *args[1:]), kwargs
