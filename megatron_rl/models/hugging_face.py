"""Whole tensors -> a Hugging Face folder, or a transformers model in memory."""

import copy
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
import transformers.initialization
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.errors import require
from megatron_rl.models.architecture import HFConfig

_FILE_BYTES = 5 * 2**30


def require_unused(directory: Path) -> None:
    require(
        not directory.exists() or (directory.is_dir() and not any(directory.iterdir())),
        f"{directory} is not empty, and nothing is ever overwritten. Choose a new folder, or remove this one.",
    )


def describe_in(directory: Path, config: HFConfig, dtype: torch.dtype, tokenizer: Any, generation: Path | None) -> None:
    """Write all of a Hugging Face folder but its weights."""
    config = copy.deepcopy(config)
    config.dtype = dtype
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    if tokenizer is not None:
        tokenizer.save_pretrained(directory)
        config.eos_token_id = tokenizer.eos_token_id if config.eos_token_id is None else config.eos_token_id
    config.save_pretrained(directory)
    if generation is not None:
        shutil.copyfile(generation, directory / generation.name)


def write_folder(directory: Path, tensors: Iterable[tuple[str, Tensor]], describe: Any) -> None:
    """Collective. Rank 0 writes beside `directory` and renames, so that a folder is whole or absent."""
    ranks.on_first_rank(lambda: require_unused(directory))
    tensors = iter(tensors)

    def write() -> None:
        try:
            if ranks.is_first():
                directory.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=f".{directory.name}.", dir=directory.parent) as scratch:
                    staging = Path(scratch) / "model"
                    staging.mkdir()
                    _write_weights(staging, tensors)
                    describe(staging)
                    os.replace(staging, directory)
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


def blank_model(config: HFConfig, dtype: torch.dtype, device: torch.device) -> Any:
    """A transformers model whose weights are not yet set."""
    with transformers.initialization.no_init_weights(), device:
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)
    model.tie_weights()
    return model.eval()


def by_file_name(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of a transformers model's tensors under their names on disk, where each expert stands alone."""
    views = {}
    for name, tensor in tensors.items():
        if not (stacked := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name)):
            views[name] = tensor
            continue
        kinds = stacked[2].split("_")
        for number, expert in enumerate(tensor):
            for kind, view in zip(kinds, expert.chunk(len(kinds)), strict=True):
                views[f"{stacked[1]}.{number}.{kind}_proj.weight"] = view
    return views
