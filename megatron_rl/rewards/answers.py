"""The answers that data sets store, and the numbers in a text."""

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


def accepted(answer: object) -> list[str]:
    """Any answer of a list counts. Of a worked solution in GSM8K's style, what follows ####."""
    answers = (answer or [""]) if isinstance(answer, list) else _as_list(answer)
    require(
        not any(isinstance(one, list | dict) for one in answers),
        f"the answer {brief(answer)} is not text or a list of texts. Write your own reward for it.",
    )
    return [_as_text(one) for one in answers]


def _as_list(answer: object) -> list[object]:
    """A list that is stored as text, by JSON or by pandas. [1, 2] is an interval, and stays one answer."""
    if isinstance(answer, str) and answer.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            items = json.loads(answer if '"' in answer else answer.replace("'", '"'))
            if len(items) == 1 or any(isinstance(item, str) for item in items):
                return list(items)
    return [answer]


def _as_text(answer: object) -> str:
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
    if _ACCOUNTING.fullmatch(_plain(answer)):
        raise InputError(f"the answer {brief(answer)} may be a negative number or not. Write it like -7 or 7.")


def sole_number(answer: str) -> Fraction:
    """Read an answer as one number. A unit or a name may stand beside it, but nothing that changes its value."""
    check_sign(answer)
    values = [value for _, value in numbers(answer)]
    if len(values) != 1 or values[0] is None or _QUALIFIER.search(_NUMBER.sub(_as_placeholder, _plain(answer))):
        raise InputError(f"the answer {brief(answer)} is not one number. Write it like -1234.5, or use another reward.")
    return values[0]


def _as_placeholder(match: re.Match[str]) -> str:
    return "" if match[0][0] in "^_" else "\0"


def numbers(text: str, *, last: int = 0) -> list[tuple[str, Fraction | None]]:
    """Each number as written, or the `last` few, and its value. A root, a power or a multiple of pi has none."""
    found = [match for match in _NUMBER.finditer(_plain(text)) if match[0][0] not in "^_"]
    return [(match[0], _value(match)) for match in found[-last:]]


def _plain(text: str) -> str:
    """NFKC alone would make ² and ½ into digits of the number before them."""
    text = _THOUSANDS.sub(",", text)
    text = re.sub("[−–‐‑‒]", "-", text)
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda match: f"^{{{match[0]}}}", text)
    text = re.sub("[₀-₉]+", lambda match: f"_{{{match[0]}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda match: rf"\frac{{{match[0]}}}", text)
    return unicodedata.normalize("NFKC", text).replace("\u2044", "}{")


def _value(match: re.Match[str]) -> Fraction | None:
    def part(name: str, default: int) -> Fraction:
        return Fraction(Decimal(match[name].strip("{ }").replace(",", "")) if match[name] else default)

    divisor = part("under", 1) * part("divisor", 1)
    if match["symbolic"] or match["factor"] or not divisor:
        return None
    value = part("whole", 0) + (part("over", 0) + part("decimal", 0)) / divisor
    return -value if match["minus"] else value
