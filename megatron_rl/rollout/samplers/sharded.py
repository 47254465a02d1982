"""The sampler that decodes with the training model itself, so that it has no weights of its own."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch.distributed as dist

from megatron_rl import ranks
from megatron_rl.engine import Engine
from megatron_rl.rollout.samplers.interface import Sampler
from megatron_rl.sampling import Completion, SamplingRequest


class ShardedSampler(Sampler):
    """Decoding takes every rank, while each rank's rollout function asks when it likes.

    So each call is a meeting, at which all ranks pool their requests. A rank that is done goes on coming, with none.
    """

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._engine: Engine | None = None
        self._lock = threading.Lock()  # A rollout function may ask from several threads.

    def update_weights(self, policy: Engine) -> None:
        self._engine = policy

    def sample(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        return self._meet(list(requests)) or []

    @contextmanager
    def serving(self) -> Iterator[None]:
        try:
            yield
        finally:
            while self._meet(None) is not None:
                pass

    def _meet(self, requests: list[SamplingRequest] | None) -> list[Completion] | None:
        """This rank's completions; None once every rank is done."""
        assert self._engine is not None, "update_weights comes before sample"
        with self._lock:
            pooled = ranks.gather(requests)
            if all(own is None for own in pooled):
                return None
            completions = self._engine.decode([one for own in pooled for one in own or []], batch_size=self._batch_size)
        first = sum(len(own or []) for own in pooled[: dist.get_rank()])
        return completions[first : first + len(requests or [])]
