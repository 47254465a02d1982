"""Tinker's `forward` and `forward_backward`: a loss that is summed over tokens, and every target's log-prob."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.base.errors import brief, require
from megatron_rl.distributed.data_parallel import ALONE
from megatron_rl.learner.learner import Learner
from megatron_rl.objectives.loss import Loss
from megatron_rl.objectives.losses.tinker import objective_for, tinker_objective
from megatron_rl.objectives.metrics import Metric
from megatron_rl.objectives.objective import Objective
from megatron_rl.objectives.tokens import Tokens
from megatron_rl.objectives.weighted_sum import WeightedSum
from megatron_rl.schedule.runner import Runner
from megatron_rl.schedule.scores import ScoreTable
from megatron_rl.schedule.step import Step
from megatron_rl.service.calls import Datum, ForwardBackward, PassResult
from megatron_rl.types.samples import SAMPLING_TOP_K, Sample, as_numbers
from megatron_rl.types.tinker import as_samples

_Logprobs = Callable[[], list[np.ndarray]]  # Every rank must call it, once the step has run.

# Tinker's losses, with our name for each. No other name is looked up, since one may be a path to import.
_LOSSES = {name: name for name in ("cross_entropy", "importance_sampling", "ppo", "cispo", "dro", "gspo")}
_LOSSES["stable_reinforce"] = "score_centered"
_MOST_TOKENS = 2**24  # of one call. Float32 counts exactly up to there.
_MOST_TARGETS = 2**26  # of one call, once its soft targets are padded to one width
_LARGEST_SETTING = 1e30  # torch refuses a number that float32 can't hold.


class _OverCounted(Objective):
    """Sums its losses over the tokens that a sample marks as `counted`.

    Tinker returns the log-prob of every target, so a sample's `loss_mask` must take in the others too.
    """

    def total(self) -> WeightedSum:
        total = super().total()
        return replace(total, terms=[replace(term, mask="counted") for term in total.terms])


@dataclass(frozen=True, kw_only=True)
class _SoftCrossEntropy(Loss):
    """Cross-entropy with several weighted targets for each token, which the head scores as a stored teacher's ids."""

    table: ScoreTable  # receives those targets' log-probs, in each token's `table_row`
    needs = ("teacher_topk_ids", "target_weights", "table_row")

    def per_token(self, tokens: Tokens) -> Tensor:
        return -(tokens.target_weights * tokens.topk_logprobs).sum(1)

    def metrics(self, tokens: Tokens) -> dict[str, Metric]:
        logprobs_NJ, ids_NJ = (F.pad(values, (1, 0)) for values in (tokens.topk_logprobs, tokens.teacher_topk_ids))
        self.table.put(tokens.table_row.long(), logprobs_NJ, ids_NJ)
        return {}


def check_pass(call: ForwardBackward, seq_length: int) -> None:
    """Refuse an unknown loss, and data that is too large or misshapen. The ranks check the values later."""
    require(call.problem is None, str(call.problem))
    require(call.loss_fn in _LOSSES, f"loss_fn: {brief(call.loss_fn)} is not served. Choose from {', '.join(_LOSSES)}.")
    for key, value in call.loss_fn_config.items():
        require(
            isinstance(value, str) or abs(value) <= _LARGEST_SETTING,
            f"loss_fn_config: {brief(key)} is {brief(value)}. Give a number of at most {_LARGEST_SETTING:g}.",
        )
    for index, datum in enumerate(call.data):
        length, targets = len(datum.model_input), datum.loss_fn_inputs.get("target_tokens")
        require(
            0 < length <= seq_length,
            f"sample {index}: model_input has {length} tokens. Give from 1 to the server's seq_length, {seq_length}.",
        )
        ranks = (1, 2) if call.loss_fn == "cross_entropy" else (1,)
        require(
            targets is not None and targets.ndim in ranks and len(targets) == length and targets.size,
            f"sample {index}: target_tokens must have the shape ({length},), or for cross_entropy ({length}, K).",
        )
    tokens = sum(len(datum.model_input) for datum in call.data)
    require(
        tokens <= _MOST_TOKENS and tokens * _width(call.data) <= _MOST_TARGETS,
        f"A call may have {_MOST_TOKENS:,} tokens and {_MOST_TARGETS:,} targets. Split the data over several calls.",
    )


def run_pass(learner: Learner, call: ForwardBackward) -> PassResult:
    """Run a call that has passed `check_pass`. Every rank must call it.

    Bad data raises on all ranks before the gradient is touched.
    """
    objective = tinker_objective(_LOSSES[call.loss_fn], call.loss_fn_config)
    if not call.data:
        return PassResult(logprobs=[], metrics={"loss:sum": 0.0})
    runner = learner.runner
    if any(datum.loss_fn_inputs["target_tokens"].ndim == 2 for datum in call.data):
        require(not call.loss_fn_config, "loss_fn_config: cross_entropy with soft targets takes none. Remove it.")
        step, logprobs = soft_step(runner, call.data, forward_only=call.forward_only)
    else:
        step, logprobs = _plain_step(runner, call, objective)
    with nullcontext() if call.forward_only else learner.optimizer.accumulating():
        step.run()
    return PassResult(logprobs=logprobs(), metrics={"loss:sum": step.metrics()["loss"]})


