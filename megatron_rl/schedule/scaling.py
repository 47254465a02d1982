"""The scale factors between the global loss and what Megatron's schedule differentiates. All of them are here.

L is this rank's part of the global loss: its masked sum over the global denominator. The wanted gradient is that of
the plain sum of L over micro-batches, CP ranks and DP ranks. So the hook multiplies L by the inverse of all that
Megatron does afterwards:

    calculate_per_token_loss | hook returns | the schedule applies | DDP over dp x cp       | so the hook applies
    off                      | (loss, dict) | cp / M               | a mean                 | M x dp
    on                       | (loss, n, .) | nothing              | a sum, over that of n  | the sum of n
"""

from dataclasses import dataclass

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_rl.distributed import ranks

HookResult = tuple[Tensor, dict[str, Tensor]] | tuple[Tensor, Tensor, dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """The scale factors of one call of the schedule."""

    config: TransformerConfig
    num_microbatches: int
    dp_size: int
    cp_size: int
    routed_tokens: int  # the sum of n. It counts padding, since Megatron's MoE losses are divided by it too.

    @property
    def hook_factor(self) -> int:
        """The number by which the hook multiplies the loss, to cancel what Megatron does afterwards."""
        return self.routed_tokens if self.config.calculate_per_token_loss else self.num_microbatches * self.dp_size

    def upstream(self) -> Tensor:
        """Return the gradient that backward will bring to this rank's part of the loss, with any fp16 loss scale."""
        by_schedule = 1 if self.config.calculate_per_token_loss else self.cp_size / self.num_microbatches
        factor = torch.full((1,), self.hook_factor * by_schedule, dtype=torch.float32, device=ranks.device())
        if self.config.grad_scale_func is not None:
            factor = self.config.grad_scale_func(factor)
        return factor.reshape(())

    def hook_result(self, loss: Tensor, tokens: int) -> HookResult:
        """Scale the loss of a micro-batch of `tokens` positions, and return it as Megatron's `loss_func` must."""
        # megatron.training reports the sum of the first numbers over the sum of the second: the global loss.
        fraction = torch.full_like(loss, 1 / (self.num_microbatches * self.dp_size * self.cp_size))
        report = {"loss": torch.stack([loss.detach(), fraction])}
        if self.config.calculate_per_token_loss:
            return loss * self.hook_factor, torch.full((), tokens, dtype=torch.int, device=loss.device), report
        return loss * self.hook_factor, report
