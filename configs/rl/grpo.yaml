# GRPO: the clipped ratio, group-normalised advantages and a KL to the starting policy.
extends: base.yaml
rl:
  losses:
    ppo: {}
    kl: {weight: 0.04, estimator: k3}
  aggregation: seq-mean-token-mean
  epochs_per_rollout: 2
