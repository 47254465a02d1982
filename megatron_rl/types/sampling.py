"""What is asked of a sampler, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from megatron_rl.base.errors import require
from megatron_rl.base.options import at_least


class Decodes(Protocol):
    """The part of a tokenizer that stop strings need."""

    def decode(self, token_ids: list[int], /) -> str: ...


@dataclass(frozen=True, kw_only=True)
class Distribution:
    """How tokens are drawn. A `temperature` of 0 is greedy. `top_k` cuts first, and `top_p` cuts what is left."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None

    def __post_init__(self) -> None:
        at_least(self, 0, "temperature")
        at_least(self, 1, "top_k")
        require(0 < self.top_p <= 1, f"top_p: must be above 0 and at most 1, got {self.top_p}.")

    def is_whole_at(self, temperature: float) -> bool:
        """Say whether tokens are drawn at `temperature` with no top-p or top-k cut, as training assumes."""
        return (self.temperature, self.top_p, self.top_k) == (temperature, 1, None)


@dataclass(frozen=True, kw_only=True)
class SamplingRequest(Distribution):
    """A request for one completion. Its tokens follow from its seed, whatever else is sampled beside it."""

    tokens: list[int]
    max_new_tokens: int
    stop_ids: tuple[int, ...]
    seed: int  # below 2**31
    stop: tuple[str, ...] = ()
    return_routes: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 1, "max_new_tokens")
        require(all(self.stop), "stop: an empty string would stop at once. Remove it.")

    def is_stopped(self, drawn: Sequence[int], tokenizer: Decodes | None) -> bool:
        """Say whether the last token is a stop id, or completes a stop string. Ask after every token."""
        if drawn[-1] in self.stop_ids:
            return True
        if not self.stop:
            return False
        assert tokenizer is not None
        # A token has a byte at least. One more goes before, since a tokenizer may strip the first one's space.
        reach = max(len(text.encode()) for text in self.stop) + 1
        tail = tokenizer.decode(list(drawn[-reach:]))
        return any(text in tail for text in self.stop)


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The tokens that were drawn for one request, with their log-probs."""

    tokens: list[int]  # the sampled ids alone, through the first stop id or the token that completes a stop string
    logprobs: list[float]  # of those ids, in the whole distribution at the request's temperature
    truncated: bool  # it ran out of tokens before a stop
    # With `return_routes`: for the prompt and these tokens but the last, each layer's experts.
    routed_experts: np.ndarray | None = field(default=None, compare=False, repr=False)
