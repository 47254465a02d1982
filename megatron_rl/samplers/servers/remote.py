"""The sampler that calls the SGLang or vLLM servers in `urls`."""

import asyncio
import uuid
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch.distributed as dist

from megatron_rl.base.errors import InputError, require
from megatron_rl.base.http import TransientError
from megatron_rl.distributed import event_loop, ranks
from megatron_rl.engine import Engine
from megatron_rl.learner.plan import ModelPlan
from megatron_rl.samplers.servers.http_sampler import HTTPSampler, check_reply
from megatron_rl.samplers.servers.model_support import NEEDS_DIRECT_RELOAD, check_model, why_no_adapter
from megatron_rl.samplers.servers.options import ServerOptions
from megatron_rl.samplers.servers.recording import Recording
from megatron_rl.samplers.servers.server import Server, ServerInfo, ServerReply
from megatron_rl.samplers.servers.sglang import SGLang
from megatron_rl.samplers.servers.sparse import SparseDiskSync
from megatron_rl.samplers.servers.vllm import VLLM
from megatron_rl.samplers.servers.weight_sync import (
    VERSION_PREFIX,
    BroadcastSync,
    DiskSync,
    LoraSync,
    WeightSync,
)
from megatron_rl.types.sampling import Decodes, SamplingRequest
from megatron_rl.weights.quantization import read_quantization

SERVERS: dict[str, type[Server]] = {"sglang": SGLang, "vllm": VLLM}

_MAX_CONCURRENCY = 64


def with_default_weights(kind: str, options: ServerOptions, plan: ModelPlan) -> ServerOptions:
    """Choose how weights reach the servers in `urls`, which can take an adapter only if they hold its base."""
    check_model(kind, plan.spec)
    reason = why_no_adapter(kind, plan)
    if not plan.lora or not plan.arguments.hf_model or plan.arguments.load:
        reason = "an adapter needs rl.lora on hf_model's own weights"
    require(reason is None or options.weights != "adapter", f"rl.sampler.{kind}.weights: {reason}. Set it to disk.")
    return replace(options, weights=options.weights or ("disk" if reason else "adapter"))


class ServerSampler(HTTPSampler):
    """Samples from servers that someone else started, on GPUs of their own.

    A restarted server answers with a weight version that is not this run's. The next round sends the weights again.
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
        hf_model: str | None = None,
        model_type: str | None = None,
        recording: Recording | None = None,
    ) -> None:
        super().__init__(options.retries, tokenizer)
        self.servers = [kind(url.rstrip("/"), options.timeout_seconds) for url in options.urls or ()]
        for server in self.servers:
            server.recording = recording or Recording()
        self._seq_length = seq_length
        self._hf_model = hf_model
        self._needs_direct_reload = model_type in NEEDS_DIRECT_RELOAD and options.weights != "adapter"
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
        self._output_adapter_problem: str | None = None
        self._version_prefix = ""  # of this run's weight versions, each of which ends in its update's number
        self._updates = 0
        self._stale_requests: list[Future[None]] = []
        # A request holds a slot while in flight. Ranks start at different servers, to spread small batches.
        self._slots: asyncio.Queue[Server] = asyncio.Queue()
        first = dist.get_rank() if dist.is_initialized() else 0
        for slot in range((options.max_concurrency or _MAX_CONCURRENCY) * len(self.servers)):
            self._slots.put_nowait(self.servers[(first + slot) % len(self.servers)])

    def update_weights(self, policy: Engine) -> None:
        """Send every server the policy's weights, which requests in flight then use too. Every rank must call it."""
        if not self._version_prefix:
            found = ranks.on_first_rank(lambda: event_loop.run(self._weight_sync.on_each_server(self._check_server)))
            for server, info in zip(self.servers, found, strict=True):
                server.has_tokenizer = info.has_tokenizer
                if info.output_adapter_problem and isinstance(self._weight_sync, LoraSync):
                    self._output_adapter_problem = f"{server.url}: {info.output_adapter_problem}"
            # Random, not counted: a server or a folder left by a killed run must not pass for ours.
            self._version_prefix = ranks.on_first_rank(lambda: f"{VERSION_PREFIX}{uuid.uuid4().hex}-")
        if self._output_adapter_problem and (lora := policy.learner.plan.lora) and lora.adapts_output:
            raise ranks.SharedError(f"{self._output_adapter_problem}, or set the sampler's weights to disk.")
        self._policy = policy
        try:
            self._weight_sync.send(policy, f"{self._version_prefix}{self._updates + 1}")
        finally:  # A failed update uses up its version, or its folder would pass for the next update's weights.
            self._updates += 1
        self._failure = None  # Every server has taken the weights, so all of them work again.
        self._release_stale_requests()

    def close(self) -> None:
        for server in self.servers:
            event_loop.submit(server.client.close())  # An episode that is still running may be blocking the loop.

    def _needs_repair(self) -> bool:
        return bool(self._stale_requests)

    def _repair(self) -> None:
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
        is_readable = info.model_path == self._hf_model or Path(info.model_path, "config.json").is_file()
        require(
            not (is_readable and read_quantization(info.model_path, server.url)),
            f"{server.url}: it holds the quantized weights of {info.model_path}, which can't take our updates. Write a "
            "bf16 copy with `megatron-rl export MODEL_FOLDER COPY` and start the server on that, or leave urls out.",
        )
        require(
            not (self._needs_direct_reload and info.reloads_by_layer),
            f"{server.url}: it reloads layer by layer, which would leave this model's experts as they were. Start it "
            "with VLLM_RELOAD_MODE=direct.",
        )
        if info.broadcast_problem and isinstance(self._weight_sync, BroadcastSync):
            raise InputError(f"{server.url}: {info.broadcast_problem}, or set the sampler's weights to disk.")
        return info

    async def _generate_on_current_weights(self, request: SamplingRequest) -> ServerReply:
        """Call the next free server, and repeat the call after a resend if the server turns out to be stale."""
        assert self._updates, "update_weights comes before sampling"
        server = await self._slots.get()
        try:
            for _ in range(3):  # Finding stale weights and having them replaced uses up no retry.
                oldest = self._updates
                with server.client.reading():
                    reply = await self._weight_sync.generate(server, request, f"{self._version_prefix}{oldest}")
                    if reply is not None:
                        check_reply(server.url, reply, request)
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
