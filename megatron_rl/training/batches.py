"""Where each step's global batch comes from: a file, or rollouts."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_rl.engine import Engine, fill
from megatron_rl.errors import require
from megatron_rl.models.tokenizer import stop_ids
from megatron_rl.objectives.advantages import compute_advantages
from megatron_rl.rollout.episodes import Episode, Episodes
from megatron_rl.rollout.samplers.embedded import EmbeddedSampler
from megatron_rl.rollout.samplers.interface import Sampler
from megatron_rl.rollout.samplers.servers import SERVERS
from megatron_rl.samples import Sample, as_sample
from megatron_rl.schedule.prepare import lacks
from megatron_rl.training.job import Job

_STATE = "data.json"
_TRAINING_SEEDS, EVALUATION_SEEDS = 0, 1


@dataclass
class Batch:
    samples: list[Sample]
    metrics: dict[str, float]
    on_policy: bool = False
    episodes: Sequence[Episode] = ()  # of the rollout that was drawn for this step, if one was


class Batches:
    """Its whole state is a position in the data and the unused rest of a rollout. Randomness follows from these."""

    def __init__(self, job: Job, engine: Engine) -> None:
        self._job, self._engine = job, engine
        self._position = 0
        self._pending: list[Batch] = []
        self.episodes = _episodes(job) if job.data.keys() & {"prompts", "eval_prompts"} else None

    def next(self, step: int) -> Batch:
        if self._job.rl.samples is not None:
            samples = self._take("samples", self._job.config.global_batch_size, None)
            rewards = [float(sample["reward"]) for sample in samples if "reward" in sample]
            return Batch(samples, {"reward/mean": statistics.fmean(rewards)} if rewards else {})
        self._pending = self._pending or self._roll_out(step)
        return self._pending.pop(0)

    def _take(self, key: str, count: int, seed: int | None) -> list[Any]:
        dataset, first = self._job.data[key], self._position
        self._position += count
        return [dataset[dataset.place(position, seed)] for position in range(first, self._position)]

    def _draw(self, count: int, step: int) -> list[list[Episode]]:
        config, assigned = self._job.config, self._position
        prompts = self._take("prompts", count, config.seed if config.rl.shuffle else None)
        assert self.episodes is not None
        return self.episodes.draw(prompts, config.rl.group_size, (config.seed, _TRAINING_SEEDS, assigned), step - 1)

    def _roll_out(self, step: int) -> list[Batch]:
        """Sample, reward, refill and estimate advantages; then cut the rollout into its updates."""
        config, rl, engine, objective = self._job.config, self._job.rl, self._engine, self._job.rl.objective
        assert self.episodes is not None
        self.episodes.sampler.update_weights(engine)
        drawn = self._draw(config.prompts_per_rollout, step)
        for _ in range(rl.refill_tries):
            if missing := max(0, config.prompts_per_rollout - sum(map(self._is_informative, drawn))):
                drawn += self._draw(missing, step)
        groups = sorted(drawn, key=lambda group: not self._is_informative(group)) if rl.refill_tries else drawn
        samples = [
            s
            for number, group in enumerate(groups[: config.prompts_per_rollout])
            for s in self._samples_of(group, number)
        ]
        # Over all that was drawn: refilling would otherwise hide the groups that are all right or all wrong.
        episodes = [episode for group in drawn for episode in group]
        metrics = episode_metrics(episodes) | {"rollout/groups_drawn": len(drawn)}
        metrics["rollout/informative_fraction"] = statistics.fmean(map(self._is_informative, drawn))
        if rl.self_distillation:
            metrics["distill/taught_fraction"] = statistics.fmean(float(s["distill_mask"]) for s in samples)
            metrics["distill/overlong_teacher_prompts"] = sum(s.get("teacher_overlong", False) for s in samples)

        needs, size = objective._needs(live_teacher=rl.teacher is not None), config.global_batch_size
        samples = engine._complete(samples, objective, on_policy=True)
        if "advantages" in needs:
            samples, estimated = _with_advantages(samples, objective._advantage)
            metrics |= estimated
        # Until the first update the weights are the old ones, so that update needs no pass for old log-probs.
        fresh = size if rl.epochs_per_rollout == 1 else 0
        if "old_logprobs" in needs and not objective._correction and samples[fresh:]:
            samples[fresh:] = fill(samples[fresh:], "old_logprobs", engine.forward(samples[fresh:]))
        cuts = [samples[start : start + size] for start in range(0, len(samples), size)] * rl.epochs_per_rollout
        first = Batch(cuts[0], metrics, on_policy=True, episodes=episodes)
        return [first, *(Batch(cut, metrics) for cut in cuts[1:])]

    def _samples_of(self, group: Sequence[Episode], number: int) -> list[Sample]:
        rl = self._job.rl
        samples = [episode.sample for episode in group]
        if rl.self_distillation:
            samples = rl.self_distillation.teach(group, self._job.encoder, self._job.seq_length)
        return [
            sample.updated(group=number, skipped=skipped, loss_mask=sample["loss_mask"] * (not skipped))
            for sample, skipped in zip(samples, self._skipped(group), strict=True)
        ]

    def _skipped(self, group: Sequence[Episode]) -> list[bool]:
        failed = [self._job.rl.on_reward_error == "skip" and e.response.failure is not None for e in group]
        return [True] * len(group) if any(failed) and failed.count(False) < 2 else failed  # One has no baseline.

    def _is_informative(self, group: Sequence[Episode]) -> bool:
        kept = [episode for episode, skipped in zip(group, self._skipped(group), strict=True) if not skipped]
        return len({float(episode.sample["reward"]) for episode in kept}) > 1

    def save(self, directory: Path) -> None:
        pending = [
            {"samples": [s.to_json() for s in batch.samples], "metrics": batch.metrics} for batch in self._pending
        ]
        (directory / _STATE).write_text(json.dumps({"position": self._position, "pending": pending}, default=str))

    def load(self, directory: Path) -> None:
        state = json.loads((directory / _STATE).read_text())
        self._position = state["position"]
        self._pending = [
            Batch([as_sample(fields, str(directory / _STATE)) for fields in batch["samples"]], batch["metrics"])
            for batch in state["pending"]
        ]


def _with_advantages(samples: list[Sample], advantage: Any) -> tuple[list[Sample], dict[str, float]]:
    """Skipped samples stay out of their group's baseline. A rollout function may have set advantages itself."""
    if any("advantages" in sample for sample in samples):
        require(
            not lacks(samples, "advantages"), "rl.rollout: it gives only some samples `advantages`. Give them to all."
        )
        return samples, {}
    has_loss = any(sample.live.any() for sample in samples)
    counted = [index for index, sample in enumerate(samples) if has_loss and not sample["skipped"]]
    estimated, metrics = compute_advantages([samples[index] for index in counted], advantage)
    found = dict(zip(counted, estimated, strict=True))
    return [found.get(index) or s.updated(advantages=torch.tensor(0.0)) for index, s in enumerate(samples)], metrics


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    rewards = [float(episode.sample["reward"]) for episode in episodes]
    metrics = {
        "reward/mean": statistics.fmean(rewards),
        "reward/std": statistics.pstdev(rewards),
        "reward/failures": sum(episode.response.failure is not None for episode in episodes),
        "rollout/response_tokens": statistics.fmean(int(episode.sample.live.sum()) for episode in episodes),
        "rollout/truncated_fraction": statistics.fmean(bool(episode.sample.get("truncated")) for episode in episodes),
    }
    for name in sorted({name for episode in episodes for name in episode.response.rewards}):
        metrics[f"reward/{name}/mean"] = statistics.fmean(
            e.response.rewards[name] for e in episodes if name in e.response.rewards
        )
    return metrics


def _episodes(job: Job) -> Episodes:
    config, rl, (kind, options) = job.config, job.rl, job.rl.sampler_options
    sampler: Sampler
    if kind == "embedded":
        sampler = EmbeddedSampler(job.model, config.dtype, job.vocab_size, options.batch_size)
    else:
        sampler = SERVERS[kind](
            options, Path(options.weights_dir or Path(config.save) / "sampler_weights").expanduser()
        )
    return Episodes(
        sampler=sampler,
        rollout=rl.rollout_function,
        rewards=rl.reward_functions,
        tokenizer=job.encoder.tokenizer,
        stop_ids=stop_ids(config, job.model, job.encoder.tokenizer),
        temperature=rl.temperature,
        max_new_tokens=rl.max_new_tokens,
        seq_length=job.seq_length,
        reward_timeout_seconds=rl.reward_timeout_seconds,
        on_reward_error=rl.on_reward_error,
    )
