"""What a rollout is made of: episodes, which stay where they were played, and outcomes, which every rank learns."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from megatron_rl.rewards.inputs import RewardInput
from megatron_rl.rollout.runner import single_turn as single_turn  # Users' rollout functions import it from here.
from megatron_rl.text.chat_template import Messages
from megatron_rl.types.samples import Sample


@dataclass
class Episode:
    """One sampled and rewarded answer to a prompt."""

    sample: Sample  # the one that the rewards read, with its `reward`
    response: RewardInput
    earlier: list[Sample] = field(default_factory=list)  # Its other samples share the reward and the advantage.


@dataclass(frozen=True, kw_only=True)
class EpisodeStats:
    """An episode in a few numbers."""

    reward: float
    task_reward: float  # without a length penalty
    parts: dict[str, float]  # each reward's value, and its other numbers
    tokens: int  # that the model drew
    truncated: bool
    source: str | None
    version: int  # of the oldest weights that drew it: the number of steps that they have behind them
    failure: str | None
    was_played: bool  # If so, a failure is a reward's.
    skipped: bool  # It is left out of its group, by the policy for failures.
    unscored: bool = False  # Every reward returned None. Its `reward` is 0, but counts in no baseline and no mean.
    texts: dict[str, str | Messages | None] | None  # the prompt, the completion and the answer, if they are to be saved

    def as_row(self, group: int) -> dict[str, object]:
        """As the run's folder keeps it."""
        reward = None if self.unscored else self.reward
        numbers = {"reward": reward, "rewards": self.parts, "length": self.tokens, "truncated": self.truncated}
        return {"source": self.source, "group": group, **(self.texts or {}), **numbers, "failure": self.failure}


def episode_metrics(outcomes: Sequence[EpisodeStats]) -> dict[str, float]:
    scored = [outcome for outcome in outcomes if not outcome.unscored]
    rewards = [outcome.reward for outcome in scored]
    metrics = {"reward/mean": statistics.fmean(rewards), "reward/std": statistics.pstdev(rewards)} if scored else {}
    if len(scored) < len(outcomes):
        metrics["reward/unscored"] = len(outcomes) - len(scored)
    metrics |= {
        "reward/failures": sum(one.failure is not None and one.was_played for one in outcomes),
        "rollout/failures": sum(not outcome.was_played for outcome in outcomes),
        "rollout/response_tokens": statistics.fmean(outcome.tokens for outcome in outcomes),
        "rollout/truncated_fraction": statistics.fmean(outcome.truncated for outcome in outcomes),
    }
    parts = [pair for outcome in outcomes for pair in outcome.parts.items()]
    return metrics | _means(parts) | reward_by_source([outcome.source for outcome in scored], rewards)


def reward_by_source(sources: Sequence[str | None], rewards: Sequence[float]) -> dict[str, float]:
    return _means((f"source/{name}", reward) for name, reward in zip(sources, rewards, strict=True) if name)


def _means(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for name, value in pairs:
        values.setdefault(name, []).append(value)
    return {f"reward/{name}/mean": statistics.fmean(values[name]) for name in sorted(values)}
