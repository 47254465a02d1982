"""The way in for someone who has a Megatron loop already."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from megatron.core import package_info, parallel_state
from megatron.core.utils import get_model_config
from torch import Tensor

from megatron_rl.errors import require
from megatron_rl.head.chunk import Head, Request
from megatron_rl.head.passes import two_pass
from megatron_rl.objectives.distill import head_request
from megatron_rl.objectives.metrics import Tally
from megatron_rl.objectives.objective import LossTokens, as_objective
from megatron_rl.options import at_least
from megatron_rl.samples import Sample, as_samples, is_datum
from megatron_rl.schedule.batch import Sequences, agreed_samples, loss_tokens
from megatron_rl.schedule.loss_hook import LossHook, named_outputs, source_of
from megatron_rl.schedule.micro_batch import Shape, to_device
from megatron_rl.schedule.output_layer import Forward, unwrap
from megatron_rl.schedule.plan import Plan, plan_micro_batches
from megatron_rl.schedule.prepare import prepare, without_gradient
from megatron_rl.schedule.results import Results
from megatron_rl.schedule.step import Step, Visit
from megatron_rl.schedule.teacher import Mixture, TeacherStates


class Hooks:
    """Turns a global batch and an objective into the arguments of Megatron's schedule. See docs/hooks.md.

    `model` is what the schedule gets: one chunk or a list, wrapped in DDP or not. Every rank calls each method
    together, with the same whole batch.
    """

    def __init__(
        self,
        model: Any,
        *,
        micro_batch_size: int = 1,
        vocab_size: int | None = None,
        temperature: float = 1.0,
        packing: bool = False,
        max_tokens_per_micro_batch: int | None = None,
        forward: Forward | None = None,
        fused: bool = True,
        one_pass: bool = True,
        skip_zero_advantages: bool = False,
        chunk_size: int | None = None,
    ) -> None:
        self._chunks = _as_chunks(model)
        self._config = get_model_config(self._chunks[0])
        self.micro_batch_size, self.max_tokens_per_micro_batch = micro_batch_size, max_tokens_per_micro_batch
        self.temperature, self.chunk_size = temperature, chunk_size
        at_least(self, 0, "micro_batch_size", "max_tokens_per_micro_batch", "temperature", "chunk_size", strictly=True)
        require(
            packing or max_tokens_per_micro_batch is None, "max_tokens_per_micro_batch: it needs packing. Set that."
        )
        _refuse_crossed_messages(self._config)
        self._packing, self._forward, self._fused, self._one_pass = packing, forward, fused, one_pass
        self._vocab_size = vocab_size or getattr(unwrap(self._chunks[0]), "vocab_size", None)
        # A balancing loss counts every token of every sample, whether it has another loss or not.
        self._whole = getattr(unwrap(self._chunks[0]), "balances_experts", False)
        self._skip = skip_zero_advantages and not self._whole

    def step(
        self,
        samples: Iterable[Any],
        objective: Any,
        *,
        teacher: Any = None,
        on_policy: bool = False,
        forward_only: bool = False,
        num_microbatches: int | None = None,
    ) -> Step:
        """Prepare one pass over the global batch. A `teacher` model's own forward pass runs here and now.

        `on_policy` says that these weights drew the samples, so the old log-probs are this pass's own.
        """
        objective = as_objective(objective)
        batch = agreed_samples(samples, self._vocab_size)
        on_policy = on_policy and not objective._correction and not any("old_logprobs" in sample for sample in batch)
        teacher = teacher if objective._distill else None
        batch, tokens = prepare(batch, objective, live_teacher=teacher is not None, on_policy=on_policy)
        sequences = Sequences(batch, whole=self._whole)
        idle = without_gradient(objective, tokens) if self._skip and not forward_only else set()
        request = head_request(self._request(), objective._distill, live_teacher=teacher is not None)
        tally = Tally()

        def make(indices: Iterable[int], count: int | None, *, forward_only: bool) -> Step:
            plan = self._plan(sequences, indices, count)
            hook = LossHook(
                objective=objective,
                tokens=tokens,
                request=request,
                tally=tally,
                teachers=[] if teacher is None else self._teach(teacher, batch, tokens, plan),
                one_pass=self._one_pass,
                on_policy=on_policy,
            )
            return self._step(self._chunks, batch, sequences, plan, hook, forward_only=forward_only)

        if any(sequences.lengths[index] for index in idle):
            make(sorted(idle), None, forward_only=True)._run()  # They still count in the metrics.
        step = make((i for i in range(len(batch)) if i not in idle), num_microbatches, forward_only=forward_only)
        step._tally, step._known_metrics = tally, tokens.metrics
        return step

    def logprobs(self, samples: Iterable[Any]) -> list[Tensor]:
        """Each sample's log-probs, in order, on every rank: one a token, and 0 where there is no loss.

        A Tinker datum gets one for each of its `target_tokens`.
        """
        data = list(samples)
        batch = [
            sample.updated(loss_mask=(torch.arange(sample.length) > 0).float()) if is_datum(item) else sample
            for item, sample in zip(data, as_samples(data), strict=True)
        ]
        logprobs = self._score(agreed_samples(batch, self._vocab_size))["logprobs"]
        return [values[is_datum(item) :, 0] for item, values in zip(data, logprobs, strict=True)]

    def _score(self, batch: Sequence[Sample], *, top_k: int = 0) -> dict[str, list[Tensor]]:
        """The `logprobs` of each target and then of the top-k, with their `ids`."""
        tokens, sequences = loss_tokens(batch), Sequences(batch)
        results = Results(tokens, 1 + top_k)

        def record(visit: Visit) -> None:
            index_N = visit.batch._loss_index_N
            if (source := source_of(visit)) is None:
                results.put(index_N, named_outputs(visit.output, visit.batch)["logprobs"][:, None])
                return
            targets_N1 = to_device(tokens.fields["targets"][index_N, None])
            scores = two_pass(Head(source, [], targets_N1, replace(self._request(), top_k=top_k)))
            results.put(index_N, scores["logprobs"], scores["ids"])

        plan = self._plan(sequences, range(len(batch)))
        self._step(self._chunks, batch, sequences, plan, record, forward_only=True)._run()
        return results.by_sample(batch)

    def _teacher_logprobs(self, batch: Sequence[Sample], teacher: Any) -> list[Tensor]:
        tokens, sequences = loss_tokens(batch), Sequences(batch)
        plan = self._plan(sequences, range(len(batch)))
        teachers, results = self._teach(teacher, batch, tokens, plan), Results(tokens, 1)
        if unwrap(self._chunks[-1]).post_process:
            step = self._step(self._chunks, batch, sequences, plan, lambda _: None, forward_only=True)
            for number in range(step.num_microbatches):
                micro_batch = step._micro_batch(number)
                sources = [states.take(number, micro_batch) for states in teachers]
                targets_N1 = to_device(tokens.fields["targets"][micro_batch._loss_index_N, None])
                scores = two_pass(Head(sources[0], sources if len(sources) > 1 else [], targets_N1, self._request()))
                results.put(micro_batch._loss_index_N, scores.get("teacher_logprobs", scores["logprobs"]))
        return [values[:, 0] for values in results.by_sample(batch)["logprobs"]]

    def _teach(self, teacher: Any, batch: Sequence[Sample], tokens: LossTokens, plan: Plan) -> list[TeacherStates]:
        sequences, teachers = Sequences([sample.as_teacher_reads() for sample in batch]), []
        for share, model in teacher.parts if isinstance(teacher, Mixture) else [(1.0, teacher)]:
            teachers.append(TeacherStates(share, tokens.sequence_N, plan[parallel_state.get_data_parallel_rank()]))
            options: dict[str, Any] = {"packing": self._packing, "fused": True, "forward": None, "forward_only": True}
            Step(_as_chunks(model), batch, sequences, plan, teachers[-1], **options)._run()
        return teachers

    def _request(self) -> Request:
        group = parallel_state.get_tensor_model_parallel_group()
        return Request(
            group=group, vocab_size=self._vocab_size, temperature=self.temperature, chunk_size=self.chunk_size
        )

    def _plan(self, sequences: Sequences, indices: Iterable[int], count: int | None = None) -> Plan:
        shape, budget = Shape(self._config, packing=self._packing), self.max_tokens_per_micro_batch
        return plan_micro_batches(
            {index: shape.padded(sequences.lengths[index]) for index in indices if sequences.lengths[index]},
            dp_size=parallel_state.get_data_parallel_world_size(),
            micro_batch_size=self.micro_batch_size,
            packing=self._packing,
            max_tokens=budget and max(1, budget // shape.row_unit) * shape.row_unit,
            multiple_of=self._config.microbatch_group_size_per_vp_stage if len(self._chunks) > 1 else 1,
            count=count,
        )

    def _step(
        self,
        chunks: Sequence[Any],
        batch: Sequence[Sample],
        sequences: Sequences,
        plan: Plan,
        finish: Callable[[Visit], Tensor | None],
        *,
        forward_only: bool,
    ) -> Step:
        options: dict[str, Any] = {"packing": self._packing, "fused": self._fused, "forward": self._forward}
        return Step(chunks, batch, sequences, plan, finish, forward_only=forward_only, **options)


def _refuse_crossed_messages(config: Any) -> None:
    two_interleaved = config.pipeline_model_parallel_size == 2 and config.virtual_pipeline_model_parallel_size
    require(
        not (two_interleaved and (config.batch_p2p_comm or config.variable_seq_lengths)) or package_info.MINOR >= 21,
        "With two interleaved stages, this megatron-core mixes up batched messages to the previous and the next "
        "stage. Set batch_p2p_comm=False and variable_seq_lengths=False in the model's config.",
    )


def _as_chunks(model: Any) -> list[Any]:
    return list(model) if isinstance(model, list | tuple) else [model]
