"""How many parameters a shape has, by arithmetic."""

from megatron_rl.models.families.family import Shape


def layer_parameters(shape: Shape, layer: int) -> tuple[int, int]:
    """Those outside its routed experts, and those in them."""
    hidden = shape.hidden_size
    attention = _linear_attention(shape) if shape.linear_layers[layer] else _attention(shape)
    dense = attention + 2 * _norm(shape, hidden)
    if not shape.expert_layers[layer]:
        return dense + _mlp(shape, shape.ffn_hidden_size), 0
    assert shape.num_experts and shape.moe_ffn_hidden_size
    dense += shape.num_experts * (hidden + shape.add_bias_linear)
    if shared := shape["moe_shared_expert_intermediate_size"]:
        dense += _mlp(shape, shared) + hidden * shape["moe_shared_expert_gate"]
    return dense, shape.num_experts * _mlp(shape, shape.moe_ffn_hidden_size)


def total_parameters(shape: Shape) -> int:
    rows = shape.vocab_size * (2 if shape.untie_embeddings_and_output_weights else 1)
    if shape.position_embedding_type == "learned_absolute":
        rows += shape.max_position_embeddings
    layers = sum(sum(layer_parameters(shape, layer)) for layer in range(shape.num_layers))
    return layers + rows * shape.hidden_size + _norm(shape, shape.hidden_size)


def cached_channels(shape: Shape) -> int:
    """Of keys and values, for one token in one layer."""
    if shape["multi_latent_attention"]:
        return shape.num_attention_heads * (shape["qk_head_dim"] + shape["qk_pos_emb_head_dim"] + shape["v_head_dim"])
    return 2 * shape.num_query_groups * shape.kv_channels


def _norm(shape: Shape, width: int) -> int:
    return width * (2 if shape.normalization == "LayerNorm" else 1)


def _mlp(shape: Shape, inner: int) -> int:
    rows = inner * (2 if shape.is_gated else 1)
    return shape.hidden_size * (rows + inner) + shape.add_bias_linear * (rows + shape.hidden_size)


def _attention(shape: Shape) -> int:
    hidden, heads, channels = shape.hidden_size, shape.num_attention_heads, shape.kv_channels
    count = hidden * (heads * channels + shape.add_bias_linear) + heads * (shape["softmax_type"] == "learnable")
    if not shape["multi_latent_attention"]:
        rows = heads * channels * (2 if shape["attention_output_gate"] else 1) + cached_channels(shape)
        has_bias = shape.add_qkv_bias or shape.add_bias_linear
        return count + rows * (hidden + has_bias) + shape.qk_layernorm * 2 * _norm(shape, channels)
    query_rank, latent, rope = shape["q_lora_rank"] or 0, shape["kv_lora_rank"], shape["qk_pos_emb_head_dim"]
    count += hidden * query_rank + (query_rank or hidden) * heads * (shape["qk_head_dim"] + rope)
    count += hidden * (latent + rope) + latent * heads * (shape["qk_head_dim"] + shape["v_head_dim"])
    return count + shape.qk_layernorm * _norm(shape, query_rank + latent)


def _linear_attention(shape: Shape) -> int:
    heads = shape["linear_num_value_heads"]
    keys = shape["linear_num_key_heads"] * shape["linear_key_head_dim"]
    values = heads * shape["linear_value_head_dim"]
    products = shape.hidden_size * (2 * keys + 3 * values + 2 * heads)
    convolution = (2 * keys + values) * shape["linear_conv_kernel_dim"]
    return products + convolution + 2 * heads + _norm(shape, shape["linear_value_head_dim"])
