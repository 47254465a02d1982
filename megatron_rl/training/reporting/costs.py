"""What a step cost in time, memory and arithmetic."""

import resource
import sys

import torch
import torch.distributed as dist

from megatron_rl.base.timer import PhaseTimer
from megatron_rl.distributed import ranks
from megatron_rl.models.spec import ModelSpec
from megatron_rl.training.data_state import Update

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first match with the device's name counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "GB200": 2500, "B200": 2250,
    "A100": 312, "A800": 312, "L40S": 362,
}  # fmt: skip


def step_costs(
    spec: ModelSpec,
    dtype: torch.dtype,
    update: Update,
    metrics: dict[str, float],
    timer: PhaseTimer,
    replica: ranks.Replica,
) -> dict[str, float]:
    """Measure this rank's times, the fullest rank's memory, and the throughput. Every rank must call this."""
    costs = timer.metrics()
    lengths = [] if replica.member else [sample.length for sample in update.samples]
    own = sum(lengths), sum(length**2 for length in lengths), _peak_bytes()
    tokens, squares, peaks = zip(*ranks.all_gather_object(own), strict=True)
    costs["tokens_per_second"] = sum(tokens) / costs["step_seconds"]
    costs["memory/peak_gib"] = max(peaks) / 2**30
    name = torch.cuda.get_device_name() if torch.cuda.is_available() and dtype.itemsize == 2 else ""
    if peak := peak_flops(name):
        length = sum(squares) / max(1, sum(tokens))  # of the sequence that a token lies in, on average
        flops = metrics["tokens/computed"] * spec.flops_per_token(length)
        costs["mfu"] = flops / (costs["time/training"] * peak * dist.get_world_size())
    return costs


def peak_flops(device_name: str) -> float | None:
    """Return a GPU's peak 16-bit FLOP/s, or None for an unknown GPU."""
    return next((tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if name in device_name), None)


def _peak_bytes() -> int:
    """Return the peak memory: on a GPU, of tensors since the last call; on a CPU, of the process since it began."""
    if not torch.cuda.is_available():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak
