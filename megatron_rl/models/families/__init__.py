"""The Hugging Face model types that can be loaded and exported. Each file here that defines `FAMILY` is one."""

import importlib
import pkgutil

from megatron_rl.models.families.family import Family

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
FAMILIES: dict[str, Family] = {
    kind: module.FAMILY
    for module in _MODULES
    if hasattr(module, "FAMILY")
    for kind in (module.FAMILY.model_type, *module.FAMILY.other_types)
}
