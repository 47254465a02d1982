# RL from a Megatron checkpoint, on 16 ranks (2 nodes of 8 GPUs), with SGLang servers on GPUs of their own.
# Set `load`, the prompts and the servers to your own.
extends: ../pretrain/llama3_1_8b.yaml
load: checkpoints/llama3_1_8b
train_iters: 500
save_interval: 20
lr: 1.0e-6
lr_decay_style: constant
lr_warmup_fraction: null
weight_decay: 0.0
rl:
  prompts: data/prompts.jsonl
  rewards: math
  max_new_tokens: 6144
  max_tokens_per_micro_batch: 8192
  losses:
    ppo: {clip_high_threshold: 1.28}
  rollout_correction: {rollout_is: token, rollout_is_threshold: 2.0}
  sampler:
    sglang: {urls: ["http://localhost:30000"]}
  keep_checkpoints: 2
