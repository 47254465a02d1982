"""Samplers that call SGLang or vLLM servers. Weights reach the servers through a shared folder."""

import queue
import random
import re
import shutil
import threading
import uuid
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import torch.distributed as dist

from megatron_rl.engine import Engine
from megatron_rl.errors import InputError, brief, require
from megatron_rl.options import at_least
from megatron_rl.rollout.samplers.interface import Sampler
from megatron_rl.rollout.samplers.transport import Connection, RefusedError, TransientError, connect, map_with_retries
from megatron_rl.sampling import Completion, Decodes, SamplingRequest

T = TypeVar("T")

_FOLDER_PREFIX = "megatron-rl-policy-"

# Sent with every request, so that no default of the server or the model reshapes the distribution.
_NEUTRAL = {
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
}


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    urls: list[str]  # one for each server; not a load balancer, since each must be told to load weights
    max_concurrency: int = 64  # requests in flight, from each rank to each server
    timeout_seconds: float = 1800.0  # for one reply
    retries: int = 40  # the pauses add up to about 8 minutes, enough for a restart
    weights_dir: str | None = None  # this run's alone, and at the same path on the servers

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


@dataclass(frozen=True, kw_only=True)
class _Reply:
    tokens: list[int]
    logprobs: list[float]
    finish_reason: str
    versions: set[str]  # of the weights that sampled the tokens


