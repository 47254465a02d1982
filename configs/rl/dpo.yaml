# DPO on rows of prompt, chosen and rejected. The generated ones prefer a bare number to a sentence.
extends: base.yaml
global_batch_size: 16
lr: 1.0e-6
rl:
  shuffle: true
  losses:
    dpo: {beta: 0.1}
toy_task:
  rl:
    samples: generated:brief_additions
    rewards: null
