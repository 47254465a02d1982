"""The interface of an inference server, which sglang.py and vllm.py implement, and the helpers that both use."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from megatron_rl.base.errors import InputError, require
from megatron_rl.base.http import Client, TransientError
from megatron_rl.samplers.servers.broadcast import BroadcastGroup
from megatron_rl.samplers.servers.recording import Recording
from megatron_rl.types import kept_memory
from megatron_rl.types.sampling import Drawn, SamplingRequest, best_of

# Sent with every request, so that no default of the server or the model reshapes the distribution.
_NEUTRAL = {"min_p": 0.0, "frequency_penalty": 0.0, "presence_penalty": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True, kw_only=True)
class ServerReply:
    """A server's answer to one sampling request."""

    tokens: list[int]
    logprobs: list[float]
    finish_reason: str
    weight_versions: set[str]  # of the weights that sampled the tokens
    routed_experts: np.ndarray | None = None  # one entry for each token of the prompt and the answer, but the last
    kept_ids: list[list[int]] | None = None  # for each token, if the request asks for them
    top_logprobs: list[dict[int, float]] | None = None  # likewise, by id

    def draws(self, k: int) -> list[Drawn]:
        """List the tokens, each with its kept ids and its best `k`."""
        draws = []
        for index, (token, logprob) in enumerate(zip(self.tokens, self.logprobs, strict=True)):
            kept_ids = kept_memory.counted(np.array(self.kept_ids[index], dtype=np.int32)) if self.kept_ids else None
            top = best_of(self.top_logprobs[index], k) if self.top_logprobs else (None, None)
            draws.append(Drawn(token, logprob, kept_ids, *top))
        return draws


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    """The settings that a server was started with, as far as they matter to a run."""

    seq_length: int  # the longest sequence that it can sample
    ranks: int  # how many of its processes need the weights
    on_gpu: bool
    model_path: str  # the folder or hub name that it was started from
    has_tokenizer: bool  # Without one it can't stop at a string.
    broadcast_problem: str | None = None  # why it can't take weights by broadcast, with the remedy
    reloads_by_layer: bool = False  # vLLM's default, which skips some models' tensors
    output_adapter_problem: str | None = None  # why it would leave out the output layer's adapter, with the remedy


@dataclass(frozen=True)
class IPCHandles:
    """Lets another process on the same GPU read a bucket's tensors in place."""

    gpu_uuid: str
    arguments: dict[str, tuple[Any, ...]]  # for torch's `rebuild_cuda_tensor`, by the tensor's name


