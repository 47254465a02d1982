"""What a step cost in time, memory and arithmetic."""

import resource
import sys

import torch
import torch.distributed as dist

from megatron_rl.base.timer import PhaseTimer
from megatron_rl.distributed import ranks
from megatron_rl.models.families.family import Shape
from megatron_rl.models.size import layer_parameters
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
        flops = metrics["tokens/computed"] * flops_per_token(spec.shape, sum(squares) / max(1, sum(tokens)))
        costs["mfu"] = flops / (costs["time/training"] * peak * dist.get_world_size())
    return costs


def peak_flops(device_name: str) -> float | None:
    """Return a GPU's peak 16-bit FLOP/s, or None for an unknown GPU."""
    return next((tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if name in device_name), None)


def flops_per_token(shape: Shape, length: float) -> float:
    """Count a token's forward and backward FLOPs in a sequence of this length: 6 a weight, plus attention's."""
    products = shape.hidden_size * shape.vocab_size
    channels = 2 * shape.kv_channels
    if shape["multi_latent_attention"]:
        channels = shape["qk_head_dim"] + shape["qk_pos_emb_head_dim"] + shape["v_head_dim"]
    attention = 0.0
    for layer in range(shape.num_layers):
        dense, experts = layer_parameters(shape, layer)
        products += dense + experts * (shape.moe_router_topk or 0) // (shape.num_experts or 1)
        if not shape.linear_layers[layer]:
            attention += shape.num_attention_heads * channels * length / 2  # A token sees half, on average.
    return 6 * (products + attention)


def _peak_bytes() -> int:
    """Return the peak memory: on a GPU, of tensors since the last call; on a CPU, of the process since it began."""
    if not torch.cuda.is_available():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak
