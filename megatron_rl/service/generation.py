"""Sampling calls: score their prompts on the ranks, and spread their requests over the ranks' samplers."""

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import torch
import torch.distributed as dist

from megatron_rl.base.errors import InputError
from megatron_rl.distributed import event_loop, ranks
from megatron_rl.samplers.interface import Sampler
from megatron_rl.schedule.runner import Runner
from megatron_rl.service.calls import Datum, Generate, SampledSequence, SampleResult, TopK
from megatron_rl.service.channel import Channel
from megatron_rl.service.passes import soft_step
from megatron_rl.service.queue import CallQueue, Job
from megatron_rl.types.sampling import ABSENT, Completion

_PART = 16  # This many requests of a call go to one rank, which computes their prompt once.
_POLL_SECONDS = 0.01
_MOST_SCORES = 2**24  # of one pass over several prompts, since each GPU holds all of them


def score_prompts(runner: Runner, jobs: Sequence[Job]) -> dict[Job, SampleResult]:
    """Compute what the jobs ask of their prompts, at temperature 1. Every rank must call it."""
    results: dict[Job, SampleResult] = {}
    asking: dict[Job, Generate] = {}
    tokens = top_k = 0
    for job in jobs:
        call = cast(Generate, job.call)
        tokens, top_k = tokens + len(call.prompt), max(top_k, call.topk_prompt_logprobs)
        if asking and tokens * (1 + top_k) > _MOST_SCORES:
            results |= _score_in_one_pass(runner, asking)
            asking, tokens, top_k = {}, len(call.prompt), call.topk_prompt_logprobs
        asking[job] = call
    return results | _score_in_one_pass(runner, asking)


def _score_in_one_pass(runner: Runner, asking: dict[Job, Generate]) -> dict[Job, SampleResult]:
    samples = []
    for job, call in asking.items():
        positions = torch.arange(len(call.prompt))
        is_scored = positions >= len(positions) - (call.prompt_logprobs_last_n or len(positions))
        is_scored &= call.prompt_logprobs or call.topk_prompt_logprobs > 0
        samples.append({"tokens": job.requests[0].tokens, "loss_mask": is_scored})
    batch = runner.read(samples)
    top_k = max(call.topk_prompt_logprobs for call in asking.values())
    logprobs, ids = map(batch.spread, runner.score(runner.policy, batch, top_k=top_k))
    results = {}
    for (job, call), sample, logprobs_PJ, ids_PK in zip(asking.items(), batch.samples, logprobs, ids, strict=True):
        logprobs_PJ[~sample.live] = math.nan
        k = call.topk_prompt_logprobs
        results[job] = SampleResult(
            sequences=[],
            prompt_logprobs=logprobs_PJ[:, 0].numpy().copy() if call.prompt_logprobs else None,
            prompt_top_k=TopK(ids_PK[:, :k].int().numpy(), logprobs_PJ[:, 1 : 1 + k].numpy().copy()) if k else None,
            target_logprobs=None if call.target_ids is None else _score_ids(runner, call.prompt, call.target_ids),
        )
    return results


def _score_ids(runner: Runner, prompt: Sequence[int], ids_PK: np.ndarray) -> np.ndarray:
    """Score chosen ids after each of a prompt's tokens but the last. Every rank must call it."""
    datum = Datum(model_input=np.array(prompt[:-1]), loss_fn_inputs={"target_tokens": ids_PK.clip(min=0)})
    step, logprobs = soft_step(runner, [datum], forward_only=True)
    step.run()
    return np.where(ids_PK < 0, np.float32(0), logprobs()[0])


@dataclass
class _Progress:
    """A job that is being decoded, with the outcome of each finished part by its first request's number."""

    job: Job
    parts: dict[int, list[Completion] | Exception] = field(default_factory=dict)


