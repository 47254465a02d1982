"""Divides requests among the replicas of a model, and brings their completions together again."""

from collections.abc import Sequence

from megatron.core import parallel_state

from megatron_rl.distributed import ranks
from megatron_rl.distributed.host_groups import ensure_host_groups
from megatron_rl.types.sampling import Completion, SamplingRequest


class ReplicaSplit:
    """The requests that each replica decodes. This rank's are in `own`. Every rank must build one together.

    Every rank gives the same requests. With `local`, each DP rank gives its own, which only its CP ranks divide.
    """

    def __init__(self, requests: Sequence[SamplingRequest], *, local: bool) -> None:
        ensure_host_groups()  # One replica may end long before another.
        if local:
            self._group = parallel_state.get_context_parallel_group()
        else:
            self._group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        self._indices = _assign(requests, self._group.size())[self._group.rank()]
        self.own = [requests[index] for index in self._indices]

    def all_gather(self, completions: Sequence[Completion]) -> list[Completion]:
        """Turn the completions of `own` into those of all the requests, in their order. Every rank must call it."""
        by_index = dict(zip(self._indices, completions, strict=True))
        for others in ranks.all_gather_object(by_index, self._group):
            by_index |= others
        return [by_index[index] for index in range(len(by_index))]


def _assign(requests: Sequence[SamplingRequest], num_replicas: int) -> list[list[int]]:
    """Return the indices of each replica's requests. A prompt's stay together, unless there are too few prompts."""
    by_prompt: dict[tuple[int, ...], list[int]] = {}
    for index, request in enumerate(requests):
        by_prompt.setdefault(tuple(request.tokens), []).append(index)
    parts = max(1, num_replicas // max(1, len(by_prompt)))
    by_replica: list[list[int]] = [[] for _ in range(num_replicas)]
    requests_before = 0
    for indices in by_prompt.values():
        for part in range(min(parts, len(indices))):
            group = indices[part::parts]
            twice_midpoint = 2 * requests_before + len(group)  # Doubling keeps the arithmetic in integers.
            replica = twice_midpoint * num_replicas // (2 * len(requests))  # where the group's middle request falls
            by_replica[replica] += group
            requests_before += len(group)
    return by_replica
