"""`megatron-rl eval`: a config's held-out sets, for its starting model or for a checkpoint."""

import json
from pathlib import Path

from megatron_rl.base.errors import require
from megatron_rl.distributed import ranks
from megatron_rl.engine import Engine
from megatron_rl.training import evaluation
from megatron_rl.training.job import Job
from megatron_rl.training.reporting.terminal import evaluation_lines, say
from megatron_rl.training.run_folder import check_whole, step_of
from megatron_rl.training.setup import evaluation_source
from megatron_rl.weights.checkpoint import MANIFEST, find_checkpoint


def check_evaluation(job: Job, checkpoint: Path | None) -> Path | None:
    """The checkpoint's own folder, found before any rank starts."""
    keys = job.rl.sources.keys() & {"eval_prompts", "eval_samples"}
    require(keys, "rl.eval_prompts: there is nothing to evaluate. Set it, or rl.eval_samples.")
    job.check_machine()
    if not ranks.launched():  # A launcher's ranks share this work.
        for key in sorted(keys):
            job.dataset(key)
    if checkpoint is None:
        return None
    found = find_checkpoint(checkpoint, "--checkpoint")
    require(
        (found / MANIFEST).is_file(),
        f"--checkpoint: {found} is not a run's checkpoint. For weights from elsewhere, write load={checkpoint}.",
    )
    check_whole(found)
    return found


def evaluate(job: Job, checkpoint: Path | None, as_json: bool) -> None:
    """It writes nothing in the run's folder, so it may run beside the training."""
    engine = Engine(**job.config.engine_options)
    ranks.set_host_timeout(job.rl.wait_timeout_minutes)
    if checkpoint is not None:
        engine.load_state(checkpoint)
    step = (checkpoint and step_of(checkpoint)) or 0
    replica = ranks.Replica.of(engine.data_parallel_rank)
    with evaluation_source(job, replica) as source:
        metrics = evaluation.evaluate(job, engine, source, replica, step).metrics
    say(json.dumps({"step": step} | metrics) if as_json else "\n".join(evaluation_lines(metrics)))
