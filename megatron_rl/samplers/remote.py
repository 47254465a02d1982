"""The sampler that calls SGLang or vLLM servers."""

import asyncio
import math
import random
import re
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar
from urllib.parse import urlsplit

import torch.distributed as dist

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.base.options import at_least
from megatron_rl.distributed import event_loop, ranks
from megatron_rl.engine import Engine
from megatron_rl.samplers.client import Retrying, TransientError
from megatron_rl.samplers.interface import Sampler
from megatron_rl.samplers.protocols import VLLM, Generated, Server, ServerInfo, SGLang, not_finite
from megatron_rl.samplers.sparse import Patches
from megatron_rl.samplers.weight_sync import LABEL_PREFIX, BroadcastSync, DiskSync, LoraSync, WeightSync, all_of
from megatron_rl.types.sampling import Completion, Decodes, SamplingRequest

T = TypeVar("T")

SERVERS: dict[str, type[Server]] = {"sglang": SGLang, "vllm": VLLM}

_POLL_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The keys under `rl.sampler.sglang` and `rl.sampler.vllm`."""

    urls: list[str]
    """One address for each server, and no load balancer's, since each must be given the weights."""
    max_concurrency: int = 64
    """How many requests each rank has in flight to each server."""
    timeout_seconds: float = 1800.0
    """The wait for one reply."""
    retries: int = 40
    """How often a request is repeated; the default's pauses add up to about 8 minutes, enough for a restart."""
    weights: Literal["disk", "broadcast", "sparse_disk", "adapter"] | None = None
    """How new weights reach the servers. By default `disk`, or with LoRA `adapter`. `sparse_disk` is for vLLM."""
    weights_dir: str | None = None
    """A folder for this run alone, at the same path on the servers; by default sampler_weights in the run's folder."""
    broadcast_host: str | None = None
    """The first rank's address, as the servers reach it; by default its address towards the first server."""

    def __post_init__(self) -> None:
        require(self.urls, "urls: the list is empty. Give the address of at least one server.")
        for url in self.urls:
            require(_is_address(url), f"urls: {brief(url)} is not a server's address. Write it as http://HOST:PORT.")
        distinct = {url.rstrip("/") for url in self.urls}
        require(len(distinct) == len(self.urls), "urls: a server is listed twice. List each once.")
        at_least(self, 1, "max_concurrency")
        at_least(self, 0, "retries")
        require(
            0 < self.timeout_seconds <= 1e6,
            f"timeout_seconds: {self.timeout_seconds} is out of range. Set it above 0 and at most 1000000.",
        )
        require(self.weights_dir != "", "weights_dir: the path is empty. Name a folder, or remove the option.")
        way, other = ("broadcast", "weights_dir") if self.weights == "broadcast" else ("disk", "broadcast_host")
        require(getattr(self, other) is None, f"{other}: weights go by {way}, so it is not used. Remove it.")


