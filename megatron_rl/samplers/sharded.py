"""The sampler that decodes with the training model itself, so that it has no weights of its own."""

import threading
from collections.abc import Sequence

from megatron_rl.distributed import ranks
from megatron_rl.engine import Engine
from megatron_rl.samplers.interface import LocalSampler
from megatron_rl.types.sampling import Completion, SamplingRequest


class ShardedSampler(LocalSampler):
    """Decoding takes every rank, while each rank's episodes ask when they like.

    So each call is a meeting, at which the ranks of a replica pool their requests, in the order of their ranks. A rank
    that is done goes on coming, with none.
    """

    def __init__(self, batch_size: int, replica: ranks.Replica) -> None:
        super().__init__()
        self._batch_size = batch_size
        self._replica = replica
        self._engine: Engine | None = None
        self._lock = threading.Lock()  # A rollout function may ask from several threads.

    def update_weights(self, policy: Engine) -> None:
        self._engine = policy

    def sample(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        return self._meet(list(requests)) or []

    def _help_others(self) -> None:
        while self._meet(None) is not None:
            pass

    def _meet(self, requests: list[SamplingRequest] | None) -> list[Completion] | None:
        """This rank's completions; None once every rank is done."""
        assert self._engine is not None, "update_weights comes before sample"
        with self._lock:
            counts = ranks.all_gather_object(None if requests is None else len(requests))
            if all(count is None for count in counts):
                return None
            if not any(counts):
                return []
            pooled = self._replica.gather(requests or [])
            together = [request for own in pooled for request in own]
            completions = self._engine.decode(together, batch_size=self._batch_size, local=True)
        first = sum(map(len, pooled[: self._replica.member]))
        return completions[first : first + len(requests or [])]
