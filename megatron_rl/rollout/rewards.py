"""A reward function, of our kind, TRL's or verl's: what it is given, and what its result means."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import SupportsFloat, cast

from megatron_rl.data.formats import Prompt
from megatron_rl.data.messages import from_json
from megatron_rl.data.tables import column, key
from megatron_rl.errors import InputError, brief, require, suggest
from megatron_rl.options import convert
from megatron_rl.registry import Registry, named, short_name
from megatron_rl.rollout import builtin_rewards
from megatron_rl.rollout.responses import Response

REWARDS: Registry[Callable[..., object]] = Registry("reward")
register_reward = REWARDS.register
for _name, _function in builtin_rewards.ALL.items():
    register_reward(_name)(_function)
REWARDS.replaceable.add("length_penalty")  # Users had functions of this name before it was built in.

_TRL_PLURALS = {"prompt": "prompts", "completion": "completions"}
_VERL_PLURALS = {name: f"{name}s" for name in ("data_source", "solution_str", "ground_truth", "extra_info")}


class Reward:
    """A function of one `completion`, or verl's `solution_str`; or of a list of them, as TRL's `completions`.

    It gets the arguments that it names.
    """

    def __init__(self, name: str, options: object, where: str, max_new_tokens: int | None = None) -> None:
        self.name, self._function = short_name(name), REWARDS.find(name, where)
        self._where = f"{where}.{self.name}"
        self.options = dict(convert(dict[str, object] | None, options, self._where) or {})
        self.weight = convert(float, self.options.pop("weight", 1.0), f"{self._where}.weight")
        require(callable(self._function), f"{self._where}: {name} is not a function. Name one.")
        parameters = inspect.signature(self._function).parameters.values()
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._is_verls = not self._named.keys().isdisjoint({"solution_str", "solution_strs"})
        self._is_builtin = self._function in builtin_rewards.ALL.values()
        takes_one = not self._named.keys().isdisjoint({"completion", "solution_str"})
        takes_many = not self._named.keys().isdisjoint({"completions", "prompts", "solution_strs"})
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        self.is_batched = not takes_one and (takes_many or self._takes_all)
        self.is_length_penalty = self._function is builtin_rewards.length_penalty
        self._max_new_tokens = max_new_tokens
        for option in self.options if not self._takes_all else []:
            require(
                option in self._named,
                f"{self._where}.{option}: unknown option. {suggest(option, [*self._named, 'weight'])}",
            )

    def check(self, prompt: Prompt) -> None:
        """Find a missing column or an unusable answer before training starts."""
        arguments = self._arguments([Response(prompt, "", [])], 0)
        for name, parameter in self._named.items():
            is_answer = name in ("answer", "ground_truth", "ground_truths")
            # Without its ground truth, a function with a default for it would score every completion 0.
            is_optional = parameter.default is not parameter.empty and not (is_answer and self._is_verls)
            if name not in arguments and not is_optional:
                remedy = "Name its column with rl.answer_column" if is_answer else "Add that column, or set that option"
                raise InputError(
                    f"the reward '{self.name}' takes '{name}', which this row lacks; it has "
                    f"{list(prompt.columns)[:20]}. {remedy}. The model's text is the argument 'completion'."
                )
        if self._is_builtin:
            self._function(**arguments)

    def _arguments(self, responses: Sequence[Response], step: int) -> dict[str, object]:
        def log_metric(name: str, value: float) -> None:
            for response in responses:
                response.metrics[f"{self.name}/{name}"] = float(value)

        rows = [self._row(response) for response in responses]
        arguments = rows[0]
        if self.is_batched:
            plurals = _TRL_PLURALS | (_VERL_PLURALS if self._is_verls else {})
            names = dict.fromkeys(name for row in rows for name in row)
            arguments = {plurals.get(name, name): [row.get(name) for row in rows] for name in names}
            arguments["trainer_state"] = SimpleNamespace(global_step=step)
            arguments |= {"log_extra": _ignore, "log_metric": log_metric}
        return {
            name: value for name, value in (arguments | self.options).items() if self._takes_all or name in self._named
        }

    def _row(self, response: Response) -> dict[str, object]:
        prompt = response.prompt
        if self._is_builtin:
            # A pattern about the reasoning's tags checks the format, so it must see them.
            reads_reasoning = "think" in str(self.options.get("pattern", "")).lower()
            given = {
                "completion": response.last_turn if reads_reasoning else response.final_answer,
                "answer": prompt.answer,
                "pattern": column(prompt.columns, "pattern") if "pattern" in self._named else None,
                "generated_tokens": response.generated,
                "max_tokens": self._max_new_tokens,
            }
            return {name: value for name, value in given.items() if value is not None}

        # A column keeps its name, but for the one that holds the prompt's messages.
        row: dict[str, object] = {"truncated": response.truncated, "messages": response.messages}
        columns = dict(prompt.columns)
        if prompt.conversation.column == "messages":
            columns.pop("messages", None)
        row |= columns
        spelt = {key(name): name for name in self._named}
        row |= {spelt[key(found)]: value for found, value in columns.items() if key(found) in spelt}
        if prompt.answer is not None:
            row["answer"] = prompt.answer
            if "ground_truth" in self._named:
                row.setdefault("ground_truth", prompt.answer)
        if self._is_verls:
            row |= _verls_arguments(response)
        as_chat = self.is_batched and not isinstance(prompt.content, str)
        completion = [{"role": "assistant", "content": response.text}] if as_chat else response.text
        return row | {"prompt": prompt.content, "completion": completion, "completion_ids": response.ids}

    def call(self, responses: Sequence[Response], step: int) -> object:
        """Of one response, unless it `is_batched`."""
        return self._function(**self._arguments(responses, step))

    def record(self, responses: Sequence[Response], result: object) -> None:
        """Give the responses what `call` returned, if all of it is usable."""
        items = list(cast(Iterable[object], result)) if self.is_batched else [result]
        results = [_parse(item, self.is_batched) for item in items]
        require(len(results) == len(responses), f"it returned {len(results)} rewards for {len(responses)} completions")
        for response, item, (value, feedback) in zip(responses, items, results, strict=True):
            response.metrics |= {f"{self.name}/{name}": number for name, number in _other_numbers(item).items()}
            response.rewards |= {} if value is None else {self.name: value}
            response.feedback += [feedback] if feedback else []


def _verls_arguments(response: Response) -> dict[str, object]:
    columns = response.prompt.columns
    truths = (column(columns, "ground_truth"), column(columns, "reward_model.ground_truth"), response.prompt.answer)
    arguments = {
        "data_source": column(columns, "data_source") or response.prompt.source,
        "solution_str": response.text,
        "extra_info": from_json(column(columns, "extra_info")) or {},
    }
    truth = next((truth for truth in truths if truth is not None), None)
    return arguments if truth is None else arguments | {"ground_truth": truth}


def _ignore(*_: object, **__: object) -> None:
    """TRL's callback for the columns of its completions table."""


