"""Every parameter's gradient in bf16, against the tests' oracle."""

import sys
import traceback
from pathlib import Path

import torch

from benchmarks.gpu_check.runner import row
from megatron_rl import Engine
from megatron_rl.base import compat
from megatron_rl.models.mixers import gated_delta_net

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.device_models import write_model
from support.rounding import LOSSES, distances, expected_in, samples_without_ties

_RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
CASES = {
    "packed rows": ("dense", {"share_prefixes": False}),
    "shared prefixes": ("dense", {}),
    "padded rows, recomputed": ("dense", {"share_prefixes": False, "packing": False, **_RECOMPUTED}),
    "experts": ("moe", {"share_prefixes": False, "moe_grouped_gemm": True}),
    "a sliding window": ("window", {"share_prefixes": False}),
    "sinks, packed": ("sinks", {"share_prefixes": False}),
    "sinks, shared": ("sinks", {}),
    "sinks, padded": ("sinks", {"share_prefixes": False, "packing": False}),
    "latent attention": ("latent", {}),
    "Gemma 4": ("gemma", {"share_prefixes": False}),
}
if gated_delta_net.is_in_megatron():
    CASES["Gated DeltaNet, shared"] = ("delta", {})


def samples_for(model):
    """Return the oracle's samples, each twice, so that there are prefixes to share."""
    return 2 * samples_without_ties(model)


def error_of(model, gradients):
    """Return the largest relative error of a gradient, and the most that is allowed."""
    _, wanted, tolerance = expected_in(torch.bfloat16, model, samples_for(model))
    return max(distances(gradients, wanted).values()), tolerance


def gradients_of(model, **options):
    engine = Engine(model, micro_batch_size=4, **options)
    engine.forward_backward(samples_for(model), LOSSES)
    return engine.gradients()


def rows(folder, small):
    for layers in ["local", "transformer_engine"] if compat.has_transformer_engine() else ["local"]:
        for name, (kind, options) in list(CASES.items())[: 1 if small else None]:
            try:
                model = write_model(folder, kind)
                error, tolerance = error_of(model, gradients_of(model, bf16=True, transformer_impl=layers, **options))
                yield row(f"{layers}, {name}: error over its bound", error / tolerance, error <= tolerance)
            except Exception as error:
                traceback.print_exc()
                yield row(f"{layers}, {name}", repr(error)[:200], ok=False)