class ServerSampler(Sampler):
    """Each export's folder name is its version. Replies carry theirs, which is how a restarted server is noticed."""

    remedy: str

    def __init__(self, options: ServerOptions, weights_dir: Path, tokenizer: Decodes | None = None) -> None:
        self.options = options
        self._tokenizer = tokenizer
        self.weights_dir = Path(weights_dir).expanduser().resolve()  # the servers have their own working directory
        self._folder: Path | None = None
        self._urls = [url.rstrip("/") for url in options.urls]
        self._loading = {url: threading.Lock() for url in self._urls}
        # A request holds a slot while in flight. Ranks start at different servers, to spread small batches.
        self._slots: queue.SimpleQueue[str] = queue.SimpleQueue()
        for slot in range(options.max_concurrency * len(self._urls)):
            self._slots.put(self._urls[(slot + _rank()) % len(self._urls)])

    def update_weights(self, policy: Engine) -> None:
        """Three collectives on the world group, besides the export's own."""
        self._folder = _on_first_rank(self._name_folder)
        policy.export(self._folder)
        if dist.is_initialized():
            dist.barrier()  # every rank's files must be whole before a server reads them
        _on_first_rank(self._publish)

    def sample(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        assert self._folder is not None, "update_weights comes before sample"
        threads = self.options.max_concurrency * len(self._urls)
        return map_with_retries(self._complete, requests, threads=threads, retries=self.options.retries)

    def _name_folder(self) -> Path:
        try:
            self.weights_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{self.weights_dir}: {error.strerror}. Set weights_dir to a writable folder.") from None
        # Random, not counted: a server or a folder left by a killed run must not pass for ours.
        return self.weights_dir / f"{_FOLDER_PREFIX}{uuid.uuid4().hex}"

    def _publish(self) -> None:
        map_with_retries(self._refresh, self._urls, threads=len(self._urls), retries=self.options.retries)
        for path in self.weights_dir.iterdir():
            if path != self._folder and re.fullmatch(_FOLDER_PREFIX + "[0-9a-f]{32}", path.name):
                shutil.rmtree(path, ignore_errors=True)  # NFS refuses while a file is open; the next update tries again

    def _refresh(self, url: str) -> None:
        assert self._folder is not None
        with self._loading[url], self._connect(url) as server:
            if self._version(server) != self._folder.name:  # another thread or rank may have come first
                self._load(server, self._folder)

    def _complete(self, request: SamplingRequest) -> Completion:
        tokens: list[int] = []
        logprobs: list[float] = []
        rest = request
        while True:
            reply = self._draw(rest)
            for token, logprob in zip(reply.tokens, reply.logprobs, strict=True):
                tokens.append(token)
                logprobs.append(logprob)
                if request.is_stopped(tokens, self._tokenizer):
                    return Completion(tokens=tokens, logprobs=logprobs, truncated=False)
            if reply.finish_reason == "length" or len(tokens) == request.max_new_tokens:
                break
            # SGLang stops at the model's own end tokens too. Go on, with a seed that won't repeat the same noise.
            rest = replace(
                request,
                tokens=request.tokens + tokens,
                max_new_tokens=request.max_new_tokens - len(tokens),
                seed=random.Random(rest.seed).getrandbits(31),
            )
        return Completion(tokens=tokens, logprobs=logprobs, truncated=True)

    def _draw(self, request: SamplingRequest) -> _Reply:
        assert self._folder is not None
        url = self._slots.get()
        try:
            for _ in range(2):  # finding stale weights and replacing them uses up no retry
                with self._connect(url) as server:
                    reply = self._generate(server, request)
                    _check(reply, request)
                if reply.versions == {self._folder.name}:
                    return reply
                self._refresh(url)
        finally:
            self._slots.put(url)
        raise TransientError(f"{url}: it keeps sampling from other weights, as it would if another run shared it.")

    def _connect(self, url: str) -> AbstractContextManager[Connection]:
        return connect(url, self.options.timeout_seconds, self.remedy)

    @abstractmethod
    def _generate(self, server: Connection, request: SamplingRequest) -> _Reply: ...

    @abstractmethod
    def _version(self, server: Connection) -> str: ...

    @abstractmethod
    def _load(self, server: Connection, folder: Path) -> None:
        """Load the weights, flush the prefix cache, and label the weights with the folder's name."""


class SGLangSampler(ServerSampler):
    """The native API of SGLang 1.0.1."""

    remedy = (
        "Check that this is an SGLang 1.0.1 server for the same model, "
        "that it can read weights_dir, and that its context holds the prompt and the completion."
    )

    def _generate(self, server: Connection, request: SamplingRequest) -> _Reply:
        parameters = _distribution(request) | {
            "max_new_tokens": request.max_new_tokens,
            "min_new_tokens": 0,
            "stop_token_ids": request.stop_ids,
            "ignore_eos": False,  # true would switch off stop_token_ids as well
            "no_stop_trim": True,
            "sampling_seed": request.seed,
        }
        body = server.post(
            "/generate", {"input_ids": request.tokens, "sampling_params": parameters, "return_logprob": True}
        )
        meta, tokens = body["meta_info"], body["output_ids"]
        _retry_if_aborted(server, meta["finish_reason"]["type"])
        if meta["finish_reason"].get("matched") == "NaN happened":  # it put an end token in the failed draw's place
            raise ValueError("the model's logits are NaN")
        spans = meta.get("weight_versions") or [{"version": meta["weight_version"]}]
        return _Reply(
            tokens=tokens,
            logprobs=[entry[0] for entry in meta["output_token_logprobs"][: len(tokens)]],
            finish_reason=meta["finish_reason"]["type"],
            versions={span["version"] for span in spans},
        )

    def _version(self, server: Connection) -> str:
        return server.get("/model_info")["weight_version"]

    def _load(self, server: Connection, folder: Path) -> None:
        body = {"model_path": str(folder), "weight_version": folder.name, "flush_cache": True}
        try:
            reply = server.post("/update_weights_from_disk", body)
        except RefusedError as error:
            if "cache was not flushed" in str(error):
                raise TransientError(f"{server.url}: running requests hold its prefix cache.") from None
            raise
        require(reply["success"], f"{server.url}: it did not load {folder}: {brief(reply, 400)}. {self.remedy}")


class VLLMSampler(ServerSampler):
    """The token API and the development endpoints of vLLM 0.35.0."""

    remedy = (
        "Check that this is a vLLM 0.35.0 server for the same model, started with VLLM_SERVER_DEV_MODE=1, "
        "that it can read weights_dir, and that its context holds the prompt and the completion."
    )

    def _generate(self, server: Connection, request: SamplingRequest) -> _Reply:
        require(
            not 0 < request.temperature < 0.01,
            f"temperature: vLLM would silently raise {request.temperature} to 0.01. Use at least that.",
        )
        parameters = _distribution(request) | {
            "max_tokens": request.max_new_tokens,
            "stop_token_ids": request.stop_ids,
            "ignore_eos": True,  # leaves stop_token_ids as the only stops
            "seed": request.seed,
            "logprobs": 0,  # the sampled token's, and no alternatives
            "detokenize": False,
        }
        body = server.post("/inference/v1/generate", {"token_ids": request.tokens, "sampling_params": parameters})
        (choice,) = body["choices"]
        _retry_if_aborted(server, choice["finish_reason"])
        return _Reply(
            tokens=choice["token_ids"],
            logprobs=[entry["logprob"] for entry in choice["logprobs"]["content"]],
            finish_reason=choice["finish_reason"],
            versions={span["version"] for span in choice["weight_versions"]},
        )

    def _version(self, server: Connection) -> str:
        return server.get("/weight_info")["weight_version"]

    def _load(self, server: Connection, folder: Path) -> None:
        mode = server.get("/server_info?config_format=json")["vllm_config"]["model_config"]["logprobs_mode"]
        require(
            mode == "processed_logprobs",
            f"{server.url}: it returns {mode}, not log-probs at the sampling temperature. "
            "Start it with --logprobs-mode processed_logprobs.",
        )
        # The label goes last and on the same connection, so a restart can't leave it on the initial weights.
        server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        if not server.post("/reset_prefix_cache?reset_running_requests=true", {})["success"]:
            raise TransientError(f"{server.url}: running requests hold its prefix cache.")
        server.post("/update_weight_version", {"new_version": folder.name})


SERVERS: dict[str, type[ServerSampler]] = {"sglang": SGLangSampler, "vllm": VLLMSampler}


def _distribution(request: SamplingRequest) -> dict[str, object]:
    return {**_NEUTRAL, "temperature": request.temperature, "top_p": request.top_p, "top_k": request.top_k or -1}


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        reachable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return reachable and url.isascii() and not re.search(r"[\s@?#]", url)


def _retry_if_aborted(server: Connection, finish_reason: str) -> None:
    if finish_reason == "abort":
        raise TransientError(f"{server.url}: it aborted a request.")


def _check(reply: _Reply, request: SamplingRequest) -> None:
    """Raise ValueError, which `connect` reports as a malformed reply."""
    if reply.finish_reason not in ("stop", "length"):
        raise ValueError(f"finish reason {brief(reply.finish_reason)}")
    if not 0 < len(reply.tokens) == len(reply.logprobs) <= request.max_new_tokens:
        raise ValueError(
            f"{len(reply.tokens)} tokens and {len(reply.logprobs)} log-probs, for a limit of {request.max_new_tokens}"
        )
    for token, logprob in zip(reply.tokens, reply.logprobs, strict=True):
        # vLLM writes -9999 in place of NaN.
        if type(token) is not int or token < 0 or not -9999 < logprob < 1e-3:
            raise ValueError(f"token {brief(token)} with log-prob {brief(logprob)}")


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _on_first_rank(function: Callable[[], T]) -> T:
    """Run `function` on rank 0. Every rank returns its result or raises, so none is left waiting."""
    if not dist.is_initialized():
        return function()
    outcome: list[Any] = [None]
    cause = None
    if _rank() == 0:
        try:
            outcome[0] = function()
        except InputError as error:
            outcome[0] = error
        except Exception as error:
            outcome[0], cause = RuntimeError(f"Rank 0 failed: {error!r}"), error  # the original may not pickle
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], Exception):
        raise outcome[0] from cause
    return outcome[0]
