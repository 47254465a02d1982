"""Plain values -> typed dataclasses, with errors that name the key."""

import dataclasses
import math
import re
import types
import typing
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Literal, TypeVar

from megatron_rl.base.errors import InputError, brief, noted_in, problems_of, raise_all, require, suggest

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}


def build(cls: type[T], options: Any, where: str = "") -> T:
    """Make the dataclass `cls` from a mapping. `where` is the mapping's own dotted key."""
    if isinstance(options, cls):
        return options
    options = {} if options is None else options
    require(isinstance(options, Mapping), f"{where}: expected keys and values, got {brief(options)}.")
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}  # type: ignore[arg-type]
    hints = typing.get_type_hints(cls)
    prefix = f"{where}." if where else ""
    problems = [f"{prefix}{key}: unknown option. {suggest(key, fields)}" for key in options if key not in fields]
    for key, field in fields.items():
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        if not has_default and key not in options:
            problems.append(f"{prefix}{key}: this option has no default. Set it.")
    values = {}
    for key in filter(fields.__contains__, options):
        with noted_in(problems):
            values[key] = convert(hints[key], options[key], f"{prefix}{key}")
    raise_all(problems)
    try:
        built = cls(**values)
    except ValueError as error:
        for problem in problems_of(error):
            names_a_field = problem.partition(":")[0].partition(".")[0] in fields
            problems.append(f"{prefix if names_a_field or not where else where + ': '}{problem}")
    raise_all(problems)
    return built


def convert(kind: object, value: Any, where: str) -> Any:
    """Check `value` against the annotation `kind`. Numbers may come as text, as they do from flags."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _convert_union(arguments, value, where)
    if origin is Literal:
        if value not in arguments:
            raise InputError(f"{where}: {brief(value)} is not supported. {suggest(value, map(str, arguments))}")
        return value
    if origin in (list, tuple):
        items = value if isinstance(value, list | tuple) else [value]
        return origin(convert(arguments[0], item, where) for item in items)
    if origin is dict:
        require(isinstance(value, Mapping), f"{where}: expected keys and values, got {brief(value)}.")
        return {key: convert(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return build(kind, value, where)
    if kind in (bool, int, float, str):
        converted = _scalar(kind, value)
        require(converted is not None, f"{where}: expected {_KINDS[kind]}, got {brief(value)}.")
        return converted
    return value


def _convert_union(kinds: tuple[object, ...], value: object, where: str) -> object:
    if value is None and type(None) in kinds:
        return None
    errors = []
    for kind in kinds:
        if kind is not type(None):
            try:
                return convert(kind, value, where)
            except InputError as error:
                errors.append(error)
    raise errors[0]


def _scalar(kind: type, value: Any) -> object:
    if kind is bool or isinstance(value, bool):
        return value if type(value) is kind else None
    if kind is str:
        return str(value) if isinstance(value, str | int | float | PurePath) else None
    if kind is int and isinstance(value, int):
        return value
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        return None
    return kind(number)


def at_least(options: object, minimum: float, *names: str, strictly: bool = False) -> None:
    """Check a lower bound on those of the named fields that are set."""
    for name in names:
        value = getattr(options, name)
        if value is not None and not (value > minimum if strictly else value >= minimum):
            raise InputError(f"{name}: must be {'above' if strictly else 'at least'} {minimum}, got {value}.")


def at_most(options: object, maximum: int, *names: str) -> None:
    """Check an upper bound on those of the named fields that are set."""
    for name in names:
        value = getattr(options, name)
        if value is not None and value > maximum:
            raise InputError(f"{name}: must be at most {maximum:,}, got {value}. Lower it.")


def require_local(path: object, where: str) -> None:
    """Refuse an address such as s3://bucket/run, which would be taken for a local folder named `s3:`."""
    # One slash is enough, since `Path` collapses the two.
    if isinstance(path, str | PurePath) and re.match(r"\s*[A-Za-z][A-Za-z0-9+.-]*:/", str(path)):
        raise InputError(
            f"{where}: {brief(str(path))} is an address, but only local paths work. Mount that storage, or use a "
            "local folder and copy the files."
        )


def fraction(options: object, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        require(0 <= value <= 1, f"{name}: must be between 0 and 1, got {value}.")
