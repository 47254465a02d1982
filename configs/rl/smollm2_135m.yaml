# RL on top of a pretraining config, on 1 rank. `hf_model` brings the weights, and must agree with the architecture.
extends: ../pretrain/smollm2_135m.yaml
hf_model: HuggingFaceTB/SmolLM2-135M-Instruct
tokenizer_model: HuggingFaceTB/SmolLM2-135M-Instruct
train_iters: 20
lr: 1.0e-5
lr_decay_style: constant
lr_warmup_fraction: null
weight_decay: 0.0
rl:
  prompts: generated:additions
  system_prompt: Be brief.
  rewards: last_number
  max_new_tokens: 16
