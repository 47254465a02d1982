"""The requests that a vLLM server is sent, and how its replies are read."""

import base64
import contextlib
import io
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.base.http import RefusedError, TransientError
from megatron_rl.samplers.servers.broadcast import BroadcastGroup, VLLMGroup
from megatron_rl.samplers.servers.server import (
    IPCHandles,
    Server,
    ServerInfo,
    ServerReply,
    describe_bucket,
    distribution_parameters,
    read_routes,
    retry_if_aborted,
)
from megatron_rl.types.sampling import SamplingRequest

_DROPS_OUTPUT_ADAPTER = "it would leave out the adapter on lm_head. Start it with --enable-lora-embedding-modules"


class VLLM(Server):
    """A server with the token API and the development endpoints of vLLM 0.35.0."""

    remedy = (
        "Check that this is a vLLM 0.35.0 server for the same model, started with VLLM_SERVER_DEV_MODE=1 in an "
        "environment that has pip, and see its log."
    )
    context_remedy = "Raise its --max-model-len"
    adapter_remedy = "Start it with --enable-lora, --max-lora-rank and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    group_type = VLLMGroup
    max_stop_strings = 4

    async def generate(self, request: SamplingRequest, adapter: str | None) -> ServerReply:
        require(
            not 0 < request.temperature < 0.01,
            f"temperature: vLLM would silently raise {request.temperature} to 0.01. Use at least that.",
        )
        stop = self._stop_strings(request)
        parameters = distribution_parameters(request) | {
            "max_tokens": request.max_new_tokens,
            "stop_token_ids": request.stop_ids,
            "ignore_eos": True,  # leaves stop_token_ids as the only ids that stop
            "seed": request.seed,
            "logprobs": request.top_logprobs,  # besides the sampled token's
            "stop": stop,
            "detokenize": bool(stop),
            "skip_special_tokens": False,  # A stop string may hold one.
            "spaces_between_special_tokens": False,
        }
        if self.recording.is_cut:
            parameters |= self._parameters_with_mask(request)
        payload = {"token_ids": request.tokens, "sampling_params": parameters, "model": adapter}
        body = await self.client.call("/inference/v1/generate", payload, key="VLLM_API_KEY", retries_500=True)
        (choice,) = body["choices"]
        retry_if_aborted(self.url, choice["finish_reason"])
        top_logprobs = None
        if request.top_logprobs:
            rows = [entry["top_logprobs"] for entry in choice["logprobs"]["content"]]
            top_logprobs = [{one["token_id"]: one["logprob"] for one in row} for row in rows]
        return ServerReply(
            tokens=choice["token_ids"],
            logprobs=[entry["logprob"] for entry in choice["logprobs"]["content"]],
            finish_reason=choice["finish_reason"],
            weight_versions={span["version"] for span in choice["weight_versions"]},
            routed_experts=np.load(io.BytesIO(read_routes(choice, self.url))) if request.return_routes else None,
            kept_ids=choice["sampling_mask"] if request.return_kept_ids else None,
            top_logprobs=top_logprobs,
        )

    def _parameters_with_mask(self, request: SamplingRequest) -> dict[str, object]:
        """Rephrase a request for --return-sampling-mask, under which vLLM needs a temperature and a top_k above 0."""
        if request.temperature == 0:
            return {"temperature": 1.0, "top_p": 1.0, "top_k": 1}
        require(
            request.is_cut,
            f"{self.url}: with --return-sampling-mask, it would send the whole vocabulary for each token. Give every "
            "sample a top_p, a top_k or a temperature of 0.",
        )
        return {"top_k": request.top_k or self.recording.vocab_size}

    async def models(self) -> list[str]:
        return [model["id"] for model in (await self._call("/v1/models"))["data"]]

    async def load_adapter(self, folder: Path, name: str) -> None:
        await self.client.send(
            "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, key="VLLM_API_KEY"
        )

    async def unload_adapter(self, name: str) -> None:
        await self.client.send("/v1/unload_lora_adapter", {"lora_name": name}, key="VLLM_API_KEY")

    async def info(self) -> ServerInfo:
        info = await self._call("/server_info?config_format=json")
        config = info["vllm_config"]
        mode = config["model_config"]["logprobs_mode"]
        require(
            mode == "processed_logprobs",
            f"{self.url}: it returns {mode}, not log-probs at the sampling temperature. "
            "Start it with --logprobs-mode processed_logprobs.",
        )
        self.recording.check_vllm(
            self.url,
            returns_mask=config["model_config"]["return_sampling_mask"],
            max_logprobs=config["model_config"]["max_logprobs"],
        )
        sizes, reload_mode = config["parallel_config"], info["vllm_env"].get("VLLM_RELOAD_MODE")
        chooses_direct = reload_mode == "auto" and config["weight_transfer_config"] and not config["lora_config"]
        lora = config.get("lora_config")
        drops_output_adapter = lora and not (
            "lm_head" in lora["target_modules"] if lora["target_modules"] else lora["enable_embedding_modules"]
        )
        return ServerInfo(
            seq_length=config["model_config"]["max_model_len"],
            ranks=sizes["world_size"] * sizes["data_parallel_size"],
            on_gpu=config["device_config"]["device"] != "cpu",
            model_path=config["model_config"]["model"],
            has_tokenizer=not config["model_config"].get("skip_tokenizer_init"),
            reloads_by_layer=not (reload_mode == "direct" or chooses_direct),
            output_adapter_problem=_DROPS_OUTPUT_ADAPTER if drops_output_adapter else None,
        )

    async def weight_version(self) -> str:
        return (await self._call("/weight_info"))["weight_version"]

    async def pause(self) -> None:
        await self._call("/pause?mode=keep", {})

    async def resume(self) -> None:
        await self._call("/resume", {})

    async def load_folder(self, folder: Path, weight_version: str, *, began_blank: bool = False) -> None:
        if began_blank:
            real = {"load_config": {"load_format": "auto"}}
            await self._call("/collective_rpc", {"method": "update_config", "kwargs": {"overrides": real}})
        # Loading and versioning are two calls. A restart between them would give the initial weights our version.
        await self._call("/update_weight_version", {"new_version": f"loading {weight_version}"})
        await self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        await self._flush_prefix_cache()
        if await self.weight_version() != f"loading {weight_version}":
            raise TransientError(f"{self.url}: it restarted while loading weights.")
        await self._call("/update_weight_version", {"new_version": weight_version})

    async def follow_patches(self, folder: Path) -> None:
        """Point the server at a folder of patches. The next `load_patches` replays all of them on its own files."""
        await self.leave(None)
        await self._call("/init_weight_transfer_engine", {"init_info": {"patch_dir": str(folder)}})

    async def load_patches(self, newest: int, weight_version: str) -> None:
        """Apply the patches through number `newest`, under this version. The server must be paused."""
        await self.begin_buckets()
        await self._call("/update_weights", {"update_info": {"version": newest}})
        await self.end_buckets(weight_version)

    async def join(self, group: BroadcastGroup, first_rank: int) -> None:
        await self._call("/init_weight_transfer_engine", {"init_info": group.join_arguments(first_rank)})

    async def leave(self, group: BroadcastGroup | None) -> None:
        with contextlib.suppress(RefusedError):  # Joining another group ends the last.
            await self._call("/finish_weight_update", {})

    async def begin_buckets(self) -> None:
        await self._call("/start_weight_update", {})

    async def receive(self, group: BroadcastGroup, bucket: Mapping[str, Tensor], weight_version: str) -> None:
        names, dtypes, shapes = describe_bucket(bucket)
        await self._call("/update_weights", {"update_info": {"names": names, "dtype_names": dtypes, "shapes": shapes}})

    async def end_buckets(self, weight_version: str) -> None:
        await self._call("/finish_weight_update", {"weight_version": weight_version})
        await self._flush_prefix_cache()

    async def receive_in_place(
        self, bucket: Mapping[str, Tensor], handles: Sequence[IPCHandles], weight_version: str
    ) -> None:
        names, dtypes, shapes = describe_bucket(bucket)
        by_gpu = [{of_rank.gpu_uuid: of_rank.arguments[name] for of_rank in handles} for name in names]
        update = {"names": names, "dtype_names": dtypes, "shapes": shapes}
        pickled = base64.b64encode(pickle.dumps(by_gpu)).decode()
        await self._call("/update_weights", {"update_info": update | {"ipc_handles_pickled": pickled}})

    async def check_ready(self, seq_length: int) -> None:
        await self.weight_version()  # It listens only once its engine is up, and exits if its cache is too small.

    async def sleep(self, *, keep_weights: bool) -> None:
        await self._call(f"/sleep?level={1 if keep_weights else 2}&mode=abort", {})

    async def wake_weights(self) -> None:
        await self._call("/wake_up?tags=weights", {})

    async def wake_cache(self) -> None:
        await self._call("/wake_up", {})  # all that still sleeps

    async def _flush_prefix_cache(self) -> None:
        if not (await self._call("/reset_prefix_cache?reset_running_requests=true", {}))["success"]:
            raise TransientError(f"{self.url}: running requests hold its prefix cache.")

    async def _call(self, path: str, body: object = None) -> Any:
        return await self.client.call(path, body, key="VLLM_API_KEY")
