"""The bytes that one token takes in one layer, on one rank."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_rl.attention.kernels import MOST_FLASH_CHANNELS
from megatron_rl.attention.recurrent.chunked import CHUNK
from megatron_rl.models.extensions.carried import Carried
from megatron_rl.models.layer_spec import LayerSpec
from megatron_rl.models.mixers.mixer import RecurrentShape, SoftmaxAttention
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
    return [_layer_bytes(work, spec, spec.layers[layer], is_worst=is_worst) for layer in layers or [0]]


def _layer_bytes(work: Workload, spec: ModelSpec, layer: LayerSpec, *, is_worst: bool) -> LayerBytes:
    softmax = layer.mixer if isinstance(layer.mixer, SoftmaxAttention) else spec.attention
    config, shape = work.config, softmax.shape  # with this layer's own sizes
    itemsize, tp = config.dtype.itemsize, config.tensor_model_parallel_size
    hidden = shape.hidden_size
    stream = hidden / (tp if config.sequence_parallel else 1)
    queries = softmax.query_channels() / tp
    keys_values = softmax.cache_shape().channels / min(tp, shape.num_query_groups)

    # The projection's output, the rotated queries and keys, the values, and the attention's output.
    attention = 2 * queries + 1.5 * keys_values + shape.qk_layernorm * (queries + keys_values / 2)
    if not work.uses_transformer_engine:
        attention += 4 * shape.kv_channels  # RoPE's sines and cosines
        if itemsize == 4 or not work.packing:
            attention += 2 * queries  # Keys and values are repeated for each query head.
    elif shape.kv_channels > MOST_FLASH_CHANNELS:
        attention += 2 * queries  # Such a layer has torch's attention, which repeats them too.
    if config.context_parallel_size > 1:
        attention += keys_values * config.context_parallel_size

    inner, routed = shape.ffn_hidden_size / tp, 0.0
    if layer.has_experts:
        imbalance = min(config.expert_model_parallel_size, _EXPERT_IMBALANCE) if is_worst else 1
        chosen = (shape.moe_router_topk or 1) * imbalance
        inner = (chosen * (shape.moe_ffn_hidden_size or 0) + (shape["moe_shared_expert_intermediate_size"] or 0)) / tp
        # A token's copies for its experts, and the router's scores.
        routed_width = stream * (shape["moe_latent_size"] or hidden) / hidden
        routed = 2 * chosen * routed_width * (config.expert_tensor_parallel_size or tp) + 4 * (shape.num_experts or 0)
    # The first product's output and the second's input; and unless it is fused, the activation's own parts.
    is_fused = work.uses_transformer_engine and shape.swiglu and not shape.add_bias_linear
    gated_copies = (3 if is_fused else 5) + layer.has_experts
    mlp = inner * (gated_copies if shape.is_gated else 2 + shape.add_bias_linear)

    norms = (4 if work.on_gpu else 6) * stream  # The two norms' inputs and outputs.
    # Each further norm saves its input, and each further product with the stream does too.
    further = 2 * shape["post_norms"] + 2 * bool(shape["per_layer_embedding_size"])
    further += 6 * (layer.has_experts and shape["moe_branch_norms"])
    norms += further * stream + 4 * shape["per_layer_embedding_size"] * stream / hidden
    if not work.on_gpu:
        attention += shape.qk_layernorm * (queries + keys_values / 2)
    if work.has_adapters:
        # Where one product serves several modules, their adapters' outputs are saved too.
        attention += queries + keys_values
        mlp += 2 * inner
        if work.uses_transformer_engine:
            norms += 2 * stream * 4 / itemsize  # Adapters compute the norms again, in float32.
    if layer.mixer is None:
        norms, attention, queries, keys_values = norms / 2, 0, 0, 0
    if layer.mlp is None:
        norms, mlp, inner = norms / 2, 0, 0
    in_backward = 3 * queries + 2 * keys_values
    recurrent = layer.mixer.recurrent_shape() if layer.mixer else None
    if recurrent:
        attention, in_backward = _recurrent_channels(work, recurrent)
    widest = max(attention + (in_backward / 2 if recurrent else 0), mlp + routed)
    return LayerBytes(
        stream=itemsize * stream,
        saved=itemsize * (norms + attention + mlp + routed),
        forward=itemsize * (3 * stream + hidden + widest),
        backward=itemsize * (2 * stream + hidden + max(3 * inner + routed, in_backward)),
    )


def _recurrent_channels(work: Workload, shape: RecurrentShape) -> tuple[float, float]:
    """Count this rank's channels that a recurrent mixer saves, and those that its backward pass adds."""
    itemsize, tp = work.config.dtype.itemsize, work.config.tensor_model_parallel_size
    keys, values = shape.key_channels, shape.value_channels
    # Around the convolution and its activation; and around the gated norm, mostly in float32.
    saved = 3 * shape.conv_channels + shape.heads * values * (1 + 18 / itemsize)
    states = keys * values / CHUNK  # one for each chunk
    if work.on_gpu and itemsize == 2 and importlib.util.find_spec(shape.kernel_package):
        saved += shape.heads * (2 * keys + CHUNK)
        return saved / tp, shape.heads * (4 * states + 6 * (keys + values)) / tp
    # Plain torch saves nothing more, and then computes all again in float32, on rows that are padded.
    return saved / tp, shape.heads * (5 * states + 10 * (keys + values) + 8 * CHUNK) * 4 / itemsize / tp


def carried_streams(work: Workload) -> int:
    """Measure what the policy's layers pass on beside the hidden states, as a multiple of those."""
    config = work.config
    return Carried(work.shape, config.tensor_model_parallel_size, sequence_parallel=config.sequence_parallel).rows - 1
