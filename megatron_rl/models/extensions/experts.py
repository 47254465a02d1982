"""Megatron's MoE layer for models whose router, routed experts and shared expert each have norms of their own."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_rl.base import compat
from megatron_rl.models.extensions.parts import NormBuilder, make_norm, replicated


class ScaledRouter(TopKRouter):
    """A router that normalises its own input, and multiplies each expert's weight by a learned scale."""

    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.input_scale = replicated(torch.ones(config.hidden_size), config)
        self.expert_scale = replicated(torch.ones(config.num_moe_experts), config)

    def gating(self, states: Tensor) -> Tensor:
        size = self.config.hidden_size
        return super().gating(F.rms_norm(states, (size,), self.input_scale, self.config.layernorm_epsilon) * size**-0.5)

    def routing(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        weights_SE, chosen = super().routing(*args, **kwargs)
        return weights_SE * self.expert_scale, chosen


def branch_normed_moe(default: object, norm: NormBuilder) -> type[MoELayer]:
    """Make the class that takes the place of `default`, Megatron's spec of an MoE layer. Its input has no norm.

    It is a class since megatron-core 0.16 takes no other builder, and warns of any spec but its own.
    """

    class BranchNormedMoE(MoELayer):
        """Computes norm(shared(norm(x))) + norm(routed(norm(x))), with four norms, and routes by x itself."""

        def __init__(self, config: TransformerConfig, **options: Any) -> None:
            super().__init__(config, replace(compat.submodules_of(default), router=ScaledRouter), **options)
            self.shared_layernorm = make_norm(norm, config)
            self.post_shared_layernorm = make_norm(norm, config)
            self.routed_layernorm = make_norm(norm, config)
            self.post_routed_layernorm = make_norm(norm, config)

        def shared_experts_compute(self, states: Tensor) -> Tensor:
            return self.post_shared_layernorm(super().shared_experts_compute(self.shared_layernorm(states)))

        def preprocess(self, states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            return super().preprocess(self.routed_layernorm(states), *args, **kwargs)

        def postprocess(self, routed: Tensor, shared: Tensor) -> Tensor:
            return self.post_routed_layernorm(super().postprocess(routed, None)) + shared

    return BranchNormedMoE
