"""The stages that turn prompts into updates: draw, complete, cut. A rank holds only its replica's samples."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from megatron_rl.base.errors import require
from megatron_rl.data.index import NO_GROUP
from megatron_rl.data.readers import Row
from megatron_rl.distributed import ranks
from megatron_rl.engine import Engine
from megatron_rl.objectives.advantages import Advantage, compute_advantages, is_by_group
from megatron_rl.rollout.episodes import Episode, EpisodeStats, episode_metrics, reward_by_source
from megatron_rl.training.data_state import DataState, Update
from megatron_rl.training.job import Job
from megatron_rl.training.rollout_queue import RolloutQueue
from megatron_rl.types.batch import TokenBatch
from megatron_rl.types.samples import FIELDS, ROUTES, Sample

Group = Sequence[EpisodeStats]


@dataclass(frozen=True)
class Rollout:
    """All that was drawn for some updates. A sample's `group` and `episode` count among those that are trained."""

    groups: list[list[EpisodeStats]]  # as they were drawn
    trained: list[int]  # which of them, in order
    samples: list[Sample]
    metrics: dict[str, float]


def read(job: Job, progress: DataState, replica: ranks.Replica) -> Update:
    """An offline run's next samples."""
    dataset, size = job.data["samples"], job.config.global_batch_size
    indices = dp_shard_of(
        job, "samples", progress.rows(dataset, progress.advance(size), size, job.config.seed), replica
    )
    with ranks.all_ranks_raise():
        samples = dataset.take(indices)
    own = [(dataset.source(i), float(s["reward"])) for i, s in zip(indices, samples, strict=True) if "reward" in s]
    rewarded = [pair for pairs in replica.all_gather_across_dp(own) for pair in pairs]
    if not rewarded:
        return Update(samples, {})
    sources, rewards = zip(*rewarded, strict=True)
    return Update(samples, {"reward/mean": statistics.fmean(rewards)} | reward_by_source(sources, rewards))


def dp_shard_of(job: Job, key: str, indices: Sequence[int], replica: ranks.Replica) -> list[int]:
    """This replica's stretch of ready samples. Neighbours of one group stay together, since they share a prompt."""
    groups = job.dataset(key).index.findings.groups

    def unit_of(place: int) -> int:
        group = groups[indices[place]] if len(groups) else NO_GROUP
        return -1 - place if group == NO_GROUP else group

    ours = []
    for _, unit in itertools.groupby(range(len(indices)), unit_of):
        places = list(unit)
        if places[0] * replica.count // len(indices) == replica.number:
            ours += [indices[place] for place in places]
    return ours


def pooled(samples: list[Sample], replica: ranks.Replica) -> list[Sample]:
    """Those of all of a replica's ranks. They travel as arrays, which pickle many times as fast as tensors."""
    if replica.members == 1:
        return samples
    packed = []
    for sample in samples:
        arrays = {name: sample[name].numpy() for name in (*FIELDS, ROUTES) if torch.is_tensor(sample.get(name))}
        packed.append(({name: value for name, value in sample.items() if name not in arrays}, arrays, sample.where))
    return [
        Sample(others | {name: torch.from_numpy(array) for name, array in arrays.items()}, where)
        for own in replica.gather(packed)
        for others, arrays, where in own
    ]


