"""What a sampler must do, and how one in this process serves episodes that run concurrently."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeVar

from megatron_rl.base.errors import InputError
from megatron_rl.distributed import event_loop
from megatron_rl.engine import Engine
from megatron_rl.types.sampling import Completion, SamplingRequest

T = TypeVar("T")

Asked = tuple[Sequence[SamplingRequest], asyncio.Future[list[Completion]]]

_QUIET_SECONDS = 0.005  # Requests that follow each other this closely are decoded together.
_IDLE_SECONDS = 0.02


class Sampler(ABC):
    """Token ids in, token ids out."""

    @abstractmethod
    def update_weights(self, policy: Engine) -> None:
        """Called on every rank, once the weights have changed."""

    @abstractmethod
    def sample(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        """Called on each rank for its own requests, any number of times, within `serving`."""

    @abstractmethod
    async def ask(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        """The same for code on the background loop, at any time. The answer may have to wait for `attend`."""

    @abstractmethod
    def attend(self, until: Future[T]) -> None:
        """Do the main thread's part of what is asked, until that is done. Called within `serving`."""

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Every rank enters and leaves this together, whether it has requests or not.

        Any error but an `InputError` leaves at once, since the other ranks may be inside a collective.
        """
        try:
            yield
        except InputError:
            self._help_others()
            raise
        self._help_others()

    def _help_others(self) -> None:  # noqa: B027
        """Until they are done too."""


class LocalSampler(Sampler):
    """Decodes on the main thread, all at once what has been asked since it last did."""

    def __init__(self) -> None:
        self._asked: list[Asked] = []

    async def ask(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        answer = asyncio.get_running_loop().create_future()
        self._asked.append((requests, answer))
        return await answer

    def attend(self, until: Future[T]) -> None:
        """It leaves no request behind, so that later rollouts' tools and rewards have work while the ranks train."""
        while True:
            is_done = until.done()
            asked = event_loop.run(self._collect())
            if is_done and not asked:
                return
            # Even with no requests, since other ranks may be waiting to decode theirs.
            completions = self.sample([request for requests, _ in asked for request in requests])
            event_loop.loop().call_soon_threadsafe(_deliver, asked, completions)
            if not asked:
                wait([until], _IDLE_SECONDS)

    async def _collect(self) -> list[Asked]:
        count = -1
        while count != len(self._asked):
            count = len(self._asked)
            await asyncio.sleep(_QUIET_SECONDS)
            for _ in range(8):  # An answer takes some turns of the loop to become the next episode's request.
                await asyncio.sleep(0)
        asked, self._asked = self._asked, []
        return asked


def _deliver(asked: Sequence[Asked], completions: list[Completion]) -> None:
    start = 0
    for requests, answer in asked:
        if not answer.cancelled():
            answer.set_result(completions[start : start + len(requests)])
        start += len(requests)
