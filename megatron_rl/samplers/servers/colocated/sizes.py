"""How many GPUs a server gets, and how much of their memory. `check` and the run both use these rules."""

from megatron_rl.base.errors import require
from megatron_rl.models.spec import ModelSpec

_MOST_FOR_WEIGHTS = 0.45  # of a GPU, for a server's weights. The rest leaves a useful KV cache.
_MOST_FOR_TRAINER = 1 / 8  # of a GPU. A trainer's larger weights go to the host while the server samples.
HEADROOM = 0.1  # of a GPU, for what the trainer can't free after its first step, such as NCCL's buffers
ACTIVATIONS = 0.08  # of a GPU, for a server's activations and CUDA graphs


def tensor_parallel_size(given: int | None, spec: ModelSpec, weight_bytes: float, gpu_bytes: float, node: int) -> int:
    """Check the given number of GPUs for a server, or choose the fewest that leave room. `node` is a node's ranks."""
    heads, groups = spec.shape.num_attention_heads, spec.shape.num_query_groups
    sizes = [size for size in range(1, node + 1) if node % size == 0 and heads % size == 0]
    sizes = [size for size in sizes if groups % size == 0 or size % groups == 0]
    if given is None:
        return next((size for size in sizes if weight_bytes / size <= _MOST_FOR_WEIGHTS * gpu_bytes), sizes[-1])
    require(
        given in sizes,
        f"sampler: a tensor_parallel_size of {given} doesn't divide the {node} ranks of a node and the model's {heads} "
        f"heads in {groups} groups. Choose from: {', '.join(map(str, sizes))}.",
    )
    return given


def offloads_weights(trainer_weight_bytes: float, gpu_bytes: float) -> bool:
    """Tell whether a rank's weights are worth moving to the host while the server samples."""
    return trainer_weight_bytes > _MOST_FOR_TRAINER * gpu_bytes


def server_bytes(free_bytes: float, gpu_bytes: float) -> float:
    """Return a server's memory on each of its GPUs, given what is free once the trainer has offloaded."""
    return free_bytes - HEADROOM * gpu_bytes
