"""Looks up a row's cells by column name, however the name is capitalised or spaced."""

import functools
import unicodedata
from collections.abc import Mapping

from megatron_rl.base.errors import brief, require

_MISSING = object()


@functools.lru_cache(maxsize=1024)  # Every row asks for the same few names.
def normalize_name(name: str) -> str:
    """Bring a column's name into the form in which names are compared: trimmed, case-folded and in NFC."""
    return unicodedata.normalize("NFC", name.lstrip("\ufeff").strip().casefold())


def column(row: Mapping[str, object], name: str, default: object = None) -> object:
    """Return the cell under `name`, else under a name that normalizes alike, else along a dotted path like "a.b"."""
    if name in row:
        return row[name]
    wanted = normalize_name(name)
    if matches := [found for found in row if normalize_name(found) == wanted]:
        require(len(matches) == 1, f"The column '{name}' could be any of {brief(matches)}. Spell it exactly.")
        return row[matches[0]]
    if "." not in name:
        return default
    # A name may itself hold dots, so each one is tried as the step down.
    for dot in (i for i, char in enumerate(name) if char == "."):
        parent = column(row, name[:dot])
        if isinstance(parent, Mapping) and (value := column(parent, name[dot + 1 :], _MISSING)) is not _MISSING:
            return value
    return default


def is_blank(value: object) -> bool:
    """Tell whether a value is empty: null, NaN as pandas writes it, white space, or a list or object of those."""
    if isinstance(value, str):
        return value.strip() in ("", "[]")
    if isinstance(value, list | dict):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, float) and value != value)