class Server(ABC):
    """One inference server. Every method may raise `TransientError`.

    Its weights carry a version, which every reply repeats. A reply with an unknown version reveals a restart.
    """

    remedy: str  # what to tell the user if it refuses a request,
    context_remedy: str  # if its context is too short,
    adapter_remedy: str  # and if it does not load a LoRA adapter
    group_type: type[BroadcastGroup]
    max_stop_strings: int

    def __init__(self, url: str, timeout_seconds: float, secret: str | None = None) -> None:
        self.url = url
        self.client = Client(url, timeout_seconds, self.remedy, secret)
        self.has_tokenizer = True
        self.recording = Recording()  # `info` refuses a server that can't return this.

    def _stop_strings(self, request: SamplingRequest) -> list[str]:
        """Choose the stop strings that the server takes. That only saves time: the sampler cuts at all of them."""
        return list(request.stop[: self.max_stop_strings]) if self.has_tokenizer else []

    @abstractmethod
    async def generate(self, request: SamplingRequest, adapter: str | None) -> ServerReply:
        """Sample one completion, with the named LoRA adapter if there is one."""

    @abstractmethod
    async def models(self) -> list[str]:
        """List the names of the server's model and its LoRA adapters."""

    @abstractmethod
    async def load_adapter(self, folder: Path, name: str) -> None:
        """Load the LoRA adapter in a folder, under this name."""

    @abstractmethod
    async def unload_adapter(self, name: str) -> None:
        """Unload the LoRA adapter of this name."""

    @abstractmethod
    async def info(self) -> ServerInfo:
        """Fetch the settings that the server was started with."""

    @abstractmethod
    async def weight_version(self) -> str:
        """Fetch the version of the weights that the server holds."""

    @abstractmethod
    async def pause(self) -> None:
        """Pause generation. Running requests are kept, and go on with the new weights and a rebuilt cache."""

    @abstractmethod
    async def resume(self) -> None:
        """Resume generation after `pause`."""

    @abstractmethod
    async def load_folder(self, folder: Path, weight_version: str, *, began_blank: bool = False) -> None:
        """Load the Hugging Face weights in a folder, under this version. The server must be paused or asleep.

        With `began_blank`, the server was started without weights, and must be told that these are real ones.
        """

    @abstractmethod
    async def join(self, group: BroadcastGroup, first_rank: int) -> None:
        """Have the server's ranks join a broadcast group, from `first_rank` on, and wait until all members have."""

    @abstractmethod
    async def leave(self, group: BroadcastGroup | None) -> None:
        """Drop what is left of a broadcast that was cut short, this run's or a killed one's."""

    @abstractmethod
    async def begin_buckets(self) -> None:
        """Prepare to receive weights in buckets. The server must be paused or asleep."""

    @abstractmethod
    async def receive(self, group: BroadcastGroup, bucket: Mapping[str, Tensor], weight_version: str) -> None:
        """Have the server receive one bucket of tensors, and wait until the bucket has been broadcast."""

    @abstractmethod
    async def end_buckets(self, weight_version: str) -> None:
        """Finish an update in buckets, after which the weights have this version."""

    @abstractmethod
    async def receive_in_place(
        self, bucket: Mapping[str, Tensor], handles: Sequence[IPCHandles], weight_version: str
    ) -> None:
        """Have the server read one bucket by CUDA IPC. `handles` has an entry for each of its ranks, in order."""

    @abstractmethod
    async def check_ready(self, seq_length: int) -> None:
        """Raise a `TransientError` while the server starts, and an `InputError` if its cache is below `seq_length`."""

    @abstractmethod
    async def sleep(self, *, keep_weights: bool) -> None:
        """Abort any request, and free the GPUs. The weights are discarded, or with `keep_weights` moved to the host."""

    @abstractmethod
    async def wake_weights(self) -> None:
        """Take back the memory of the weights after `sleep`. Discarded ones hold anything until they are sent."""

    @abstractmethod
    async def wake_cache(self) -> None:
        """Take back the memory of the KV cache after `wake_weights`, and go on sampling."""


def not_finite(url: str) -> InputError:
    """Make the error for a server whose model gives NaN."""
    return InputError(
        f"{url}: its model's output is NaN. If the policy's weights are, resume from an earlier checkpoint with a "
        "lower lr. If not, give the server the dtype that is trained."
    )


def read_routes(reply: Mapping[str, Any], url: str) -> bytes:
    """Decode the bytes of a reply's MoE routes, and refuse a server that returns none."""
    require(
        reply.get("routed_experts"),
        f"{url}: it returns no experts, which rl.router_replay needs. Start it with --enable-return-routed-experts.",
    )
    return base64.b64decode(reply["routed_experts"])


def distribution_parameters(request: SamplingRequest) -> dict[str, object]:
    """Express a request's distribution in the sampling parameters that SGLang and vLLM have in common."""
    return {**_NEUTRAL, "temperature": request.temperature, "top_p": request.top_p, "top_k": request.top_k or -1}


def describe_bucket(bucket: Mapping[str, Tensor]) -> tuple[list[str], list[str], list[list[int]]]:
    """List the names, the dtypes and the shapes of a bucket's tensors."""
    dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()]
    return list(bucket), dtypes, [list(tensor.shape) for tensor in bucket.values()]


def retry_if_aborted(url: str, finish_reason: str) -> None:
    """Raise a `TransientError` if the server aborted the request."""
    if finish_reason == "abort":
        raise TransientError(f"{url}: it aborted a request.")
