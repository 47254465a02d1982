"""Read the tensors in a Hugging Face folder's weight files.

A stored tensor is one as the files have it. A plain tensor is the weight or bias of one module, with rows for its
outputs. Most families store plain tensors; others fuse, stack or transpose them.
"""

import math
import re

import torch
from torch import Tensor

from megatron_rl.base.errors import InputError, require
from megatron_rl.base.hub import read_json
from megatron_rl.models.families import WRAPPERS, text_config_of, wrapper_of
from megatron_rl.models.families.family import Family, Shape
from megatron_rl.models.families.wrapper import text_name
from megatron_rl.models.spec import ModelSpec
from megatron_rl.weights.hf_files import WeightFiles

_COMPARED_ROWS = 4096
_TOWERS = "|".join(tower for wrapper in WRAPPERS.values() for tower in wrapper.towers)
TOWER = re.compile(rf"(model\.)?({_TOWERS})\..*")
# These take no part in the text model's log-probs: MTP layers, a vision model, heads for other tasks, and buffers that
# older releases of transformers stored. An export keeps them as they are.
_UNUSED = re.compile(
    rf"{TOWER.pattern}|(mtp|score|v_head|value_head)\..*|.*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)"
)
_STACKED_EXPERTS = re.compile(r".*\.experts\.(gate_up|down)_proj")


class SafetensorsReader:
    """The `WeightReader` for a folder's files. A rank reads only the tensors, and the experts, that it holds a part of.

    Quantized tensors are decoded into `dtype`, and only the last one is kept.
    """

    def __init__(
        self,
        model: str,
        family: Family,
        where: str = "hf_model",
        *,
        download: bool = True,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self._family = family
        self._place = f"{where}: {model}"
        stored = read_json(model, "config.json", where)
        config, wrapper = family.read_config(text_config_of(stored)), wrapper_of(stored)
        self._is_tied = config.tie_word_embeddings
        self._shape = family.shape(config)
        self.files = WeightFiles(model, where, download=download, dtype=dtype)
        self._is_transposed = bool(wrapper and wrapper.transposes_experts) and self._has_transposed_experts()
        self.homes: dict[str, str] = {}
        """For each plain tensor, the stored one that holds it."""
        self._places: dict[str, Tensor] = {}  # For each plain tensor, a view without data that says where it lies.
        for name, shape in self.files.shapes.items():
            views = self.views(name, torch.empty(shape, device="meta"))
            self.homes |= dict.fromkeys(views, name)
            self._places |= views
        self._last: dict[tuple[str, range | None], Tensor] = {}

    def _has_transposed_experts(self) -> bool:
        """Tell from their shapes whether stacked experts have rows for their inputs, as Qwen3-VL's are published."""
        hidden = self._shape.hidden_size
        # One of a layer's two tensors may be square, and fit either way.
        return any(
            shape[2 if found[1] == "gate_up" else 1] != hidden
            for name, shape in self.files.shapes.items()
            if (found := _STACKED_EXPERTS.fullmatch(name)) and len(shape) == 3
        )

    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Split one stored tensor into views of its plain tensors, which are named as in the text model alone."""
        if self._is_transposed and _STACKED_EXPERTS.fullmatch(name):
            tensor = tensor.mT
        return self._family.views(text_name(name), tensor)

    def check(self) -> None:
        """Refuse tensors that can't be decoded, or that the model would leave out though they may change its output."""
        known = _known_names(self._family, self._shape)
        in_layer = re.compile(re.escape(self._family.names["layer"]).replace(r"\{\}", r"(\d+)") + r"\.")
        unknown = []
        for part, name in self.homes.items():
            layer = in_layer.match(part)
            # DeepSeek and GLM store an MTP layer as one more after the last.
            if _UNUSED.fullmatch(part) or (layer and int(layer[1]) >= self._shape.num_layers):
                continue
            self.files.require_floats(name)
            if re.sub(r"\.\d+\.", ".{}.", part) not in known:
                unknown.append(name)
        if unknown:
            raise InputError(
                f"{self._place} has {len(unknown)} tensor(s) that its config.json gives no place, such as "
                f"{', '.join(unknown[:3])}. Correct the config, or save the model without them if they do nothing."
            )

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Return a plain tensor. Refuse files that lack it, or that have it in another shape than `shape`."""
        embedding, head = tied_names(self._family)
        found = name
        if name == embedding and embedding not in self.homes:  # A tied model may store either.
            found = head
        if found == head and head not in self.homes and self._is_tied:
            found = embedding
        require(found in self.homes, f"{self._place} has no tensor {name}. Its config.json doesn't fit its weights.")
        place = self._places[found]
        require(
            shape in (None, place.shape),
            f"{self._place} has {found} in shape {list(place.shape)}, but its config.json implies {shape}.",
        )
        return self._view(self.homes[found], place)

    def _view(self, name: str, place: Tensor) -> Tensor:
        """Read the view of a stored tensor that `place` describes. Of a stack, read only the entries that it spans."""
        shape, start, entries = self.files.shapes[name], int(place.storage_offset()), None
        if len(shape) == 3:
            entry_size = math.prod(shape[1:])
            last = start + sum((size - 1) * stride for size, stride in zip(place.shape, place.stride(), strict=True))
            entries = range(start // entry_size, last // entry_size + 1)
            start %= entry_size
        if (name, entries) not in self._last:
            self._last.clear()  # This frees the last tensor before the next is decoded.
            self._last[name, entries] = self.files.tensor(name, entries)
        tensor = self._last[name, entries]
        return tensor.as_strided(place.shape, place.stride(), tensor.storage_offset() + start)


def _known_names(family: Family, shape: Shape) -> set[str]:
    """List the names that a model's plain tensors can have, with {} for the number of a layer or an expert."""
    names = family.names
    owners = [names[role] for role in ("mlp", "expert", "shared_expert") if role in names]
    matrices = [f"{owner}.{names[role]}" for owner in owners for role in ("gate", "up", "down") if role in names]
    modules = [*names.values(), *(f"{names['layer']}.{name}" for name in (*names.values(), *matrices))]
    biased = []
    if shape.add_bias_linear:
        biased = [module for module in modules if module != names["output"]]
    elif shape.add_qkv_bias:
        biased = [f"{names['layer']}.{names[role]}" for role in "qkv"]
    return {*modules, *(f"{module}.weight" for module in modules), *(f"{module}.bias" for module in biased)}


def tied_names(family: Family) -> tuple[str, str]:
    """Return the names of the embedding's weight and of the output layer's."""
    return f"{family.names['embedding']}.weight", f"{family.names['output']}.weight"


def check_weights(folder: str, spec: ModelSpec, where: str, *, download: bool) -> None:
    """Refuse weight files that can't be loaded. Without `download`, check only the files on this machine."""
    SafetensorsReader(folder, spec.require_family(where), where, download=download).check()


def has_its_own_head(model: str, family: Family, *, download: bool = True) -> bool:
    """Tell whether the files hold an embedding and an output layer that differ. False if they can't be read."""
    try:
        stored = SafetensorsReader(model, family, download=download)
    except InputError:
        return False
    if not stored.homes.keys() >= set(tied_names(family)):
        return False
    embedding, head = (stored.read(name).split(_COMPARED_ROWS) for name in tied_names(family))
    return not all(map(torch.equal, embedding, head))
