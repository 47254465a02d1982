"""The built-in rewards. Their `completion` is the model's final answer, without its reasoning."""

import functools
import importlib.util
import re
import unicodedata
from collections.abc import Callable

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.base.options import convert
from megatron_rl.rewards import maths
from megatron_rl.rewards.answers import accepted_answers, numbers, sole_number


def exact_match(completion: str, answer: object) -> float:
    """Give 1 if the completion is the answer, apart from space around it."""
    answers = accepted_answers(answer)
    if isinstance(answer, str):
        answers.append(answer.strip())  # The task may be to write that very list.
    return float(unicodedata.normalize("NFC", completion).strip() in answers)


def regex(completion: str, pattern: str) -> float:
    """Give 1 if the completion holds a match of `pattern`."""
    try:
        return float(re.search(str(pattern), completion) is not None)
    except re.error as error:
        raise InputError(f"rl.rewards.regex.pattern: {brief(pattern)} is no regular expression: {error}.") from None


def last_number(completion: str, answer: object) -> dict[str, float | str]:
    """Give 1 if the completion's last number equals the answer, and otherwise 0 with feedback."""
    wanted = [sole_number(text) for text in accepted_answers(answer)]
    found = numbers(completion, last=1)
    if not found:
        return {"reward": 0.0, "feedback": "The response holds no number."}
    written, value = found[-1]
    return {"reward": 1.0} if value in wanted else {"reward": 0.0, "feedback": f"The answer {written} is wrong."}


def math(completion: str, answer: object) -> float:
    """Give 1 if math-verify finds the completion's answer equivalent to the right one."""
    require(_has_math_verify(), "the reward 'math' needs its package: pip install math-verify")
    answers = accepted_answers(answer)
    for text in answers:
        maths.check_answer(text)
    return float(bool(completion.strip()) and maths.is_equivalent(completion, answers))


def length_penalty(generated_tokens: int, max_tokens: int, buffer: int | None = None) -> float:
    """Give DAPO's soft penalty: 0 until `buffer` tokens short of `max_tokens`, then falling evenly to -1."""
    where = "rl.rewards.length_penalty"
    limit = convert(int, max_tokens, f"{where}.max_tokens")
    width = limit / 5 if buffer is None else convert(int, buffer, f"{where}.buffer")
    require(0 < width <= limit, f"{where}.buffer: it must be from 1 to max_tokens, {limit}, got {buffer}.")
    return max(-1.0, min(0.0, (limit - width - generated_tokens) / width))


@functools.cache
def _has_math_verify() -> bool:
    return importlib.util.find_spec("math_verify") is not None


ALL: dict[str, Callable[..., object]] = {
    "exact_match": exact_match,
    "regex": regex,
    "last_number": last_number,
    "math": math,
    "length_penalty": length_penalty,
}
