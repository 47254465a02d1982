"""SGLang's own server on a CPU without AMX. Its spawned processes import this file too."""

import importlib.util
import os
import sys
import types
from pathlib import Path

import gpu_stand_ins
import numpy as np
import torch

# PyPI's torchvision needs these to exist on import, and its CUDA library doesn't load beside a CPU torch.
if torch.version.cuda is None:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


class Absent(types.ModuleType):
    """sgl_kernel has no CPU build on PyPI. SGLang imports names from it that it doesn't call here."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name}")

        return missing


for name in ("sgl_kernel", "sgl_kernel.mamba"):
    sys.modules[name] = Absent(name)


def murmur_hash32(seeds, positions, columns):
    """The noise of seeded sampling, as in sglang/kernels/ops/sampling/murmur_hash.py."""
    seeds = seeds.numpy()[:, None]
    h = np.zeros((len(seeds), len(columns)), np.uint32)
    for word in (seeds, seeds >> np.uint64(32), positions.numpy()[:, None], columns.numpy()[None]):
        k = word.astype(np.uint32) * 0xCC9E2D51
        h ^= (k << 15 | k >> 17) * 0x1B873593
        h = (h << 13 | h >> 19) * 5 + 0xE6546B64
    h ^= 16
    h = (h ^ h >> 16) * 0x85EBCA6B
    h = (h ^ h >> 13) * 0xC2B2AE35
    return torch.from_numpy(h ^ h >> 16)


torch.ops.sgl_kernel.murmur_hash32_cpu = types.SimpleNamespace(default=murmur_hash32)

# Importing every architecture takes most of the start.
models = Path(importlib.util.find_spec("sglang").origin).parent / "srt/models"
others = {path.stem for path in models.glob("*.py")} - {"llama", "qwen2", "qwen3", "qwen3_classification", "qwen3_moe"}
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(others)

# LoRA pins host memory, which needs an accelerator.
torch.Tensor.pin_memory = lambda self, *args: self


def unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
# So does the store of routed experts.
torch.cuda.cudart = lambda: types.SimpleNamespace(cudaHostRegister=lambda *args: 0)

from sglang.srt.managers.scheduler_components import weight_updater  # noqa: E402
from sglang.srt.utils import patch_torch  # noqa: E402


def before_releasing_weights(model, export_buffers=weight_updater._export_static_state):
    gpu_stand_ins.open_ipc_handles()
    if "--enable-weights-cpu-backup" not in sys.argv:
        gpu_stand_ins.discard_weights(model)
    return export_buffers(model)


weight_updater._export_static_state = before_releasing_weights
patch_torch._device_from_maybe_uuid = [gpu_stand_ins.GPU_UUID].index

if __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    run_server(prepare_server_args(sys.argv[1:]))