class ServerSampler(Sampler):
    """Each rank calls the servers for its own requests, from the background loop.

    A restarted server answers under a label that is not ours. Its requests then wait until all ranks have met and
    sent the weights again. A rank comes to that meeting when it has such a request, or else once it is done.
    """

    def __init__(
        self,
        kind: type[Server],
        options: ServerOptions,
        weights_dir: Path,
        seq_length: int,
        tokenizer: Decodes | None = None,
        *,
        max_staleness: int = 0,
    ) -> None:
        self.servers = [kind(url.rstrip("/"), options.timeout_seconds) for url in options.urls]
        self._seq_length = seq_length
        self._tokenizer = tokenizer
        self._retrying = Retrying(options.retries)
        self._route: WeightSync
        if options.weights == "broadcast":
            self._route = BroadcastSync(self.servers, self._retrying, options.broadcast_host, options.timeout_seconds)
        elif options.weights == "sparse_disk":
            self._route = Patches(self.servers, self._retrying, weights_dir)
        elif options.weights == "adapter":
            self._route = LoraSync(self.servers, self._retrying, weights_dir, keep=max_staleness + 1)
        else:
            self._route = DiskSync(self.servers, self._retrying, weights_dir)
        self._policy: Engine | None = None
        self._stem = ""  # of our labels, which end in the number of their update
        self._updates = 0
        self._stale: list[Future[None]] = []
        self._failure: ranks.SharedError | None = None
        self._lock = threading.Lock()  # A rollout function may ask from several threads.
        # A request holds a slot while in flight. Ranks start at different servers, to spread small batches.
        self._slots: asyncio.Queue[Server] = asyncio.Queue()
        first = dist.get_rank() if dist.is_initialized() else 0
        for slot in range(options.max_concurrency * len(self.servers)):
            self._slots.put_nowait(self.servers[(first + slot) % len(self.servers)])

    def update_weights(self, policy: Engine) -> None:
        """Requests in flight go on with the new weights."""
        if not self._stem:
            found = ranks.on_first_rank(lambda: event_loop.run(self._route.of_each(self._check)))
            for server, facts in zip(self.servers, found, strict=True):
                server.has_tokenizer = facts.has_tokenizer
            # Random, not counted: a server or a folder left by a killed run must not pass for ours.
            self._stem = ranks.on_first_rank(lambda: f"{LABEL_PREFIX}{uuid.uuid4().hex}-")
        self._policy = policy
        self._route.send(policy, f"{self._stem}{self._updates + 1}")
        self._updates += 1
        self._release()

    def sample(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        answer = event_loop.submit(self.ask(requests))
        self.attend(answer)
        return answer.result()

    async def ask(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        assert self._updates, "update_weights comes before sampling"
        return await all_of(self._complete(request) for request in requests)

    def attend(self, until: Future[T]) -> None:
        while not wait([until], _POLL_SECONDS).done:
            if self._stale:
                self._meet(is_done=False)

    def _help_others(self) -> None:
        while not self._meet(is_done=True):
            pass

    def _meet(self, *, is_done: bool) -> bool:
        """Whether every rank is done."""
        with self._lock:
            if self._failure is not None:  # The other ranks have left with it already.
                raise self._failure
            done, stale = zip(*ranks.all_gather_object((is_done, bool(self._stale))), strict=True)
            if any(stale):
                try:
                    self._send_again()
                except ranks.SharedError as error:
                    self._failure = error
                    raise
            return all(done)

    def _send_again(self) -> None:
        assert self._policy is not None
        label = f"{self._stem}{self._updates}"
        held = ranks.on_first_rank(lambda: event_loop.run(self._route.of_each(partial(self._route.holds, label=label))))
        if not all(held):  # or the reply was from before the last meeting
            self._route.send(self._policy, label)
        self._release()

    def _release(self) -> None:
        while self._stale:
            waiting = self._stale.pop()
            if waiting.set_running_or_notify_cancel():
                waiting.set_result(None)

    async def _check(self, server: Server) -> ServerInfo:
        """Refuse a server that was started in a way that this run can't use."""
        facts = await server.facts()
        longest = facts.seq_length
        require(
            longest >= self._seq_length,
            f"{server.url}: it takes sequences of {longest} tokens, but seq_length is {self._seq_length}. "
            f"{server.context_remedy}, or lower seq_length.",
        )
        if facts.broadcast_problem and isinstance(self._route, BroadcastSync):
            raise InputError(f"{server.url}: {facts.broadcast_problem}, or set the sampler's weights to disk.")
        return facts

    async def _complete(self, request: SamplingRequest) -> Completion:
        tokens: list[int] = []
        logprobs: list[float] = []
        rest = request
        routes = None

        def completion(*, truncated: bool) -> Completion:
            seen = None if routes is None else routes[: len(request.tokens) + len(tokens) - 1]
            return Completion(tokens=tokens, logprobs=logprobs, truncated=truncated, routed_experts=seen)

        while True:
            reply = await self._retrying(partial(self._draw, rest))
            if reply.routed_experts is not None:
                earlier, routes = routes, reply.routed_experts.astype("int16")
                if earlier is not None:
                    routes[: len(earlier)] = earlier
            for token, logprob in zip(reply.tokens, reply.logprobs, strict=True):
                tokens.append(token)
                logprobs.append(logprob)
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

    async def _draw(self, request: SamplingRequest) -> Generated:
        server = await self._slots.get()
        try:
            for _ in range(3):  # Finding stale weights and having them replaced uses up no retry.
                oldest = self._updates
                with server.client.reading():
                    reply = await self._route.generate(server, request, f"{self._stem}{oldest}")
                    if reply is not None:
                        _check_reply(server.url, reply, request)
                        if reply.labels and all(self._update_of(label) >= oldest for label in reply.labels):
                            return reply
                replaced: Future[None] = Future()
                self._stale.append(replaced)
                await asyncio.wrap_future(replaced)
        finally:
            self._slots.put_nowait(server)
        raise TransientError(f"{server.url}: it keeps sampling from other weights, as if another run shared it.")

    def _update_of(self, label: str) -> int:
        return int(label.removeprefix(self._stem)) if label.startswith(self._stem) else -1


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        reachable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return reachable and url.isascii() and not re.search(r"[\s@?#]", url)


def _check_reply(url: str, reply: Generated, request: SamplingRequest) -> None:
    """A ValueError is reported as a malformed reply."""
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
