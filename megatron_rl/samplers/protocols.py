"""What SGLang and vLLM are asked, each in its own words. Every method may raise `TransientError`."""

import base64
import contextlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.samplers.broadcast import BroadcastGroup, TorchGroup, VLLMGroup
from megatron_rl.samplers.client import Client, RefusedError, TransientError
from megatron_rl.types.sampling import SamplingRequest

# Sent with every request, so that no default of the server or the model reshapes the distribution.
_NEUTRAL = {"min_p": 0.0, "frequency_penalty": 0.0, "presence_penalty": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True, kw_only=True)
class Generated:
    """One answer of a server's."""

    tokens: list[int]
    logprobs: list[float]
    finish_reason: str
    labels: set[str]  # of the weights that sampled the tokens
    routed_experts: np.ndarray | None = None  # one entry for each token of the prompt and the answer, but the last


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    """How a server was started."""

    seq_length: int  # the longest sequence that it can sample
    ranks: int  # that each need the weights
    on_gpu: bool
    has_tokenizer: bool  # Without one it can't stop at a string.
    broadcast_problem: str | None = None  # why it can't take weights by broadcast, with the remedy


class Server(ABC):
    """One server. Its weights carry a label, which every reply repeats: that is how a restart is noticed."""

    remedy: str
    context_remedy: str
    adapter_remedy: str
    group_type: type[BroadcastGroup]
    max_stop_strings: int

    def __init__(self, url: str, timeout_seconds: float) -> None:
        self.url = url
        self.client = Client(url, timeout_seconds, self.remedy)
        self.has_tokenizer = True

    def _stop_strings(self, request: SamplingRequest) -> list[str]:
        """Choose the stop strings that the server takes. That only saves time: the sampler cuts at all of them."""
        return list(request.stop[: self.max_stop_strings]) if self.has_tokenizer else []

    @abstractmethod
    async def generate(self, request: SamplingRequest, adapter: str | None) -> Generated: ...

    @abstractmethod
    async def models(self) -> list[str]:
        """The names of its model and its adapters."""

    @abstractmethod
    async def load_adapter(self, folder: Path, name: str) -> None: ...

    @abstractmethod
    async def unload_adapter(self, name: str) -> None: ...

    @abstractmethod
    async def facts(self) -> ServerInfo: ...

    @abstractmethod
    async def label(self) -> str: ...

    @abstractmethod
    async def pause(self) -> None:
        """Running requests are kept, and go on with the new weights and a cache made from those."""

    @abstractmethod
    async def resume(self) -> None: ...

    @abstractmethod
    async def load_folder(self, folder: Path, label: str) -> None:
        """While paused."""

    @abstractmethod
    async def join(self, group: BroadcastGroup, first_rank: int) -> None:
        """It returns once all members have joined."""

    @abstractmethod
    async def leave(self, group: BroadcastGroup | None) -> None:
        """Drop what is left of a broadcast that was cut short, this run's or a killed one's."""

    @abstractmethod
    async def begin_buckets(self) -> None:
        """While paused."""

    @abstractmethod
    async def receive(self, group: BroadcastGroup, bucket: Mapping[str, Tensor], label: str) -> None:
        """It returns once the bucket has been broadcast."""

    @abstractmethod
    async def end_buckets(self, label: str) -> None: ...


