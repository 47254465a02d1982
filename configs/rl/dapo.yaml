# DAPO-style: a higher upper clip, a mean over tokens, no KL, groups of equal rewards drawn again, and a soft penalty
# on the last fifth of max_new_tokens. That penalty is a reward: name length_penalty beside your own.
extends: base.yaml
rl:
  losses:
    ppo: {clip_high_threshold: 1.28, dual_clip: 10.0}
  refill_tries: 2
  epochs_per_rollout: 2
toy_task:
  rl:
    rewards: [last_number, length_penalty]
