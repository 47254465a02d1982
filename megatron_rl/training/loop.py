"""The training loop."""

from dataclasses import dataclass
from functools import partial

from megatron_rl.base.timer import PhaseTimer, naming_phase
from megatron_rl.distributed import ranks
from megatron_rl.distributed.launch import StopRequest
from megatron_rl.engine import Engine
from megatron_rl.training import stages
from megatron_rl.training.data_state import DataState, Update
from megatron_rl.training.evaluation import evaluate
from megatron_rl.training.job import Job
from megatron_rl.training.memory.out_of_memory import UPDATE, explaining_out_of_memory
from megatron_rl.training.reporting.costs import Profiler, step_costs
from megatron_rl.training.reporting.diagnosis import GAP, check_sampler_gap, sampler_gap
from megatron_rl.training.reporting.report import Report
from megatron_rl.training.reporting.terminal import say
from megatron_rl.training.rollout_queue import RolloutQueue
from megatron_rl.training.run_folder import RunFolder
from megatron_rl.training.saving import Saver, SaveTimer
from megatron_rl.training.setup import rollout_source


@dataclass(frozen=True)
class Trainer:
    """What a step works with."""

    job: Job
    engine: Engine
    replica: ranks.Replica
    progress: DataState
    supply: RolloutQueue | None  # of an online run
    clock: PhaseTimer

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
                progress.hold(stages.cut(job, rollout, self.replica))
        update = progress.pending.pop(0)
        with self.clock.phase("training"):
            metrics = self._forward_backward(update)
            if update.on_policy:
                ranks.on_first_rank(lambda: check_sampler_gap(metrics | update.metrics, job.rl))
            with naming_phase(UPDATE):
                metrics |= engine.optim_step()
        return update, metrics | update.metrics

    def _forward_backward(self, update: Update) -> dict[str, float]:
        """Compute the gradient. After a rollout, the metrics hold the sampler's gap under any loss."""
        rl = self.job.rl
        lacks_gap = update.on_policy and "advantages" not in rl.inputs.needs  # Policy gradients report it themselves.
        metrics = self.engine.forward_backward(
            update.samples, rl.objective, on_policy=update.on_policy, local=True, return_logprobs=lacks_gap
        )
        if lacks_gap:
            metrics[GAP] = sampler_gap(update.samples, metrics.pop("logprobs"), self.replica)
        return metrics


def train(job: Job) -> None:
    """Steps, with all that goes around them: resuming, reporting, evaluating, saving and stopping."""
    config = job.config
    stop = StopRequest()
    folder = RunFolder(job)
    clock = PhaseTimer()
    progress = DataState(job.rl.shuffles)
    ranks.set_host_timeout(job.rl.wait_timeout_minutes)
    with explaining_out_of_memory(job), naming_phase("loading"):
        engine = Engine(**config.engine_options)
        replica = ranks.Replica.of(engine.data_parallel_rank)
        source = rollout_source(job, replica, clock, folder.path / "sampler_weights")
        start = ranks.on_first_rank(folder.claim)
        if start:
            engine.load_state(folder.checkpoint(start))
            progress.load(folder.checkpoint(start), replica)
            say(f"Resuming from step {start}.")
    ranks.on_first_rank(lambda: folder.begin(start))
    supply = RolloutQueue(job, source, progress) if source and job.rl.prompts is not None else None
    trainer = Trainer(job, engine, replica, progress, supply, clock)
    last = config.train_iters or 0
    evaluates = bool(job.data.keys() & {"eval_prompts", "eval_samples"})

    def is_evaluated(step: int) -> bool:
        return evaluates and (step in (0, last) or _is_due(step, config.eval_interval))

    saver = Saver(engine, folder, replica)
    with (
        Report(job, folder, start) as report,
        Profiler(config, folder.path) as profiler,
        explaining_out_of_memory(job, saver),
    ):
        timer = SaveTimer(job.rl.autosave_minutes, config.exit_duration_in_mins, job.started)

        def run_evaluation(step: int) -> None:
            with saver.saving_on_failure(), timer.evaluating(), naming_phase("evaluation"):
                report.evaluation(step, evaluate(job, engine, source, replica, step))

        # A run that stopped at this step may not have evaluated it.
        if is_evaluated(start) and not report.has_evaluated(start):
            run_evaluation(start)
        for step in range(start + 1, last + 1):
            with saver.saving_on_failure():
                profiler.before(step)
                clock.reset()
                update, metrics = trainer.take_step(step)
                saver.note(step, progress)
                report.step(step, metrics | step_costs(job, update, metrics, clock, replica), update)
            stopping = stop.on_any_rank()
            # The first rank's clock decides for all.
            is_overdue, is_out_of_time = ranks.on_first_rank(partial(timer.after_step, is_evaluated(step)))
            stopping = stopping or is_out_of_time or (step < last and _is_due(step, config.exit_interval))
            is_kept = stopping or step == last or _is_due(step, config.save_interval)
            evaluating = is_evaluated(step) and not stopping
            if evaluating and not is_overdue:
                run_evaluation(step)
            if is_kept or is_overdue:
                saver.save(is_autosave=not is_kept and not _is_due(step, config.save_retain_interval))
                timer.saved()
            if evaluating and is_overdue:  # An evaluation may take long, and must not put a due checkpoint off.
                run_evaluation(step)
            if stopping:
                break
    say(f"Saved step {step} in {folder.path}." + (" Run the same command to go on." if step < last else ""))


def _is_due(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)
