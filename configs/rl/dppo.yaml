# DPPO: a trust region on each token's probability, measured against the sampler.
extends: base.yaml
rl:
  losses: dppo_binary_tv
  advantage: centered
  epochs_per_rollout: 2
