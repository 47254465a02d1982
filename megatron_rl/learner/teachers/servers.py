"""Gets a teacher's log-probs of given ids from vLLM or SGLang. Both give them at temperature 1, whatever is asked."""

import asyncio
import base64
import json
import os
from abc import ABC, abstractmethod
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from megatron_rl.base.errors import InputError, MissingHereError, require
from megatron_rl.base.http import Client, GaveUpError, Retrying, TransientError
from megatron_rl.learner.teachers.plan import FrozenTeacher

Scores = tuple[np.ndarray, np.ndarray]  # log-probs [N, 1 + K] of each token and of the best ids, and those ids [N, K]

_EVERY_NTH_ID = 16  # is checked at the start, beside all added tokens


class _Server(ABC):
    """One server that holds a teacher. Every method may raise `TransientError`."""

    key: str  # the environment variable with its API key
    remedy: str  # for a request that it refuses

    def __init__(self, url: str, timeout_seconds: float) -> None:
        self.client = Client(url.rstrip("/"), timeout_seconds, self.remedy)
        self.model: str | None = None

    @abstractmethod
    async def describe(self) -> tuple[str, int]:
        """Fetch the name of its model, and the length of the longest sequence that it scores."""

    @abstractmethod
    async def decode(self, ids: list[int]) -> str:
        """Have its tokenizer decode ids."""

    @abstractmethod
    async def score(self, tokens: list[int], first: int, top_k: int) -> Scores:
        """Score the tokens from index `first` on."""


class _VLLM(_Server):
    key = "VLLM_API_KEY"
    remedy = (
        "Check that the teacher is a vLLM 0.35.0 server with its tokenizer, whose --max-logprobs is above distill's "
        "top_k, and see its log."
    )

    async def describe(self) -> tuple[str, int]:
        model = (await self.client.call("/v1/models", key=self.key))["data"][0]
        return model["id"], model["max_model_len"] - 1  # It insists on sampling one token.

    async def decode(self, ids: list[int]) -> str:
        return (await self.client.call("/detokenize", {"tokens": ids}, key=self.key))["prompt"]

    async def score(self, tokens: list[int], first: int, top_k: int) -> Scores:
        parameters = {
            "max_tokens": 1,
            "temperature": 1.0,
            "top_k": 1,  # A server with --return-sampling-mask needs one. It doesn't touch the prompt's log-probs.
            "prompt_logprobs": top_k,
            "prompt_logprob_start": first - 1,
            "skip_reading_prefix_cache": False,  # A group's samples share their prompt.
            "detokenize": False,
        }
        # With the model's name, a server that restarts with another model refuses.
        payload = {"token_ids": tokens, "sampling_params": parameters, "model": self.model}
        content = await self.client.send("/inference/v1/generate", payload, key=self.key, retries_500=True)
        body = json.loads(content, object_hook=_logprob_alone)
        if body["choices"][0]["finish_reason"] == "abort":
            raise TransientError(f"{self.client.url}: it aborted a request.")
        rows = body["prompt_logprobs"][first:]
        own_N = np.array([row[str(token)] for row, token in zip(rows, tokens[first:], strict=True)], np.float32)
        for row, token in zip(rows, tokens[first:], strict=True):
            if len(row) > top_k:  # The token itself is listed too, if it is not among the best.
                del row[str(token)]
        shape = (len(rows), top_k)
        best_NK = np.array(list(chain.from_iterable(row.values() for row in rows)), np.float32).reshape(shape)
        ids_NK = np.fromiter(map(int, chain.from_iterable(rows)), np.int32).reshape(shape)
        return np.column_stack([own_N, best_NK]), ids_NK


def _logprob_alone(entry: dict[str, Any]) -> Any:
    """Keep one number of each entry while a reply is parsed, since a reply may have millions."""
    return entry.get("logprob", entry)


class _SGLang(_Server):
    key = "SGLANG_API_KEY"
    remedy = "Check that the teacher is an SGLang 1.0.1 server with its tokenizer, and see its log."

    async def describe(self) -> tuple[str, int]:
        info = await self.client.call("/server_info", key=self.key)
        return info["served_model_name"], info["max_req_input_len"]

    async def decode(self, ids: list[int]) -> str:
        payload = {"tokens": ids, "skip_special_tokens": False}
        return (await self.client.call("/detokenize", payload, key=self.key))["text"]

    async def score(self, tokens: list[int], first: int, top_k: int) -> Scores:
        payload = {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": first - 1,  # The token there gets none.
            "top_logprobs_num": top_k,
            "return_flat_raw_top_logprobs": bool(top_k),
            "return_flat_raw_top_logprobs_b64": bool(top_k),
        }
        meta = (await self.client.call("/generate", payload, key=self.key, retries_500=True))["meta_info"]
        if meta["finish_reason"]["type"] == "abort":
            raise TransientError(f"{self.client.url}: it aborted a request.")
        rows = meta["input_token_logprobs"][1:]
        # It labels the vocabulary's last id 0, although the log-prob is the right one.
        if any(row[1] not in (token, 0) for row, token in zip(rows, tokens[first:], strict=True)):
            raise ValueError("the log-probs are those of other tokens")

        def array(name: str, dtype: str) -> np.ndarray:
            data = base64.b64decode(meta[f"input_top_logprobs_{name}_flat_b64"]) if top_k else b""
            return np.frombuffer(data, dtype).reshape(len(rows), top_k)

        own_N = np.array([row[0] for row in rows], np.float32)
        return np.column_stack([own_N, array("val", "<f4")]), array("idx", "<i4")


