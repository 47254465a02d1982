"""The one exception that means "the input is wrong", the one warning, and the wording of suggestions."""

import difflib
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class InputError(ValueError):
    """A user's mistake. The message names its place and the remedy; the command line exits with code 2."""


class InputErrors(InputError):
    """Several mistakes, found together. The decisive one comes first."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__(f"{len(problems)} problems:\n" + "\n".join(f"  - {problem}" for problem in problems))
        self.problems = problems


class MissingHereError(InputError):
    """This machine lacks a file, a package or access that another machine may have. `check` only notes these."""


class SetupWarning(UserWarning):
    """Something that is probably a mistake, but may be meant. The command line shows it, and no other warning."""


def warn(message: str) -> None:
    warnings.warn(message, SetupWarning, stacklevel=2)


def nearest(name: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(str(name), list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggest(name: object, known: Iterable[str]) -> str:
    """Return the sentence that follows "unknown name", with the nearest of the known names."""
    choices = sorted(known)
    if match := nearest(name, choices):
        return f"Did you mean '{match}'?"
    if not choices:
        return "Remove it."
    return f"Choose from: {', '.join(choices)}." if len(choices) <= 25 else "Check its spelling, or remove it."


def brief(value: object, limit: int = 80) -> str:
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def require(condition: object, message: str) -> None:
    """Raise an `InputError` unless the condition holds. The message is always built, so keep it cheap in a loop."""
    if not condition:
        raise InputError(message)


def problems_of(error: Exception) -> list[str]:
    return error.problems if isinstance(error, InputErrors) else [str(error)]


def raise_all(problems: Iterable[str]) -> None:
    found = list(dict.fromkeys(problems))
    if found:
        raise InputErrors(found) if len(found) > 1 else InputError(found[0])


@contextmanager
def noted_in(problems: list[str]) -> Iterator[None]:
    """Add a mistake within to `problems` and go on, so that one attempt shows the user all of them."""
    try:
        yield
    except InputError as error:
        problems += problems_of(error)


def printable(text: str) -> str:
    """Escape the control characters that a terminal would obey. Tabs and line breaks stay."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
