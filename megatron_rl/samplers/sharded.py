"""The sampler that decodes with the training model itself, so that it has no weights of its own."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from megatron.core import parallel_state

from megatron_rl.decoding.decoder import Decoder
from megatron_rl.distributed import event_loop, ranks
from megatron_rl.engine import Engine
from megatron_rl.samplers.interface import Generate, Sampler
from megatron_rl.samplers.local import IDLE_SECONDS, LocalOptions, until_quiet
from megatron_rl.types import kept_memory
from megatron_rl.types.sampling import Completion, SamplingRequest

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ShardedOptions(LocalOptions):
    """The keys under `rl.sampler.sharded`."""

    batch_size: int = 256
    """The most sequences that run at a time, in each replica of the model. Fewer do while its cache is full."""


@dataclass(eq=False)
class _Call:
    """One call of `generate`."""

    requests: Sequence[SamplingRequest]
    answer: Future[list[Completion]] = field(default_factory=Future)
    ids: list[int] = field(default_factory=list)
    finished: dict[int, Completion] = field(default_factory=dict)


class _News(NamedTuple):
    """What a rank tells the others of its replica before a step."""

    cp_rank: int  # Each CP rank has a decoder of its own, which takes that rank's requests.
    requests: list[SamplingRequest]
    aborted: list[int]
    is_decoding: bool
    is_done: bool
    problem: str | None  # that ends sampling


class ShardedSampler(Sampler):
    """Feeds the Engine's decoder, which takes all ranks of a replica, though each rank makes requests when it likes.

    So before each step, those ranks pool their new requests and their aborts, in rank order. A rank that is done keeps
    stepping for the others. The decoder's cache exists only within `run_until` and `run_blocking`.
    """

    _decoder: Decoder

    def __init__(self, batch_size: int, replica: ranks.Replica) -> None:
        self._batch_size = batch_size
        self._replica = replica
        self._device = ranks.device()
        self._queue: deque[_Call] = deque()
        self._calls: dict[int, _Call] = {}  # by the id of each of their unfinished requests
        self._wake = threading.Event()
        self._stepping = threading.Lock()  # A rollout function may sample from several threads, and any may step.
        self._failure: BaseException | None = None
        self._is_busy = False  # whether the last round had work, on any rank that this one steps with
        self._all_done = False

    def update_weights(self, policy: Engine) -> None:
        self._decoder = policy.decoder

    async def generate(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        """Complete this rank's requests, which join the next step. Cancelling the call aborts them."""
        return await asyncio.wrap_future(self._submit(requests))

    def run_blocking(self, work: Callable[[Generate], T]) -> T:
        self._failure, self._is_busy, self._all_done = None, False, False
        try:
            self._decoder.start(self._batch_size)
            return super().run_blocking(work)
        finally:
            self._decoder.release()
            for request_id in self._calls:  # An error left them unfinished.
                self._decoder.abort(request_id)
            self._calls.clear()

    def _submit(self, requests: Sequence[SamplingRequest]) -> Future[list[Completion]]:
        self._decoder.check(requests)
        call = _Call(requests)
        self._queue.append(call)
        self._wake.set()
        return call.answer

    def _generate_blocking(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        answer = self._submit(requests)
        # The last thread to leave goes on until the other ranks' requests are done too, since those need this rank.
        while not answer.done() or (self._is_busy and not (self._queue or self._calls or self._stepping.locked())):
            if not self._stepping.acquire(blocking=False):
                wait([answer], IDLE_SECONDS)
                continue
            try:
                self._round(is_done=False)
            finally:
                self._stepping.release()
        return answer.result()

    def _serve_until(self, future: Future[T]) -> None:
        # Later rollouts' requests are finished too, so that their tools and rewards have work while the ranks train.
        future.add_done_callback(lambda _: self._wake.set())
        while self._is_busy or not self._all_done:
            is_done = future.done()
            if not self._is_busy:  # Requests that start together then share a step, and its rounding, in every run.
                event_loop.run(until_quiet(self._queue))
            self._wake.clear()
            self._round(is_done=is_done)
            if not (self._is_busy or self._all_done or future.done() != is_done):
                self._wake.wait(IDLE_SECONDS)

    def _wait_for_other_ranks(self) -> None:
        with self._stepping:
            while self._is_busy or not self._all_done:
                self._round(is_done=True)

    def _round(self, *, is_done: bool) -> None:
        """Pool the ranks' news, and take a step if there is work. All ranks that step together must call it."""
        if self._failure is not None:  # in another thread, which left the decoder in the middle of a step
            raise self._failure
        try:
            if self._device.type == "cuda":  # A user's thread starts with the node's first GPU.
                torch.cuda.set_device(self._device)
            self._pool_news(is_done)
            self._deliver(self._decoder.step() if self._is_busy else {})
        except BaseException as error:
            self._failure = error
            raise

    def _pool_news(self, is_done: bool) -> None:
        """Give the decoder the new requests and the aborts of all its ranks, and learn what state the others are in."""
        decoder = self._decoder
        calls = [self._queue.popleft() for _ in range(len(self._queue))]
        calls = [call for call in calls if not call.answer.cancelled()]
        aborted = [request_id for request_id, call in self._calls.items() if call.answer.cancelled()]
        requests = [request for call in calls for request in call.requests]
        cp_rank = parallel_state.get_context_parallel_rank()
        own = _News(cp_rank, requests, aborted, decoder.has_requests, is_done, kept_memory.excess())
        pooled = self._replica.gather(own)
        for member, news in enumerate(pooled):
            if news.cp_rank != own.cp_rank:
                continue
            for request_id in news.aborted:
                decoder.abort(request_id)
                self._calls.pop(request_id, None)
            ids = [decoder.add(request) for request in news.requests]
            if member == self._replica.member:
                self._track(calls, ids)
        is_busy = any(news.is_decoding or news.requests for news in pooled)
        state = (is_busy, all(news.is_done for news in pooled), [news.problem for news in pooled])
        states = ranks.all_gather_object(state) if decoder.in_lockstep else [state]
        ranks.raise_first(problem for _, _, problems in states for problem in problems)
        self._is_busy = any(is_busy for is_busy, _, _ in states)
        self._all_done = all(all_done for _, all_done, _ in states)

    def _track(self, calls: Sequence[_Call], ids: Sequence[int]) -> None:
        """Give each new call the ids of its requests, which are in the calls' order."""
        remaining = iter(ids)
        for call in calls:
            call.ids = [next(remaining) for _ in call.requests]
            self._calls |= dict.fromkeys(call.ids, call)
            _answer_if_finished(call)

    def _deliver(self, finished: dict[int, Completion]) -> None:
        for request_id, completion in finished.items():
            if call := self._calls.pop(request_id, None):
                call.finished[request_id] = completion
                _answer_if_finished(call)


def _answer_if_finished(call: _Call) -> None:
    if len(call.finished) == len(call.ids):
        with suppress(InvalidStateError):  # It may be cancelled at any moment.
            call.answer.set_result([call.finished[request_id] for request_id in call.ids])
