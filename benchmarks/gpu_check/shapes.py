"""The models that are measured. Their weights are random."""

QWEN3_1_7B = {
    "num_layers": 28,
    "hidden_size": 2048,
    "ffn_hidden_size": 6144,
    "num_attention_heads": 16,
    "group_query_attention": True,
    "num_query_groups": 8,
    "kv_channels": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "qk_layernorm": True,
    "normalization": "RMSNorm",
    "swiglu": True,
    "add_bias_linear": False,
    "position_embedding_type": "rope",
    "tokenizer_type": "NullTokenizer",
}
SMALL = QWEN3_1_7B | {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 96, "vocab_size": 256}
SMALL |= {"num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 16}
