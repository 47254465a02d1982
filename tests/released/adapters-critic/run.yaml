num_layers: 2
hidden_size: 8
ffn_hidden_size: 8
num_attention_heads: 2
normalization: RMSNorm
swiglu: true
add_bias_linear: false
position_embedding_type: rope
tokenizer_type: NullTokenizer
vocab_size: 8
make_vocab_size_divisible_by: 4
init_method_std: 0.3
global_batch_size: 8
seq_length: 16
train_iters: 2
lr: 1.0e-2
lr_decay_iters: 8
num_experts: 3
moe_router_topk: 2
rl:
  prompts: {digits: {path: prompts.jsonl, weight: 2}}
  rewards: last_number
  group_size: 8
  prompts_per_rollout: 3
  max_new_tokens: 2
  losses: [ppo, value]
  advantage: {gae: {lam: 0.9, kl_coef: 0.01}}
  lora: {rank: 2}
  critic: {lr: 1.0e-2, warmup_steps: 1}
  router_replay: true
  save_completions: 0
