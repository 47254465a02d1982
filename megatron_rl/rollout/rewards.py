"""Calling reward functions, ours or TRL's kind, under a time limit and a policy for failures."""

import asyncio
import inspect
import math
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from megatron_rl.data.datasets import Prompt
from megatron_rl.data.tables import key
from megatron_rl.errors import InputError, brief, require, suggest
from megatron_rl.options import convert
from megatron_rl.registry import Registry, named, short_name
from megatron_rl.rollout import builtin_rewards

REWARDS: Registry[Callable[..., Any]] = Registry("reward")
register_reward = REWARDS.register
for _name, _function in builtin_rewards.ALL.items():
    register_reward(_name)(_function)

_TRL_NAMES = {"prompt": "prompts", "completion": "completions"}


@dataclass
class Response:
    """A completion on its way through the rewards."""

    prompt: Prompt
    text: str
    ids: list[int]
    rewards: dict[str, float] = field(default_factory=dict)
    feedback: list[str] = field(default_factory=list)
    failure: str | None = None


class _Timeout(BaseException):
    """Not an `Exception`, so that a reward's own `except Exception` can't swallow it."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def expire(*_: Any) -> None:
        raise _Timeout(f"no result within rl.reward_timeout_seconds, {seconds:g}")

    handler = signal.signal(signal.SIGALRM, expire)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


class Reward:
    """A function of one `completion`; or, as in TRL, of a list of `completions`. It gets the arguments it names."""

    def __init__(self, name: str, options: Any, where: str) -> None:
        self.name, self._function = short_name(name), REWARDS.find(name, where)
        self._where = f"{where}.{self.name}"
        self.options = dict(convert(dict[str, Any] | None, options, self._where) or {})
        self.weight = convert(float, self.options.pop("weight", 1.0), f"{self._where}.weight")
        require(callable(self._function), f"{self._where}: {name} is not a function. Name one.")
        parameters = inspect.signature(self._function).parameters.values()
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._batched = "completion" not in self._named and bool({"completions", "prompts"} & self._named.keys())
        self._batched |= self._takes_all and "completion" not in self._named
        for option in self.options if not self._takes_all else []:
            require(
                option in self._named,
                f"{self._where}.{option}: unknown option. {suggest(option, [*self._named, 'weight'])}",
            )

    def check(self, prompt: Prompt) -> None:
        """Find a missing column or an unusable answer before training starts."""
        arguments = self._arguments([Response(prompt, "", [])], 0)
        for name, parameter in self._named.items():
            remedy = (
                "Name its column with rl.answer_column" if name == "answer" else "Add that column, or set that option"
            )
            require(
                name in arguments or parameter.default is not parameter.empty,
                f"the reward '{self.name}' takes '{name}', which this row lacks; "
                f"it has {list(prompt.columns)[:20]}. {remedy}.",
            )
        if self._function in builtin_rewards.ALL.values():
            self._function(**arguments)

    def _arguments(self, responses: Sequence[Response], step: int) -> dict[str, Any]:
        rows = []
        for response in responses:
            prompt, row = response.prompt, dict(response.prompt.columns)
            row |= {
                name: value
                for found, value in prompt.columns.items()
                for name in self._named
                if key(name) == key(found)
            }
            row |= {} if prompt.answer is None else {"answer": prompt.answer}
            as_chat = self._batched and not isinstance(prompt.content, str)
            completion = [{"role": "assistant", "content": response.text}] if as_chat else response.text
            rows.append(row | {"prompt": prompt.content, "completion": completion, "completion_ids": response.ids})
        arguments = rows[0]
        if self._batched:
            arguments = {_TRL_NAMES.get(name, name): [row.get(name) for row in rows] for row in rows for name in row}
            arguments |= {
                "trainer_state": SimpleNamespace(global_step=step),
                "log_extra": _ignore,
                "log_metric": _ignore,
            }
        return {
            name: value for name, value in (arguments | self.options).items() if self._takes_all or name in self._named
        }

    def score(self, responses: Sequence[Response], step: int, seconds: float) -> None:
        """Fill in each response's reward, or its failure."""
        if self._batched and len(responses) > 1 and self._try(responses, step, seconds) is None:
            return
        for response in responses:  # One by one, a failure is known by its sample.
            if failure := self._try([response], step, seconds):
                response.failure = (
                    f"{response.prompt.where}: the reward '{self.name}' failed on the completion "
                    f"{brief(response.text, 200)}: {failure}"
                )

    def _try(self, responses: Sequence[Response], step: int, seconds: float) -> str | None:
        try:
            with _time_limit(seconds):
                result = self._function(**self._arguments(responses, step))
                result = asyncio.run(result) if inspect.iscoroutine(result) else result
            results = [_parse(item, self._batched) for item in (result if self._batched else [result])]
            require(
                len(results) == len(responses), f"it returned {len(results)} rewards for {len(responses)} completions"
            )
        except (Exception, SystemExit, _Timeout) as error:
            return str(error) if isinstance(error, InputError | _Timeout) else f"{type(error).__name__}: {error}"
        for response, (value, feedback) in zip(responses, results, strict=True):
            response.rewards |= {} if value is None else {self.name: value}
            response.feedback += [feedback] if feedback else []
        return None


def _ignore(*_: Any, **__: Any) -> None:
    """TRL's logging callbacks."""


def _parse(result: Any, may_abstain: bool) -> tuple[float | None, str]:
    feedback = ""
    if isinstance(result, Mapping):
        require(result.keys() & {"reward", "score"}, f"it returned a dict with no 'reward' key, only {list(result)}")
        result, feedback = result.get("reward", result.get("score")), str(result.get("feedback") or "")
    if result is None and may_abstain:  # In TRL, None says that this reward doesn't apply to the sample.
        return None, feedback
    is_number = hasattr(result, "__float__") and math.isfinite(float(result))
    require(is_number, f"it returned {brief(result)}, not a finite number")
    return float(result), feedback


def as_rewards(spec: Any, where: str = "rewards") -> list[Reward]:
    rewards = [Reward(convert(str, name, where), options, where) for name, options in named(spec or [])]
    require(
        len({reward.name for reward in rewards}) == len(rewards), f"{where}: two rewards have one name. Rename one."
    )
    return rewards
