"""Held-out evaluation. It uses the same random numbers every time, and leaves training's untouched."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_rl.data.readers import Row
from megatron_rl.distributed import ranks
from megatron_rl.engine import Engine
from megatron_rl.objectives.objective import Objective
from megatron_rl.rollout.episodes import EpisodeStats, episode_metrics
from megatron_rl.rollout.manager import RolloutManager
from megatron_rl.training.job import Job
from megatron_rl.training.rollout_queue import EVALUATION_SEEDS
from megatron_rl.training.stages import dp_shard_of, pooled, with_teacher


@dataclass(frozen=True)
class Evaluation:
    """Its metrics, and every completion that it drew."""

    metrics: dict[str, float]
    completions: list[Row]


def evaluate(job: Job, engine: Engine, source: RolloutManager | None, replica: ranks.Replica, step: int) -> Evaluation:
    """Of all sets together, and of each that has a name."""
    metrics: dict[str, float] = {}
    completions: list[Row] = []
    if job.rl.eval_prompts is not None:
        assert source is not None
        metrics, completions = _of_prompts(job, engine, source, step)
    if job.rl.eval_samples is not None:
        metrics |= _of_samples(job, engine, replica)
    if overlong := sum(job.dataset(key).skipped for key in job.rl.sources if key.startswith("eval_")):
        metrics["overlong_rows"] = overlong  # The other metrics leave them out, so they must not go unsaid.
    return Evaluation({f"eval/{name}": value for name, value in metrics.items()}, completions)


def pass_at_k(drawn: int, passed: int, k: int) -> float:
    """The chance that k of the samples, taken without replacement, hold one that passed. It is unbiased."""
    return 1 - math.comb(drawn - passed, k) / math.comb(drawn, k)


def _of_prompts(job: Job, engine: Engine, source: RolloutManager, step: int) -> tuple[dict[str, float], list[Row]]:
    dataset, options = job.dataset("eval_prompts"), job.rl.eval
    size = options.samples_per_prompt
    seed, distribution = (job.config.seed, EVALUATION_SEEDS), options.distribution(job.rl.temperature)
    source.use_weights(engine, version=step)
    with ranks.all_ranks_raise():
        started = source.start(dataset.take, range(len(dataset)), size, seed, distribution)
    drawn = source.finish(started, with_texts=len(dataset) * size)
    metrics = _scores(drawn.outcomes, options.pass_threshold)
    for name, rows in dataset.sets.items():
        if name is not None and rows:
            scores = _scores(drawn.outcomes[rows.start : rows.stop], options.pass_threshold)
            metrics |= {f"{name}/{key}": value for key, value in scores.items() if "/source/" not in key}
    if job.teacher_architectures:
        episodes = [episode for group in drawn.episodes.values() for episode in group]
        own = [with_teacher(job, one, episode) for episode in episodes for one in (*episode.earlier, episode.sample)]
        own = [one for one in own if not job.rl.teachers or one["teacher"] in job.rl.teachers]
        samples = pooled(own, source.replica)
        exact = Objective({"distill": {"support": "full", "alpha": 1}})
        metrics["kl_to_teacher"] = engine.evaluate(samples, exact, local=True)["loss"]
    return metrics, [outcome.as_row(number) for number, group in enumerate(drawn.outcomes) for outcome in group]


def _scores(groups: Sequence[Sequence[EpisodeStats]], threshold: float) -> dict[str, float]:
    """A standard error is over prompts, since the samples of one prompt are not independent."""
    size = len(groups[0])
    metrics = episode_metrics([outcome for group in groups for outcome in group])
    scored = [own for group in groups if (own := [one for one in group if not one.unscored])]
    if not scored:
        return metrics
    passed = [sum(one.failure is None and one.task_reward >= threshold for one in group) for group in scored]
    by_prompt = {f"mean@{size}": [statistics.fmean(one.reward for one in group) for group in scored]}
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        by_prompt[f"pass@{k}"] = [pass_at_k(size, count, k) for count in passed]
    for name, values in by_prompt.items():
        metrics[name] = statistics.fmean(values)
        if len(values) > 1:
            metrics[f"{name}/stderr"] = statistics.stdev(values) / math.sqrt(len(values))
    return metrics


def _of_samples(job: Job, engine: Engine, replica: ranks.Replica) -> dict[str, float]:
    dataset = job.dataset("eval_samples")

    def of_rows(rows: range) -> dict[str, float]:
        with ranks.all_ranks_raise():
            samples = dataset.take(dp_shard_of(job, "eval_samples", rows, replica))
        return engine.evaluate(samples, job.rl.objective, local=True)

    whole = of_rows(range(len(dataset)))
    metrics = dict(whole)
    for name, rows in dataset.sets.items():
        if name is not None and rows:
            found = whole if len(rows) == len(dataset) else of_rows(rows)
            metrics |= {f"{name}/{key}": value for key, value in found.items()}
    return metrics
