"""The requests that an SGLang server is sent, and how its replies are read."""

import base64
import contextlib
import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tenacity
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from megatron_rl.base.errors import brief, require
from megatron_rl.base.http import RefusedError, TransientError
from megatron_rl.samplers.servers.broadcast import BroadcastGroup, TorchGroup
from megatron_rl.samplers.servers.server import (
    IPCHandles,
    Server,
    ServerInfo,
    ServerReply,
    describe_bucket,
    distribution_parameters,
    not_finite,
    read_routes,
    retry_if_aborted,
)
from megatron_rl.types.sampling import SamplingRequest

_DEVICE_ARGUMENT = 6  # of `rebuild_cuda_tensor`


class SGLang(Server):
    """A server with the native API of SGLang 1.0.1."""

    remedy = "Check that this is an SGLang 1.0.1 server for the same model, and see its log."
    context_remedy = "SGLang keeps 6 tokens to itself. Raise its --context-length and --max-total-tokens"
    adapter_remedy = "Start it with --enable-lora, --max-lora-rank and --lora-target-modules"
    group_type = TorchGroup
    max_stop_strings = 32

    async def generate(self, request: SamplingRequest, adapter: str | None) -> ServerReply:
        require(
            not 0 < request.temperature < 1e-6,
            f"temperature: at {request.temperature}, SGLang gives the log-probs of temperature 1. Use at least 1e-6.",
        )
        parameters = distribution_parameters(request) | {
            "max_new_tokens": request.max_new_tokens,
            "min_new_tokens": 0,
            "stop_token_ids": request.stop_ids,
            "stop": self._stop_strings(request),
            "ignore_eos": False,  # true would switch off stop_token_ids as well
            "no_stop_trim": True,
            "sampling_seed": request.seed,
        }
        if request.return_kept_ids:
            parameters["top_k"] = min(request.top_k or self.recording.vocab_size, self.recording.vocab_size)
        payload = {"input_ids": request.tokens, "sampling_params": parameters, "return_logprob": True}
        payload |= {"lora_path": adapter, "return_routed_experts": request.return_routes}
        payload |= {"return_sampling_mask": request.return_kept_ids, "top_logprobs_num": request.top_logprobs}
        body = await self.client.call("/generate", payload, key="SGLANG_API_KEY", retries_500=True)
        meta, tokens = body["meta_info"], body["output_ids"]
        retry_if_aborted(self.url, meta["finish_reason"]["type"])
        if meta["finish_reason"].get("matched") == "NaN happened":  # It put an end token in the failed draw's place.
            raise not_finite(self.url)
        routes = None
        if request.return_routes:
            flat = np.frombuffer(read_routes(meta, self.url), dtype=np.int32)
            routes = flat.reshape(len(request.tokens) + len(tokens) - 1, -1)
        spans = meta.get("weight_versions") or [{"version": meta["weight_version"]}]
        top_logprobs = None
        if request.top_logprobs:  # An id with no probability at all has null.
            rows = meta["output_top_logprobs"][: len(tokens)]
            top_logprobs = [{id_: logprob for logprob, id_, *_ in row if logprob is not None} for row in rows]
        reply = ServerReply(
            tokens=tokens,
            logprobs=[entry[0] for entry in meta["output_token_logprobs"][: len(tokens)]],
            finish_reason=meta["finish_reason"]["type"],
            weight_versions={span["version"] for span in spans},
            routed_experts=routes,
            top_logprobs=top_logprobs,
        )
        return _over_kept_ids(reply, meta) if request.return_kept_ids else reply

    async def models(self) -> list[str]:
        return [model["id"] for model in (await self.client.call("/v1/models", key="SGLANG_API_KEY"))["data"]]

    async def load_adapter(self, folder: Path, name: str) -> None:
        await self._admin_call("/load_lora_adapter", lora_name=name, lora_path=str(folder))

    async def unload_adapter(self, name: str) -> None:
        await self._admin_call("/unload_lora_adapter", lora_name=name)

    async def info(self) -> ServerInfo:
        info = await self.client.call("/server_info", key="SGLANG_API_KEY")
        self.recording.check_sglang(self.url, max_kept_ids=info["sampling_mask_max_tokens"])
        problem = None
        if info.get("dp_size", 1) > 1 or info.get("pp_size", 1) > 1:
            problem = "SGLang takes a broadcast only with --dp-size 1 and --pp-size 1. Start one server a replica"
        elif info.get("enable_symm_mem") and os.environ.get("NCCL_CUMEM_ENABLE") != "1":
            problem = "--enable-symm-mem gives it NCCL_CUMEM_ENABLE=1, and both ends must agree. Set that for all ranks"
        return ServerInfo(
            seq_length=info["max_req_input_len"],
            ranks=info["tp_size"],
            on_gpu=info["device"] != "cpu",
            model_path=info["model_path"],
            has_tokenizer=not info.get("skip_tokenizer_init"),
            broadcast_problem=problem,
        )

    async def weight_version(self) -> str:
        return (await self.client.call("/model_info", key="SGLANG_API_KEY"))["weight_version"]

    async def pause(self) -> None:
        await self._admin_call("/pause_generation", mode="retract")

    async def resume(self) -> None:
        await self._admin_call("/continue_generation")

    async def load_folder(self, folder: Path, weight_version: str, *, began_blank: bool = False) -> None:
        source = {"model_path": str(folder), "load_format": "auto" if began_blank else None}
        await self._admin_call("/update_weights_from_disk", **source, weight_version=weight_version, flush_cache=True)

    async def join(self, group: BroadcastGroup, first_rank: int) -> None:
        await self._admin_call("/init_weights_update_group", **group.join_arguments(first_rank))

    async def leave(self, group: BroadcastGroup | None) -> None:
        with contextlib.suppress(RefusedError):
            await self._admin_call("/end_weight_update")
        if group is not None:
            with contextlib.suppress(RefusedError):
                await self._admin_call("/destroy_weights_update_group", group_name=group.name)

    async def begin_buckets(self) -> None:
        await self._admin_call("/begin_weight_update")

    async def receive(self, group: BroadcastGroup, bucket: Mapping[str, Tensor], weight_version: str) -> None:
        names, dtypes, shapes = describe_bucket(bucket)
        tensors = {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": group.name}
        await self._admin_call(
            "/update_weights_from_distributed", **tensors, weight_version=weight_version, flush_cache=True
        )

    async def end_buckets(self, weight_version: str) -> None:
        await self._admin_call("/end_weight_update")

    async def receive_in_place(
        self, bucket: Mapping[str, Tensor], handles: Sequence[IPCHandles], weight_version: str
    ) -> None:
        payloads = []
        for of_rank in handles:
            named = [(name, _PickledAsTensor(of_rank.arguments[name], of_rank.gpu_uuid)) for name in bucket]
            payloads.append(base64.b64encode(pickle.dumps(named)).decode())
        await self._admin_call(  # Sleep has flushed the cache.
            "/update_weights_from_tensor",
            serialized_named_tensors=payloads,
            weight_version=weight_version,
            flush_cache=False,
        )

    async def check_ready(self, seq_length: int) -> None:
        await self.client.send("/ready", key="SGLANG_API_KEY")
        longest = (await self.info()).seq_length
        require(
            longest >= seq_length,
            f"SGLang's cache holds {longest} tokens, but seq_length is {seq_length}. Raise the sampler's "
            "tensor_parallel_size, or lower seq_length.",
        )

    async def sleep(self, *, keep_weights: bool) -> None:
        # The pause also holds back /health, which needs no key and would sample from freed memory.
        await self._admin_call("/pause_generation", mode="abort")
        await self._release_memory()  # Its flag --enable-weights-cpu-backup decides whether the weights are kept.

    # It refuses until it is idle, which it becomes a moment after its last reply.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(RefusedError),
        wait=tenacity.wait_fixed(0.1),
        stop=tenacity.stop_after_delay(30),
        reraise=True,
    )
    async def _release_memory(self) -> None:
        await self._admin_call("/release_memory_occupation")

    async def wake_weights(self) -> None:
        await self._admin_call("/resume_memory_occupation", tags=["weights"])

    async def wake_cache(self) -> None:
        await self._admin_call("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
        await self.resume()

    async def _admin_call(self, path: str, **body: object) -> None:
        """Post to an endpoint that needs the admin key, and raise if the server reports no success."""
        try:
            reply = await self.client.call(path, body, key="SGLANG_ADMIN_API_KEY")
        except RefusedError as error:
            if "cache was not flushed" in str(error):
                raise TransientError(f"{self.url}: running requests hold its prefix cache.") from None
            raise
        if not (reply or {}).get("success", True):
            raise RefusedError(f"{self.url}{path}: {brief(reply, 400)}. {self.remedy}")


def _over_kept_ids(reply: ServerReply, meta: Mapping[str, Any]) -> ServerReply:
    """Add a reply's kept ids, and renormalise over them its log-probs, which SGLang gives over the whole vocabulary."""
    kept_ids = meta["output_token_sampling_mask"][: len(reply.tokens)]
    logprobs = meta["output_token_sampling_logprobs"][: len(reply.tokens)]
    top_logprobs = None
    if reply.top_logprobs:
        top_logprobs = []
        for top, kept, whole, within in zip(reply.top_logprobs, kept_ids, reply.logprobs, logprobs, strict=True):
            top_logprobs.append({id_: top[id_] - whole + within for id_ in top.keys() & kept})
    return replace(reply, logprobs=logprobs, kept_ids=kept_ids, top_logprobs=top_logprobs)


class _PickledAsTensor:
    """Unpickles as the tensor of an IPC handle. SGLang finds the GPU by its UUID, since it numbers GPUs differently."""

    def __init__(self, arguments: tuple[Any, ...], gpu_uuid: str) -> None:
        self._arguments = (*arguments[:_DEVICE_ARGUMENT], gpu_uuid, *arguments[_DEVICE_ARGUMENT + 1 :])

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_cuda_tensor, self._arguments
