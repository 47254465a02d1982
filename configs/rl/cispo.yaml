# CISPO: the weight is clipped, not the update, so that every token keeps its gradient.
extends: base.yaml
rl:
  losses: cispo
  epochs_per_rollout: 2
