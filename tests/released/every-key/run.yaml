# Sets every key that run.json records, but lr_warmup_iters, which lr_warmup_fraction excludes.
hf_model: model
load: ../format-1/run
make_vocab_size_divisible_by: 4
seed: 7
global_batch_size: 8
seq_length: 32
train_iters: 3
eval_interval: 3
optimizer: sgd
sgd_momentum: 0.8
adam_beta1: 0.8
adam_beta2: 0.9
adam_eps: 1.0e-6
lr: 2.0e-2
min_lr: 1.0e-3
lr_decay_style: WSD
lr_decay_iters: 8
lr_wsd_decay_style: cosine
lr_wsd_decay_iters: 5
lr_warmup_fraction: 0.25
lr_warmup_init: 5.0e-3
weight_decay: 0.02
clip_grad: 0.7
rl:
  prompts: prompts.jsonl
  eval_prompts: prompts.jsonl
  prompt_column: question
  answer_column: right
  completion_column: reply
  messages_column: turns
  system_prompt: "3"
  chat_template: true
  shuffle: false
  temperature: 1.3
  aggregation: seq-mean-token-sum-norm
  loss_scale_factor: 5
  group_size: 8
  prompts_per_rollout: 2
  epochs_per_rollout: 2
  refill_tries: 1
  max_new_tokens: 3
  rollout: turns.py:rollout
  rewards:
    last_number: {}
    regex: {weight: 0.25, pattern: "^[0-3]"}
  advantage: rloo
  losses:
    ppo: {clip_high_threshold: 1.28, dual_clip: 3.0}
    kl: {weight: 0.1, estimator: k2}
    distill: {weight: 0.5, support: teacher_top_k, top_k: 4, alpha: 0.3, add_tail: false, is_clip: 2.0}
  rollout_correction: {rollout_is: token, rollout_is_threshold: 1.5}
  teacher: {hf_model: model}
  self_distillation:
    template: "{solution} {question}"
    solution_template: "{solution} 0"
    feedback_template: null
    success_threshold: 0.25
  save_completions: 0