class SGLang(Server):
    """The native API of SGLang 1.0.1."""

    remedy = "Check that this is an SGLang 1.0.1 server for the same model, and see its log."
    context_remedy = "SGLang keeps 6 tokens to itself. Raise its --context-length and --max-total-tokens"
    adapter_remedy = "Start it with --enable-lora, --max-lora-rank and --lora-target-modules"
    group_type = TorchGroup
    max_stop_strings = 32

    async def generate(self, request: SamplingRequest, adapter: str | None) -> Generated:
        require(
            not 0 < request.temperature < 1e-6,
            f"temperature: at {request.temperature}, SGLang gives the log-probs of temperature 1. Use at least 1e-6.",
        )
        parameters = _distribution(request) | {
            "max_new_tokens": request.max_new_tokens,
            "min_new_tokens": 0,
            "stop_token_ids": request.stop_ids,
            "stop": self._stop_strings(request),
            "ignore_eos": False,  # true would switch off stop_token_ids as well
            "no_stop_trim": True,
            "sampling_seed": request.seed,
        }
        asked = {"input_ids": request.tokens, "sampling_params": parameters, "return_logprob": True}
        asked |= {"lora_path": adapter, "return_routed_experts": request.return_routes}
        body = await self.client.call("/generate", asked, key="SGLANG_API_KEY", retries_500=True)
        meta, tokens = body["meta_info"], body["output_ids"]
        _retry_if_aborted(self.url, meta["finish_reason"]["type"])
        if meta["finish_reason"].get("matched") == "NaN happened":  # It put an end token in the failed draw's place.
            raise not_finite(self.url)
        routes = None
        if request.return_routes:
            flat = np.frombuffer(_routes_in(meta, self.url), dtype=np.int32)
            routes = flat.reshape(len(request.tokens) + len(tokens) - 1, -1)
        spans = meta.get("weight_versions") or [{"version": meta["weight_version"]}]
        return Generated(
            tokens=tokens,
            logprobs=[entry[0] for entry in meta["output_token_logprobs"][: len(tokens)]],
            finish_reason=meta["finish_reason"]["type"],
            labels={span["version"] for span in spans},
            routed_experts=routes,
        )

    async def models(self) -> list[str]:
        return [model["id"] for model in (await self.client.call("/v1/models", key="SGLANG_API_KEY"))["data"]]

    async def load_adapter(self, folder: Path, name: str) -> None:
        await self._order("/load_lora_adapter", lora_name=name, lora_path=str(folder))

    async def unload_adapter(self, name: str) -> None:
        await self._order("/unload_lora_adapter", lora_name=name)

    async def facts(self) -> ServerInfo:
        info = await self.client.call("/server_info", key="SGLANG_API_KEY")
        problem = None
        if info.get("dp_size", 1) > 1 or info.get("pp_size", 1) > 1:
            problem = "SGLang takes a broadcast only with --dp-size 1 and --pp-size 1. Start one server a replica"
        elif info.get("enable_symm_mem") and os.environ.get("NCCL_CUMEM_ENABLE") != "1":
            problem = "--enable-symm-mem gives it NCCL_CUMEM_ENABLE=1, and both ends must agree. Set that for all ranks"
        return ServerInfo(
            seq_length=info["max_req_input_len"],
            ranks=info["tp_size"],
            on_gpu=info["device"] != "cpu",
            has_tokenizer=not info.get("skip_tokenizer_init"),
            broadcast_problem=problem,
        )

    async def label(self) -> str:
        return (await self.client.call("/model_info", key="SGLANG_API_KEY"))["weight_version"]

    async def pause(self) -> None:
        await self._order("/pause_generation", mode="retract")

    async def resume(self) -> None:
        await self._order("/continue_generation")

    async def load_folder(self, folder: Path, label: str) -> None:
        await self._order("/update_weights_from_disk", model_path=str(folder), weight_version=label, flush_cache=True)

    async def join(self, group: BroadcastGroup, first_rank: int) -> None:
        await self._order("/init_weights_update_group", **group.invitation(first_rank))

    async def leave(self, group: BroadcastGroup | None) -> None:
        with contextlib.suppress(RefusedError):
            await self._order("/end_weight_update")
        if group is not None:
            with contextlib.suppress(RefusedError):
                await self._order("/destroy_weights_update_group", group_name=group.name)

    async def begin_buckets(self) -> None:
        await self._order("/begin_weight_update")

    async def receive(self, group: BroadcastGroup, bucket: Mapping[str, Tensor], label: str) -> None:
        names, dtypes, shapes = _described(bucket)
        tensors = {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": group.name}
        await self._order("/update_weights_from_distributed", **tensors, weight_version=label, flush_cache=True)

    async def end_buckets(self, label: str) -> None:
        await self._order("/end_weight_update")

    async def _order(self, path: str, **body: object) -> None:
        try:
            reply = await self.client.call(path, body, key="SGLANG_ADMIN_API_KEY")
        except RefusedError as error:
            if "cache was not flushed" in str(error):
                raise TransientError(f"{self.url}: running requests hold its prefix cache.") from None
            raise
        if not (reply or {}).get("success", True):
            raise RefusedError(f"{self.url}{path}: {brief(reply, 400)}. {self.remedy}")


class VLLM(Server):
    """The token API and the development endpoints of vLLM 0.35.0."""

    remedy = (
        "Check that this is a vLLM 0.35.0 server for the same model, started with VLLM_SERVER_DEV_MODE=1 in an "
        "environment that has pip, and see its log."
    )
    context_remedy = "Raise its --max-model-len"
    adapter_remedy = "Start it with --enable-lora, --max-lora-rank and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    group_type = VLLMGroup
    max_stop_strings = 4

    async def generate(self, request: SamplingRequest, adapter: str | None) -> Generated:
        require(
            not 0 < request.temperature < 0.01,
            f"temperature: vLLM would silently raise {request.temperature} to 0.01. Use at least that.",
        )
        stop = self._stop_strings(request)
        parameters = _distribution(request) | {
            "max_tokens": request.max_new_tokens,
            "stop_token_ids": request.stop_ids,
            "ignore_eos": True,  # leaves stop_token_ids as the only ids that stop
            "seed": request.seed,
            "logprobs": 0,  # the sampled token's, and no alternatives
            "stop": stop,
            "detokenize": bool(stop),
            "skip_special_tokens": False,  # A stop string may hold one.
            "spaces_between_special_tokens": False,
        }
        asked = {"token_ids": request.tokens, "sampling_params": parameters, "model": adapter}
        body = await self.client.call("/inference/v1/generate", asked, key="VLLM_API_KEY", retries_500=True)
        (choice,) = body["choices"]
        _retry_if_aborted(self.url, choice["finish_reason"])
        return Generated(
            tokens=choice["token_ids"],
            logprobs=[entry["logprob"] for entry in choice["logprobs"]["content"]],
            finish_reason=choice["finish_reason"],
            labels={span["version"] for span in choice["weight_versions"]},
            routed_experts=np.load(io.BytesIO(_routes_in(choice, self.url))) if request.return_routes else None,
        )

    async def models(self) -> list[str]:
        return [model["id"] for model in (await self._call("/v1/models"))["data"]]

    async def load_adapter(self, folder: Path, name: str) -> None:
        await self.client.send(
            "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, key="VLLM_API_KEY"
        )

    async def unload_adapter(self, name: str) -> None:
        await self.client.send("/v1/unload_lora_adapter", {"lora_name": name}, key="VLLM_API_KEY")

    async def facts(self) -> ServerInfo:
        config = (await self._call("/server_info?config_format=json"))["vllm_config"]
        mode = config["model_config"]["logprobs_mode"]
        require(
            mode == "processed_logprobs",
            f"{self.url}: it returns {mode}, not log-probs at the sampling temperature. "
            "Start it with --logprobs-mode processed_logprobs.",
        )
        sizes = config["parallel_config"]
        return ServerInfo(
            seq_length=config["model_config"]["max_model_len"],
            ranks=sizes["world_size"] * sizes["data_parallel_size"],
            on_gpu=config["device_config"]["device"] != "cpu",
            has_tokenizer=not config["model_config"].get("skip_tokenizer_init"),
        )

    async def label(self) -> str:
        return (await self._call("/weight_info"))["weight_version"]

    async def pause(self) -> None:
        await self._call("/pause?mode=keep", {})

    async def resume(self) -> None:
        await self._call("/resume", {})

    async def load_folder(self, folder: Path, label: str) -> None:
        # Loading and labelling are two calls. A restart between them would leave the label on the initial weights.
        await self._call("/update_weight_version", {"new_version": f"loading {label}"})
        await self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        await self._flush()
        if await self.label() != f"loading {label}":
            raise TransientError(f"{self.url}: it restarted while loading weights.")
        await self._call("/update_weight_version", {"new_version": label})

    async def follow_patches(self, folder: Path) -> None:
        """Its next `load_patches` starts from its own files, and replays all patches."""
        await self.leave(None)
        await self._call("/init_weight_transfer_engine", {"init_info": {"patch_dir": str(folder)}})

    async def load_patches(self, newest: int, label: str) -> None:
        await self.begin_buckets()
        await self._call("/update_weights", {"update_info": {"version": newest}})
        await self.end_buckets(label)

    async def join(self, group: BroadcastGroup, first_rank: int) -> None:
        await self._call("/init_weight_transfer_engine", {"init_info": group.invitation(first_rank)})

    async def leave(self, group: BroadcastGroup | None) -> None:
        with contextlib.suppress(RefusedError):  # Joining another group ends the last.
            await self._call("/finish_weight_update", {})

    async def begin_buckets(self) -> None:
        await self._call("/start_weight_update", {})

    async def receive(self, group: BroadcastGroup, bucket: Mapping[str, Tensor], label: str) -> None:
        names, dtypes, shapes = _described(bucket)
        await self._call("/update_weights", {"update_info": {"names": names, "dtype_names": dtypes, "shapes": shapes}})

    async def end_buckets(self, label: str) -> None:
        await self._call("/finish_weight_update", {"weight_version": label})
        await self._flush()

    async def _flush(self) -> None:
        if not (await self._call("/reset_prefix_cache?reset_running_requests=true", {}))["success"]:
            raise TransientError(f"{self.url}: running requests hold its prefix cache.")

    async def _call(self, path: str, body: object = None) -> Any:
        return await self.client.call(path, body, key="VLLM_API_KEY")


def not_finite(url: str) -> InputError:
    return InputError(
        f"{url}: its model's output is NaN. If the policy's weights are, resume from an earlier checkpoint with a "
        "lower lr. If not, give the server the dtype that is trained."
    )


def _routes_in(reply: Mapping[str, Any], url: str) -> bytes:
    require(
        reply.get("routed_experts"),
        f"{url}: it returns no experts, which rl.router_replay needs. Start it with --enable-return-routed-experts.",
    )
    return base64.b64decode(reply["routed_experts"])


def _distribution(request: SamplingRequest) -> dict[str, object]:
    return {**_NEUTRAL, "temperature": request.temperature, "top_p": request.top_p, "top_k": request.top_k or -1}


def _described(bucket: Mapping[str, Tensor]) -> tuple[list[str], list[str], list[list[int]]]:
    dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()]
    return list(bucket), dtypes, [list(tensor.shape) for tensor in bucket.values()]


def _retry_if_aborted(url: str, finish_reason: str) -> None:
    if finish_reason == "abort":
        raise TransientError(f"{url}: it aborted a request.")
