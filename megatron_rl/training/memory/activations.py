"""The bytes that one token takes in one layer, on one rank."""

from dataclasses import dataclass

from megatron_rl.models.families.family import Shape
from megatron_rl.models.size import cached_channels
from megatron_rl.training.memory.workload import Workload

# In the worst case, a rank's experts get this many times their even share of the tokens.
_EXPERT_IMBALANCE = 2


@dataclass(frozen=True)
class LayerBytes:
    """For each token."""

    stream: float  # the layer's input, which is all that recomputation keeps
    saved: float  # for backward
    forward: float  # at the peak of a pass that saves nothing
    backward: float  # at the peak of backward, beyond what is saved


def layer_bytes(work: Workload, shape: Shape, *, has_experts: bool, is_worst: bool) -> LayerBytes:
    config = work.config
    size, tp = config.dtype.itemsize, config.tensor_model_parallel_size
    hidden = shape.hidden_size
    stream = hidden / (tp if config.sequence_parallel else 1)
    queries = shape.num_attention_heads * shape.kv_channels / tp
    pairs = kv_channels(work, shape)
    if shape["multi_latent_attention"]:
        queries = pairs * 2 / 3

    # The projection's output, the rotated queries and keys, the values, and the attention's output.
    attention = 2 * queries + 1.5 * pairs + shape.qk_layernorm * (queries + pairs / 2)
    if not work.uses_transformer_engine:
        attention += 4 * shape.kv_channels  # RoPE's sines and cosines
        if config.dtype.itemsize == 4 or not work.packing:
            attention += 2 * queries  # Keys and values are repeated for each query head.
    if config.context_parallel_size > 1:
        attention += pairs * config.context_parallel_size

    inner, routed = shape.ffn_hidden_size / tp, 0.0
    if has_experts:
        chosen = (shape.moe_router_topk or 1) * min(config.expert_model_parallel_size, _EXPERT_IMBALANCE**is_worst)
        inner = (chosen * (shape.moe_ffn_hidden_size or 0) + (shape["moe_shared_expert_intermediate_size"] or 0)) / tp
        # A token's copies for its experts, and the router's scores.
        routed = 2 * chosen * stream * (config.expert_tensor_parallel_size or tp) + 4 * (shape.num_experts or 0)
    # The first product's output and the second's input; and unless it is fused, the activation's own parts.
    is_fused = work.uses_transformer_engine and shape.swiglu and not shape.add_bias_linear
    mlp = inner * ((3 if is_fused else 5) + has_experts if shape.is_gated else 2 + shape.add_bias_linear)

    norms = (4 if work.on_gpu else 6) * stream  # The two norms' inputs and outputs.
    if not work.on_gpu:
        attention += shape.qk_layernorm * (queries + pairs / 2)
    if work.trained_fraction < 1:
        # Where one product serves several modules, their adapters' outputs are saved too.
        attention += queries + pairs
        mlp += 2 * inner
        if work.uses_transformer_engine:
            norms += 2 * stream * 4 / size  # Adapters compute the norms again, in float32.
    widest = max(attention, mlp + routed)
    return LayerBytes(
        stream=size * stream,
        saved=size * (norms + attention + mlp + routed),
        forward=size * (3 * stream + hidden + widest),
        backward=size * (2 * stream + hidden + max(3 * inner + routed, 3 * queries + 2 * pairs)),
    )


def kv_channels(work: Workload, shape: Shape) -> float:
    """Count the channels of this rank's keys and values."""
    return cached_channels(shape) / min(work.config.tensor_model_parallel_size, shape.num_query_groups)
