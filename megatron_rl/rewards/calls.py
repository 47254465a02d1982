"""What both a rank and its reward workers need: the registry, one call of a reward, and the meaning of its result.

Every worker imports this module, so it must not import torch.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import SupportsFloat

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.base.registry import Registry
from megatron_rl.rewards import builtin, services

REWARDS: Registry[Callable[..., object]] = Registry("reward")
register_reward = REWARDS.register
for _name, _function in (builtin.ALL | services.ALL).items():
    register_reward(_name)(_function)


@dataclass(frozen=True, kw_only=True)
class Call:
    """One call of a reward function, as it is sent to a worker."""

    reward: str | Callable[..., object]  # a registered name or an import path, or else a `Service`
    arguments: dict[str, object]
    batch_size: int | None  # None if the function takes a single completion
    keys: tuple[str, ...]  # where a returned dict holds the reward, in order of precedence
    logs_metrics: bool  # whether the function gets TRL's `log_metric`


@dataclass(frozen=True)
class Score:
    """What a reward says about one completion. With no value and no failure, the reward doesn't apply to it."""

    value: float | None = None
    feedback: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None


Reply = list[Score] | str  # a score for each completion, or why the whole call failed


def read_result(call: Call, result: object, logged: Mapping[str, object]) -> list[Score]:
    """Turn what the function returned, and the metrics that it logged, into a score for each completion."""
    if call.batch_size is None:
        return [_read_item(call, result, logged)]
    if not isinstance(result, Iterable) or isinstance(result, Mapping | Set | str | bytes):
        raise InputError(f"it returned {brief(result)}, not a list with a reward for each completion")
    items = list(result)
    require(len(items) == call.batch_size, f"it returned {len(items)} rewards for {call.batch_size} completions")
    return [_read_item(call, item, logged) for item in items]


def _read_item(call: Call, item: object, logged: Mapping[str, object]) -> Score:
    """Read one completion's result, which is a number, or a dict with the reward, feedback and other numbers."""
    value, feedback, others = item, "", dict(logged)
    if isinstance(item, Mapping):
        key = next((key for key in call.keys if key in item), None)
        if key is None:
            return Score(failure=f"it returned a dict with no '{call.keys[0]}' key, only {list(item)}")
        value, feedback = item[key], str(item.get("feedback") or "")
        others |= {str(name): other for name, other in item.items() if name != key}
    is_abstention = value is None and call.batch_size is not None  # TRL's way to say that the reward doesn't apply
    number = _as_number(value)
    if number is None and not is_abstention:
        return Score(failure=f"it returned {brief(value)}, not a finite number")
    scalars = {name: _as_number(other) for name, other in others.items() if getattr(other, "ndim", 0) == 0}
    return Score(number, feedback, {name: scalar for name, scalar in scalars.items() if scalar is not None})


def _as_number(value: object) -> float | None:
    """Convert a finite number of any type to a float, and anything else to None."""
    if isinstance(value, SupportsFloat) and not isinstance(value, str) and math.isfinite(float(value)):
        return float(value)
    return None


def timeout_message(seconds: float) -> str:
    """Describe the failure of a call that ran past the time limit."""
    return f"no result within rl.reward_timeout_seconds, {seconds:g}"


def ignore(*_: object, **__: object) -> None:
    """Do nothing, as a callback such as TRL's `log_extra`."""
