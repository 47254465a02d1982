"""The training loop."""

from dataclasses import dataclass
from functools import partial

from megatron_rl import ranks
from megatron_rl.engine import Engine
from megatron_rl.errors import InputError
from megatron_rl.rollout.clock import Clock
from megatron_rl.training import stages
from megatron_rl.training.costs import Profiler, step_costs
from megatron_rl.training.evaluation import evaluate
from megatron_rl.training.job import Job
from megatron_rl.training.launch import StopRequest
from megatron_rl.training.progress import Progress, Update
from megatron_rl.training.report import Report
from megatron_rl.training.run_folder import RunFolder
from megatron_rl.training.sampling import rollout_source
from megatron_rl.training.supply import Supply
from megatron_rl.training.terminal import say


@dataclass(frozen=True)
class Trainer:
    """What a step works with."""

    job: Job
    engine: Engine
    replica: ranks.Replica
    progress: Progress
    supply: Supply | None  # of an online run
    clock: Clock

    def take_step(self, step: int) -> tuple[Update, dict[str, float]]:
        """The algorithm."""
        job, engine, progress = self.job, self.engine, self.progress
        if self.supply is None:
            with self.clock.phase("sampling"):
                progress.pending = [stages.read(job, progress, self.replica)]
        elif not progress.pending:
            self.supply.source.use_weights(engine, version=step - 1)
            with self.clock.phase("scoring"):  # The source takes out the time of sampling and of rewards.
                rollout = stages.draw(job, self.supply, step)
                rollout = stages.complete(job, engine, rollout, self.replica)
                progress.pending = stages.cut(job, rollout, self.replica)
        update = progress.pending.pop(0)
        with self.clock.phase("training"):
            metrics = engine.forward_backward(update.samples, job.rl.objective, on_policy=update.on_policy, local=True)
            metrics |= engine.optim_step()
        return update, metrics | update.metrics

    def save(self, folder: RunFolder, step: int, progress: Progress) -> None:
        with folder.writing(folder.checkpoint(step)):
            ranks.together(lambda: progress.write_share(folder.scratch, self.replica))
            extra = partial(progress.write, scratch=folder.scratch, replica=self.replica)
            self.engine.save_state(folder.checkpoint(step), extra=extra)
            ranks.on_first_rank(partial(folder.saved, step))


def train(job: Job) -> None:
    """Steps, with all that goes around them: resuming, reporting, evaluating, saving and stopping."""
    config = job.config
    stop = StopRequest()
    folder = RunFolder(job)
    engine = Engine(**config.engine_options)
    ranks.wait_on_cpu(job.rl.wait_timeout_minutes)
    replica = ranks.Replica.of(engine.data_parallel_rank)
    clock = Clock()
    source = rollout_source(job, replica, clock, folder.path / "sampler_weights")
    progress = Progress(job.rl.shuffles)
    start = ranks.on_first_rank(folder.claim)
    if start:
        engine.load_state(folder.checkpoint(start))
        progress.load(folder.checkpoint(start), replica, of_samples=job.rl.prompts is None)
        say(f"Resuming from step {start}.")
    ranks.on_first_rank(lambda: folder.begin(start))
    supply = Supply(job, source, progress) if source and job.rl.prompts is not None else None
    trainer = Trainer(job, engine, replica, progress, supply, clock)
    last = config.train_iters or 0
    evaluates = bool(job.data.keys() & {"eval_prompts", "eval_samples"})

    with Report(job, folder, start) as report, Profiler(config, folder.path) as profiler:
        if evaluates and not start:
            report.evaluation(0, evaluate(job, engine, source, replica, 0))
        unsaved: tuple[int, Progress] | None = None
        for step in range(start + 1, last + 1):
            try:
                profiler.before(step)
                clock.reset()
                update, metrics = trainer.take_step(step)
                unsaved = step, progress.copy()
                report.step(step, metrics | step_costs(job, update, metrics, clock, replica), update)
                stopping = stop.on_any_rank()
                if evaluates and not stopping and (step == last or _is_due(step, config.eval_interval)):
                    report.evaluation(step, evaluate(job, engine, source, replica, step))
            except ranks.SharedError as error:
                if unsaved is None:
                    raise
                _save_after(error, trainer, folder, *unsaved)
                raise InputError(
                    f"{error}\nStep {unsaved[0]} is saved, and the same command goes on from it."
                ) from None
            if stopping or step == last or _is_due(step, config.save_interval):
                trainer.save(folder, step, progress)
                unsaved = None
            if stopping:
                break
    say(f"Saved step {step} in {folder.path}." + (" Run the same command to go on." if step < last else ""))


def _save_after(cause: InputError, trainer: Trainer, folder: RunFolder, step: int, progress: Progress) -> None:
    """A failed reward or server leaves the weights as the last step did."""
    try:
        trainer.save(folder, step, progress)
    except InputError as error:
        raise InputError(f"{cause}\nSaving failed too: {error}") from None


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
