"""Finds images, video and sound in a row. Training on the row's text alone would silently leave them out."""

import functools
import re
from collections.abc import Mapping

from megatron_rl.text.cells import is_blank, normalize_name

_KINDS = "image|img|picture|photo|video|audio|speech"
# verl's, TRL's and LLaMA-Factory's columns, and what a processor makes of them.
_MODEL_INPUT = re.compile(rf"(?:{_KINDS})s|pixel_values\w*|input_features|\w+_grid_thw|multi_?modal_(?:data|inputs)")
_MAY_BE_MEDIA = re.compile(rf"(?:.*[\W_])?(?:{_KINDS})s?(?:[\W_]?(?:\d+|urls?|paths?|files?|bytes|data|b64|base64))?")
_MEDIA_TEXT = re.compile(
    r"\A(?:https?://|data:|[\w+/]{200})|\.(?:png|jpe?g|gif|webp|bmp|tiff?|mp[34]|avi|mov|mkv|webm|wav|flac|ogg)\b",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"<\|?(?:image|video|audio)(?:_\d+|_pad)?\|?>")


def media_in(cells: Mapping[str, object]) -> str | None:
    """Return the name of a column that holds media, if there is one."""
    for name, value in cells.items():
        is_model_input, may_be_media = _read_name(str(name))
        if isinstance(value, str) and not (is_model_input or may_be_media):
            continue
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, dict) and "path" in first and ("bytes" in first or "array" in first):
            if not is_blank(first):  # This is how the `datasets` package stores media, under any name.
                return name
        elif (is_model_input or may_be_media) and not is_blank(value) and not isinstance(value, int | float):
            # In tasks for coding agents, `image` names a container.
            if is_model_input or not isinstance(first, str) or _MEDIA_TEXT.search(first):
                return name
            if _PLACEHOLDER.search(str(cells)):
                return name
    return None


@functools.lru_cache(maxsize=1024)
def _read_name(name: str) -> tuple[bool, bool]:
    """Classify a column by its name, as (surely holds media for the model, may hold media)."""
    return bool(_MODEL_INPUT.fullmatch(normalize_name(name))), bool(_MAY_BE_MEDIA.fullmatch(normalize_name(name)))
