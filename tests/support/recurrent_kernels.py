"""The real Triton kernels of flash-linear-attention and mamba-ssm, for ranks on the simulated device.

Megatron and transformers change wherever they can import those packages. So the packages lie in a folder of their own,
which only such a rank adds to its path. The kernels run in Triton's interpreter, which has no products in bf16.
"""

import contextlib
import importlib
import sys
import types
from pathlib import Path

import pytest
import torch

FOLDER = Path(sys.prefix) / "recurrent-kernels"
needs_kernels = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"needs {FOLDER}, which `make test-all` installs")


class _Counter(int):
    """A loop's counter. In a compiled kernel it is a tensor, and in the interpreter a number."""

    def to(self, dtype):
        return int(self)


def load():
    from triton.runtime.autotuner import Autotuner

    sys.path.append(str(FOLDER))
    # Their __init__.py would import every other model's kernels, and a CUDA extension that only Mamba-1 uses.
    for name in ("mamba_ssm", "fla.ops"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(FOLDER.joinpath(*name.split(".")))]
    torch.cuda.device = lambda index: contextlib.nullcontext()
    run = Autotuner.run

    def with_the_first_config(tuner, *args, **kwargs):
        tuner.configs = tuner.configs[:1]
        return run(tuner, *args, **kwargs)

    Autotuner.run = with_the_first_config
    importlib.import_module("fla.ops.common.chunk_delta_h").range = lambda *bounds: map(_Counter, range(*bounds))
