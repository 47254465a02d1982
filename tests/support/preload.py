"""Imported once, by the process from which test ranks are forked."""

import gc
import importlib
import warnings

warnings.simplefilter("ignore")
for module in (
    "megatron_rl.training.loop",
    "megatron_rl.training.reporting.plot",
    "transformers.models.llama.modeling_llama",
    "support.user_losses",
    "pytest",
    "hypothesis",
):
    importlib.import_module(module)
gc.freeze()  # Later collections, in the ranks, skip all of this.
