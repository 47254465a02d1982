# SmolLM2-135M. It runs on one rank in float32, so a CPU will do.

# Model
num_layers: 30
hidden_size: 576
ffn_hidden_size: 1536
num_attention_heads: 9
group_query_attention: true
num_query_groups: 3
kv_channels: 64
vocab_size: 49152
max_position_embeddings: 8192
untie_embeddings_and_output_weights: false
norm_epsilon: 1.0e-5
rotary_base: 100000
normalization: RMSNorm
swiglu: true
add_bias_linear: false
position_embedding_type: rope
attention_dropout: 0.0
hidden_dropout: 0.0
tokenizer_type: HuggingFaceTokenizer
tokenizer_model: HuggingFaceTB/SmolLM2-135M

# Layout
tensor_model_parallel_size: 1
pipeline_model_parallel_size: 1
micro_batch_size: 4

# Training
global_batch_size: 32
seq_length: 2048
train_iters: 10000
lr: 3.0e-3
min_lr: 0.0
lr_decay_style: cosine
lr_warmup_fraction: 0.01
optimizer: adam
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 0.1
clip_grad: 1.0

# Data and logging
mock_data: true
split: "99,1,0"
eval_iters: 10
log_interval: 10
