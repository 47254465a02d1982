# What the recipes share. Extend a recipe with your own model, data and rewards; `check` shows what you inherit.
hf_model: HuggingFaceTB/SmolLM2-135M-Instruct
global_batch_size: 32
train_iters: 20
lr: 1.0e-6
lr_decay_style: constant
weight_decay: 0.0
rl:
  group_size: 8

# So that each recipe runs as it is, on generated additions. None of this applies once you name data of your own.
toy_task:
  micro_batch_size: 16
  seq_length: 512
  lr: 1.0e-5
  rl:
    prompts: generated:additions
    system_prompt: Be brief.
    rewards: last_number
    max_new_tokens: 16
