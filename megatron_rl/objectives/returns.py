"""Advantages that follow a reward back through a sample's loss tokens, and are whitened over the global batch.

Only loss tokens are steps, so the tokens of a tool's turn are neither discounted over nor valued.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_rl.base.options import at_least, fraction
from megatron_rl.distributed.data_parallel import DataParallelGroup
from megatron_rl.objectives.advantages import Centered, Estimate, LeanAdvantage, of_episodes, register_advantage
from megatron_rl.objectives.metrics import Metric, reduce_metrics
from megatron_rl.objectives.turn_rewards import EpisodeRewards, at_tokens, to_come
from megatron_rl.types.batch import TokenBatch
from megatron_rl.types.samples import Sample


@dataclass(frozen=True, kw_only=True)
class _Discounted(LeanAdvantage):
    gamma: float = 1.0
    kl_coef: float = 0.0

    def __post_init__(self) -> None:
        fraction(self, "gamma")
        at_least(self, 0, "kl_coef")

    @property
    def needs(self) -> tuple[str, ...]:
        return ("reward", "old_logprobs", "reference_logprobs") if self.kl_coef else ("reward",)

    def rewards_to_come(self, samples: Sequence[Sample], peers: DataParallelGroup) -> list[Tensor]:
        """Return, for each sample, what its episode earned from each turn on. All peers must call it."""
        return [to_come(EpisodeRewards.of(sample)) for sample in samples]

    def token_rewards(self, batch: TokenBatch) -> tuple[Tensor, dict[str, float]]:
        """Give each loss token its reward, less its log-ratio to the reference. All peers must call it.

        A token gets all that its episode earned before the sample's next loss token, in whichever sample.
        """
        parts = [torch.zeros(0, dtype=torch.float64)]
        for sample, turns_T in zip(batch.samples, self.rewards_to_come(batch.samples, batch.peers), strict=True):
            parts.append(at_tokens(turns_T, sample).expand(sample.length)[sample.live])
        to_come_N = torch.cat(parts)
        rewards_N = to_come_N - _next_in_sample(to_come_N, batch)
        if not self.kl_coef:
            return rewards_N, {}
        kl_N = batch.column("old_logprobs").double() - batch.column("reference_logprobs")
        return rewards_N - self.kl_coef * kl_N, reduce_metrics({"advantages/kl": Metric(kl_N)}, batch.peers)


@register_advantage("reinforce_plus_plus")
@dataclass(frozen=True, kw_only=True)
class ReinforcePlusPlus(_Discounted):
    """The discounted sum of the rewards still to come, whitened. It needs no groups."""

    def among_peers(self, samples: Sequence[Sample], peers: DataParallelGroup) -> Estimate:
        batch = TokenBatch(samples, peers)
        rewards_N, metrics = self.token_rewards(batch)
        returns_N = _discounted(rewards_N, batch.counts, self.gamma)
        return Estimate({"advantages": batch.spread(_whitened(returns_N, peers))}, metrics)


@register_advantage("reinforce_plus_plus_baseline")
@dataclass(frozen=True, kw_only=True)
class ReinforcePlusPlusBaseline(ReinforcePlusPlus):
    """REINFORCE++ on rewards from which their group's mean has been subtracted."""

    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, "group")

    def rewards_to_come(self, samples: Sequence[Sample], peers: DataParallelGroup) -> list[Tensor]:
        return of_episodes(Centered(), samples, peers)


@register_advantage("gae")
@dataclass(frozen=True, kw_only=True)
class GAE(_Discounted):
    """Generalised advantage estimation from a critic's values. It also gives the `returns` that the critic learns."""

    lam: float = 1.0
    whiten: bool = True
    gives = ("advantages", "returns")

    def __post_init__(self) -> None:
        super().__post_init__()
        fraction(self, "lam")

    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, "old_values")

    def among_peers(self, samples: Sequence[Sample], peers: DataParallelGroup) -> Estimate:
        batch = TokenBatch(samples, peers)
        values_N = batch.column("old_values").double()
        rewards_N, metrics = self.token_rewards(batch)
        next_N = _next_in_sample(values_N, batch)
        advantages_N = _discounted(rewards_N + self.gamma * next_N - values_N, batch.counts, self.gamma * self.lam)
        returns_N = advantages_N + values_N

        mean, variance = _moments(returns_N, peers)
        unexplained = _moments(advantages_N, peers)[1]
        metrics["critic/return_mean"] = mean
        metrics["critic/explained_variance"] = 1 - unexplained / variance if variance > 1e-12 else 0.0
        if self.whiten:
            advantages_N = _whitened(advantages_N, peers)
        return Estimate({"advantages": batch.spread(advantages_N), "returns": batch.spread(returns_N)}, metrics)


def _next_in_sample(values_N: Tensor, batch: TokenBatch) -> Tensor:
    """Give each loss token the value of the next one, or 0 if it is its sample's last."""
    next_N = torch.zeros_like(values_N)
    next_N[:-1] = torch.where(batch.sequence_N[1:] == batch.sequence_N[:-1], values_N[1:], 0)
    return next_N


def _discounted(steps_N: Tensor, counts: Sequence[int], factor: float) -> Tensor:
    """Sum, for each token, the rest of its sample, with one more `factor` for each step ahead."""
    sums = [steps_N[:0]]
    for steps in steps_N.split(list(counts)):
        backwards = itertools.accumulate(steps.flip(0).tolist(), lambda later, step: step + factor * later)
        sums.append(steps.new_tensor(list(backwards)).flip(0))
    return torch.cat(sums)


def _moments(values_N: Tensor, peers: DataParallelGroup) -> tuple[float, float]:
    """Compute the mean and the sample variance over the global batch. All peers must call it."""
    counts, sums = zip(*peers.gather((len(values_N), float(values_N.sum()))), strict=True)
    mean = sum(sums) / max(1, sum(counts))
    return mean, sum(peers.gather(float((values_N - mean).square().sum()))) / max(1, sum(counts) - 1)


def _whitened(values_N: Tensor, peers: DataParallelGroup) -> Tensor:
    mean, variance = _moments(values_N, peers)
    return (values_N - mean) / (variance + 1e-8) ** 0.5
