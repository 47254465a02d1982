"""The interface of every sampler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from megatron_rl.base.errors import InputError
from megatron_rl.distributed import event_loop
from megatron_rl.engine import Engine
from megatron_rl.types.sampling import Completion, SamplingRequest

T = TypeVar("T")

Generate = Callable[[Sequence[SamplingRequest]], list[Completion]]  # the blocking form of `Sampler.generate`


class Sampler(ABC):
    """Completes token ids with the policy's weights.

    Each rank makes its own requests, from the background event loop. Answering them may take collectives, which the
    main threads of all ranks join within `run_until` or `run_blocking`.
    """

    @abstractmethod
    async def generate(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        """Complete this rank's requests. Await it at any time, though the answer may have to wait for `run_until`."""

    @abstractmethod
    def update_weights(self, policy: Engine) -> None:
        """Sample with the policy's current weights from now on. Every rank must call it."""

    def awake(self) -> AbstractContextManager[None]:
        """Return a rollout's context, in which the sampler may have the trainer's memory. Every rank must enter it.

        `update_weights` comes before it, and `run_until` and `run_blocking` within it.
        """
        return nullcontext()

    def run_until(self, future: Future[T]) -> T:
        """Serve requests until each rank's future is done, and return this rank's result. Every rank must call it."""
        self.run_blocking(lambda _: self._serve_until(future))
        return future.result()

    def run_blocking(self, work: Callable[[Generate], T]) -> T:
        """Call `work` with a blocking `generate`, then serve the other ranks until they end. Every rank must call it.

        `work` stays on the calling thread, where a user's rollout function can use signals and be interrupted. Any
        error but an `InputError` is raised at once, since the other ranks may be inside a collective.
        """
        try:
            result = work(self._generate_blocking)
        except InputError:
            self._wait_for_other_ranks()
            raise
        self._wait_for_other_ranks()
        return result

    def close(self) -> None:  # noqa: B027
        """Release what the sampler holds outside this process, such as connections, without waiting."""

    def _generate_blocking(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        future = event_loop.submit(self.generate(requests))
        self._serve_until(future)
        return future.result()

    @abstractmethod
    def _serve_until(self, future: Future[T]) -> None:
        """Do the main thread's part of answering requests, until this rank's future is done."""

    def _wait_for_other_ranks(self) -> None:  # noqa: B027
        """Keep joining the sampler's collectives until no rank has requests."""
