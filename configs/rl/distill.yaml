# On-policy distillation: the student samples, and the 360M teacher grades every token.
extends: base.yaml
rl:
  teacher: {hf_model: HuggingFaceTB/SmolLM2-360M-Instruct}
  losses:
    distill: {support: student_top_k, top_k: 100, alpha: 1.0}
  group_size: 1
toy_task:
  rl:
    eval_prompts: generated:additions_held_out
