# GSPO: one ratio a sequence. It moves little, so its clip is narrow.
extends: base.yaml
rl:
  losses:
    gspo: {clip_low_threshold: 0.9997, clip_high_threshold: 1.0004}
  aggregation: seq-mean-token-mean
  epochs_per_rollout: 2
