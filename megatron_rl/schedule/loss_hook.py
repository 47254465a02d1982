"""The model's output on one micro-batch -> this rank's part of the global loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.distributed.ranks import to_device
from megatron_rl.head.chunk import Head, Request, Scores
from megatron_rl.head.passes import one_pass, two_pass
from megatron_rl.head.source import Source, precise
from megatron_rl.objectives.inputs import Inputs
from megatron_rl.objectives.metrics import Tally
from megatron_rl.objectives.terms import ids_to_score, outputs_of
from megatron_rl.objectives.tokens import Tokens
from megatron_rl.objectives.weighted_sum import Weighed, WeightedSum
from megatron_rl.schedule.output_layer import Hidden, hidden_source, logits_source
from megatron_rl.schedule.scores import ScoreTable
from megatron_rl.schedule.step import MicroBatchOutput
from megatron_rl.schedule.teacher import TeacherStates, taken
from megatron_rl.schedule.values import ValueHead


@dataclass(frozen=True, kw_only=True)
class LossHook:
    """Called on each visit of a training or an evaluation pass. It adds the metrics to `tally`."""

    total: WeightedSum
    inputs: Inputs
    weighed: Weighed
    request: Request | None  # None in a critic's own pass, which needs no logits
    tally: Tally
    teachers: Sequence[TeacherStates]
    one_pass: bool
    value_head: ValueHead | None = None
    logprobs: ScoreTable | None = None  # if they are to be kept

    def __call__(self, visit: MicroBatchOutput) -> Tensor:
        micro_batch = visit.micro_batch
        fields = {name: to_device(values[micro_batch.loss_index_N]) for name, values in self.weighed.fields.items()}
        weights = {
            name: to_device(values[micro_batch.loss_index_N]) for name, values in self.weighed.token_weights.items()
        }
        slot_N = to_device(micro_batch.slot_N)

        def loss_of(chunk: slice, outputs: dict[str, Tensor], *, whole: bool) -> Tensor:
            if self.logprobs is not None:
                self.logprobs.put(micro_batch.loss_index_N[chunk], outputs["logprobs"].detach()[:, None])
            known = self.inputs.with_outputs({name: values[chunk] for name, values in fields.items()}, outputs)
            tokens = Tokens(known, slot_N[chunk], len(micro_batch.samples), _SumOverCP.apply if whole else None)
            loss, metrics = self.total.evaluate(tokens, {name: values[chunk] for name, values in weights.items()})
            self.tally.add(metrics)
            return loss

        def chunk_loss(chunk: slice, scores: Scores) -> Tensor:
            return loss_of(chunk, outputs_of(scores), whole=False)

        source = source_of(visit)
        outputs = {}
        if source is None:
            require(
                not (self.request and self.request.top1), "distill needs a model that returns logits, not log-probs."
            )
            outputs = named_outputs(visit)
        elif self.request is not None:
            head = Head(source, taken(self.teachers, visit.number, micro_batch), ids_to_score(fields), self.request)
            # One pass differentiates by the head's scores alone, so values would get no gradient from it.
            by_chunk = not self.total.sequence_level and self.value_head is None
            if self.one_pass and source.weight is not None and by_chunk:
                if torch.is_grad_enabled():
                    return one_pass(head, chunk_loss, visit.scaling.upstream())
                return torch.stack([chunk_loss(c, head.score(c, head.logits(c))) for c in head.chunks]).sum()
            outputs = outputs_of(two_pass(head))
        if source is not None and self.value_head is not None:
            outputs["values"] = self.value_head(source, visit.scaling.upstream())
        # Backward must reach the model on every rank, even if this one's loss doesn't depend on it.
        anchor = outputs["logprobs" if "logprobs" in outputs else "values"]
        return loss_of(slice(None), outputs, whole=True) + anchor[:0].sum()


def source_of(visit: MicroBatchOutput) -> Source | None:
    """None if the model gave log-probs itself."""
    if isinstance(visit.output, Hidden):
        return hidden_source(visit.output, visit.micro_batch, visit.chunk)
    if isinstance(visit.output, Tensor) and visit.output.ndim == 3:
        return logits_source(visit.output, visit.micro_batch)
    return None


def named_outputs(visit: MicroBatchOutput) -> dict[str, Tensor]:
    """What a model that gives log-probs itself has given, at the loss tokens."""
    output, batch = visit.output, visit.micro_batch
    assert not isinstance(output, Hidden)
    outputs = {"logprobs": output} if isinstance(output, Tensor) else output
    for name, values in outputs.items():
        require(
            values.shape[:2] == batch.input_ids.shape,
            f"The model's {name} have shape {tuple(values.shape)}. Start it with {tuple(batch.input_ids.shape)}.",
        )
    where = (to_device(batch.row_N), to_device(batch.column_N))
    return {name: values[where].to(precise(values.dtype)) for name, values in outputs.items()}


class _SumOverCP(torch.autograd.Function):
    """Each CP rank's own loss uses the sum, so its gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, sums_B: Tensor) -> Tensor:
        sums_B = sums_B.clone(memory_format=torch.contiguous_format)
        if len(sums_B) and parallel_state.get_context_parallel_world_size() > 1:
            dist.all_reduce(sums_B, group=parallel_state.get_context_parallel_group())
        return sums_B

    @staticmethod
    def backward(ctx: Any, grad_B: Tensor) -> Tensor:
        return _SumOverCP.forward(ctx, grad_B)
