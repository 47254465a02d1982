# GRPO teaches SmolLM2-135M-Instruct to add, in minutes on two CPU cores.
extends: base.yaml
save: runs/quickstart
rl:
  losses: ppo
  advantage: grpo
  eval_prompts: generated:additions_held_out
