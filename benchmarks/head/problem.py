"""The inputs that all contenders share: hidden states, an output layer, and a batch of samples."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig

from benchmarks.head.cases import Shape
from megatron_rl.distributed import ranks

ENTROPY_WEIGHT = 0.01
TOP_K = 100


class OutputLayerOnly(torch.nn.Module):
    """What the schedule needs of a GPTModel, with given hidden states in place of a decoder."""

    model_type = ModelType.encoder_or_decoder
    pre_process = post_process = True

    def __init__(self, shape, seed):
        super().__init__()
        dtype, device, tp = getattr(torch, shape.dtype), ranks.device(), dist.get_world_size()
        self.vocab_size = shape.vocab
        self.config = TransformerConfig(
            num_layers=1,
            hidden_size=shape.hidden,
            num_attention_heads=tp,
            tensor_model_parallel_size=tp,
            params_dtype=dtype,
            perform_initialization=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
        )
        self.output_layer = tensor_parallel.ColumnParallelLinear(
            shape.hidden, shape.vocab, config=self.config, init_method=None, bias=False
        )
        torch.manual_seed(seed)
        self.hidden_TH = torch.randn(shape.tokens, shape.hidden, dtype=dtype, device=device)
        torch.manual_seed(seed + 1 + dist.get_rank())
        self.output_layer.weight.data.normal_(std=shape.hidden**-0.5)  # Logits of variance 1.

    def set_input_tensor(self, _):
        pass

    def forward(self, **_):
        return self.output_layer(self.hidden_TH[:, None])[0].transpose(0, 1)


@dataclass
class Outcome:
    loss: torch.Tensor
    hidden_grad_TH: torch.Tensor
    weight_grad_WH: torch.Tensor


class Problem:
    """One packed micro-batch. In a case that masks tokens out, they are the first half of each sample."""

    def __init__(self, shape: Shape, case):
        self.shape, self.case = shape, case
        self.model = OutputLayerOnly(shape, seed=0)
        self.teacher = OutputLayerOnly(shape, seed=100).requires_grad_(False) if case.distill else None
        self.hidden_TH, self.weight_WH = self.model.hidden_TH.requires_grad_(), self.model.output_layer.weight
        self.weight_WH.main_grad = torch.zeros_like(self.weight_WH, dtype=torch.float32)

        generator, device = torch.Generator().manual_seed(0), ranks.device()
        self.length = math.gcd(shape.tokens, 512)
        self.targets_T = torch.randint(shape.vocab, (shape.tokens,), generator=generator).to(device)
        self.advantages_T = torch.randn(shape.tokens, generator=generator).to(device)
        self.mask_T = (torch.arange(shape.tokens) % self.length >= self.length // 2 * case.half).float().to(device)
        self.live = int(self.mask_T.sum())
        self.labels_T = self.targets_T.where(self.mask_T > 0, -100)
        # A fifth of the ratios lie outside PPO's range and none at its edge, where rounding would decide the gradient.
        offsets_T = torch.tensor([-0.5, 0.5, *[0] * 8])[torch.randint(10, (shape.tokens,), generator=generator)]
        self.old_logprobs_T = self._estimate_logprobs() + offsets_T.to(device)

        fields = {
            "tokens": self.targets_T,
            "loss_mask": self.mask_T,
            "advantages": self.advantages_T,
            "old_logprobs": self.old_logprobs_T,
        }
        rows = [torch.nn.functional.pad(values.cpu().view(-1, self.length), (1, 0)) for values in fields.values()]
        self.samples = [dict(zip(fields, values, strict=True)) for values in zip(*rows, strict=True)]

    @torch.no_grad()
    def _estimate_logprobs(self):
        """The target's logit less the expected logsumexp, which spares a matrix product."""
        width, parts = len(self.weight_WH), []
        for hidden, targets in zip(self.hidden_TH.split(256), self.targets_T.split(256), strict=True):
            logits = (hidden.float() * self.weight_WH[targets % width]).sum(1)
            parts.append(logits * (targets // width == dist.get_rank()))
        logits_T = torch.cat(parts)
        dist.all_reduce(logits_T)
        return (logits_T - math.log(self.shape.vocab) - 0.5).clamp(max=-0.5)

    @cached_property
    def small(self):
        """For warming up, and for slow checks. With another vocabulary, torch.compile would start again later."""
        return Problem(replace(self.shape, tokens=64, hidden=32 * dist.get_world_size()), self.case)

    def clear(self):
        self.hidden_TH.grad = self.weight_WH.grad = None
        self.weight_WH.main_grad.zero_()

    def mean(self, values_T):
        return (values_T * self.mask_T).sum() / self.live

    def backward(self, loss):
        """Ends with the weight gradient in `main_grad`, as Megatron's DDP does for any layer."""
        loss.backward()
        self.weight_WH.main_grad.add_(self.weight_WH.grad)
        self.weight_WH.grad = None
        return loss.detach()

    def outcome(self, loss):
        return Outcome(torch.as_tensor(loss).cpu(), self.hidden_TH.grad, self.weight_WH.main_grad.clone())
