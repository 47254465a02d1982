"""Whole tensors -> a Hugging Face folder, or a transformers model in memory."""

import copy
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import transformers
import transformers.initialization
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.files import require_unused, staged
from megatron_rl.models.architecture import Architecture

_FILE_BYTES = 5 * 2**30


def write_folder(directory: Path, tensors: Iterable[tuple[str, Tensor]], describe: Callable[[Path], object]) -> None:
    """Collective. Rank 0 writes, and the folder is whole or absent."""
    ranks.on_first_rank(lambda: require_unused(directory))
    tensors = iter(tensors)

    def write() -> None:
        try:
            if ranks.is_first():
                with staged(directory, folder=True) as staging:
                    _write_weights(staging, tensors)
                    describe(staging)
        finally:
            for _ in tensors:  # The other ranks are still broadcasting.
                pass

    ranks.on_every_rank(write)


def _write_weights(directory: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    files: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = held = 0

    def flush() -> None:
        save_file(pending, directory / str(len(files)), metadata={"format": "pt"})
        files.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and held + tensor.nbytes > _FILE_BYTES:
            flush()
            held = 0
        pending[name] = tensor.cpu()
        total, held = total + tensor.nbytes, held + tensor.nbytes
    flush()
    places: dict[str, str] = {}
    for number, names in enumerate(files):
        file = "model.safetensors" if len(files) == 1 else f"model-{number + 1:05}-of-{len(files):05}.safetensors"
        (directory / str(number)).rename(directory / file)
        (directory / file).chmod(directory.stat().st_mode & 0o666)  # safetensors writes for the owner alone.
        places |= dict.fromkeys(names, file)
    if len(files) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def blank_model(architecture: Architecture, dtype: torch.dtype, device: torch.device) -> transformers.PreTrainedModel:
    """A transformers model whose weights are not yet set."""
    with transformers.initialization.no_init_weights(), device:
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(architecture.hf_config), dtype=dtype)
    model.tie_weights()
    return model.eval()
