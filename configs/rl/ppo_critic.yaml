# PPO with a critic: GAE, a clipped value loss and a KL in the reward. It needs no groups.
extends: base.yaml
rl:
  critic: {lr: 1.0e-4, warmup_steps: 2}
  losses:
    ppo: {}
    value: {clip: 0.5}
  advantage:
    gae: {gamma: 1.0, lam: 0.95, kl_coef: 0.001}
  group_size: 1
