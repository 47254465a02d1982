# Llama-3.1-8B on 2 nodes of 8 GPUs: TP 2 x CP 2 x DP 4. More nodes add data-parallel ranks.

# Model
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
group_query_attention: true
num_query_groups: 8
kv_channels: 128
vocab_size: 128256
max_position_embeddings: 131072
untie_embeddings_and_output_weights: true
use_rope_scaling: true
rope_scaling_factor: 8.0
norm_epsilon: 1.0e-5
rotary_base: 500000
normalization: RMSNorm
swiglu: true
add_bias_linear: false
position_embedding_type: rope
attention_dropout: 0.0
hidden_dropout: 0.0
tokenizer_type: HuggingFaceTokenizer
tokenizer_model: meta-llama/Llama-3.1-8B

# Layout
tensor_model_parallel_size: 2
pipeline_model_parallel_size: 1
context_parallel_size: 2
sequence_parallel: true
micro_batch_size: 1
bf16: true
use_distributed_optimizer: true
overlap_grad_reduce: true
overlap_param_gather: true

# Training
global_batch_size: 512
seq_length: 8192
train_iters: 100000
lr: 3.0e-4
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
