"""The sampler that decodes with the training model itself, so that it has no weights of its own."""

import threading
from collections.abc import Sequence

from megatron_rl.distributed import ranks
from megatron_rl.engine import Engine
from megatron_rl.samplers.local import LocalSampler
from megatron_rl.types.sampling import Completion, SamplingRequest


class ShardedSampler(LocalSampler):
    """Decodes with the sharded policy, which takes every rank, though each rank makes requests when it likes.

    So decoding goes in collective rounds. In each, the ranks of a replica pool their requests, in rank order. A rank
    that is done keeps joining the rounds, with no requests.
    """

    def __init__(self, batch_size: int, replica: ranks.Replica) -> None:
        super().__init__()
        self._batch_size = batch_size
        self._replica = replica
        self._engine: Engine | None = None
        self._lock = threading.Lock()  # A rollout function may sample from several threads.

    def update_weights(self, policy: Engine) -> None:
        self._engine = policy

    def decode(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        return self._decode_round(list(requests)) or []

    def _wait_for_other_ranks(self) -> None:
        while self._decode_round(None) is not None:
            pass

    def _decode_round(self, requests: list[SamplingRequest] | None) -> list[Completion] | None:
        """Join one round, and return this rank's completions. Every rank must call it.

        A rank that is done passes None. The result is None once all ranks have done so.
        """
        assert self._engine is not None, "update_weights comes before sampling"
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
