"""`megatron-rl score`: samples with a teacher's top-k, for distillation without the teacher."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from megatron_rl.base.errors import require
from megatron_rl.base.files import Staged
from megatron_rl.config.schema import Config
from megatron_rl.distributed import ranks
from megatron_rl.learner.plan import ModelPlan
from megatron_rl.learner.teachers.scoring import ScoringTeachers
from megatron_rl.learner.teachers.sequences import SCORED
from megatron_rl.schedule.batching.planner import PassOptions
from megatron_rl.training.prepare import PreparedRun
from megatron_rl.training.reporting.terminal import say
from megatron_rl.types.batch import TokenBatch
from megatron_rl.types.samples import Sample


def check_score(config: Config, plan: ModelPlan, out: Path) -> None:
    """Refuse a config with no teacher or no samples, and an output file that exists."""
    require(None in plan.teachers, "rl.teacher: score needs a teacher. Set rl.teacher.hf_model.")
    require(config.rl.samples, "rl.samples: score needs the samples to score. Set it.")
    require(not out.exists(), f"{out} exists, and nothing is ever overwritten. Choose a new file, or remove this one.")


def score(run: PreparedRun, out: Path) -> None:
    """Write `rl.samples` to `out`, with the teacher's top-k and log-probs. Every rank must call this."""
    config, rl, plan = run.config, run.config.rl, run.plan
    dataset = run.data.read_samples("samples", to_train=False)
    plan.initialize()
    models = {name: plan.build_teacher(name) for name in plan.teacher_specs}
    options = PassOptions(
        micro_batch_size=config.micro_batch_size,
        vocab_size=plan.vocab_size,
        temperature=rl.temperature,
        packing=rl.packing and not any(spec.unsupported_reason("packing") for spec in plan.teacher_specs.values()),
        share_prefixes=rl.share_prefixes,
        max_tokens_per_micro_batch=rl.max_tokens_per_micro_batch,
        chunk_size=rl.chunk_size,
    )
    teaching = rl.objective.total().teaching
    top_k = min(teaching.top_k if teaching else 100, plan.vocab_size)
    teachers = ScoringTeachers(plan.teachers, models, options)
    if plan.teachers_score_first:
        top_k = teachers.top_k_for(rl.objective)
    staging = Staged(out)
    ranks.on_first_rank(staging.begin)
    for start in range(0, len(dataset), config.global_batch_size):
        indices = range(start, min(start + config.global_batch_size, len(dataset)))
        batch = TokenBatch([sample.updated(teacher_temperature=rl.temperature) for sample in dataset.take(indices)])
        teachers.score(batch, top_k, also_undistilled=True)
        lines = map(_scored_line, batch.samples)
        ranks.on_first_rank(partial(_append, staging.path, lines))
    ranks.on_first_rank(staging.commit)
    say(f"Wrote {len(dataset):,} samples with the teacher's {f'top {top_k}' if top_k else 'log-probs'} to {out}.")


def _scored_line(sample: Sample) -> str:
    """Format a sample as a line of JSON."""
    fields = {name: value for name, value in sample.to_json().items() if name != SCORED}
    return json.dumps(fields, ensure_ascii=False, default=str) + "\n"


def _append(path: Path, lines: Iterable[str]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(lines)
