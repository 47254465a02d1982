"""The training loop."""

import time
from functools import partial

from megatron_rl import ranks
from megatron_rl.engine import Engine
from megatron_rl.rollout.episodes import RolloutSource
from megatron_rl.training import stages
from megatron_rl.training.evaluation import evaluate
from megatron_rl.training.job import Job
from megatron_rl.training.launch import StopRequest
from megatron_rl.training.progress import Progress, Update
from megatron_rl.training.report import Report, say
from megatron_rl.training.run_folder import RunFolder
from megatron_rl.training.sampling import rollout_source


def take_step(
    job: Job, engine: Engine, source: RolloutSource | None, progress: Progress, step: int
) -> tuple[Update, dict[str, float]]:
    """The algorithm."""
    if source is None or job.rl.prompts is None:
        progress.pending = [stages.read(job, progress)]
    elif not progress.pending:
        source.use_weights(engine, version=step - 1)
        rollout = stages.draw(job, source, progress)
        rollout = stages.complete(job, engine, rollout)
        progress.pending = stages.cut(job, rollout)
    update = progress.pending.pop(0)
    metrics = engine.forward_backward(update.samples, job.rl.objective, on_policy=update.on_policy)
    return update, metrics | engine.optim_step() | update.metrics


def train(job: Job) -> None:
    """Steps, with all that goes around them: resuming, reporting, evaluating, saving and stopping."""
    config = job.config
    stop = StopRequest()
    folder = RunFolder(job)
    engine = Engine(**config.engine_options)
    source = rollout_source(job)
    progress = Progress(job.rl.shuffles)
    start = ranks.on_first_rank(folder.claim)
    if start:
        engine.load_state(folder.checkpoint(start))
        progress.load(folder.checkpoint(start), of_samples=job.rl.prompts is None)
        say(f"Resuming from step {start}.")
    ranks.on_first_rank(lambda: folder.begin(start))
    last = config.train_iters or 0
    evaluates = bool(job.data.keys() & {"eval_prompts", "eval_samples"})

    with Report(job, folder, start) as report:
        if evaluates and not start:
            report.evaluation(0, *evaluate(job, engine, source, 0))
        for step in range(start + 1, last + 1):
            began = time.perf_counter()
            update, metrics = take_step(job, engine, source, progress, step)
            seconds = time.perf_counter() - began
            speed = sum(sample.length for sample in update.samples) / seconds
            report.step({"step": step, **metrics, "step_seconds": seconds, "tokens_per_second": speed}, update.episodes)

            stopping = stop.on_any_rank()
            if evaluates and not stopping and (step == last or _is_due(step, config.eval_interval)):
                report.evaluation(step, *evaluate(job, engine, source, step))
            if stopping or step == last or _is_due(step, config.save_interval):
                engine.save_state(folder.checkpoint(step), extra=progress.write)
                ranks.on_first_rank(partial(folder.saved, step))
            if stopping:
                break
        report.plot()
    say(f"Saved step {step} in {folder.path}." + (" Run the same command to go on." if step < last else ""))


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
