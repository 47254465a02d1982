"""Read the tensors in a Hugging Face folder's weight files.

A stored tensor is one as the files have it. A plain tensor is the weight or bias of one module, with rows for its
outputs. Most families store plain tensors; others fuse, stack or transpose them.
"""

import functools
import re

import safetensors
import torch
from torch import Tensor

from megatron_rl.base.errors import InputError, require
from megatron_rl.base.hub import DEQUANTIZE, read_json, weight_files
from megatron_rl.models.families import WRAPPERS, text_config_of, wrapper_of
from megatron_rl.models.families.family import Family, Shape
from megatron_rl.models.families.wrapper import text_name
from megatron_rl.models.spec import ModelSpec

_COMPARED_ROWS = 4096
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_TOWERS = "|".join(tower for wrapper in WRAPPERS.values() for tower in wrapper.towers)
TOWER = re.compile(rf"(model\.)?({_TOWERS})\..*")
# These take no part in the text model's log-probs: MTP layers, a vision model, heads for other tasks, and buffers that
# older releases of transformers stored. An export keeps them as they are.
_UNUSED = re.compile(
    rf"{TOWER.pattern}|(mtp|score|v_head|value_head)\..*|.*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)"
)
_STACKED_EXPERTS = re.compile(r".*\.experts\.(gate_up|down)_proj")


class SafetensorsReader:
    """The `WeightReader` for a folder's files. They are mapped, so a rank touches only the slices that it copies."""

    def __init__(self, model: str, family: Family, where: str = "hf_model", *, download: bool = True) -> None:
        self._family = family
        self._place = f"{where}: {model}"
        stored = read_json(model, "config.json", where)
        config, wrapper = family.read_config(text_config_of(stored)), wrapper_of(stored)
        self._is_tied = config.tie_word_embeddings
        self._shape = family.shape(config)
        self._files: dict[str, safetensors.safe_open] = {}
        for path in weight_files(model, where, download=download):
            try:
                file = safetensors.safe_open(path, framework="pt")
            except safetensors.SafetensorError as error:
                raise InputError(f"{where}: {path} is damaged ({error}). Download or copy it again.") from None
            self._files |= dict.fromkeys(file.keys(), file)
        self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name, file in self._files.items()}
        self._is_transposed = bool(wrapper and wrapper.transposes_experts) and self._has_transposed_experts()
        blanks = {name: torch.empty(shape, device="meta") for name, shape in self.shapes.items()}
        self.homes = {part: name for name, blank in blanks.items() for part in self.views(name, blank)}
        """For each plain tensor, the stored one that holds it."""
        self._views = functools.lru_cache(maxsize=2)(lambda name: self.views(name, self.tensor(name)))

    def _has_transposed_experts(self) -> bool:
        """Tell from their shapes whether stacked experts have rows for their inputs, as Qwen3-VL's are published."""
        hidden = self._shape.hidden_size
        # One of a layer's two tensors may be square, and fit either way.
        return any(
            shape[2 if found[1] == "gate_up" else 1] != hidden
            for name, shape in self.shapes.items()
            if (found := _STACKED_EXPERTS.fullmatch(name)) and len(shape) == 3
        )

    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Split one stored tensor into views of its plain tensors, which are named as in the text model alone."""
        if self._is_transposed and _STACKED_EXPERTS.fullmatch(name):
            tensor = tensor.mT
        return self._family.views(text_name(name), tensor)

    def check(self) -> None:
        """Refuse quantized tensors, and tensors that the model would leave out although they may change its output."""
        known = _known_names(self._family, self._shape)
        in_layer = re.compile(re.escape(self._family.names["layer"]).replace(r"\{\}", r"(\d+)") + r"\.")
        unknown = []
        for part, name in self.homes.items():
            layer = in_layer.match(part)
            # DeepSeek and GLM store an MTP layer as one more after the last.
            if _UNUSED.fullmatch(part) or (layer and int(layer[1]) >= self._shape.num_layers):
                continue
            dtype = self._files[name].get_slice(name).get_dtype()
            if dtype not in _FLOAT_TYPES:
                raise InputError(f"{self._place} has {name} quantized to {dtype}, which can't be trained. {DEQUANTIZE}")
            if re.sub(r"\.\d+\.", ".{}.", part) not in known:
                unknown.append(name)
        if unknown:
            raise InputError(
                f"{self._place} has {len(unknown)} tensor(s) that its config.json gives no place, such as "
                f"{', '.join(unknown[:3])}. Correct the config, or save the model without them if they do nothing."
            )

    def tensor(self, name: str) -> Tensor:
        """Return a tensor exactly as the files store it."""
        return self._files[name].get_tensor(name)

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Return a plain tensor. Refuse files that lack it, or that have it in another shape than `shape`."""
        embedding, head = tied_names(self._family)
        found = name
        if name == embedding and embedding not in self.homes:  # A tied model may store either.
            found = head
        if found == head and head not in self.homes and self._is_tied:
            found = embedding
        require(found in self.homes, f"{self._place} has no tensor {name}. Its config.json doesn't fit its weights.")
        tensor = self._views(self.homes[found])[found]
        require(
            shape in (None, tensor.shape),
            f"{self._place} has {found} in shape {list(tensor.shape)}, but its config.json implies {shape}.",
        )
        return tensor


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
