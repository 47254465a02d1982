# DAPO-style: a higher upper clip, a mean over tokens, no KL, groups of equal rewards drawn again, and a soft penalty
# on the last fifth of max_new_tokens.
extends: base.yaml
rl:
  losses:
    ppo: {clip_high_threshold: 1.28, dual_clip: 10.0}
  rewards: [last_number, length_penalty]
  refill_tries: 2
  epochs_per_rollout: 2
