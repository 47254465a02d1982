# What the recipes share: a small pretrained model on generated additions. Point it at your own model and prompts.
hf_model: HuggingFaceTB/SmolLM2-135M-Instruct
micro_batch_size: 16
global_batch_size: 32
seq_length: 512
train_iters: 20
lr: 1.0e-5
lr_decay_style: constant
weight_decay: 0.0
rl:
  prompts: generated:additions
  system_prompt: Be brief.
  rewards: last_number
  group_size: 8
  max_new_tokens: 16
