"""Runs Transformer Engine's installed Python on a CPU. Its text is changed as it is imported, and never on disk."""

import importlib
import importlib.machinery
import os
import sys
import types
from unittest import mock

import torch

from megatron_rl.base import compat
from support.te import FOLDER, extension, permutation

_REWRITES = {
    "if not torch.cuda.is_available():": "if False:",
    'load_framework_extension("torch")': "",
}
_REWRITES_FOR_CPU = {
    'torch.device("cuda", torch.cuda.current_device())': 'torch.device("cpu")',
    'device="cuda"': 'device="cpu"',
    '= "cuda",': '= "cpu",',
    ".is_cuda": ".is_cpu",
    ".record_event(fwd_results_correction_done)": ".record_event()",
    # Our attention takes float32 too, which lets the tests be exact.
    "in [torch.float16, torch.bfloat16]": "in [torch.float32, torch.float16, torch.bfloat16]",
    "in [torch.bfloat16, torch.float16, ": "in [torch.float32, torch.bfloat16, torch.float16, ",
}
_HOPPER = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132)


def load(*, on_device=False):
    """Call it before anything imports Megatron, which looks for Transformer Engine once.

    `on_device` is for the simulated device, where the package keeps its checks for CUDA and half precision.
    """
    if not on_device:
        _REWRITES.update(_REWRITES_FOR_CPU)
        # Apex's, as in NVIDIA's containers. Megatron's own output layer needs it for gradient_accumulation_fusion.
        sys.modules["fused_weight_gradient_mlp_cuda"] = types.SimpleNamespace(
            wgrad_gemm_accum_fp32=_add_weight_gradient
        )
    sys.path.append(str(FOLDER))
    sys.meta_path.insert(0, _Finder())
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # So that it loads no shared library.
    os.environ["NVTE_TORCH_COMPILE"] = "0"
    torch.cuda.get_device_properties = lambda *_: _HOPPER
    torch.cuda.get_device_capability = lambda *_: (_HOPPER.major, _HOPPER.minor)
    sys.modules |= {
        "transformer_engine_torch": extension,
        "transformer_engine.pytorch.triton.permutation": permutation,
        "transformer_engine.pytorch.onnx_extensions": mock.Mock(),  # For export alone, and it needs two packages.
        "transformer_engine.jax": None,
    }
    with mock.patch.object(torch.cuda, "current_device", lambda: "cpu"):
        importlib.import_module("transformer_engine.pytorch")
    ring = sys.modules["transformer_engine.pytorch.attention.dot_product_attention.context_parallel"]
    exchange = ring.flash_attn_p2p_communicate
    ring.flash_attn_p2p_communicate = lambda *args: [_Request(request) for request in exchange(*args)]
    compat.has_transformer_engine = lambda: True
    if not on_device:
        importlib.import_module("megatron.core.transformer.moe.token_dispatcher").torch = _TorchWithoutDevices()
        compat.fused_attention_takes = lambda dtype: True


def _add_weight_gradient(inputs_TH, grad_TW, main_grad_WH):
    main_grad_WH.addmm_(grad_TW.T.float(), inputs_TH.float())


class _Finder:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != "transformer_engine":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):
        source = self.get_source(name)
        for old, new in _REWRITES.items():
            source = source.replace(old, new)
        return self.source_to_code(source, self.path)


class _Request:
    """Ring attention waits twice on one request. NCCL allows that, and gloo hangs."""

    def __init__(self, request):
        self.request = request

    def wait(self):
        if self.request is not None:
            self.request.wait()
        self.request = None


class _TorchWithoutDevices:
    """With the permute fusion, Megatron's dispatcher asks for `torch.device("cuda")`."""

    def __getattr__(self, name):
        return (lambda _: torch.device("cpu")) if name == "device" else getattr(torch, name)
