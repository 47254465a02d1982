# Distillation from a teacher's stored top-k, with no teacher in memory. First write the samples:
#   megatron-rl score distill runs/scored.jsonl rl.samples=generated:additions
extends: base.yaml
rl:
  losses:
    distill: {support: teacher_top_k, top_k: 100, alpha: 0.0}
toy_task:
  rl:
    samples: runs/scored.jsonl
