"""Ranks in which Megatron finds Transformer Engine: the real package on a GPU, and its Python alone on a CPU.

Megatron behaves differently wherever it can import the package. So on a CPU the wheel lies in a folder of its own,
which only these ranks add to their path. See wheel.py for how it runs there.
"""

import importlib.util
import sys
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import pytest
import torch

from support import ranks

FOLDER = Path(sys.prefix) / "transformer-engine"
ON_GPU = torch.cuda.is_available()

_server = forkserver.ForkServer()
_server.set_forkserver_preload(["support.te.preload"])
_worlds = {}


def on_te_ranks(size, function, *args, **kwargs):
    """Like `on_ranks`. Import Transformer Engine inside `function`: the process that collects the tests can't."""
    if ON_GPU:
        if importlib.util.find_spec("transformer_engine") is None:
            pytest.skip("needs Transformer Engine")
        return ranks.on_ranks(size, function, *args, **kwargs)
    if not FOLDER.is_dir():
        pytest.skip(f"needs a GPU, or Transformer Engine's wheel in {FOLDER}, which `make test-all` installs")
    with (
        mock.patch.object(forkserver, "connect_to_new_process", _server.connect_to_new_process),
        mock.patch.object(ranks, "_worlds", _worlds),
    ):
        return ranks.on_ranks(size, function, *args, **kwargs)


def close_te_worlds():
    while _worlds:
        _worlds.popitem()[1].close()
