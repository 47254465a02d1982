"""The output layer, forward and backward, beside its matrix products and the fused cross-entropies."""

import statistics

from megatron.core import parallel_state

from benchmarks.gpu_check.runner import row
from benchmarks.head import measure
from benchmarks.head.cases import GPU_SHAPE, TOLERANCE, Shape
from benchmarks.head.contenders import CONTENDERS
from megatron_rl.distributed import ranks
from megatron_rl.head import chunk, torch_kernels

_NAMES = ["products", "ours", "megatron_fused", "liger", "cce", "cce_exact"]


def rows(folder, small):
    ranks.join_world()
    parallel_state.initialize_model_parallel()
    uses_triton = chunk.fused_kernels(ranks.device()) is not torch_kernels
    yield row("Triton's kernels launch", "yes" if uses_triton else "no", uses_triton)
    shape = Shape(16, 32, 256, "bfloat16") if small else GPU_SHAPE
    results = measure.timings(shape, ["ppo"], _NAMES, 1 if small else 7)["ppo"]
    products = statistics.median(results.pop("products")["seconds"])
    for name, found in results.items():
        title = f"{CONTENDERS[name].title} over the products, in time" + " (target 1.15)" * (name == "ours")
        if "skipped" in found:
            yield row(title, f"skipped: {found['skipped']}")
        else:
            # A peer that drops small gradients need not agree.
            agrees = found["error"] <= TOLERANCE[shape.dtype] if "error" in found and name != "cce" else None
            yield row(title, statistics.median(found["seconds"]) / products, agrees)
