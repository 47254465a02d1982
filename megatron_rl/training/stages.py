"""The stages that turn prompts into updates: draw, complete, cut."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from megatron_rl.batch import TokenBatch
from megatron_rl.engine import Engine
from megatron_rl.errors import require
from megatron_rl.objectives.advantages import Advantage, compute_advantages
from megatron_rl.rollout.episodes import Episode, RolloutSource, episode_metrics, reward_by_source
from megatron_rl.samples import Sample
from megatron_rl.sampling import Distribution
from megatron_rl.training.job import Job
from megatron_rl.training.progress import Progress, Update

TRAINING_SEEDS, EVALUATION_SEEDS = 0, 1

Group = Sequence[Episode]


@dataclass(frozen=True)
class Rollout:
    """What one version of the weights drew, and the samples of it that are trained."""

    episodes: list[Episode]
    samples: list[Sample]
    metrics: dict[str, float]


def read(job: Job, progress: Progress) -> Update:
    """An offline run's next samples."""
    dataset = job.data["samples"]
    indices = progress.advance(dataset, job.config.global_batch_size, job.config.seed)
    samples = dataset.take(indices)
    rewarded = [(index, sample) for index, sample in zip(indices, samples, strict=True) if "reward" in sample]
    if not rewarded:
        return Update(samples, {})
    rewards = [float(sample["reward"]) for _, sample in rewarded]
    by_source = reward_by_source([dataset.source(index) for index, _ in rewarded], rewards)
    return Update(samples, {"reward/mean": statistics.fmean(rewards)} | by_source)


def draw(job: Job, source: RolloutSource, progress: Progress) -> Rollout:
    """Sample and reward a group for each prompt, and draw again for the groups that teach nothing."""
    config, rl = job.config, job.rl

    def groups_of(count: int) -> list[list[Episode]]:
        seed = (config.seed, TRAINING_SEEDS, progress.position)
        prompts = job.data["prompts"].take(progress.advance(job.data["prompts"], count, config.seed))
        return source.finish(source.start(prompts, rl.group_size, seed, Distribution(temperature=rl.temperature)))

    def is_informative(group: Group) -> bool:
        kept = [episode for episode, skipped in zip(group, _skipped(job, group), strict=True) if not skipped]
        return len({_task_reward(job, episode) for episode in kept}) > 1

    drawn = groups_of(config.prompts_per_rollout)
    for _ in range(rl.refill_tries):
        missing = config.prompts_per_rollout - sum(map(is_informative, drawn))
        if missing > 0:
            drawn += groups_of(missing)
    ranked = sorted(drawn, key=lambda group: not is_informative(group)) if rl.refill_tries else drawn
    samples = []
    for number, group in enumerate(ranked[: config.prompts_per_rollout]):
        samples += _samples_of(job, group, number)

    # Over all that was drawn: refilling would otherwise hide the groups that are all right or all wrong.
    episodes = [episode for group in drawn for episode in group]
    metrics = episode_metrics(episodes)
    metrics["rollout/groups_drawn"] = len(drawn)
    metrics["rollout/informative_fraction"] = statistics.fmean(map(is_informative, drawn))
    if rl.self_distillation:
        metrics["distill/taught_fraction"] = statistics.fmean(float(s["distill_mask"]) for s in samples)
        metrics["distill/overlong_teacher_prompts"] = sum(s.get("teacher_overlong", False) for s in samples)
    return Rollout(episodes, samples, metrics)


def complete(job: Job, engine: Engine, rollout: Rollout) -> Rollout:
    """Add what must be known before the weights move: other models' log-probs, advantages and the old log-probs."""
    rl = job.rl
    given = ["advantages" in sample for sample in rollout.samples if sample.live.any()]
    require(all(given) or not any(given), "rl.rollout: it gives only some samples `advantages`. Give them to all.")
    samples = engine.complete(rollout.samples, rl.objective, on_policy=True)
    metrics = rollout.metrics
    if "advantages" in rl.inputs.needs:
        samples, estimated = _with_advantages(samples, rl.objective.advantage)
        metrics = metrics | estimated
    # Until the first update the weights are the old ones, so that update needs no pass for old log-probs.
    fresh = job.config.global_batch_size if rl.epochs_per_rollout == 1 else 0
    if "old_logprobs" in rl.inputs.needs and rl.objective.correction is None and samples[fresh:]:
        later = TokenBatch(samples[fresh:])
        later.fill("old_logprobs", engine.forward(later.samples))
        samples[fresh:] = later.samples
    return replace(rollout, samples=samples, metrics=metrics)


def cut(job: Job, rollout: Rollout) -> list[Update]:
    """One update for each global batch of each epoch."""
    size = job.config.global_batch_size
    batches = [rollout.samples[start : start + size] for start in range(0, len(rollout.samples), size)]
    first, *later = batches * job.rl.epochs_per_rollout
    return [
        Update(first, rollout.metrics, on_policy=True, episodes=rollout.episodes),
        *(Update(samples, rollout.metrics) for samples in later),
    ]


def _samples_of(job: Job, group: Group, number: int) -> list[Sample]:
    samples = [episode.sample for episode in group]
    if job.rl.self_distillation:
        samples = job.rl.self_distillation.teach(group, job.encoder, job.seq_length)
    return [
        sample.updated(group=number, skipped=skipped, loss_mask=sample["loss_mask"] * (not skipped))
        for sample, skipped in zip(samples, _skipped(job, group), strict=True)
    ]


def _task_reward(job: Job, episode: Episode) -> float:
    """As in DAPO, a group that differs only in its lengths teaches nothing about the task."""
    total, rewards = float(episode.sample["reward"]), job.rl.reward_functions
    for reward in rewards:
        if reward.is_length_penalty and len(rewards) > 1 and not episode.response.failure:
            total = round(total - reward.weight * episode.response.rewards[reward.name], 12)
    return total


def _skipped(job: Job, group: Group) -> list[bool]:
    failed = [job.rl.on_reward_error == "skip" and episode.response.failure is not None for episode in group]
    if any(failed) and failed.count(False) < 2:  # One alone has no baseline.
        return [True] * len(group)
    return failed


def _with_advantages(samples: list[Sample], advantage: Advantage) -> tuple[list[Sample], dict[str, float]]:
    """Skipped samples stay out of their group's baseline. A rollout function may have set advantages itself."""
    if any("advantages" in sample for sample in samples):
        return samples, {}
    has_loss = any(sample.live.any() for sample in samples)
    counted = [index for index, sample in enumerate(samples) if has_loss and not sample["skipped"]]
    estimated, metrics = compute_advantages([samples[index] for index in counted], advantage)
    found = dict(zip(counted, estimated, strict=True))
    return [found.get(index) or s.updated(advantages=torch.tensor(0.0)) for index, s in enumerate(samples)], metrics
