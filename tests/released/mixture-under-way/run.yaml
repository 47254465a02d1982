# Saved with an update pending and the next rollout under way. The policy stands still until that one is trained, so
# drawing it again gives the same samples. The default correction then applied to dppo too.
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
train_iters: 6
lr: 1.0e-2
rl:
  prompts:
    short: {path: short.jsonl, weight: 2}
    long: {path: long.jsonl, weight: 1}
  rewards: last_number
  group_size: 8
  prompts_per_rollout: 2
  max_new_tokens: 2
  max_staleness: 1
  losses: [dppo, value]
  advantage: {gae: {lam: 0.9}}
  lora: {rank: 2, targets: [q_proj, down_proj]}
  critic: {kind: head, lr: 1.0e-2, warmup_steps: 2}
  save_completions: 0
