"""Finds the rewards that a config names."""

from collections.abc import Sequence

from megatron_rl.base.errors import require
from megatron_rl.base.options import convert
from megatron_rl.base.registry import named
from megatron_rl.rewards import services
from megatron_rl.rewards.function import Reward
from megatron_rl.rewards.service_reward import ServiceReward


def as_rewards(
    spec: object, where: str = "rewards", max_new_tokens: int | None = None, imports: Sequence[str] = ()
) -> list[Reward]:
    """Find the rewards that a config names. `imports` are the files that it imported first."""
    rewards: list[Reward] = []
    for given, options in named(spec or []):
        name = convert(str, given, where)
        if name in services.ALL:
            rewards.append(ServiceReward(name, options, where))
        else:
            rewards.append(Reward(name, options, where, max_new_tokens, imports))
    require(
        len({reward.name for reward in rewards}) == len(rewards), f"{where}: two rewards have one name. Rename one."
    )
    return rewards
