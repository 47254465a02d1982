"""The JSON bodies. The SDK's own classes check their types, and the service their values."""

from typing import Any

import numpy as np
from aiohttp import web
from tinker import types

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.server import http
from megatron_rl.server.tinker.protobuf import densify
from megatron_rl.service import calls

_MAX_SAMPLES = 4096
_LOGPROBS = {"prompt_logprobs", "prompt_logprobs_last_n", "topk_prompt_logprobs", "topk_sample_logprobs"}
_UNDERSTOOD = {
    *("type", "session_id", "model_id", "seq_id", "request_id", "allow_metadata_only", "user_metadata"),
    *("model_seq_id", "base_model", "lora_config", "rank", "seed", "train_attn", "train_mlp", "train_unembed"),
    *("optimizer", "optimizer_config", "adam_params", "optimizer_params", "path", "overwrite", "ttl_seconds", "kind"),
    *("sampling_session_id", "sampling_session_seq_id", "model_path", "record_stability_info", "num_samples"),
    *("prompt", "sampling_params", "max_tokens", "stop", "temperature", "top_k", "top_p", *_LOGPROBS),
    "target_prompt_logprobs",
}


class WeightsInfo(http.Body):
    tinker_path: str


async def read(request: web.Request, kind: type[http.B]) -> http.B:
    return await http.read_body(request, kind, _understood)


def checkpoint_at(path: str) -> calls.Checkpoint:
    match path.split("/"):
        case ["tinker:", "", model, "weights" | "sampler_weights" as kind, name]:
            return calls.Checkpoint(model, kind, name)  # type: ignore[arg-type]
    raise InputError(f"{brief(path)} is not tinker://MODEL/weights/NAME, or the same with sampler_weights.")


def read_sample(body: types.SampleRequest, source: calls.Source, request_id: str) -> tuple[calls.Generate, list[str]]:
    """Return the call, and an id for each of its sequences."""
    require(1 <= body.num_samples <= _MAX_SAMPLES, f"num_samples: must be between 1 and {_MAX_SAMPLES}.")
    for chunk in body.prompt.chunks:
        require(chunk.type == "encoded_text", f"prompt: '{chunk.type}' chunks are not supported. Give token ids alone.")
    ids = [f"{request_id}:{index}" for index in range(body.num_samples)]
    options = body.sampling_params.model_dump(exclude_defaults=True)  # which drops a top_k of -1
    options |= body.model_dump(include={"num_samples", *_LOGPROBS}, exclude_none=True)
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if body.target_prompt_logprobs is not None:
        options["target_ids"] = _target_ids(body.target_prompt_logprobs)
    record_as = ids if body.record_stability_info else []
    return calls.Generate(source=source, prompt=body.prompt.to_ints(), record_as=record_as, **options), ids


def _target_ids(tensor: Any) -> np.ndarray:
    """Return the ids to score as a matrix, with -1 where a sparse one lists none."""
    require(tensor.dtype == "int64", "target_prompt_logprobs: give token ids, as int64.")
    try:
        ids = np.array(tensor.data, np.int64)
        if tensor.sparse_crow_indices is None:
            return ids.reshape(tensor.shape or -1)
        return densify(tensor.sparse_crow_indices, tensor.sparse_col_indices, ids + 1, tensor.shape) - 1
    except (ValueError, RuntimeError, TypeError, OverflowError) as error:
        raise InputError(f"target_prompt_logprobs: is malformed: {error}.") from None


def _understood(given: Any) -> Any:
    """Refuse other options, unless they are switched off: each new SDK sends the defaults of its new ones."""
    if not isinstance(given, dict):
        return given
    for key in given.keys() - _UNDERSTOOD:
        require(not given.pop(key), f"{brief(key)} is not supported by this server. Leave it out.")
    return given | {key: _understood(given[key]) for key in {"lora_config", "sampling_params"} & given.keys()}
