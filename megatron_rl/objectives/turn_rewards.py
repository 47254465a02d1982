"""Rewards for single turns, each of which credits its own turn and those before it.

A sample's `reward` is its episode's whole reward. `turn_rewards` says how much of that each of the episode's turns
earned, and `token_turns` says which turn drew each token. The rest of the reward comes after the last turn.

No baseline is taken among the turns of one number. Only the episodes that went on so long would share it, so it would
favour some lengths over others. The axis T counts an episode's turns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.types.samples import Sample


class EpisodeRewards(NamedTuple):
    """The few numbers that an advantage needs of an episode. They travel between ranks."""

    total: float
    early: tuple[float, ...] = ()  # of each turn but the last, whose reward credits every turn as the rest does

    @classmethod
    def of(cls, sample: Sample) -> "EpisodeRewards":
        if "turn_rewards" not in sample:
            return cls(float(sample["reward"]))
        return cls(float(sample["reward"]), tuple(sample["turn_rewards"][:-1].tolist()))


def to_come(rewards: EpisodeRewards) -> Tensor:
    """Return what each turn and those after it earned. Without early rewards, that is one number for all."""
    if not any(rewards.early):
        return torch.tensor(rewards.total, dtype=torch.float64)
    return rewards.total - _sums_before(torch.tensor(rewards.early, dtype=torch.float64))


def centered_by_turn(group: Sequence[EpisodeRewards]) -> list[Tensor]:
    """Return each turn's centered reward: its episode's, less what earlier turns earned above the average early turn.

    What is subtracted depends only on the past and on other episodes, so the expected gradient stays as it is.
    """
    totals_G = torch.tensor([one.total for one in group], dtype=torch.float64)
    own_part = 1 - 1 / len(group)  # of an episode's reward, that centering leaves in its own advantage
    origin = next((one.early[0] for one in group if one.early), 0.0)  # so that equal rewards give exact zeros
    shifted = [[reward - origin for reward in one.early] for one in group]
    sums = [sum(early) for early in shifted]
    turns = []
    for index, total in enumerate(centered(totals_G)):
        others = [i for i in range(len(group)) if i != index]
        count = sum(len(shifted[i]) for i in others)
        average = sum(sums[i] for i in others) / count if count else -origin
        excess = torch.tensor(shifted[index], dtype=torch.float64) - average
        turns.append(total - own_part * _sums_before(excess))
    return turns


def centered(rewards_G: Tensor) -> Tensor:
    """Subtract a group's mean from its rewards."""
    # Measured from the first, so that equal rewards give exact zeros however their mean rounds.
    shifted_G = rewards_G - rewards_G[0]
    return shifted_G - shifted_G.mean()


def at_tokens(values_T: Tensor, sample: Sample) -> Tensor:
    """Give each of a sample's loss tokens the value of its turn. A single value stays one number for the sample."""
    if values_T.numel() == 1:
        return values_T.reshape(())
    return sample.spread(values_T[sample["token_turns"][sample.live]])


def _sums_before(early: Tensor) -> Tensor:
    """Sum, for each turn, the values of the turns before it."""
    return torch.cat([early.new_zeros(1), early.cumsum(0)])
