"""Every pass over a global batch: training, and the scores of the policy, the reference and the teacher."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.batch import TokenBatch
from megatron_rl.errors import require
from megatron_rl.head.chunk import Head, Request
from megatron_rl.head.passes import two_pass
from megatron_rl.objectives.advantages import estimate_advantages
from megatron_rl.objectives.inputs import Inputs, Role, Supplier
from megatron_rl.objectives.metrics import Tally
from megatron_rl.objectives.objective import Objective
from megatron_rl.objectives.weighted_sum import Weighed
from megatron_rl.peers import peers_of
from megatron_rl.ranks import to_device
from megatron_rl.samples import check_ids
from megatron_rl.schedule.agreement import agreed
from megatron_rl.schedule.loss_hook import LossHook, named_outputs, source_of
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.planner import Dealt, PassOptions, Planner
from megatron_rl.schedule.scores import ScoreTable
from megatron_rl.schedule.segments import segments_obstacle
from megatron_rl.schedule.step import Step, Visit
from megatron_rl.schedule.teacher import Teacher, TeacherStates
from megatron_rl.tinker import as_samples, is_datum


@dataclass(frozen=True)
class Runner:
    """A policy and its companions. Every rank calls each method together."""

    policy: Model
    options: PassOptions
    teacher: Teacher | None = None
    reference: Callable[[], Model] | None = None  # called only once something needs it
    scores_old: bool = False  # whether the policy's present weights may be taken for the old ones

    def read(self, data: Iterable[object], *, local: bool = False) -> TokenBatch:
        """Validate the samples, and make sure that every rank has the same; with `local`, those of one DP rank."""
        peers = peers_of(local=local)

        def build() -> TokenBatch:
            samples = as_samples(data, peers.place)
            for sample in samples:
                check_ids(sample, self.options.vocab_size or 2**31)
                require(
                    sample.length - 1 <= (self.options.most_positions or sample.length),
                    f"{sample.where}: it passes the model's {self.options.most_positions} positions. Shorten it.",
                )
            return TokenBatch(samples, peers)

        batch = agreed(build, _what_models_read, peers)
        if self.policy.forward is not None:
            batch.borrow_template()
        return batch

    def complete(self, batch: TokenBatch, objective: Objective, *, on_policy: bool = False) -> Inputs:
        """Fill in the log-probs that the objective needs and the samples lack, once the rest is known to be there."""
        at_hand: dict[Role, object] = {"policy": self.scores_old, "reference": self.reference, "teacher": self.teacher}
        models = [role for role, model in at_hand.items() if model]

        def check() -> tuple[Inputs, dict[str, Tensor]]:
            inputs = objective.inputs(models, batch.given(), on_policy=on_policy)
            for sample in batch.samples:
                inputs.check(sample)
            kinds = batch.kinds()
            return inputs, {name: torch.tensor([any(name not in kind for kind in kinds)]) for name in inputs.passes}

        inputs, lacking = agreed(check, lambda found: found[1], batch.peers)
        for name, role in inputs.passes.items():
            if lacking[name]:
                batch.fill(name, batch.spread(self._logprobs_of(role, batch)))
        return inputs

    def step(
        self,
        given: TokenBatch,
        objective: Objective,
        *,
        on_policy: bool = False,
        forward_only: bool = False,
        num_microbatches: int | None = None,
    ) -> Step:
        """Run every pass that comes before the objective's own, and prepare that one."""
        inputs = self.complete(given, objective, on_policy=on_policy)
        weighed = agreed(lambda: _weigh(given, objective, inputs), lambda found: found.fields, given.peers)
        batch = given if weighed.kept_N is None else given.keeping(weighed.kept_N)
        lengths = batch.lengths(whole=self.policy.balances_experts)
        total = objective.total()
        tally = Tally()
        planner = self._planner(self.policy, batch, lengths)
        counts = {"tokens/given": 0.0, "tokens/computed": 0.0}

        def prepare(indices: Iterable[int], count: int | None, *, forward_only: bool) -> Step:
            dealt = planner.deal(indices, count, may_share=not inputs.live_teacher or self._teacher_shares)
            cut = planner.cut(dealt)
            hook = LossHook(
                total=total,
                inputs=inputs,
                weighed=weighed,
                request=inputs.request(self._request()),
                tally=tally,
                teachers=self._teach(batch, dealt) if inputs.live_teacher else [],
                one_pass=self.options.one_pass,
            )
            counts["tokens/given"] += cut.given
            counts["tokens/computed"] += cut.computed
            metrics = weighed.metrics | counts
            return Step(self.policy, cut, hook, forward_only=forward_only, tally=tally, metrics=metrics)

        may_skip = self.options.skip_zero_advantages and not forward_only and not self.policy.balances_experts
        moving = total.moving_sequences(weighed) if may_skip else None
        if moving is None:
            return prepare(range(len(batch)), num_microbatches, forward_only=forward_only)
        idle = [index for index, length in enumerate(lengths) if length and index not in moving]
        if batch.peers.any(idle):
            prepare(idle, None, forward_only=True).run()  # They still count in the metrics.
        return prepare(sorted(moving), num_microbatches, forward_only=False)

    def logprobs(self, data: Iterable[object], *, local: bool = False) -> list[Tensor]:
        """The policy's, for each sample one a token; for a Tinker datum one for each of its `target_tokens`."""
        items = list(data)
        batch = self.read(items, local=local)
        if any(map(is_datum, items)):  # A custom loss may read any of them, whatever the datum's weights.
            pairs = zip(items, batch.samples, strict=True)
            batch = batch.with_samples([sample.unmasked() if is_datum(item) else sample for item, sample in pairs])
        logprobs = batch.spread(self._logprobs_of("policy", batch))
        return [values[1:] if is_datum(item) else values for item, values in zip(items, logprobs, strict=True)]

    def score(self, model: Model, batch: TokenBatch, *, top_k: int = 0) -> tuple[Tensor, Tensor]:
        """The log-probs [N, 1 + top_k] of each target and then of the best ids, and those ids."""
        table = ScoreTable(len(batch.sequence_N), top_k, batch.peers)
        request = replace(self._request(), top_k=top_k)

        def record(visit: Visit) -> None:
            index_N = visit.micro_batch.loss_index_N
            source = source_of(visit)
            if source is None:
                table.put(index_N, named_outputs(visit)["logprobs"][:, None])
            else:
                scores = two_pass(Head(source, [], to_device(batch.column("targets")[index_N, None]), request))
                table.put(index_N, scores["logprobs"], scores["ids"])

        planner = self._planner(model, batch)
        Step(model, planner.cut(planner.deal(range(len(batch)))), record).run()
        return table.shared()

    def _logprobs_of(self, role: Supplier, batch: TokenBatch) -> Tensor:
        if role == "teacher":
            return self._teacher_logprobs(batch)
        model = self.reference() if role == "reference" and self.reference else self.policy
        return self.score(model, batch)[0][:, 0]

    def _teacher_logprobs(self, batch: TokenBatch) -> Tensor:
        """From hidden states, since a teacher may be a mixture of several models' logits."""
        planner = self._planner(self.policy, batch)
        dealt = planner.deal(range(len(batch)), may_share=self._teacher_shares)
        teachers = self._teach(batch, dealt)
        cut = planner.cut(dealt)
        table = ScoreTable(len(batch.sequence_N), 0, batch.peers)
        if self.policy.is_last_stage:
            for number in range(len(cut)):
                micro_batch = cut.micro_batch(number)
                sources = [states.take(number, micro_batch) for states in teachers]
                targets_N1 = to_device(batch.column("targets")[micro_batch.loss_index_N, None])
                scores = two_pass(Head(sources[0], sources if len(sources) > 1 else [], targets_N1, self._request()))
                table.put(micro_batch.loss_index_N, scores.get("teacher_logprobs", scores["logprobs"]))
        return table.shared()[0][:, 0]

    def _teach(self, batch: TokenBatch, dealt: Dealt) -> list[TeacherStates]:
        """The forward pass of each of the teacher's models, in the student's micro-batches."""
        read = batch.as_teacher_reads()
        teachers = []
        for weight, model in self.teacher or []:
            cut = self._planner(model, read).cut(dealt)
            states = TeacherStates(weight, batch.sequence_N, cut.own)
            Step(model, cut, states).run()
            teachers.append(states)
        return teachers

    def _request(self) -> Request:
        return Request(
            group=parallel_state.get_tensor_model_parallel_group(),
            vocab_size=self.options.vocab_size,
            temperature=self.options.temperature,
            chunk_size=self.options.chunk_size,
        )

    def _planner(self, model: Model, batch: TokenBatch, lengths: list[int] | None = None) -> Planner:
        return Planner(model, self.options, batch, lengths or batch.lengths())

    @property
    def _teacher_shares(self) -> bool:
        """A teacher reads the student's micro-batches, so those may share only if it can too."""
        return not any(segments_obstacle(model.config) for _, model in self.teacher or [])


def _what_models_read(batch: TokenBatch) -> dict[str, Tensor]:
    return {
        "tokens": torch.cat([batch.starts_B, batch.tokens_T]),
        "loss_mask": batch.loss_index_T >= 0,
        "targets": batch.column("targets"),
        "teacher_prompt_tokens": batch.as_teacher_reads().tokens_T,
    }


def _weigh(batch: TokenBatch, objective: Objective, inputs: Inputs) -> Weighed:
    """Advantages, the rollout correction and the denominators."""
    metrics: dict[str, float] = {}
    if inputs.estimator is not None and batch.peers.any(batch.samples):
        estimated, metrics = estimate_advantages(batch.samples, inputs.estimator, batch.peers)
        batch.fill("advantages", [sample["advantages"] for sample in estimated])
    columns = batch.columns(inputs.columns(batch.kinds()))
    weighed = objective.total().weigh(columns, batch.sequence_N, len(batch), batch.peers)
    return replace(weighed, metrics=metrics | weighed.metrics)
