"""Files of a Hugging Face model, from a local folder or the hub."""

import functools
import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from megatron_rl.base.errors import InputError, MissingHereError, require

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def hub_file(model: str, name: str, where: str, *, download: bool = True) -> Path | None:
    """Find a file of a local folder or a hub repository. Return None if there is no such file.

    Without `download`, a repository's file is returned only if it is in the cache.
    """
    if folder := _local_folder(model, where):
        return folder / name if (folder / name).is_file() else None
    if not download:
        cached = huggingface_hub.try_to_load_from_cache(model, name)
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(model, name))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:
        # Offline or through a mirror, a file that doesn't exist fails like one that can't be fetched.
        if isinstance(error, LocalEntryNotFoundError) and name not in _names_on_hub(model, where, error):
            return None
        raise _hub_error(model, where, error) from None


def read_json(model: str, name: str, where: str) -> dict[str, Any]:
    """Read one of a model's JSON files. A missing file reads as empty."""
    path = hub_file(model, name, where)
    try:
        values = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise InputError(f"{where}: cannot read {path}: {error}. Download or export the model again.") from None
    require(isinstance(values, dict), f"{where}: {path} holds no JSON object. Download or export the model again.")
    return values


def file_names(model: str, where: str) -> list[str]:
    """List a model's files and those one folder down. Where the hub gives no list, list those in the cache."""
    folder = _local_folder(model, where)
    return _names_in(folder) if folder else _names_on_hub(model, where)


def weight_files(model: str, where: str = "hf_model", *, download: bool = True) -> list[Path]:
    """Find a model's safetensors files. Without `download`, return none unless all of them are on this machine."""
    names = file_names(model, where)
    if "adapter_config.json" in names and any(name.startswith("adapter_model.") for name in names):
        raise InputError(
            f"{where}: {model} holds a PEFT adapter too, which transformers would apply. Move the adapter's files to "
            "a folder of their own, and name that in lora.adapter if you want it."
        )
    wanted = [_WEIGHTS]
    if _WEIGHTS not in names and hub_file(model, _INDEX, where):
        weight_map = read_json(model, _INDEX, where).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise InputError(f"{where}: the {_INDEX} of {model} lists no tensors. Download or export the model again.")
        wanted = sorted(set(map(str, weight_map.values())))
    elif _WEIGHTS not in names and any(name.startswith("pytorch_model") or name.endswith(".gguf") for name in names):
        raise InputError(f"{where}: {model} has no {_WEIGHTS}. Save it as safetensors; pickles are not loaded.")
    paths = []
    for name in wanted:
        if path := hub_file(model, name, where, download=download):
            paths.append(path)
        elif download or name not in names:
            raise MissingHereError(f"{where}: {model} has no {name} here. Download or copy the model's weights.")
    return paths if len(paths) == len(wanted) else []


def _local_folder(model: str, where: str) -> Path | None:
    """Return the folder that `model` names, or None if it is a hub name."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    require(not folder.exists(), f"{where}: {model} is a file. Give the model's folder.")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise MissingHereError(
            f"{where}: the folder {model} does not exist. Give a Hugging Face folder, or a hub name like org/model."
        )
    return None


def _names_in(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _names_on_hub(model: str, where: str, earlier_error: Exception | None = None) -> list[str]:
    listed = _list_repository(model)
    if isinstance(listed, list):
        return listed
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json", "adapter_config.json"):
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(model, name), str):
            return _names_in(Path(cached).parent)
    raise _hub_error(model, where, earlier_error or listed)


@functools.cache
def _list_repository(model: str) -> list[str] | Exception:
    """Ask the hub for a repository's files. A failure is returned, so that a silent hub is waited for only once."""
    try:
        return sorted(huggingface_hub.list_repo_files(model))
    except Exception as error:
        return error


def _hub_error(model: str, where: str, error: BaseException) -> MissingHereError:
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # The client's own message blames the connection, whatever the hub answered.
    answer = " ".join(str(error).split()) or type(error).__name__
    return MissingHereError(
        f"{where}: '{model}' is no folder here, and the hub did not give it ({answer}). "
        "Check the name, the network and your access, or give a local folder."
    )
