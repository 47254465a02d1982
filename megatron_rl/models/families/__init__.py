"""The Hugging Face model types that can be loaded and exported.

Each file below here that defines `FAMILY` adds a text model. One that defines `WRAPPERS` adds the types that hold a
text model beside a vision tower.
"""

import importlib
import pkgutil
from typing import Any

from megatron_rl.models.families.family import Family
from megatron_rl.models.families.wrapper import Wrapper

_MODULES = [importlib.import_module(found.name) for found in pkgutil.walk_packages(__path__, f"{__name__}.")]
FAMILIES: dict[str, Family] = {
    kind: module.FAMILY
    for module in _MODULES
    if hasattr(module, "FAMILY")
    for kind in (module.FAMILY.model_type, *module.FAMILY.other_types)
}
WRAPPERS: dict[str, Wrapper] = {one.model_type: one for module in _MODULES for one in getattr(module, "WRAPPERS", ())}


def wrapper_of(stored: dict[str, Any]) -> Wrapper | None:
    """Find the wrapper that a config.json describes. Return None if it describes a text model alone."""
    return WRAPPERS.get(str(stored.get("model_type"))) if isinstance(stored.get("text_config"), dict) else None


def text_config_of(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the text model that a config.json describes, alone or within a wrapper."""
    wrapper = wrapper_of(stored)
    return wrapper.text_config(stored) if wrapper else stored
