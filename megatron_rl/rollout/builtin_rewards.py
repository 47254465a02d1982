"""The rewards that have a name out of the box. Each gives 1 or 0."""

import importlib.util
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from megatron_rl.errors import InputError, brief, require

# A minus sign counts unless it follows a word or a number, as in "10-3".
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:[eE][+-]?\d{1,3}(?!\d))?"
)


def final_answer(answer: Any) -> str:
    """An answer as text. Of a worked solution in GSM8K's style, what follows ####."""
    if isinstance(answer, float):
        answer = int(answer) if answer.is_integer() else format(Decimal(repr(answer)), "f")
    text = unicodedata.normalize("NFC", str(answer)).rpartition("####")[2].strip()
    require(text, "the answer is empty. Fill it in, or remove the row.")
    return text


def _accepted(answer: Any) -> list[str]:
    """Any answer of a list counts."""
    answers = (answer or [""]) if isinstance(answer, list) else [answer]
    require(
        not any(isinstance(one, list | dict) for one in answers),
        f"the answer {brief(answer)} is not text or a list of texts. Write your own reward for it.",
    )
    return [final_answer(one) for one in answers]


def _numbers(text: str) -> list[Decimal]:
    return [
        Decimal(found.replace(",", ""))
        for found in _NUMBER.findall(unicodedata.normalize("NFKC", text).replace("−", "-"))
    ]


def exact_match(completion: str, answer: Any) -> float:
    """The whole completion is the answer, but for space around it."""
    return float(unicodedata.normalize("NFC", completion).strip() in _accepted(answer))


def regex(completion: str, pattern: str) -> float:
    """The completion holds a match of `pattern`."""
    try:
        return float(re.search(str(pattern), completion) is not None)
    except re.error as error:
        raise InputError(f"rl.rewards.regex.pattern: {brief(pattern)} is no regular expression: {error}.") from None


def last_number(completion: str, answer: Any) -> dict[str, Any]:
    """The completion's last number equals the answer."""
    wanted, found = [_numbers(text) for text in _accepted(answer)], _numbers(completion)
    require(
        all(len(numbers) == 1 for numbers in wanted),
        f"the answer {brief(answer)} is not one number. Write it like 1234.5, or use another reward.",
    )
    if found[-1:] in wanted:
        return {"reward": 1.0}
    return {
        "reward": 0.0,
        "feedback": f"The answer {found[-1]} is wrong." if found else "The response holds no number.",
    }


def math(completion: str, answer: Any) -> float:
    """math-verify finds the completion's answer equivalent."""
    require(importlib.util.find_spec("math_verify"), "the reward 'math' needs its package: pip install math-verify")
    answers = _accepted(answer)
    return float(bool(completion) and any(_is_equivalent(completion, text) for text in answers))


def _is_equivalent(completion: str, text: str) -> bool:
    from math_verify import parse, verify

    if _NUMBER.fullmatch(text):
        text = format(_numbers(text)[0], "f")  # math-verify would take the E of a spreadsheet's 1E+03 for Euler's.
    # Its own time limits are off, since they would take the alarm from ours.
    is_marked_up = "$" in text or "\\boxed" in text
    wanted = parse(text if is_marked_up else f"${text}$", parsing_timeout=None)
    wanted = wanted or parse(text, parsing_timeout=None)
    require(wanted, f"math-verify finds no mathematics in the answer {brief(text)}")
    return verify(wanted, parse(completion, parsing_timeout=None), timeout_seconds=None)


ALL: dict[str, Callable[..., Any]] = {
    "exact_match": exact_match,
    "regex": regex,
    "last_number": last_number,
    "math": math,
}
