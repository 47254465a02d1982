"""Reads a `GPTModel`'s checkpoint into a `HybridModel` that has each of its layers as two, and the other way round."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from megatron_rl.base.errors import require
from megatron_rl.models.hybrid.pairs import is_in_pairs
from megatron_rl.schedule.model import Model

_GPT_NORM, _HYBRID_NORM = "decoder.final_layernorm.", "decoder.final_norm."
_IN_LAYER = re.compile(r"(?<=^decoder\.layers\.)(\d+)(\..+)")


def with_stored_layers(entries: dict[str, Any], model: Model, stored: Collection[str], where: str) -> dict:
    """Give a model's entries the keys of a checkpoint that the other class saved. Leave them alone for any other."""
    pattern = str(model.setting("hybrid_layer_pattern") or "").replace("|", "")
    if not pattern and f"{_HYBRID_NORM}weight" in stored:
        return {name: replace(entry, key=_hybrid_key(entry.key)) for name, entry in entries.items()}
    if not pattern or f"{_GPT_NORM}weight" not in stored:
        return entries
    require(
        is_in_pairs(pattern),
        f"{where}: it holds a GPT, which has no weights for these layers of hybrid_layer_pattern. Give two symbols for "
        "each of its layers, as in '*-*-', or remove the pattern.",
    )
    if any(key.startswith("decoder.layers.0.") for key in stored):
        return {name: replace(entry, key=_gpt_key(entry.key)) for name, entry in entries.items()}

    # The checkpoint stacks its layers along a first axis, which Megatron can add to the entries.
    from megatron.core.dist_checkpointing import gpt_checkpoint_interop as interop

    to_gpt = {layer: layer // 2 for layer in range(len(pattern))}
    maps = interop.GPTCompatLayerMaps(to_gpt, to_gpt, fresh_init=frozenset(), num_gpt_layers=len(pattern) // 2)
    interop.retarget_sharded_state_dict_to_gpt_checkpoint(entries, maps)
    return entries


def _gpt_key(key: str) -> str:
    return _IN_LAYER.sub(lambda found: f"{int(found[1]) // 2}{found[2]}", key).replace(_HYBRID_NORM, _GPT_NORM)


def _hybrid_key(key: str) -> str:
    renumbered = _IN_LAYER.sub(lambda found: f"{2 * int(found[1]) + ('mlp' in found[2])}{found[2]}", key)
    return renumbered.replace(_GPT_NORM, _HYBRID_NORM)
