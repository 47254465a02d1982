"""Imported once, by the process from which test ranks are forked."""

import importlib
import warnings

warnings.simplefilter("ignore")
for module in ("megatron_rl.engine", "transformers.models.llama.modeling_llama", "pytest", "hypothesis"):
    importlib.import_module(module)
