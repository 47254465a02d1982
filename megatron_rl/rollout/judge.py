"""Running the rewards over a rollout: in order or side by side, and under a time limit."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Sequence
from functools import cached_property, partial

from megatron_rl.errors import InputError, brief
from megatron_rl.rollout import background
from megatron_rl.rollout.responses import Response
from megatron_rl.rollout.rewards import Reward
from megatron_rl.rollout.watchdog import Overdue, Watchdog

_FAILURES = (Exception, SystemExit, asyncio.CancelledError, Overdue)


class Judge:
    """Fills in each response's rewards, or its failure.

    Up to `concurrency` calls of an async reward overlap. A blocking reward is called once at a time and in order,
    unless it is given `workers`.
    """

    def __init__(self, rewards: Sequence[Reward], seconds: float, *, workers: int = 0, concurrency: int = 256) -> None:
        self.rewards = rewards
        self._seconds = seconds
        self._workers = workers
        self._async_slots = asyncio.Semaphore(concurrency)
        self._thread_slots = asyncio.Semaphore(max(1, workers))
        self._watchdog = Watchdog(seconds)

    def score(self, responses: Sequence[Response], step: int) -> None:
        """On the main thread, where a reward may use signals and where it can be interrupted."""
        if threading.current_thread() is not threading.main_thread():
            background.run(self.score_aside(responses, step))
            return
        with self._watchdog.watching():
            for reward in self.rewards:
                if reward.is_async or self._workers:
                    self._loop.run_until_complete(self._watched(reward, responses, step))
                else:
                    self._in_order(reward, responses, step)

    async def score_aside(self, responses: Sequence[Response], step: int) -> None:
        """While the main thread trains."""
        for reward in self.rewards:
            await self._side_by_side(reward, responses, step)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the whole run, so that a reward may keep its HTTP session."""
        return asyncio.new_event_loop()

    def _in_order(self, reward: Reward, responses: Sequence[Response], step: int) -> None:
        def attempt(some: Sequence[Response]) -> str | None:
            try:
                self._watchdog.restart()
                result = reward.call(some, step)
                if inspect.isawaitable(result):
                    result = self._loop.run_until_complete(result)
                reward.record(some, result)
                self._watchdog.pause()
            except _FAILURES as error:
                self._watchdog.pause()
                return self._explain(error)
            return None

        if reward.is_batched and len(responses) > 1 and attempt(responses) is None:
            return
        for response in responses:  # One by one, a failure is known by its sample.
            _note(reward, response, attempt([response]))

    async def _watched(self, reward: Reward, responses: Sequence[Response], step: int) -> None:
        """An async reward that blocks stops the loop's own timers, so only the watchdog can end it."""
        scoring = asyncio.ensure_future(self._side_by_side(reward, responses, step, self._watchdog))
        while not scoring.done():
            self._watchdog.restart()
            await asyncio.wait([scoring], timeout=self._seconds / 4)
        self._watchdog.pause()
        scoring.result()

    async def _side_by_side(
        self, reward: Reward, responses: Sequence[Response], step: int, watchdog: Watchdog | None = None
    ) -> None:
        async def attempt(some: Sequence[Response]) -> str | None:
            call = partial(reward.call, some, step)
            async with self._async_slots if reward.is_async else self._thread_slots:
                limit = asyncio.timeout(self._seconds)
                try:
                    if watchdog:
                        watchdog.restart()
                    async with limit:
                        result = call() if reward.is_async else await background.in_thread(call)
                        reward.record(some, await result if isinstance(result, Awaitable) else result)
                except _FAILURES as error:
                    return self._explain(Overdue() if limit.expired() else error)
            return None

        if reward.is_batched and len(responses) > 1 and await attempt(responses) is None:
            return
        failures = await asyncio.gather(*(attempt([response]) for response in responses))
        for response, failure in zip(responses, failures, strict=True):
            _note(reward, response, failure)

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, Overdue):
            return f"no result within rl.reward_timeout_seconds, {self._seconds:g}"
        if "signal only works in main thread" in str(error):
            return "it uses signals, which need the main thread, so rl.max_staleness and rl.reward_workers must be 0"
        return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def _note(reward: Reward, response: Response, failure: str | None) -> None:
    if failure is not None:
        response.failure = (
            f"{response.prompt.where}: the reward '{reward.name}' failed on the completion "
            f"{brief(response.text, 200)}: {failure}"
        )
