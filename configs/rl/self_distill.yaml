# Self-distillation (SDPO): the teacher is the student's moving average, shown a correct sibling or the feedback.
extends: base.yaml
rl:
  teacher: {kind: ema, tau: 0.05}
  self_distillation: {success_threshold: 1.0}
  losses:
    distill: {support: student_top_k, top_k: 100, alpha: 0.5}
  eval_prompts: generated:additions_held_out
