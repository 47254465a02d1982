# DAPO-style: a higher upper clip, a mean over tokens, no KL, and groups of equal rewards drawn again.
extends: base.yaml
rl:
  losses:
    ppo: {clip_high_threshold: 1.28, dual_clip: 10.0}
  refill_tries: 2
  epochs_per_rollout: 2
