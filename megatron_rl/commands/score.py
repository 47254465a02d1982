"""`megatron-rl score`: samples with a teacher's top-k, for distillation without the teacher."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.base.files import Staged
from megatron_rl.config.schema import Config
from megatron_rl.distributed import ranks
from megatron_rl.learner.plan import ModelPlan
from megatron_rl.schedule.batching.planner import PassOptions
from megatron_rl.schedule.runner import Runner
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
    teacher = plan.build_teacher(None)
    options = PassOptions(
        micro_batch_size=config.micro_batch_size,
        vocab_size=plan.vocab_size,
        temperature=rl.temperature,
        packing=rl.packing and not plan.teachers[None].spec.unsupported_reason("packing"),
        share_prefixes=rl.share_prefixes,
        max_tokens_per_micro_batch=rl.max_tokens_per_micro_batch,
        chunk_size=rl.chunk_size,
    )
    teaching = rl.objective.total().teaching
    top_k = min(teaching.top_k if teaching else 100, plan.vocab_size)
    staging = Staged(out)
    ranks.on_first_rank(staging.begin)
    for start in range(0, len(dataset), config.global_batch_size):
        indices = range(start, min(start + config.global_batch_size, len(dataset)))
        batch = TokenBatch([sample.updated(teacher_temperature=rl.temperature) for sample in dataset.take(indices)])
        logprobs_NJ, ids_NK = Runner(teacher, options).score(teacher, batch.as_teacher_reads(), top_k=top_k)
        lines = map(_scored_line, batch.samples, batch.spread(logprobs_NJ), batch.spread(ids_NK))
        ranks.on_first_rank(partial(_append, staging.path, lines))
    ranks.on_first_rank(staging.commit)
    say(f"Wrote {len(dataset):,} samples with the teacher's top {top_k} to {out}.")


def _scored_line(sample: Sample, logprobs_TJ: Tensor, ids_TK: Tensor) -> str:
    """Format a sample as a line of JSON. A row of `logprobs_TJ` is the token's log-prob, and then the top k's."""
    scored = sample.updated(
        teacher_logprobs=logprobs_TJ[:, 0], teacher_topk_logprobs=logprobs_TJ[:, 1:], teacher_topk_ids=ids_TK
    )
    return json.dumps(scored.to_json(), ensure_ascii=False, default=str) + "\n"


def _append(path: Path, lines: Iterable[str]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(lines)
