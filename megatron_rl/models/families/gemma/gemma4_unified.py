"""Gemma 4 12B, which embeds images and sound with no towers."""

from collections.abc import Mapping
from typing import ClassVar

from megatron_rl.models.families.gemma.gemma4 import TOWER_KEYS, Gemma4
from megatron_rl.models.families.wrapper import Wrapper


class Gemma4Unified(Gemma4):
    """Gemma 4's dense text model, under a type that has neither experts nor per-layer embeddings."""

    model_type = "gemma4_unified_text"
    fixed_config: ClassVar[Mapping[str, object]] = {
        **Gemma4.fixed_config,
        "enable_moe_block": False,
        "hidden_size_per_layer_input": 0,
    }
    config_keys = Gemma4.config_keys.difference(fixed_config)


FAMILY = Gemma4Unified()
WRAPPERS = (
    Wrapper(
        model_type="gemma4_unified",
        text_types={"gemma4_unified_text": "gemma4_unified_text"},
        towers=("vision_embedder", "embed_vision", "embed_audio"),
        config_keys=TOWER_KEYS,
    ),
)