def draw(job: Job, supply: RolloutQueue, step: int) -> Rollout:
    """Sample and reward a group for each prompt, and draw again for the groups that teach nothing."""
    rl, wanted = job.rl, job.config.prompts_per_rollout
    drawn = supply.oldest(step)
    groups, episodes = list(drawn.outcomes), dict(drawn.episodes)
    for _ in range(rl.refill_tries):
        missing = wanted - sum(map(_is_informative, groups))
        if missing > 0:
            more = supply.more(missing, after=len(groups))
            episodes |= {len(groups) + number: group for number, group in more.episodes.items()}
            groups += more.outcomes
    trained = list(range(len(groups)))
    if rl.refill_tries:
        trained = sorted(trained, key=lambda number: not _is_informative(groups[number]))[:wanted]

    def own_samples() -> list[Sample]:
        places = [(place, number) for place, number in enumerate(trained) if number in episodes]
        return [one for place, number in places for one in _samples_of(job, episodes[number], groups[number], place)]

    replica = supply.source.replica
    with ranks.all_ranks_raise():
        own = own_samples()
    samples = pooled(own, replica)
    samples.sort(key=lambda sample: sample["episode"])

    # Over all that was drawn: refilling would otherwise hide the groups that are all right or all wrong.
    outcomes = [outcome for group in groups for outcome in group]
    metrics = episode_metrics(outcomes)
    metrics["rollout/groups_drawn"] = len(groups)
    metrics["rollout/informative_fraction"] = statistics.fmean(map(_is_informative, groups))
    oldest = min(outcome.version for number in trained for outcome in groups[number])
    metrics["rollout/staleness_max"] = math.ceil((step - 1 - oldest) / job.config.updates_per_rollout)
    assert metrics["rollout/staleness_max"] <= rl.max_staleness
    if rl.self_distillation:
        counts = (sum(float(s["distill_mask"]) for s in samples), sum(s.get("teacher_overlong", 0) for s in samples))
        taught, overlong = map(sum, zip(*replica.all_gather_across_dp(counts), strict=True))
        metrics["distill/taught_fraction"] = taught / (wanted * rl.group_size)
        metrics["distill/overlong_teacher_prompts"] = overlong
    return Rollout(groups, trained, samples, metrics)


def complete(job: Job, engine: Engine, rollout: Rollout, replica: ranks.Replica) -> Rollout:
    """Add what must be known before the weights move: other models' log-probs, advantages and the old log-probs."""
    rl, config = job.rl, job.config
    given = set().union(
        *replica.all_gather_across_dp({"advantages" in sample for sample in rollout.samples if sample.live.any()})
    )
    require(len(given) < 2, "rl.rollout: it gives only some samples `advantages`. Give them to all.")
    samples = engine.complete(rollout.samples, rl.objective, on_policy=True, local=True)
    metrics = rollout.metrics
    if "advantages" in rl.inputs.needs and True not in given:
        samples, estimated = _with_advantages(samples, rl.objective.advantage, has_loss=bool(given))
        metrics = metrics | estimated
    # Until the first update the weights are the old ones, so that update needs no pass for old log-probs.
    fresh = config.global_batch_size if rl.epochs_per_rollout == 1 else 0
    if "old_logprobs" in rl.inputs.needs and rl.objective.correction is None and config.updates_per_rollout > 1:
        start = sum(sample["episode"] < fresh for sample in samples)
        later = TokenBatch(samples[start:])
        later.fill("old_logprobs", engine.forward(later.samples, local=True))
        samples[start:] = later.samples
    return replace(rollout, samples=samples, metrics=metrics)


