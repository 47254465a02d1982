# TOPR: plain REINFORCE on good samples, and a capped ratio on bad ones.
extends: base.yaml
rl:
  losses:
    topr: {level: sequence}
  aggregation: seq-mean-token-mean
  epochs_per_rollout: 2
