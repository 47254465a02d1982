# GRPO teaches SmolLM2-135M-Instruct to add, in minutes on two CPU cores.
extends: base.yaml
save: runs/quickstart
micro_batch_size: 16
seq_length: 512
lr: 1.0e-5
rl:
  prompts: generated:additions
  system_prompt: Be brief.
  rewards: last_number
  max_new_tokens: 16
  losses: ppo
  advantage: grpo
  eval_prompts: generated:additions_held_out
