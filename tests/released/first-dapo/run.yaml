# The first release wrote it, when the dapo recipe had no length penalty.
extends: dapo
hf_model: ../recipe-adapter/model
make_vocab_size_divisible_by: 4
global_batch_size: 8
train_iters: 4
lr: 1.0e-2
rl:
  prompts: prompts.jsonl
  save_completions: 0
