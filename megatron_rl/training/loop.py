"""The training loop."""

import time

from megatron_rl import ranks
from megatron_rl.engine import Engine
from megatron_rl.training.batches import Batches
from megatron_rl.training.evaluation import evaluate
from megatron_rl.training.job import Job
from megatron_rl.training.launch import StopRequest
from megatron_rl.training.report import Report, say
from megatron_rl.training.run_folder import RunFolder


def train(job: Job) -> None:
    config, folder, stop = job.config, RunFolder(job), StopRequest()
    engine = Engine(**config.engine_options)
    batches = Batches(job, engine)
    start = ranks.on_first_rank(folder.claim)
    if start:
        engine.load_state(folder.checkpoint(start))
        batches.load(folder.checkpoint(start))
        say(f"Resuming from step {start}.")
    ranks.on_first_rank(lambda: folder.begin(start))
    last, evaluates = config.train_iters or 0, bool(job.data.keys() & {"eval_prompts", "eval_samples"})

    with Report(job, folder, start) as report:
        if evaluates and not start:
            report.evaluation(0, *evaluate(job, engine, batches, 0))
        for step in range(start + 1, last + 1):
            began = time.perf_counter()
            batch = batches.next(step)
            metrics = engine.forward_backward(batch.samples, job.rl.objective, on_policy=batch.on_policy)
            metrics |= engine.optim_step() | batch.metrics
            seconds = time.perf_counter() - began
            speed = sum(sample.length for sample in batch.samples) / seconds
            report.step({"step": step, **metrics, "step_seconds": seconds, "tokens_per_second": speed}, batch.episodes)

            stopping = stop.on_any_rank()
            if evaluates and not stopping and (step == last or _is_due(step, config.eval_interval)):
                report.evaluation(step, *evaluate(job, engine, batches, step))
            if stopping or step == last or _is_due(step, config.save_interval):
                engine._save(folder.checkpoint(step), batches.save)
                ranks.on_first_rank(lambda step=step: folder.saved(step))  # type: ignore[misc]
            if stopping:
                break
        report.plot()
    say(f"Saved step {step} in {folder.path}." + (" Run the same command to go on." if step < last else ""))


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
