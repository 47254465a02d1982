"""What the samplers that call servers have in common: completing a request, and repairing the servers together."""

import math
import random
import threading
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import TypeVar

from megatron_rl.base.errors import brief
from megatron_rl.base.http import Retrying, gather_or_cancel
from megatron_rl.distributed import ranks
from megatron_rl.samplers.interface import Sampler
from megatron_rl.samplers.servers.server import ServerReply, not_finite
from megatron_rl.types import kept_memory
from megatron_rl.types.sampling import Completion, Decodes, Drawn, SamplingRequest

T = TypeVar("T")

_POLL_SECONDS = 0.05


class HTTPSampler(Sampler):
    """Samples from servers. Each rank calls them for its own requests, from the background loop.

    Giving a server its weights again takes every rank. So a request that finds its server unusable waits for a
    collective round, which repairs the servers. A rank joins a round when it has such a request, or once it is done.
    """

    def __init__(self, retries: int, tokenizer: Decodes | None) -> None:
        self._tokenizer = tokenizer
        self._retrying = Retrying(retries)
        self._failure: ranks.SharedError | None = None
        self._lock = threading.Lock()  # A rollout function may sample from several threads.

    async def generate(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        return await gather_or_cancel(self._complete(request) for request in requests)

    @abstractmethod
    async def _generate_on_current_weights(self, request: SamplingRequest) -> ServerReply:
        """Get one checked reply from a server that has the current weights. A `TransientError` is retried."""

    @abstractmethod
    def _needs_repair(self) -> bool:
        """Tell whether one of this rank's requests is waiting for a round."""

    @abstractmethod
    def _repair(self) -> None:
        """Make every server usable again, and let the waiting requests go on. Every rank must call it."""

    def _serve_until(self, future: Future[T]) -> None:
        while not wait([future], _POLL_SECONDS).done:
            if self._needs_repair():
                self._sync_round(is_done=False)

    def _wait_for_other_ranks(self) -> None:
        while not self._sync_round(is_done=True):
            pass

    def _sync_round(self, *, is_done: bool) -> bool:
        """Repair the servers if any rank needs that, and tell whether all are done. Every rank must call it."""
        with self._lock:
            if self._failure is not None:  # The other ranks have left with it already.
                raise self._failure
            done, broken = zip(*ranks.all_gather_object((is_done, self._needs_repair())), strict=True)
            if any(broken):
                try:
                    self._repair()
                except ranks.SharedError as error:
                    self._failure = error
                    raise
            return all(done)

    async def _complete(self, request: SamplingRequest) -> Completion:
        """Complete one request, with further calls if a server stops at a token that is no stop of the request's."""
        tokens: list[int] = []
        draws: list[Drawn] = []
        rest = request
        routes = None

        def completion(*, truncated: bool) -> Completion:
            seen = None if routes is None else routes[: len(request.tokens) + len(tokens) - 1]
            return Completion.of(draws, truncated=truncated, routed_experts=seen)

        while True:
            reply = await self._retrying(partial(self._generate_on_current_weights, rest))
            if reply.routed_experts is not None:
                earlier, routes = routes, reply.routed_experts.astype("int16")
                if earlier is not None:
                    routes[: len(earlier)] = earlier
            new_draws = reply.draws(request.top_logprobs)
            kept_memory.check()
            for new in new_draws:
                tokens.append(new.token)
                draws.append(new)
                if request.is_stopped(tokens, self._tokenizer):
                    return completion(truncated=False)
            if reply.finish_reason == "length" or len(tokens) == request.max_new_tokens:
                break
            # SGLang stops at the model's own end tokens too. Go on, with a seed that won't repeat the same noise.
            rest = replace(
                request,
                tokens=request.tokens + tokens,
                max_new_tokens=request.max_new_tokens - len(tokens),
                seed=random.Random(rest.seed).getrandbits(31),
            )
        return completion(truncated=True)


def check_reply(url: str, reply: ServerReply, request: SamplingRequest) -> None:
    """Refuse a reply that can't answer the request. The caller reports a ValueError as a malformed reply."""
    if reply.finish_reason not in ("stop", "length"):
        raise ValueError(f"finish reason {brief(reply.finish_reason)}")
    if not 0 < len(reply.tokens) == len(reply.logprobs) <= request.max_new_tokens:
        raise ValueError(
            f"{len(reply.tokens)} tokens and {len(reply.logprobs)} log-probs, for a limit of {request.max_new_tokens}"
        )
    for token, logprob in zip(reply.tokens, reply.logprobs, strict=True):
        if logprob is None or math.isnan(logprob) or logprob <= -9999:  # For NaN, SGLang writes null and vLLM -9999.
            raise not_finite(url)
        if type(token) is not int or token < 0 or logprob > 1e-3:
            raise ValueError(f"token {brief(token)} with log-prob {brief(logprob)}")
    if request.top_logprobs and len(reply.top_logprobs or ()) != len(reply.tokens):
        raise ValueError("top log-probs are missing for some tokens")
    if request.return_kept_ids:
        if len(reply.kept_ids or ()) != len(reply.tokens):
            raise ValueError("kept ids are missing for some tokens")
        for token, kept in zip(reply.tokens, reply.kept_ids or (), strict=True):
            if token not in kept:
                raise ValueError(f"token {token} is not among its kept ids")
