"""`megatron-rl score`: samples with a teacher's top-k, for distillation without the teacher."""

import json
import os
from pathlib import Path
from typing import Any

from megatron_rl import ranks
from megatron_rl.errors import require
from megatron_rl.models import layout, weights
from megatron_rl.models.build import build_model, initialize
from megatron_rl.samples import Sample
from megatron_rl.schedule.hooks import Hooks
from megatron_rl.training.job import Job
from megatron_rl.training.report import say


def check_score(job: Job, out: Path) -> None:
    require(job.teacher_model is not None, "rl.teacher: score needs a teacher. Set rl.teacher.hf_model.")
    require(job.rl.samples, "rl.samples: score needs the samples to score. Set it.")
    require(not out.exists(), f"{out} exists, and nothing is ever overwritten. Choose a new file, or remove this one.")


def score(job: Job, out: Path) -> None:
    """Write `rl.samples` again with the teacher's top-k and log-probs, for distillation without the teacher."""
    config, rl, model = job.config, job.rl, job.teacher_model
    assert rl.samples and rl.teacher and rl.teacher.hf_model and model is not None
    dataset = job.samples(rl.samples, to_train=False)
    initialize(config, job.model, packing=rl.packing)
    chunks = build_model(config.with_even_stages(), model, layout.padded_vocab_size(config, model.vocab_size))
    weights.load_weights(chunks, model, weights.file_reader(rl.teacher.hf_model, "rl.teacher.hf_model"))
    options = {
        name: getattr(rl, name) for name in ("temperature", "packing", "max_tokens_per_micro_batch", "chunk_size")
    }
    hooks = Hooks(chunks, micro_batch_size=config.micro_batch_size, vocab_size=job.vocab_size, **options)
    top_k = min(rl.objective._distill.top_k if rl.objective._distill else 100, job.vocab_size)
    staging = out.with_name(f".{out.name}.partial")
    ranks.on_first_rank(lambda: out.parent.mkdir(parents=True, exist_ok=True))
    ranks.on_first_rank(lambda: staging.write_text(""))
    for start in range(0, len(dataset), config.global_batch_size):
        indices = range(start, min(start + config.global_batch_size, len(dataset)))
        batch = [dataset[index].updated(teacher_temperature=rl.temperature) for index in indices]
        scores = hooks._score([sample.as_teacher_reads() for sample in batch], top_k=top_k)
        if ranks.is_first():
            with staging.open("a", encoding="utf-8") as file:
                file.writelines(map(_line, batch, scores["logprobs"], scores["ids"]))
    ranks.on_first_rank(lambda: os.replace(staging, out))
    say(f"Wrote {len(dataset):,} samples with the teacher's top {top_k} to {out}.")


def _line(sample: Sample, logprobs_TJ: Any, ids_TJ: Any) -> str:
    live = sample.as_teacher_reads().live
    logprobs_TJ, ids_TJ = sample.spread(logprobs_TJ[live]), sample.spread(ids_TJ[live]).long()
    scored = sample.updated(
        teacher_logprobs=logprobs_TJ[:, 0], teacher_topk_logprobs=logprobs_TJ[:, 1:], teacher_topk_ids=ids_TJ[:, 1:]
    )
    return json.dumps(scored.to_json(), ensure_ascii=False, default=str) + "\n"
