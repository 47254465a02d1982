"""Compares answers with math-verify. This module only shows it where an answer is, and leaves the parsing to it.

math-verify's time limits are off, since they would silently give 0 where the worker's limit reports a failure.
"""

import functools
import logging
import re
from decimal import Decimal

from megatron_rl.base.errors import InputError, brief
from megatron_rl.rewards.answers import DECIMAL, check_sign

_PLAIN_NUMBER = re.compile(rf"-?{DECIMAL}")
_MARKUP = re.compile(r"\\boxed|\\\(|\\\[|(?<!\\)\$.*(?<!\\)\$", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{|\s+([^\s${}]*[^\s${}.,;]))")
_ANNOUNCEMENT = re.compile(r"(?:answer(?:\W{0,2}:|\s+is:?)|####)[\s*]*", re.IGNORECASE)
_WORD = re.compile(r"(?:\\[a-z]+\{[^{}]*\}|\S)+")
_PROSE = re.compile(r"[^\W\d]{2,}(?:'\w+)?[.,:;!?]?|I")

for _logger in ("math_verify.parser", "math_verify.grader"):  # They would tell the user to provide a time limit.
    logging.getLogger(_logger).addFilter(lambda record: "Timeout is disabled" not in record.getMessage())


@functools.lru_cache(maxsize=2**16)
def check_answer(answer: str) -> None:
    """Refuse a right answer whose sign is unclear, or that math-verify can't parse."""
    check_sign(answer)
    if not _PLAIN_NUMBER.fullmatch(answer):
        _parse_answer(answer)


def is_equivalent(completion: str, answers: list[str]) -> bool:
    """Tell whether the completion's answer is mathematically equivalent to any of the right answers."""
    from math_verify import verify

    given = _parse(_marked_up(_with_plain_boxes(completion)))
    return any(verify(_parse_answer(answer), given, timeout_seconds=None) for answer in answers)


@functools.lru_cache(maxsize=1024)
def _parse_answer(answer: str) -> list[object]:
    """Parse a right answer into the expressions that math-verify may compare a completion with."""
    answer = _with_plain_boxes(answer)
    wanted = _parse(answer if _MARKUP.search(answer) else _boxed(answer)) or _parse(answer)
    if _PLAIN_NUMBER.fullmatch(answer):  # math-verify would take the E of a spreadsheet's 1E+03 for Euler's.
        wanted = _parse(_boxed(format(Decimal(answer.replace(",", "")), "f"))) + (wanted if "," in answer else [])
    if not wanted:
        raise InputError(f"math-verify finds no mathematics in the answer {brief(answer)}. Write it in LaTeX.")
    return wanted


def _parse(text: str) -> list[object]:
    from math_verify import parse

    return parse(text, parsing_timeout=None)


def _with_plain_boxes(text: str) -> str:
    """Write \\fbox{14}, \\boxed {14} and \\boxed 14 as \\boxed{14}, the only box that math-verify finds in prose."""
    return _BOX.sub(lambda match: "\\boxed{" + (f"{match[1]}}}" if match[1] else ""), text)


def _boxed(text: str) -> str:
    return "\\boxed{" + re.sub(r"(?<!\\)\$", r"\\$", text) + "}"


def _marked_up(completion: str) -> str:
    """Box a completion's answer if it is a formula without delimiters, and otherwise return the completion.

    Outside delimiters, math-verify reads only arithmetic, and would take 3 from 3\\sqrt{2}.
    """
    *before, rest = _ANNOUNCEMENT.split(completion.strip())
    line = re.split(r"\n|\.\s", rest)[0] if before else rest.rpartition("\n")[2]
    if "\\boxed" in completion or _MARKUP.search(line if before else completion):
        return completion
    runs = [""]  # the stretches of the line between its words of prose
    for word in _WORD.findall(line):
        if _PROSE.fullmatch(word):
            runs.append("")
        else:
            runs[-1] += f" {word}"
    formulas = [run.strip(" *.,;:") for run in runs if re.search(r"\d|\\[a-z]", run)]
    is_alone = len(_WORD.findall(line)) == 1 or len(runs) == 1
    if formulas:
        formula = formulas[0] if before else formulas[-1]
    elif is_alone:
        formula = line.strip(" *.")
    else:
        return completion
    if not formula or _PLAIN_NUMBER.fullmatch(formula):
        return completion
    is_latex = re.search(r"\\[a-z]|[\^√π]", formula)
    is_answer = before or (is_alone and line == completion.strip())
    return _boxed(formula) if is_latex or is_answer else completion
