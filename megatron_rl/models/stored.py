"""The tensors in a Hugging Face folder's weight files."""

import functools
import json

import safetensors
import torch
from torch import Tensor

from megatron_rl.errors import InputError, require
from megatron_rl.models.families.family import Family
from megatron_rl.models.hub import hub_file, weight_files

_COMPARED_ROWS = 4096


class Stored:
    """The files are mapped, so a rank touches only the slices that it copies."""

    def __init__(self, model: str, family: Family, where: str = "hf_model") -> None:
        self._family = family
        self._place = f"{where}: {model}"
        config = hub_file(model, "config.json", where)
        self._is_tied = bool(config and family.read_config(json.loads(config.read_bytes())).tie_word_embeddings)
        self._files: dict[str, safetensors.safe_open] = {}
        for path in weight_files(model, where):
            try:
                file = safetensors.safe_open(path, framework="pt")
            except safetensors.SafetensorError as error:
                raise InputError(f"{where}: {path} is damaged ({error}). Download or copy it again.") from None
            self._files |= dict.fromkeys(file.keys(), file)
        self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name, file in self._files.items()}
        self.homes = {part: name for name, shape in self.shapes.items() for part in parts_of(family, name, shape)}
        """For each plain tensor, the stored one that holds it."""
        self._views = functools.lru_cache(maxsize=2)(lambda name: family.views(name, self.tensor(name)))

    def tensor(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def plain(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        embedding, head = tied_names(self._family)
        found = name if name in self.homes else {embedding: head}.get(name, name)  # A tied model may store either.
        if found == head and head not in self.homes and self._is_tied:
            found = embedding
        require(found in self.homes, f"{self._place} has no tensor {name}. Its config.json doesn't fit its weights.")
        tensor = self._views(self.homes[found])[found]
        require(
            shape in (None, tensor.shape),
            f"{self._place} has {found} in shape {list(tensor.shape)}, but its config.json implies {shape}.",
        )
        return tensor


def parts_of(family: Family, name: str, shape: tuple[int, ...]) -> list[str]:
    return list(family.views(name, torch.empty(shape, device="meta")))


def tied_names(family: Family) -> tuple[str, str]:
    return f"{family.names['embedding']}.weight", f"{family.names['output']}.weight"


def has_its_own_head(model: str, family: Family) -> bool:
    """Whether the files hold an embedding and a head that differ. Without readable weights there is no telling."""
    try:
        stored = Stored(model, family)
    except InputError:
        return False
    if not stored.homes.keys() >= set(tied_names(family)):
        return False
    embedding, head = (stored.plain(name).split(_COMPARED_ROWS) for name in tied_names(family))
    return not all(map(torch.equal, embedding, head))
