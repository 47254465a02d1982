"""Held-out evaluation. It uses the same random numbers every time, and leaves training's untouched."""

from megatron_rl.engine import Engine
from megatron_rl.objectives.objective import Objective
from megatron_rl.rollout.episodes import Episode, RolloutSource, episode_metrics
from megatron_rl.training.job import Job
from megatron_rl.training.stages import EVALUATION_SEEDS


def evaluate(
    job: Job, engine: Engine, source: RolloutSource | None, step: int
) -> tuple[dict[str, float], list[Episode]]:
    metrics: dict[str, float] = {}
    episodes: list[Episode] = []
    if "eval_prompts" in job.data:
        assert source is not None
        source.use_weights(engine, version=step)
        prompts = job.data["eval_prompts"].take(range(len(job.data["eval_prompts"])))
        groups = source.finish(
            source.start(prompts, 1, (job.config.seed, EVALUATION_SEEDS), job.rl.eval.distribution(job.rl.temperature))
        )
        episodes = [group[0] for group in groups]
        metrics |= episode_metrics(episodes)
        if job.teacher_architecture is not None:
            exact = Objective({"distill": {"support": "full", "alpha": 1}})
            metrics["kl_to_teacher"] = engine.evaluate([episode.sample for episode in episodes], exact)["loss"]
    if "eval_samples" in job.data:
        samples = job.data["eval_samples"].take(range(len(job.data["eval_samples"])))
        metrics |= engine.evaluate(samples, job.rl.objective)
    return {f"eval/{name}": value for name, value in metrics.items()}, episodes
