"""The files in which a checkpoint holds the samples that were generated but not yet trained."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from megatron_rl.base.errors import InputError
from megatron_rl.types.samples import Sample
from megatron_rl.weights import migrations

_PLAIN = (type(None), bool, int, float, str)  # JSON gives these back as they were.


def paths(directory: Path, number: int) -> tuple[Path, Path]:
    """Name one replica's tensors and their index. The ending .safetensors would make the folder pass for a model's."""
    return directory / f"pending-{number}.tensors", directory / f"pending-{number}.json"


def check(samples: Iterable[Sample]) -> None:
    """Refuse a field that a checkpoint could not give back as it was."""
    for sample in samples:
        for name, value in sample.items():
            try:
                _encode(value, lambda _: "")
            except TypeError as error:
                raise InputError(
                    f"{sample.where}: its field '{name}' holds a value of type {error}, which a checkpoint can't "
                    "store. Use numbers, text, tensors, arrays, and lists and dicts of them; or leave it out."
                ) from None


def write(directory: Path, number: int, batches: Sequence[Sequence[Sample]]) -> None:
    """Write the batches of replica `number` as a file of tensors and a JSON index."""
    tensors: dict[str, Tensor] = {}
    entries: list[dict[str, Any]] = []

    def store(tensor: Tensor, key: str | None = None) -> str:
        key = key or str(len(tensors))
        tensors[key] = tensor.detach().cpu().contiguous().clone()
        return key

    for batch, samples in enumerate(batches):
        for sample in samples:
            entry: dict[str, Any] = {"batch": batch, "tensors": [], "fields": {}, "encoded": {}}
            for name, value in sample.items():
                if isinstance(value, Tensor):
                    store(value, f"{len(entries)}/{name}")
                    entry["tensors"].append(name)
                elif type(value) in _PLAIN:
                    entry["fields"][name] = value
                else:
                    entry["encoded"][name] = _encode(value, store)
            entries.append(entry)
    tensors_file, index_file = paths(directory, number)
    index_file.write_text(json.dumps(entries))
    tensors_file.write_bytes(save(tensors))


def read(directory: Path, number: int, is_wanted: Callable[[Mapping[str, Any]], bool]) -> list[tuple[int, Sample]]:
    """Read the samples of replica `number` whose plain fields pass `is_wanted`, as (batch number, sample)."""
    tensors_file, index_file = paths(directory, number)
    found = []
    with safe_open(tensors_file, "pt") as tensors:

        def fetch(key: str) -> Tensor:
            return tensors.get_tensor(key).clone()

        for place, entry in enumerate(map(migrations.pending_sample, json.loads(index_file.read_text()))):
            if is_wanted(entry["fields"]):
                fields = entry["fields"] | {name: fetch(f"{place}/{name}") for name in entry["tensors"]}
                fields |= {name: _decode(value, fetch) for name, value in entry["encoded"].items()}
                found.append((entry["batch"], Sample(fields, str(tensors_file))))
    return found


def _encode(value: Any, store: Callable[[Tensor], str]) -> Any:
    """Turn a value into JSON that names its type. Tensors go to `store`, which gives each a key."""
    if type(value) in _PLAIN:
        return value
    if type(value) is list:
        return [_encode(item, store) for item in value]
    if type(value) is tuple:
        return {"type": "tuple", "items": [_encode(item, store) for item in value]}
    if type(value) is dict:
        return {"type": "dict", "items": [_encode(list(pair), store) for pair in value.items()]}
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return {"type": "tensor", "key": store(value)}
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
        array = np.asarray(value)
        key = store(torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy()))
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {"type": kind, "key": key, "dtype": array.dtype.str, "shape": array.shape}
    raise TypeError(type(value).__name__)


def _decode(stored: Any, fetch: Callable[[str], Tensor]) -> Any:
    """Undo `_encode`. `fetch` returns the tensor that is stored under a key."""
    if isinstance(stored, list):
        return [_decode(item, fetch) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if stored["type"] == "tuple":
        return tuple(_decode(stored["items"], fetch))
    if stored["type"] == "dict":
        return dict(_decode(stored["items"], fetch))
    if stored["type"] == "tensor":
        return fetch(stored["key"])
    array = np.frombuffer(fetch(stored["key"]).numpy(), stored["dtype"]).reshape(stored["shape"])
    return array if stored["type"] == "array" else array[()]