class Generation:
    """Decodes the jobs of one source, and lets in more as they come. Every rank must make it and call `run`.

    The main thread belongs to the sampler meanwhile. So a second thread on each rank hands it that rank's requests,
    and exchanges new jobs and finished completions with the other ranks.
    """

    def __init__(
        self, channel: Channel, queue: CallQueue | None, replica: ranks.Replica, is_stopping: Callable[[], bool]
    ) -> None:
        self._channel = channel
        self._queue = queue
        self._is_stopping = is_stopping
        places = channel.all_gather((replica.member, replica.number))
        # Replicas take turns, so that a few requests already keep all of them busy.
        self._owners = itertools.cycle(sorted(range(len(places)), key=places.__getitem__))

    def run(self, sampler: Sampler, jobs: list[Job], scored: dict[Job, SampleResult]) -> None:
        """Complete the jobs, and append to `jobs` those that join. An error leaves some of them unfinished."""
        ended: Future[None] = Future()
        relay = event_loop.submit(event_loop.in_thread(lambda: self._relay(sampler, jobs, scored, ended)))
        try:
            sampler.run_until(relay)
        except InputError:
            ended.set_result(None)
            wait([relay])  # The channel must be free again.
            raise

    def _relay(self, sampler: Sampler, jobs: list[Job], scored: dict[Job, SampleResult], ended: Future[None]) -> None:
        source = cast(Generate, jobs[0].call).source
        unfinished: dict[int, _Progress] = {}
        own: dict[tuple[int, int], Future] = {}
        started = 0
        while unfinished or started < len(jobs):
            for number, job in enumerate(jobs[started:], started):
                unfinished[number] = _Progress(job)
                for first in range(0, len(job.requests), _PART):
                    if next(self._owners) == dist.get_rank():
                        own[number, first] = event_loop.submit(sampler.generate(job.requests[first : first + _PART]))
            started = len(jobs)
            wait([ended, *own.values()], _POLL_SECONDS, FIRST_COMPLETED)

            finished = {key: _outcome(own.pop(key)) for key in [key for key in own if own[key].done()]}
            joining = [] if self._queue is None else self._queue.take_joining(source)
            news = self._channel.all_gather((finished, bool(joining), ended.done() or self._is_stopping()))
            for (number, first), outcome in (item for of_rank, _, _ in news for item in of_rank.items()):
                progress = unfinished[number]
                progress.parts[first] = outcome
                if len(progress.parts) * _PART >= len(progress.job.requests):
                    self._finish(unfinished.pop(number), scored.get(progress.job))
            if any(has_joining for _, has_joining, _ in news):
                sent = self._channel.broadcast(joining)
                jobs += joining or sent  # The first rank keeps its own, which have the callers' futures.
            if any(must_end for _, _, must_end in news):
                for future in own.values():
                    future.cancel()
                return

    def _finish(self, progress: _Progress, scored: SampleResult | None) -> None:
        """Give a job its result, on the first rank."""
        if self._queue is None:
            return
        job, call = progress.job, cast(Generate, progress.job.call)
        completions: list[Completion] = []
        for _, part in sorted(progress.parts.items()):
            if isinstance(part, Exception):
                job.future.set_exception(part)
                return
            completions += part
        # A cut or greedy draw is not from the distribution whose top-k the sampler reports.
        if call.record_as and call.temperature > 0 and not job.requests[0].is_cut:
            for sequence_id, completion in zip(call.record_as, completions, strict=True):
                self._queue.records.add(sequence_id, completion)
        sequences = [_as_sequence(completion, call.topk_sample_logprobs) for completion in completions]
        job.future.set_result(replace(scored or SampleResult(sequences=[]), sequences=sequences))


def _outcome(future: Future[list[Completion]]) -> list[Completion] | Exception:
    """Return some requests' completions, or their error in a form that can be sent to the first rank."""
    if error := future.exception():
        return InputError(str(error)) if isinstance(error, InputError) else RuntimeError(repr(error))
    if any(math.isnan(logprob) for completion in future.result() for logprob in completion.logprobs):
        return InputError("The model's logits are not finite. Load an earlier checkpoint, or raise the temperature.")
    return future.result()


def _as_sequence(completion: Completion, k: int) -> SampledSequence:
    top_k = None
    if k:
        logprobs_TK = np.array(completion.topk_logprobs, np.float32)[:, :k]
        ids_TK = np.array(completion.topk_ids, np.int32)[:, :k].copy()
        top_k = TopK(ids_TK, np.where(logprobs_TK > ABSENT, logprobs_TK, np.float32("nan")))
    return SampledSequence(
        tokens=completion.tokens,
        logprobs=completion.logprobs,
        stop_reason="length" if completion.truncated else "stop",
        top_k=top_k,
    )
