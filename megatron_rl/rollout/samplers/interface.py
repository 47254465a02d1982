"""What a sampler must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from megatron_rl.engine import Engine
from megatron_rl.sampling import Completion, SamplingRequest


class Sampler(ABC):
    """Token ids in, token ids out."""

    @abstractmethod
    def update_weights(self, policy: Engine) -> None:
        """Called on every rank, once the weights have changed."""

    @abstractmethod
    def sample(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        """Called on each rank for its own requests, any number of times, within `serving`."""

    def serving(self) -> AbstractContextManager[None]:
        """Every rank enters and leaves this together, whether it has requests or not."""
        return nullcontext()
