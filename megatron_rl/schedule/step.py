"""One call of Megatron's schedule: its arguments, its forward step and its loss hook."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.errors import require
from megatron_rl.objectives.metrics import Tally, merge
from megatron_rl.samples import Sample
from megatron_rl.schedule.batch import Sequences
from megatron_rl.schedule.micro_batch import MicroBatch, Shape
from megatron_rl.schedule.output_layer import Forward, Hidden, run_model
from megatron_rl.schedule.plan import Plan
from megatron_rl.schedule.scaling import Scaling


@dataclass
class Balance:
    """What an MoE router needs to give each sequence's balancing loss its share of the global batch."""

    slot_S: Tensor  # each position's sequence within the micro-batch; -1 for padding
    slots: int
    sequences: int  # of the global batch
    upstream: Tensor
    tally: Tally
    reported: set[int] = field(default_factory=set)  # layers; recomputation visits them twice


@dataclass(frozen=True)
class Visit:
    """One micro-batch on the last pipeline stage."""

    number: int
    batch: MicroBatch
    model: Any
    output: Any  # `Hidden`, logits, log-probs, or a mapping of named outputs
    scaling: Scaling


def forward_step(data_iterator: Iterator[Any], model: Any) -> tuple[Tensor, Callable[[Tensor], tuple[Any, ...]]]:
    """Megatron's `forward_step_func`. Each item of a step's `data_iterator` brings all that it needs."""
    step, number = next(data_iterator)
    return step._forward(number, model)


class Step:
    """Pass `schedule_arguments` to the function that `get_forward_backward_func()` returns; then call `metrics`."""

    forward_step_func = staticmethod(forward_step)

    def __init__(
        self,
        chunks: Sequence[Any],
        samples: Sequence[Sample],
        sequences: Sequences,
        plan: Plan,
        finish: Callable[[Visit], Tensor | None],
        *,
        packing: bool,
        fused: bool,
        forward: Forward | None,
        forward_only: bool,
    ) -> None:
        config = get_model_config(chunks[0])
        self._chunks, self._samples, self._sequences, self._finish = list(chunks), samples, sequences, finish
        self._fused, self._custom_forward = fused, forward
        self._shape = Shape(config, packing=packing)
        sizes = [[self._shape.size([sequences.lengths[i] for i in indices]) for indices in share] for share in plan]
        self.micro_batch_size, self.seq_length = (
            max(size[axis] for share in sizes for size in share) for axis in (0, 1)
        )
        if self._shape.fixed:
            sizes = [[(self.micro_batch_size, self.seq_length)] * len(share) for share in sizes]
        rank = parallel_state.get_data_parallel_rank()
        self._plan, self._sizes = plan[rank], sizes[rank]
        self.num_microbatches, self.forward_only = len(self._plan), forward_only
        self._scaling = Scaling(
            config=config,
            num_microbatches=self.num_microbatches,
            dp_size=len(plan),
            cp_size=self._shape.cp_size,
            routed_tokens=sum(rows * width for share in sizes for rows, width in share),
        )
        iterators = [iter([(self, number) for number in range(self.num_microbatches)]) for _ in chunks]
        self.data_iterator: Any = iterators if len(chunks) > 1 else iterators[0]
        self._tally = Tally()
        self._known_metrics: dict[str, float] = {}
        self._visits = 0

    @property
    def schedule_arguments(self) -> dict[str, Any]:
        names = ("forward_step_func", "data_iterator", "num_microbatches", "seq_length", "micro_batch_size")
        return {"model": self._chunks, **{name: getattr(self, name) for name in (*names, "forward_only")}}

    def metrics(self) -> dict[str, float]:
        """The loss and every metric of the global batch, the same on every rank. All ranks must call it."""
        require(
            self._visits == self.num_microbatches * len(self._chunks),
            "This step has not been through the schedule. Run it with all of its micro-batches, then call metrics().",
        )
        replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
        of_stage = merge(ranks.gather(self._tally.partial(), replicas))
        metrics: dict[str, float] = {}
        for stage in reversed(ranks.gather(of_stage, parallel_state.get_pipeline_model_parallel_group())):
            for name, value in stage.items():
                metrics[name] = metrics.get(name, 0.0) + value  # Only the routers' sums come from several stages.
        return metrics | self._known_metrics

    def _run(self) -> None:
        with torch.set_grad_enabled(not self.forward_only):
            get_forward_backward_func()(**self.schedule_arguments)

    def _micro_batch(self, number: int) -> MicroBatch:
        return MicroBatch(self._samples, self._sequences, self._plan[number], self._shape, self._sizes[number])

    def _forward(self, number: int, model: Any) -> tuple[Tensor, Callable[[Tensor], tuple[Any, ...]]]:
        self._visits += 1
        batch = self._micro_batch(number)
        if batch.packed_seq_params is not None and not self.forward_only:
            sequences = sum(length > 0 for length in self._sequences.lengths)
            slots = len(self._plan[number])
            batch.packed_seq_params.balance = Balance(
                batch._slot_BS[0], slots, sequences, self._scaling.upstream(), self._tally
            )
        # The fused head writes to main_grad in forward, so an evaluation must not record gradients.
        recording = torch.is_grad_enabled() and not self.forward_only
        with torch.set_grad_enabled(recording):
            output = (
                self._custom_forward(model, batch)
                if self._custom_forward
                else run_model(model, batch, fused=self._fused)
            )

        def loss_func(_: Tensor) -> tuple[Any, ...]:
            with torch.set_grad_enabled(recording):
                loss = self._finish(Visit(number, batch, model, output, self._scaling))
            loss = torch.zeros((), device=ranks.device()) if loss is None else loss
            return self._scaling.hook_result(loss, batch.input_ids.numel())

        if isinstance(output, Hidden):
            return output.states_SBH, loss_func
        return (output if isinstance(output, Tensor) else output["logprobs"]), loss_func