def _other_numbers(result: object) -> dict[str, float]:
    if not isinstance(result, Mapping):
        return {}
    own = "reward" if "reward" in result else "score"
    scalars = {name: value for name, value in result.items() if name != own and getattr(value, "ndim", 0) == 0}
    found = {name: float(v) for name, v in scalars.items() if hasattr(v, "__float__") and not isinstance(v, str)}
    return {str(name): number for name, number in found.items() if math.isfinite(number)}


def _parse(result: object, may_abstain: bool) -> tuple[float | None, str]:
    feedback = ""
    if isinstance(result, Mapping):
        require(result.keys() & {"reward", "score"}, f"it returned a dict with no 'reward' key, only {list(result)}")
        result, feedback = result.get("reward", result.get("score")), str(result.get("feedback") or "")
    if result is None and may_abstain:  # In TRL, None says that this reward doesn't apply to the sample.
        return None, feedback
    if not isinstance(result, SupportsFloat) or not math.isfinite(float(result)):
        raise InputError(f"it returned {brief(result)}, not a finite number")
    return float(result), feedback


def as_rewards(spec: object, where: str = "rewards", max_new_tokens: int | None = None) -> list[Reward]:
    rewards = [Reward(convert(str, name, where), options, where, max_new_tokens) for name, options in named(spec or [])]
    require(
        len({reward.name for reward in rewards}) == len(rewards), f"{where}: two rewards have one name. Rename one."
    )
    return rewards
