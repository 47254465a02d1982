"""The bytes that one token takes in one layer, on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_rl.models.spec import ModelSpec
from megatron_rl.training.memory.workload import Workload

# In the worst case, a rank's experts get this many times their even part of the tokens.
_EXPERT_IMBALANCE = 2


@dataclass(frozen=True)
class LayerBytes:
    """The bytes that one token takes in one layer."""

    stream: float  # the layer's input, which is all that recomputation keeps
    saved: float  # for backward
    forward: float  # at the peak of a pass that saves nothing
    backward: float  # at the peak of backward, beyond what is saved


def bytes_of_layers(work: Workload, spec: ModelSpec, layers: Sequence[int], *, is_worst: bool) -> list[LayerBytes]:
    """Count a token's bytes in each of these layers. A rank with no layers is counted as if it had the first."""
    has_experts = [layer.has_experts for layer in spec.layers]
    by_kind = {kind: _layer_bytes(work, spec, has_experts=kind, is_worst=is_worst) for kind in set(has_experts)}
    return [by_kind[has_experts[layer]] for layer in layers or [0]]


def _layer_bytes(work: Workload, spec: ModelSpec, *, has_experts: bool, is_worst: bool) -> LayerBytes:
    config, shape = work.config, spec.shape
    itemsize, tp = config.dtype.itemsize, config.tensor_model_parallel_size
    hidden = shape.hidden_size
    stream = hidden / (tp if config.sequence_parallel else 1)
    queries = spec.attention.query_channels() / tp
    keys_values = kv_channels(work, spec)

    # The projection's output, the rotated queries and keys, the values, and the attention's output.
    attention = 2 * queries + 1.5 * keys_values + shape.qk_layernorm * (queries + keys_values / 2)
    if not work.uses_transformer_engine:
        attention += 4 * shape.kv_channels  # RoPE's sines and cosines
        if itemsize == 4 or not work.packing:
            attention += 2 * queries  # Keys and values are repeated for each query head.
    if config.context_parallel_size > 1:
        attention += keys_values * config.context_parallel_size

    inner, routed = shape.ffn_hidden_size / tp, 0.0
    if has_experts:
        imbalance = min(config.expert_model_parallel_size, _EXPERT_IMBALANCE) if is_worst else 1
        chosen = (shape.moe_router_topk or 1) * imbalance
        inner = (chosen * (shape.moe_ffn_hidden_size or 0) + (shape["moe_shared_expert_intermediate_size"] or 0)) / tp
        # A token's copies for its experts, and the router's scores.
        routed = 2 * chosen * stream * (config.expert_tensor_parallel_size or tp) + 4 * (shape.num_experts or 0)
    # The first product's output and the second's input; and unless it is fused, the activation's own parts.
    is_fused = work.uses_transformer_engine and shape.swiglu and not shape.add_bias_linear
    gated_copies = (3 if is_fused else 5) + has_experts
    mlp = inner * (gated_copies if shape.is_gated else 2 + shape.add_bias_linear)

    norms = (4 if work.on_gpu else 6) * stream  # The two norms' inputs and outputs.
    if not work.on_gpu:
        attention += shape.qk_layernorm * (queries + keys_values / 2)
    if work.has_adapters:
        # Where one product serves several modules, their adapters' outputs are saved too.
        attention += queries + keys_values
        mlp += 2 * inner
        if work.uses_transformer_engine:
            norms += 2 * stream * 4 / itemsize  # Adapters compute the norms again, in float32.
    widest = max(attention, mlp + routed)
    return LayerBytes(
        stream=itemsize * stream,
        saved=itemsize * (norms + attention + mlp + routed),
        forward=itemsize * (3 * stream + hidden + widest),
        backward=itemsize * (2 * stream + hidden + max(3 * inner + routed, 3 * queries + 2 * keys_values)),
    )


def kv_channels(work: Workload, spec: ModelSpec) -> float:
    """Count the channels of this rank's keys and values."""
    cache = spec.attention.cache_shape()
    return cache.channels / min(work.config.tensor_model_parallel_size, spec.shape.num_query_groups)
