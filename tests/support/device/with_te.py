"""Like preload.py, with Transformer Engine's Python, its device checks left in, and without Apex."""

import contextlib
import importlib
import os
import warnings

import torch

from support.device import kernels
from support.device.ledger import LEDGER
from support.device.placement import kernel
from support.te import attention, extension, permutation, wheel

os.environ["TRITON_INTERPRET"] = "1"
warnings.simplefilter("ignore")
_KERNELS = {
    extension: [*attention.__all__, *extension.KERNELS],
    permutation: permutation.KERNELS,
}


def _watch_fp8_copies():
    """There are no fp8 kernels here, so products stay in bf16. But a layer's fp8 copy of its weight is kept."""
    import transformer_engine.pytorch as te
    from megatron.core.transformer import transformer_block

    transformer_block.get_fp8_context = lambda *_, **__: contextlib.nullcontext()

    def watching(forward):
        def watched(layer, *args, is_first_microbatch=None, **kwargs):
            if layer.config.fp8:
                with kernel():
                    if is_first_microbatch is not False:
                        layer.fp8_copy = layer.weight.detach().clone()
                    if not torch.equal(layer.fp8_copy, layer.weight):
                        LEDGER.fault("a layer computes with its fp8 copy of an earlier weight")
            return forward(layer, *args, is_first_microbatch=is_first_microbatch, **kwargs)

        return watched

    for kind in (te.Linear, te.LayerNormLinear):
        kind.forward = watching(kind.forward)


for module, names in _KERNELS.items():
    for name in names:
        setattr(module, name, kernels.as_kernel(f"Transformer Engine's {name}", getattr(module, name)))
try:
    wheel.load(on_device=True)
    importlib.import_module("support.device.preload")
    _watch_fp8_copies()
except ImportError as error:  # The fork server would pass over this one in silence.
    raise RuntimeError("Transformer Engine's Python did not load") from error
