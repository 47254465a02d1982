"""The chunk loop under autograd, in two forms.

Neither sums the hidden states' gradient over the tensor-parallel ranks: the caller knows whether that is an
all-reduce or a reduce-scatter.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_rl.head.chunk import DIFFERENTIABLE, Head, Scores
from megatron_rl.head.source import Gradients


def two_pass(head: Head) -> Scores:
    """Compute differentiable scores. Backward computes each chunk's logits again: four matrix products in all."""
    names: list[str] = []
    values = _TwoPass.apply(head.student.values, head.student.trained, head, names)
    return dict(zip(names, values, strict=True))


class _TwoPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor | None, head: Head, names: list[str]) -> tuple[Tensor, ...]:
        chunks = [head.score(chunk, head.logits(chunk)) for chunk in head.chunks]
        head.release()
        scores = {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
        names.extend(scores)
        ctx.head, ctx.names = head, names
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(score for name, score in scores.items() if name not in DIFFERENTIABLE))
        # Saving the inputs makes autograd notice if they are edited before backward.
        ctx.save_for_backward(values, weight, *scores.values())
        return tuple(scores.values())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        head: Head = ctx.head
        scores = dict(zip(ctx.names, ctx.saved_tensors[2:], strict=True))
        grads = {name: grad for name, grad in zip(ctx.names, upstream, strict=True) if grad is not None}
        sink = Gradients(head.student, of_values=ctx.needs_input_grad[0], of_weight=ctx.needs_input_grad[1])
        for chunk in head.chunks:
            logits = head.logits(chunk, with_teacher="divergence" in grads)
            grad = head.gradient(chunk, logits, _rows(scores, chunk), _rows(grads, chunk))
            sink.add(chunk, grad, head.weight_rows(chunk))
        head.release()
        return sink.values, sink.weight, None, None


def _rows(scores: Scores, chunk: slice) -> Scores:
    return {name: score[chunk] for name, score in scores.items()}


def one_pass(head: Head, loss_of: Callable[[slice, Scores], Tensor], upstream: Tensor) -> Tensor:
    """The sum of `loss_of` over the chunks, its gradient formed while each chunk is at hand: three products.

    The weight's gradient goes into `main_grad` now, so `upstream`, the gradient that backward will bring, must be
    known now. Backward checks it.
    """
    return _OnePass.apply(head.student.values, head.student.trained, head, loss_of, upstream)


class _OnePass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        weight: Tensor | None,
        head: Head,
        loss_of: Callable[[slice, Scores], Tensor],
        upstream: Tensor,
    ) -> Tensor:
        sink = Gradients(head.student, of_values=ctx.needs_input_grad[0], of_weight=ctx.needs_input_grad[1])
        total = torch.zeros((), dtype=head.dtype, device=head.device)
        for chunk in head.chunks:
            logits = head.logits(chunk)
            scores = head.score(chunk, logits)
            leaves = {name: scores[name].requires_grad_() for name in DIFFERENTIABLE if name in scores}
            with torch.enable_grad():
                loss = loss_of(chunk, scores)
            total += loss
            if loss.requires_grad:
                found = torch.autograd.grad(loss, list(leaves.values()), upstream.to(loss.dtype), allow_unused=True)
                grads = {name: grad for name, grad in zip(leaves, found, strict=True) if grad is not None}
                sink.add(chunk, head.gradient(chunk, logits, scores, grads), head.weight_rows(chunk))
        head.release()
        ctx.grads, ctx.upstream = (sink.values, sink.weight), upstream
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        torch._assert_async(  # noqa: SLF001
            (grad - ctx.upstream).abs() <= 1e-5 * ctx.upstream.abs(),
            "The loss was rescaled between the loss hook and backward, after the output layer's gradient was formed. "
            "Scale it with the loss's `weight` option, or pass one_pass=False to Hooks.",
        )
        grads, ctx.grads = ctx.grads, None
        return *grads, None, None, None
