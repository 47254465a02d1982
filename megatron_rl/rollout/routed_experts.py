"""From the experts that each request went through, to those of the samples that a user's function made of them."""

from collections.abc import Sequence

import numpy as np

from megatron_rl.types.samples import ROUTES, Sample
from megatron_rl.types.sampling import Completion


class DrawnRoutes:
    """A sample is matched to its requests by its ids, so a rollout or an episode function need not know of routes."""

    def __init__(self) -> None:
        self._drawn: list[tuple[bytes, np.ndarray]] = []

    def note(self, context: Sequence[int], completion: Completion) -> None:
        if completion.routed_experts is not None:
            ids = np.array([*context, *completion.tokens], dtype=np.int64)
            self._drawn.append((ids.tobytes(), completion.routed_experts))

    def added_to(self, sample: Sample) -> Sample:
        """A later turn reads the earlier ones again, but each token keeps the experts that it was first drawn with."""
        if not self._drawn or ROUTES in sample:
            return sample
        ids = sample["tokens"].numpy().tobytes()
        turns = [routes for drawn, routes in self._drawn if ids.startswith(drawn)]
        turns += [routes for drawn, routes in self._drawn if drawn.startswith(ids)][:1]  # Its end was cut off.
        if not turns:
            return sample
        found = np.full((sample.length - 1, *turns[0].shape[1:]), -1, dtype=np.int16)
        for routes in sorted(turns, key=len, reverse=True):
            found[: len(routes)] = routes[: len(found)]
        return sample.updated(**{ROUTES: found})