def soft_step(runner: Runner, data: Sequence[Datum], *, forward_only: bool) -> tuple[Step, _Logprobs]:
    """Prepare cross-entropy on datums that may have several targets for each token. Every rank must call it."""
    shapes = [datum.loss_fn_inputs["target_tokens"].shape for datum in data]
    lengths = [shape[0] for shape in shapes]
    table = ScoreTable(sum(lengths), _width(data), ALONE)
    objective = Objective({"cross_entropy": _SoftCrossEntropy(table=table)}, aggregation="token-sum")

    def logprobs() -> list[np.ndarray]:
        parts = zip(table.all_reduce()[0][:, 1:].split(lengths), shapes, strict=True)
        return [part[:, : math.prod(shape[1:])].numpy().copy().reshape(shape) for part, shape in parts]

    return runner.step(runner.read(_soft_samples(data)), objective, forward_only=forward_only), logprobs


def _plain_step(runner: Runner, call: ForwardBackward, objective: Objective) -> tuple[Step, _Logprobs]:
    """Prepare any loss on datums with one target for each token. Every rank must call it."""
    batch = runner.read(_samples(call, objective))
    objective = _OverCounted(objective.losses, aggregation="token-sum")
    step = runner.step(batch, objective, forward_only=call.forward_only, keeps_logprobs=True)

    def logprobs() -> list[np.ndarray]:
        assert step.logprobs is not None
        return [values[1:].numpy() for values in step.logprobs()]

    return step, logprobs


def _width(data: Sequence[Datum]) -> int:
    """Find the most targets that any token has."""
    return max((datum.loss_fn_inputs["target_tokens"][0].size for datum in data), default=1)


def _samples(call: ForwardBackward, objective: Objective) -> list[Sample]:
    """Read datums with one target for each token as samples for `_OverCounted`."""
    recorded = SAMPLING_TOP_K if call.loss_fn == "stable_reinforce" else ()
    items = []
    for datum in call.data:
        inputs = {key: values for key, values in datum.loss_fn_inputs.items() if key not in recorded}
        items.append({"model_input": datum.model_input, "loss_fn_inputs": inputs})
    objective_for(items, objective, ALONE)  # It refuses inputs that the loss doesn't read.
    (loss,) = objective.losses.values()
    samples = []
    for datum, sample in zip(call.data, as_samples(items), strict=True):
        live = sample.live
        fields = {name: _shifted(torch.from_numpy(datum.loss_fn_inputs[name])) for name in recorded}
        for name in sample.keys() & {"sampling_logprobs", "advantages"}:
            fields[name] = torch.where(live, sample[name], 0)
        if call.loss_fn == "gspo" and "sequence_ratio_mask" not in sample:
            fields["sequence_ratio_mask"] = live.float()
        if loss.scales_with_advantage and "advantages" in fields:  # A sample with none then skips backward.
            fields["counted"] = fields["advantages"] != 0
        else:
            fields["counted"] = live
        samples.append(sample.updated(**fields, loss_mask=_shifted(torch.where(live, sample["loss_mask"], 1)[1:])))
    return samples


def _soft_samples(data: Sequence[Datum]) -> list[Sample]:
    """Read datums with several targets for each token as samples for `_SoftCrossEntropy`."""
    width, first_row, samples = _width(data), 0, []
    for index, datum in enumerate(data):
        where, inputs, length = f"sample {index}", datum.loss_fn_inputs, len(datum.model_input)
        others = inputs.keys() - {"target_tokens", "weights"}
        require(not others, f"{where}: beside soft targets, only weights are read. Remove {brief(sorted(others))}.")
        targets = inputs["target_tokens"]
        weights = inputs.get("weights", np.ones(targets.shape))
        require(weights.shape == targets.shape, f"{where}: weights must have target_tokens' shape, {targets.shape}.")
        ids_NK = as_numbers(targets, "targets", where).reshape(length, -1)
        weights_NK = as_numbers(weights, "weights", where).reshape(length, -1)
        padding = (0, width - ids_NK.shape[1])
        fields = {
            "tokens": torch.cat([as_numbers(datum.model_input, "tokens", where), ids_NK[-1, :1]]),
            "loss_mask": _shifted(torch.ones(length)),
            "teacher_topk_ids": _shifted(F.pad(ids_NK, padding)),
            "target_weights": _shifted(F.pad(weights_NK, padding)),
            "table_row": _shifted(torch.arange(first_row, first_row + length)),
        }
        samples.append(Sample(fields, where))
        first_row += length
    return samples


def _shifted(values: Tensor) -> Tensor:
    """Turn a datum's field into a sample's, which has one more entry at the start."""
    return torch.cat([torch.zeros_like(values[:1]), values])
