# Self-distillation (SDPO): the teacher is the student's moving average, shown a correct sibling.
extends: base.yaml
rl:
  teacher: {kind: ema, tau: 0.05}
  self_distillation: true
  losses:
    distill: {support: student_top_k, top_k: 100, alpha: 0.5}
toy_task:
  rl:
    # A 135M model learns from a worked example, but not from the default template's instructions or from feedback.
    self_distillation:
      template: "Q: {question}\nA: {solution}\n\nQ: {question}\nA:"
      solution_template: "{solution}"
      feedback_template: null
    eval_prompts: generated:additions_held_out
