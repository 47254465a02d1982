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
from megatron_rl.samplers.interface import Sampler
from megatron_rl.samplers.servers.client import Retrying, TransientError
from megatron_rl.samplers.servers.server import Server, ServerInfo, ServerReply, not_finite
from megatron_rl.samplers.servers.sglang import SGLang
from megatron_rl.samplers.servers.sparse import SparseDiskSync
from megatron_rl.samplers.servers.vllm import VLLM
from megatron_rl.samplers.servers.weight_sync import (
    VERSION_PREFIX,
    BroadcastSync,
    DiskSync,
    LoraSync,
    WeightSync,
    gather_or_cancel,
)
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
    """Samples from servers. Each rank calls them for its own requests, from the background loop.

    A restarted server answers with a weight version that is not this run's. Its requests then wait for a collective
    round, in which the weights are sent again. A rank joins a round when it has such a request, or once it is done.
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
        self._weight_sync: WeightSync
        if options.weights == "broadcast":
            self._weight_sync = BroadcastSync(
                self.servers, self._retrying, options.broadcast_host, options.timeout_seconds
            )
        elif options.weights == "sparse_disk":
            self._weight_sync = SparseDiskSync(self.servers, self._retrying, weights_dir)
        elif options.weights == "adapter":
            self._weight_sync = LoraSync(self.servers, self._retrying, weights_dir, keep=max_staleness + 1)
        else:
            self._weight_sync = DiskSync(self.servers, self._retrying, weights_dir)
        self._policy: Engine | None = None
        self._version_prefix = ""  # of this run's weight versions, each of which ends in its update's number
        self._updates = 0
        self._stale_requests: list[Future[None]] = []
        self._failure: ranks.SharedError | None = None
        self._lock = threading.Lock()  # A rollout function may sample from several threads.
        # A request holds a slot while in flight. Ranks start at different servers, to spread small batches.
        self._slots: asyncio.Queue[Server] = asyncio.Queue()
        first = dist.get_rank() if dist.is_initialized() else 0
        for slot in range(options.max_concurrency * len(self.servers)):
            self._slots.put_nowait(self.servers[(first + slot) % len(self.servers)])

    def update_weights(self, policy: Engine) -> None:
        """Send every server the policy's weights, which requests in flight then use too. Every rank must call it."""
        if not self._version_prefix:
            found = ranks.on_first_rank(lambda: event_loop.run(self._weight_sync.on_each_server(self._check_server)))
            for server, info in zip(self.servers, found, strict=True):
                server.has_tokenizer = info.has_tokenizer
            # Random, not counted: a server or a folder left by a killed run must not pass for ours.
            self._version_prefix = ranks.on_first_rank(lambda: f"{VERSION_PREFIX}{uuid.uuid4().hex}-")
        self._policy = policy
        self._weight_sync.send(policy, f"{self._version_prefix}{self._updates + 1}")
        self._updates += 1
        self._release_stale_requests()

    async def generate(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        assert self._updates, "update_weights comes before sampling"
        return await gather_or_cancel(self._complete(request) for request in requests)

    def close(self) -> None:
        for server in self.servers:
            event_loop.submit(server.client.close())  # An episode that is still running may be blocking the loop.

    def _serve_until(self, future: Future[T]) -> None:
        while not wait([future], _POLL_SECONDS).done:
            if self._stale_requests:
                self._sync_round(is_done=False)

    def _wait_for_other_ranks(self) -> None:
        while not self._sync_round(is_done=True):
            pass

    def _sync_round(self, *, is_done: bool) -> bool:
        """Resend the weights if any rank has a stale request, and tell if all are done. Every rank must call it."""
        with self._lock:
            if self._failure is not None:  # The other ranks have left with it already.
                raise self._failure
            done, stale = zip(*ranks.all_gather_object((is_done, bool(self._stale_requests))), strict=True)
            if any(stale):
                try:
                    self._resend_weights()
                except ranks.SharedError as error:
                    self._failure = error
                    raise
            return all(done)

    def _resend_weights(self) -> None:
        """Send the latest weights again, if some server lacks them. Every rank must call it."""
        assert self._policy is not None
        version = f"{self._version_prefix}{self._updates}"
        holds_version = partial(self._weight_sync.holds, version=version)
        held = ranks.on_first_rank(lambda: event_loop.run(self._weight_sync.on_each_server(holds_version)))
        if not all(held):  # If all do, the stale reply was from before the last round.
            self._weight_sync.send(self._policy, version)
        self._release_stale_requests()

    def _release_stale_requests(self) -> None:
        while self._stale_requests:
            waiting = self._stale_requests.pop()
            if waiting.set_running_or_notify_cancel():
                waiting.set_result(None)

    async def _check_server(self, server: Server) -> ServerInfo:
        """Refuse a server that was started in a way that this run can't use."""
        info = await server.info()
        longest = info.seq_length
        require(
            longest >= self._seq_length,
            f"{server.url}: it takes sequences of {longest} tokens, but seq_length is {self._seq_length}. "
            f"{server.context_remedy}, or lower seq_length.",
        )
        if info.broadcast_problem and isinstance(self._weight_sync, BroadcastSync):
            raise InputError(f"{server.url}: {info.broadcast_problem}, or set the sampler's weights to disk.")
        return info

    async def _complete(self, request: SamplingRequest) -> Completion:
        """Complete one request, with further calls if a server stops at a token that is no stop of the request's."""
        tokens: list[int] = []
        logprobs: list[float] = []
        rest = request
        routes = None

        def completion(*, truncated: bool) -> Completion:
            seen = None if routes is None else routes[: len(request.tokens) + len(tokens) - 1]
            return Completion(tokens=tokens, logprobs=logprobs, truncated=truncated, routed_experts=seen)

        while True:
            reply = await self._retrying(partial(self._generate_on_current_weights, rest))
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

    async def _generate_on_current_weights(self, request: SamplingRequest) -> ServerReply:
        """Call the next free server, and repeat the call after a resend if the server turns out to be stale."""
        server = await self._slots.get()
        try:
            for _ in range(3):  # Finding stale weights and having them replaced uses up no retry.
                oldest = self._updates
                with server.client.reading():
                    reply = await self._weight_sync.generate(server, request, f"{self._version_prefix}{oldest}")
                    if reply is not None:
                        _check_reply(server.url, reply, request)
                        updates = [self._update_number(version) for version in reply.weight_versions]
                        if updates and min(updates) >= oldest:
                            return reply
                replaced: Future[None] = Future()
                self._stale_requests.append(replaced)
                await asyncio.wrap_future(replaced)
        finally:
            self._slots.put_nowait(server)
        raise TransientError(f"{server.url}: it keeps sampling from other weights, as if another run shared it.")

    def _update_number(self, version: str) -> int:
        """Return the number of the update that made a weight version, or -1 if the version is not this run's."""
        if not version.startswith(self._version_prefix):
            return -1
        return int(version.removeprefix(self._version_prefix))


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        reachable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return reachable and url.isascii() and not re.search(r"[\s@?#]", url)


def _check_reply(url: str, reply: ServerReply, request: SamplingRequest) -> None:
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
