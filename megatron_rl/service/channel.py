"""How the ranks tell each other what to do next."""

from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


class Channel:
    """Carries Python objects among all ranks, on a gloo group of its own. Every rank must make it and call each method.

    So a rank that waits keeps no GPU busy, and one thread may use it while another runs the model's collectives.
    """

    def __init__(self, timeout_minutes: float) -> None:
        self._group = None
        if dist.get_world_size() > 1:
            self._group = dist.new_group(backend="gloo", timeout=timedelta(minutes=timeout_minutes))

    def broadcast(self, value: T) -> T:
        """Return the first rank's value."""
        values = [value]
        if self._group is not None:
            dist.broadcast_object_list(values, src=0, group=self._group)
        return values[0]

    def all_gather(self, value: T) -> list[T]:
        values = [value] * dist.get_world_size()
        if self._group is not None:
            dist.all_gather_object(values, value, group=self._group)
        return values
