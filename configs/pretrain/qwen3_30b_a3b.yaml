# Qwen3-30B-A3B on 4 nodes of 8 GPUs: TP 2 x PP 2 x DP 8, with each layer's experts spread over the 8 GPUs of a node.

# Model
num_layers: 48
hidden_size: 2048
ffn_hidden_size: 6144
num_attention_heads: 32
group_query_attention: true
num_query_groups: 4
kv_channels: 128
vocab_size: 151936
max_position_embeddings: 40960
untie_embeddings_and_output_weights: true
qk_layernorm: true
num_experts: 128
moe_ffn_hidden_size: 768
moe_router_topk: 8
moe_router_pre_softmax: false
norm_epsilon: 1.0e-6
rotary_base: 1000000
normalization: RMSNorm
swiglu: true
add_bias_linear: false
position_embedding_type: rope
attention_dropout: 0.0
hidden_dropout: 0.0
tokenizer_type: HuggingFaceTokenizer
tokenizer_model: Qwen/Qwen3-30B-A3B

# Layout
tensor_model_parallel_size: 2
pipeline_model_parallel_size: 2
expert_model_parallel_size: 8
expert_tensor_parallel_size: 1
sequence_parallel: true
micro_batch_size: 1
bf16: true
use_distributed_optimizer: true
overlap_grad_reduce: true
overlap_param_gather: true
moe_grouped_gemm: true
moe_router_dtype: fp32
moe_token_dispatcher_type: alltoall

# Training
global_batch_size: 512
seq_length: 4096
train_iters: 100000
lr: 3.0e-4
min_lr: 0.0
lr_decay_style: cosine
lr_warmup_fraction: 0.01
moe_router_load_balancing_type: aux_loss
moe_aux_loss_coeff: 1.0e-3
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
