# It takes its system prompt, lengths, reward and learning-rate schedule from a shipped recipe. It starts from an
# adapter, and the reference of its KL term is the bare base.
extends: grpo
hf_model: model
make_vocab_size_divisible_by: 4
global_batch_size: 16
train_iters: 5
lr: 1.0e-2
rl:
  prompts: prompts.jsonl
  lora: {adapter: adapter}
  save_completions: 0
