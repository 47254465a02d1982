"""Imported once, by the process from which the ranks of `on_te_ranks` are forked."""

import importlib
import warnings

from support.te import wheel

warnings.simplefilter("ignore")
try:
    wheel.load()
    importlib.import_module("support.preload")
except ImportError as error:  # The fork server would pass over this one in silence.
    raise RuntimeError("Transformer Engine's Python did not load") from error
