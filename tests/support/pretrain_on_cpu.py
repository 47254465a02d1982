"""Runs examples/pretrain_with_rl.py in a test rank, with stand-ins for what `megatron.training` asks of CUDA."""

import contextlib
import io
import runpy
import sys
from unittest import mock

import torch

from support import ROOT

EXAMPLE = ROOT / "examples" / "pretrain_with_rl.py"


def _for_startup(real, answer):
    """Only Megatron's start-up is told of a GPU: without one it refuses to run, and makes no process groups."""
    return lambda: answer if sys._getframe(1).f_globals["__name__"] == "megatron.training.initialize" else real()


def run_example(flags):
    """What this rank printed."""
    from megatron.training import arguments, training

    stand_ins = [
        (torch.cuda, "is_available", _for_startup(torch.cuda.is_available, True)),
        (torch.cuda, "device_count", _for_startup(torch.cuda.device_count, 1)),
        (arguments, "get_device_arch_version", lambda: 10),
        (training, "set_jit_fusion_options", lambda *_, **__: None),
        (training, "warmup_training_kernels", lambda *_, **__: None),
        (training, "report_memory", lambda *_, **__: None),
        (sys, "argv", [str(EXAMPLE), *flags]),
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(training.destroy_global_state)
        for owner, name, stand_in in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return output.getvalue()
