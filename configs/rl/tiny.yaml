# A small random model at TP 2 x PP 2 learns to name the next number. It downloads nothing.
num_layers: 2
hidden_size: 32
ffn_hidden_size: 64
num_attention_heads: 4
normalization: RMSNorm
swiglu: true
add_bias_linear: false
position_embedding_type: rope
untie_embeddings_and_output_weights: true
tokenizer_type: NullTokenizer
vocab_size: 8
make_vocab_size_divisible_by: 4

tensor_model_parallel_size: 2
pipeline_model_parallel_size: 2
micro_batch_size: 32
global_batch_size: 64
seq_length: 16
train_iters: 30
lr: 5.0e-3
lr_decay_style: constant
weight_decay: 0.0
rl:
  prompts: generated:successors
  rewards: last_number
  group_size: 16
  max_new_tokens: 2
