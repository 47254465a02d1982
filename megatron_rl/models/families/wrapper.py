"""Models that are published with a vision tower. Their text model is trained, and an export keeps the rest as it is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import CONFIG_MAPPING

# The outer model's values of these keys hold for its text model too.
_INHERITED = ("tie_word_embeddings", "dtype", "bos_token_id", "eos_token_id", "pad_token_id")
_NESTING = re.compile(r"^(model\.)?language_model\.(model\.)?")  # Releases of transformers differ in it.


@dataclass(frozen=True, kw_only=True)
class Wrapper:
    """A model type that holds a text model of some family, which the `text_config` of its config.json describes."""

    model_type: str
    text_types: Mapping[str, str]
    """For each `model_type` that `text_config` may have, the type of its family. The first is the default."""
    towers: tuple[str, ...]
    """The names of the modules beside the text model, such as the vision tower and its projector."""
    config_keys: frozenset[str] = frozenset()
    """The keys outside `text_config` that concern the towers alone."""
    fixed_text_config: Mapping[str, object] = field(default_factory=dict)
    """Keys of the family's config that have just one value in this model, whether `text_config` names them or not."""
    transposes_experts: bool = False
    """Whether the files may hold a layer's stacked experts as [experts, inputs, outputs]."""

    def text_type(self, stored: Mapping[str, Any]) -> str:
        """Return the `model_type` of the text model in a config.json of this type."""
        return str(stored["text_config"].get("model_type", next(iter(self.text_types))))

    def text_config(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return the config.json that the text model would have alone, with its family's `model_type`."""
        values = stored["text_config"] | {key: stored[key] for key in _INHERITED if stored.get(key) is not None}
        kind = self.text_type(stored)
        if kind != self.text_types[kind] and kind in CONFIG_MAPPING:  # Its defaults may differ from the family's.
            values = CONFIG_MAPPING[kind].from_dict({"tie_word_embeddings": False} | values).to_dict()
            # Text has the same position on all of M-RoPE's axes, so for text that is plain RoPE.
            rope = values["rope_parameters"]
            values["rope_parameters"] = {key: value for key, value in rope.items() if not key.startswith("mrope_")}
        return values | dict(self.fixed_text_config) | {"model_type": self.text_types[kind]}


def text_name(name: str) -> str:
    """Rename a tensor of a wrapper's text model as the text model alone would name it. Other names stay as they are."""
    name = name.replace("language_model.model.blocks.", "language_model.model.layers.")  # as transformers saves Kimi's
    return _NESTING.sub("model.", name).replace("model.lm_head.", "lm_head.")


def config_sections(stored: dict[str, Any]) -> list[dict[str, Any]]:
    """List the parts of a config.json that can speak of the text model: the whole, and any `text_config`."""
    return [section for section in (stored, stored.get("text_config")) if isinstance(section, dict)]
