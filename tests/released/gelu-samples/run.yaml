# Megatron's default block, whose GELU was the exact one. It trains on a mixture of samples, of which one is too long.
num_layers: 2
hidden_size: 8
ffn_hidden_size: 8
num_attention_heads: 2
max_position_embeddings: 8
tokenizer_type: NullTokenizer
vocab_size: 8
make_vocab_size_divisible_by: 4
init_method_std: 0.6
global_batch_size: 2
seq_length: 6
train_iters: 5
optimizer: sgd
lr: 1.0e-1
rl:
  samples:
    first: {path: first.jsonl, weight: 3}
    second: second.jsonl
  overlong: skip
  losses: cross_entropy