def cut(job: Job, rollout: Rollout, replica: ranks.Replica) -> list[Update]:
    """One update for each global batch of each epoch."""
    size = job.config.global_batch_size
    batches: list[list[Sample]] = [[] for _ in range(len(rollout.trained) * job.rl.group_size // size)]
    for sample in rollout.samples:
        batches[sample["episode"] // size].append(sample)
    first, *later = batches * job.rl.epochs_per_rollout
    failures = [outcome.failure for group in rollout.groups for outcome in group if outcome.failure]
    return [
        Update(first, rollout.metrics, True, _completions(job, rollout, replica), failures),
        *(Update(samples, rollout.metrics) for samples in later),
    ]


def _samples_of(job: Job, episodes: Sequence[Episode], group: Group, place: int) -> list[Sample]:
    judged = [episode.sample for episode in episodes]
    if job.rl.self_distillation:
        require(
            not any(episode.earlier for episode in episodes),
            "rl.self_distillation: an episode gave several samples, but the teacher's prompt can stand only for the "
            "row's own. Return one sample, or remove rl.self_distillation.",
        )
        judged = job.rl.self_distillation.teach(episodes, job.encoder, job.seq_length)
    require(
        not (job.rl.objective.total().couples and any(episode.earlier for episode in episodes)),
        "rl.losses: dpo compares one sample of each episode, but an episode gave several. Return one.",
    )
    samples = []
    failed = _without_lone_survivor([outcome.skipped for outcome in group])
    for member, skipped in enumerate(_outside_baseline(group)):
        # As in TRL, an unscored sample stays in the loss with no advantage, unless its reward would be read as 0.
        is_trained = not failed[member] and not (skipped and _reads_raw_rewards(job))
        for sample in (*episodes[member].earlier, judged[member]):
            mask = sample["loss_mask"] * is_trained
            sample = with_teacher(job, sample, episodes[member])
            samples.append(
                sample.updated(group=place, episode=place * len(group) + member, skipped=skipped, loss_mask=mask)
            )
    return samples


def _reads_raw_rewards(job: Job) -> bool:
    """Say whether anything but a group's baseline reads a sample's reward, as DPO and a critic do."""
    inputs = job.rl.inputs
    is_through_time = inputs.estimator is not None and not is_by_group(inputs.estimator)
    is_estimated = is_through_time and "reward" in inputs.estimator_needs
    return is_estimated or "reward" in inputs.needs or bool(job.rl.objective.total().couples)


def with_teacher(job: Job, sample: Sample, episode: Episode) -> Sample:
    """Of several teachers its row's, unless the user's function named another."""
    return (
        sample.updated(teacher=sample.get("teacher") or episode.response.prompt.teacher) if job.rl.teachers else sample
    )


def _outside_baseline(group: Group) -> list[bool]:
    """Mark the episodes of a group that failed and are skipped, or that no reward scored."""
    return _without_lone_survivor([outcome.skipped or outcome.unscored for outcome in group])


def _without_lone_survivor(left_out: list[bool]) -> list[bool]:
    """Leave out the whole group if only one episode would remain, since that has no baseline."""
    return [True] * len(left_out) if any(left_out) and left_out.count(False) < 2 else left_out


def _is_informative(group: Group) -> bool:
    counted = [outcome for outcome, is_out in zip(group, _outside_baseline(group), strict=True) if not is_out]
    return len({outcome.task_reward for outcome in counted}) > 1


def _with_advantages(
    samples: list[Sample], advantage: Advantage, *, has_loss: bool
) -> tuple[list[Sample], dict[str, float]]:
    """Skipped samples stay out of their group's baseline, and an episode counts once, however many samples it has."""
    keys = [sample["episode"] for sample in samples] if is_by_group(advantage) else range(len(samples))
    counted = {key: sample for key, sample in zip(keys, samples, strict=True) if has_loss and not sample["skipped"]}
    estimated, metrics = compute_advantages(counted.values(), advantage, local=True)
    found = {key: {name: one[name] for name in advantage.gives} for key, one in zip(counted, estimated, strict=True)}
    zeros = dict.fromkeys(advantage.gives, torch.tensor(0.0))
    return [sample.updated(**found.get(key, zeros)) for key, sample in zip(keys, samples, strict=True)], metrics


def _completions(job: Job, rollout: Rollout, replica: ranks.Replica) -> list[Row]:
    """The outcomes that brought their texts. One that is not trained has no advantage."""
    size = job.rl.group_size
    shown = {place for place, number in enumerate(rollout.trained) if rollout.groups[number][0].texts}
    own = {}
    for sample in rollout.samples:
        if sample["group"] in shown and "advantages" in sample and sample.live.any():
            place = rollout.trained[sample["group"]] * size + sample["episode"] % size
            own[place] = float(sample.per_token("advantages")[sample.live].mean())
    advantages = {place: value for found in replica.all_gather_across_dp(own) for place, value in found.items()}
    outcomes = enumerate(outcome for group in rollout.groups for outcome in group)
    return [one.as_row(place // size) | {"advantage": advantages.get(place)} for place, one in outcomes if one.texts]
