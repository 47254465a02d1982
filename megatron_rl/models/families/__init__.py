"""The Hugging Face model types that can be loaded and exported. Each file below here that defines `FAMILY` is one."""

import importlib
import pkgutil

from megatron_rl.models.families.family import Family

_MODULES = [importlib.import_module(found.name) for found in pkgutil.walk_packages(__path__, f"{__name__}.")]
FAMILIES: dict[str, Family] = {
    kind: module.FAMILY
    for module in _MODULES
    if hasattr(module, "FAMILY")
    for kind in (module.FAMILY.model_type, *module.FAMILY.other_types)
}
