"""Files of a Hugging Face model, from a local folder or the hub."""

import json
from pathlib import Path

import transformers

from megatron_rl.errors import InputError, require


def hub_file(model: str, name: str, where: str) -> Path | None:
    """A file of a local folder or a hub repository; None if that has no such file."""
    if Path(model).expanduser().is_dir():
        path = Path(model).expanduser() / name
        return path if path.is_file() else None
    require(
        not model.startswith(("/", ".", "~")) and model.count("/") <= 1,
        f"{where}: the folder {model} does not exist. Give a Hugging Face folder, or a hub name like org/model.",
    )
    try:
        found = transformers.utils.cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    except Exception as error:
        raise InputError(
            f"{where}: '{model}' is no folder here, and the hub did not give it ({str(error).splitlines()[0]}). "
            "Check the name, the network and your access, or give a local folder."
        ) from None
    return Path(found) if found else None


def weight_files(model: str, where: str = "hf_model") -> list[Path]:
    config = hub_file(model, "config.json", where)
    require(
        config is None or not json.loads(config.read_bytes()).get("quantization_config"),
        f"{where}: {model} holds quantized weights, which can't be trained. Name a bf16 copy: transformers writes one "
        "if you load the model with its quantization config's dequantize=True, and call save_pretrained.",
    )
    if single := hub_file(model, "model.safetensors", where):
        return [single]
    index = hub_file(model, "model.safetensors.index.json", where)
    if index is None:
        raise InputError(f"{where}: {model} has no model.safetensors. Save it as safetensors; pickles are not loaded.")
    files = {name: hub_file(model, name, where) for name in set(json.loads(index.read_bytes())["weight_map"].values())}
    for name, path in files.items():
        require(path, f"{where}: {model} lacks {name}. Download or copy the model again.")
    return sorted(path for path in files.values() if path)
