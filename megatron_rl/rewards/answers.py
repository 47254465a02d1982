"""Reads the answers that data sets store, and finds the numbers in a text."""

import contextlib
import json
import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from megatron_rl.base.errors import InputError, brief, require

_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!|ERROR!)|Err:5\d\d")

DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:[eE][+-]?\d{1,3}(?!\d))?"
_SCRIPT = r"(?:\{[^{}]*\}|-?\d+)"
_NUMBER = re.compile(
    rf"""(?P<minus>(?<![\w)}}])-(?:\\?[$€£¥₹]|\\[(\[])?)?  # It counts unless it follows a word or a number, as in 10-3.
    (?: (?P<whole>\d+\ ?)? \\[dt]?frac \s* (?P<over>\{{-?\d+\}}|\d) \s* (?P<under>\{{-?\d+\}}|\d)
      | (?P<symbolic>\\(?:[dt]?frac|sqrt)(?:\[\d+\])?(?:\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}|\d)+ | √\(?\d+)
      | (?P<decimal>{DECIMAL}) (?:/(?P<divisor>{DECIMAL}))? (?P<factor>\^{_SCRIPT}|\ ?(?:\\pi|π))?
    )
    | (?<=[^\W\d]|\}})[\^_]{_SCRIPT}  # a unit's exponent, or an index""",
    re.VERBOSE,
)
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!\s?|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")

# Spreadsheets write a negative number as (7), ($7.00) or 7-. In mathematics, (1,200) is a pair, so it takes more.
_CURRENCY = r"\s*(?:\\?[$€£¥₹]\s*)?"
_ACCOUNTING = re.compile(
    rf"{_CURRENCY}(?:\({_CURRENCY}(?![\d,]*,\d+\)){DECIMAL}%?{_CURRENCY}\)|{DECIMAL}\s*-){_CURRENCY}"
)
# What changes the value of a number, which is written \0 here: a detached sign, a bound, a factorial or a magnitude.
_QUALIFIER = re.compile(
    r"""(?<![^\W\d])-(?![^\W\d]) | -\0 | (?i:minus|negative)\s*\0 | \([^\w\0]*\0[^\w\0]*\)
    | [±∓<>≤≥≠] | \\(?:pm|mp|[lgn]eq?|[lg]t)(?![a-z]) | \0!
    | \0\s*(?i:hundred|thousand|[mb]illion|trillion|lakh|crore|dozen)s?\b | \0(?:k|bn)\b""",
    re.VERBOSE,
)


def accepted_answers(answer: object) -> list[str]:
    """List the texts that count as right: each answer of a list, and of a GSM8K solution what follows ####."""
    answers = _as_list(answer)
    require(
        not any(isinstance(one, list | dict) for one in answers),
        f"the answer {brief(answer)} is not text or a list of texts. Write your own reward for it.",
    )
    return [_as_text(one) for one in answers]


def _as_list(answer: object) -> list[object]:
    """Read one answer or a list, which JSON or pandas may have stored as text. The interval [1, 2] is one answer."""
    if isinstance(answer, list):
        return answer or [""]
    if isinstance(answer, str) and answer.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            items = json.loads(answer if '"' in answer else answer.replace("'", '"'))
            if len(items) == 1 or any(isinstance(item, str) for item in items):
                return list(items)
    return [answer]


def _as_text(answer: object) -> str:
    """Write one answer as text, and refuse one that is empty or a spreadsheet's error."""
    if answer is None or answer != answer:  # pandas writes NaN for an empty cell.
        answer = ""
    if isinstance(answer, float):
        answer = int(answer) if answer.is_integer() else format(Decimal(repr(answer)), "f")
    text = unicodedata.normalize("NFC", str(answer)).rpartition("####")[2].strip()
    require(text, "the answer is empty. Fill it in, or remove the row.")
    require(
        not _SPREADSHEET_ERROR.fullmatch(text),
        f"the answer {brief(text)} is a spreadsheet's error. Correct it, or remove the row.",
    )
    return text


def check_sign(answer: str) -> None:
    """Refuse an answer that may be a spreadsheet's negative number."""
    if _ACCOUNTING.fullmatch(_normalized(answer)):
        raise InputError(f"the answer {brief(answer)} may be a negative number or not. Write it like -7 or 7.")


def sole_number(answer: str) -> Fraction:
    """Read an answer as one number. A unit or a name may stand beside it, but nothing that changes its value."""
    check_sign(answer)
    values = [value for _, value in numbers(answer)]
    if len(values) != 1 or values[0] is None or _QUALIFIER.search(_NUMBER.sub(_as_placeholder, _normalized(answer))):
        raise InputError(f"the answer {brief(answer)} is not one number. Write it like -1234.5, or use another reward.")
    return values[0]


def _as_placeholder(match: re.Match[str]) -> str:
    """Replace a number by the character that `_QUALIFIER` looks for, and drop a unit's exponent or an index."""
    return "" if match[0][0] in "^_" else "\0"


def numbers(text: str, *, last: int = 0) -> list[tuple[str, Fraction | None]]:
    """Find a text's numbers, or only the `last` few, as pairs of the spelling and the value.

    The value is None for a root, a power or a multiple of pi.
    """
    found = [match for match in _NUMBER.finditer(_normalized(text)) if match[0][0] not in "^_"]
    return [(match[0], _value(match)) for match in found[-last:]]


def _normalized(text: str) -> str:
    """Spell dashes, separators, scripts and fractions in ASCII. NFKC alone would join ² or ½ to the number before."""
    text = _THOUSANDS.sub(",", text)
    text = re.sub("[−–‐‑‒]", "-", text)
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda match: f"^{{{match[0]}}}", text)
    text = re.sub("[₀-₉]+", lambda match: f"_{{{match[0]}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda match: rf"\frac{{{match[0]}}}", text)
    return unicodedata.normalize("NFKC", text).replace("\u2044", "}{")


def _value(match: re.Match[str]) -> Fraction | None:
    """Compute the value of a match of `_NUMBER`, or return None if it is symbolic or divides by zero."""

    def part(name: str, default: int) -> Fraction:
        return Fraction(Decimal(match[name].strip("{ }").replace(",", "")) if match[name] else default)

    divisor = part("under", 1) * part("divisor", 1)
    if match["symbolic"] or match["factor"] or not divisor:
        return None
    value = part("whole", 0) + (part("over", 0) + part("decimal", 0)) / divisor
    return -value if match["minus"] else value
