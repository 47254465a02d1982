"""The sampler interface: token ids in, token ids out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class SamplingRequest:
    """One draw from the whole distribution at `temperature`: no top-p, no top-k, no penalty."""

    tokens: list[int]
    max_new_tokens: int
    temperature: float
    stop_ids: tuple[int, ...]
    seed: int  # below 2**31


@dataclass(frozen=True, kw_only=True)
class Completion:
    tokens: list[int]  # the sampled ids alone, up to and including the first stop id
    logprobs: list[float]  # of those ids, at the request's temperature
    truncated: bool  # it ran out of tokens before a stop id


class Policy(Protocol):
    """The weights being trained. Both methods are collective: every rank calls them together."""

    def copy_weights(self, destination: dict[str, Tensor]) -> None:
        """Fill whole tensors, given by their Hugging Face names."""

    def export(self, directory: str | Path) -> None:
        """Write a Hugging Face folder, which must be new or empty."""


class Sampler(Protocol):
    def update_weights(self, policy: Policy) -> None:
        """Called on every rank before each rollout."""

    def sample(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        """Called on each rank for its own requests, any number of times. It must take no collective."""
