"""The memory that follows the number of parameters: weights, gradients, optimizer state, and their copies."""

from megatron_rl.models.extensions.arguments import embedding_parameters
from megatron_rl.training.memory.stage import Parts, Stage

CUBLAS_WORKSPACE = 32 * 2**20
_GROUPED_GEMM_STREAMS = 4


def held(stage: Stage) -> Parts:
    """Count the bytes that a rank holds for the whole run."""
    work, rl = stage.work, stage.config.rl
    weights = stage.itemsize * stage.parameters
    gradients = 4 * stage.parameters
    optimizer = _optimizer_state(stage)
    # One of an adapter's two factors is whole on every TP rank.
    trained = work.trained_fraction * (stage.tp + 1) / 2 if work.has_adapters else 1
    has_critic = rl.critic is not None and rl.critic.kind == "model"
    has_reference = rl.inputs.uses("reference") and not work.has_adapters
    has_trust_region = rl.teacher is not None and rl.teacher.kind == "trust_region"
    return {
        "weights": weights * (1 + trained) if work.has_adapters else weights,
        "gradients": gradients * trained,
        "optimizer": optimizer * trained,
        "critic": weights + gradients + optimizer if has_critic else 0,
        "reference": weights if has_reference or has_trust_region else 0,
        "teachers": _teachers(stage),
        "workspaces": _workspaces(stage) if work.uses_transformer_engine else 0,
        "embedded sampler": stage.itemsize * work.spec.parameters() if work.sampler == "embedded" else 0,
    }


def while_loading(stage: Stage) -> Parts:
    """Count the further bytes while the weights are loaded."""
    trained = stage.work.trained_fraction
    copies = 2 * 4 * _largest_weight(stage) * trained  # A checkpoint passes each weight through float32.
    if stage.config.optimizer_cpu_offload:
        # DDP copies the weights into its buffer. Without offloading, the moments, which come later, take more.
        copies = max(copies, stage.parameters * trained * stage.itemsize)
    return {"copies of weights": copies}


def while_sending(stage: Stage) -> Parts:
    """Count the further bytes while weights go to a sampler: the largest tensor, gathered whole, and a copy of it."""
    return {"gathered weights": 2 * stage.itemsize * _largest_weight(stage) * stage.tp}


def _optimizer_state(stage: Stage) -> float:
    """Count the bytes of the moments and the master weights, if every parameter is trained."""
    config = stage.config
    if config.optimizer_cpu_offload and stage.work.on_gpu:
        return 0
    dense, experts = stage.dense_parameters, stage.expert_parameters
    if config.use_distributed_optimizer:
        ranks_of_stage = stage.work.world / stage.pp
        dense = dense * stage.tp / ranks_of_stage
        experts = experts * stage.expert_ranks / ranks_of_stage
    moments = 8 if config.optimizer == "adam" else 4
    return (moments + _master_bytes(stage)) * (dense + experts)


def _master_bytes(stage: Stage) -> int:
    """Return the bytes of a parameter's float32 copy, which only half precision needs."""
    return 4 if stage.itemsize < 4 else 0


def _teachers(stage: Stage) -> float:
    size = sum(stage.itemsize * stage.teacher_parameters(spec) for spec in stage.work.teachers)
    teacher = stage.config.rl.teacher
    if teacher is not None and teacher.kind == "ema":
        size += stage.parameters * (stage.itemsize + _master_bytes(stage))
    return size


def _workspaces(stage: Stage) -> float:
    """Count what Transformer Engine keeps: cuBLAS's workspaces, and a placeholder gradient for each shape of weight."""
    work = stage.work
    size: float = CUBLAS_WORKSPACE
    if stage.config.moe_grouped_gemm and work.shape.num_experts:
        size += _GROUPED_GEMM_STREAMS * CUBLAS_WORKSPACE
    if work.trained_fraction == 1:
        size += stage.itemsize * work.spec.layers[0].parameters().dense / stage.tp
    return size


def _largest_weight(stage: Stage) -> float:
    """Count the elements of this rank's largest tensor: its part of an embedding, or of an MLP's first matrix."""
    shape = stage.work.shape
    table_rows = stage.vocab if stage.is_first or stage.is_last else 0
    per_layer_table = embedding_parameters(shape)[0] / stage.tp if stage.is_first else 0
    return max(per_layer_table, shape.hidden_size * max(table_rows, 2 * shape.ffn_hidden_size / stage.tp))
