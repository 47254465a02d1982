"""The estimate in words: the plan's lines, whether the run fits, and what to do if it doesn't."""

from dataclasses import replace

from megatron_rl.training.memory import servers
from megatron_rl.training.memory.estimate import GIB, estimate, sequences_in_cache, sequences_in_server, with_reserve
from megatron_rl.training.memory.remedies import remedies
from megatron_rl.training.memory.stage import Parts
from megatron_rl.training.memory.workload import Workload


def memory_lines(work: Workload) -> dict[str, str]:
    """Describe a rank's expected and worst memory, as an entry of the printed plan."""
    expected, worst = estimate(work, work.expected), estimate(work, work.worst)
    lines = [
        f"{expected.peak / GIB:.1f} GiB of tensors expected, and {worst.peak / GIB:.1f} at worst, "
        f"with samples of {work.worst.longest:,} tokens",
        f"always: {_listed(worst.held)}",
    ]
    for name in dict.fromkeys(("sampling", "training", worst.fullest_phase)):
        if name in worst.phases:
            lines.append(f"in {name}, at worst: {_listed(worst.phases[name])}")
    return {"memory a rank": "\n".join(lines)}


def verdict(work: Workload, gpu_bytes: float) -> tuple[bool, str]:
    """Say whether the worst case fits GPUs of this size, and if not, with which overrides it would."""
    work = replace(work, gpu_bytes=gpu_bytes)
    needed = with_reserve(estimate(work, work.worst).peak)
    figures = f"At worst it needs {needed / GIB:.1f} GiB, with the reserve for CUDA and NCCL."
    if needed <= gpu_bytes:
        if work.sampler == "sharded" and (room := sequences_in_cache(work)) < work.sampler_batch:
            figures += f" The sampler's cache has room for {room:,} of the longest sequences at a time."
        if work.own_servers:
            size = servers.tensor_parallel_size(work)
            figures += f" It starts {work.world // size} server(s) at TP {size}, each with a cache for about "
            figures += f"{sequences_in_server(work):,} of the longest sequences."
        return True, f"The run fits GPUs of {gpu_bytes / GIB:.4g} GiB. {figures}"
    return False, f"The run doesn't fit GPUs of {gpu_bytes / GIB:.4g} GiB. {figures}\n{advice(work, gpu_bytes)}"


def advice(work: Workload, gpu_bytes: float) -> str:
    """List overrides with which the run would fit GPUs of this size, or say that there are none."""
    found = remedies(work, gpu_bytes)
    if not found:
        return "No layout of these ranks fits. Add ranks, set rl.lora, or lower seq_length or rl.max_new_tokens."
    heading = (
        "Add one of these lines to the command, before any `--`. The fastest is first; the gradient stays the same."
    )
    return "\n".join([heading, *(f"  {line}" for line in found)])


def _listed(parts: Parts) -> str:
    return ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items())