class TeacherServers:
    """The servers of one teacher. Use it from one event loop. Each request goes to the next free server."""

    def __init__(self, teacher: FrozenTeacher, retries: int | None = None) -> None:
        options, kind = teacher.options.servers, _VLLM if teacher.options.vllm else _SGLang
        assert options is not None
        self._teacher = teacher
        self._servers = [kind(url, options.timeout_seconds) for url in options.urls]
        self._retrying = Retrying(options.retries if retries is None else retries, "teacher")
        # A request holds a slot while in flight. Ranks start at different servers, to spread small batches.
        self._slots: asyncio.Queue[_Server] = asyncio.Queue()
        for slot in range(options.max_concurrency * len(self._servers)):
            self._slots.put_nowait(self._servers[(os.getpid() + slot) % len(self._servers)])

    async def check(self, top_k: int = 1) -> tuple[str, int]:
        """Refuse servers whose ids or scores don't mean what ours do. Return (their model, the longest sequence)."""
        found = [await self._retrying(partial(self._check, server, top_k)) for server in self._servers]
        models = sorted({model for model, _ in found})
        require(
            len(models) == 1,
            f"{self._teacher.key}: its servers hold different models: {', '.join(models)}. Start all on one, or if "
            "they are the same, give all one --served-model-name.",
        )
        return models[0], min(length for _, length in found)

    def expect(self, model: str) -> None:
        """Name the model that `check` found in all further requests."""
        for server in self._servers:
            server.model = model

    async def score(self, tokens: list[int], live: np.ndarray, top_k: int) -> Scores:
        """Score the tokens that `live` marks. The best ids are chosen among those that the student has."""
        places = np.flatnonzero(live)
        first, asked = int(places[0]), top_k
        while True:
            request = partial(self._score_on_next_server, tokens[: places[-1] + 1], first, asked)
            logprobs_NJ, ids_NK = (part[places - first] for part in await self._retrying(request))
            is_unknown_NK = ids_NK >= self._teacher.vocab_size
            needed = top_k + int(is_unknown_NK.sum(1).max())
            if needed <= asked:
                break
            asked = needed
        order_NK = np.argsort(np.where(is_unknown_NK, np.inf, -logprobs_NJ[:, 1:]), 1, kind="stable")[:, :top_k]
        best_NK = np.take_along_axis(logprobs_NJ[:, 1:], order_NK, 1)
        return np.column_stack([logprobs_NJ[:, 0], best_NK]), np.take_along_axis(ids_NK, order_NK, 1)

    async def close(self) -> None:
        for server in self._servers:
            await server.client.close()

    async def _score_on_next_server(self, tokens: list[int], first: int, top_k: int) -> Scores:
        server = await self._slots.get()
        try:
            return await _checked_scores(server, tokens, first, top_k)
        finally:
            self._slots.put_nowait(server)

    async def _check(self, server: _Server, top_k: int) -> tuple[str, int]:
        teacher, tokenizer = self._teacher, self._teacher.tokenizer
        assert tokenizer is not None
        known = sorted(tokenizer.get_vocab().values())
        step = _EVERY_NTH_ID if len(known) > 1000 else 1
        ids = sorted({*known[::step], known[-1], *tokenizer.added_tokens_decoder})
        with server.client.reading():
            description = await server.describe()
            is_same = _without_spaces(await server.decode(ids)) == _without_spaces(tokenizer.decode(ids))
        if not is_same:
            whose = teacher.options.hf_model if teacher.translator else "the student"
            raise InputError(
                f"{teacher.key}: the ids of {server.client.url} mean other text than those of {whose}. It holds "
                f"{description[0]}: set the teacher's hf_model to that model's name or folder, for its tokenizer."
            )
        await _checked_scores(server, ids[:4], 1, min(top_k, len(known)))  # Only now are these ids safe to send.
        return description


def check_servers(teacher: FrozenTeacher, top_k: int, seq_length: int, *, waits: bool) -> None:
    """Check a teacher's servers before any rank starts. Without `waits`, one that is down is not asked again."""

    async def longest() -> int:
        servers = TeacherServers(teacher, retries=None if waits else 0)
        try:
            return (await servers.check(top_k))[1]
        finally:
            await servers.close()

    try:
        length = asyncio.run(longest())
    except InputError as error:
        is_missing = isinstance(error, GaveUpError) or "_API_KEY" in str(error)
        message = str(error) if str(error).startswith(teacher.key) else f"{teacher.key}: {error}"
        raise (MissingHereError if is_missing else InputError)(message) from None
    require(
        length >= seq_length,
        f"{teacher.key}: it scores sequences of {length} tokens, but seq_length is {seq_length}. Start it with a "
        "longer context, or lower seq_length.",
    )


async def _checked_scores(server: _Server, tokens: list[int], first: int, top_k: int) -> Scores:
    """Score tokens, and refuse numbers that are no log-probs. Their sum has room for half precision."""
    url = server.client.url
    with server.client.reading():
        logprobs_NJ, ids_NK = await server.score(tokens, first, top_k)
    require(np.isfinite(logprobs_NJ).all(), f"{url}: the teacher's output is not finite. Check its weights and dtype.")
    require(
        logprobs_NJ.max() < 0.01 and np.exp(logprobs_NJ[:, 1:]).sum(1).max() < 1.05,
        f"{url}: its scores are not log-probs. Start it without a --logprobs-mode that gives logits.",
    )
    return logprobs_NJ, ids_NK


def _without_spaces(text: str) -> str:
    """Remove the spaces, which versions of transformers put around special tokens and punctuation differently."""
    return text.replace(" ", "")
