"""Carries the experts that the sampler chose for each request over to the samples that a user's function returns."""

from collections.abc import Sequence

import numpy as np

from megatron_rl.types.samples import ROUTES, Sample
from megatron_rl.types.sampling import Completion


class RouteRecorder:
    """Remembers requests' MoE routes and matches them to samples by their ids, so a user's function needn't."""

    def __init__(self) -> None:
        self._recorded: list[tuple[bytes, np.ndarray]] = []

    def record(self, context: Sequence[int], completion: Completion) -> None:
        """Remember the routes of one request, if the sampler returned them."""
        if completion.routed_experts is not None:
            ids = np.array([*context, *completion.tokens], dtype=np.int64)
            self._recorded.append((ids.tobytes(), completion.routed_experts))

    def added_to(self, sample: Sample) -> Sample:
        """Return the sample with its `routed_experts`, which are -1 for tokens that no request covered.

        A later turn reads the earlier ones again, but each token keeps the experts that it was first sampled with.
        """
        if not self._recorded or ROUTES in sample:
            return sample
        ids = sample["tokens"].numpy().tobytes()
        turns = [routes for sequence, routes in self._recorded if ids.startswith(sequence)]
        turns += [routes for sequence, routes in self._recorded if sequence.startswith(ids)][:1]  # Its end was cut off.
        if not turns:
            return sample
        found = np.full((sample.length - 1, *turns[0].shape[1:]), -1, dtype=np.int16)
        for routes in sorted(turns, key=len, reverse=True):
            found[: len(routes)] = routes[: len(found)]
        return sample.updated(**{ROUTES: found})
