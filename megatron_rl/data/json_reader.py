"""Finds and checks the rows of a JSON file, holding few of them at a time."""

import json
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from megatron_rl.base.errors import InputError, brief
from megatron_rl.data.text_files import MAX_RECORD_CHARS, check_decoded, check_record_size, error_at, first_repeated

MAX_DEPTH = 32
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep. Flatten it."
PADDING = " \t\r\n,\ufeff"  # what may stand around a row on its line. Joining files leaves byte order marks.

_CHUNK_CHARS = 2**16
_GAP = re.compile(r"[\s,\ufeff]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def index_json_lines(file: BinaryIO) -> "tuple[array[int], array[int]] | None":
    """Index a UTF-8 file with one valid object a line, as (byte offsets with the file's end last, line numbers).

    Return None for any other file. `JsonReader` then reads it, or says what is wrong with it.
    """
    if not file.read(64).lstrip(PADDING.encode()).startswith(b"{"):
        return None  # An array may be one line, which must not be read whole.
    file.seek(0)
    offsets, line_numbers = array("q"), array("q")
    offset = 0
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), b""), 1):
        if len(line) > MAX_RECORD_CHARS or line.find(b"\r", 0, -2) >= 0:  # A lone CR ends a line too.
            return None
        try:
            if text := line.decode().strip(PADDING):
                row, end = _DECODER.raw_decode(text)
                if end < len(text) or not isinstance(row, dict):
                    return None
                _check_row(row, text)
                offsets.append(offset)
                line_numbers.append(number)
        except (ValueError, RecursionError):
            return None
        offset += len(line)
    offsets.append(offset)
    return offsets, line_numbers


class JsonReader:
    """Reads objects that follow one another or fill one array, however they are spread over lines."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line = 1  # of that position

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Yield the number of each row's first line, and the row as one line of JSON."""
        if in_array := self._peek() == "[":
            self._position += 1
        while self._peek() == "{":
            text = self._decode_object()
            yield self._line, text.replace("\n", " ")
            self._advance(self._position + len(text))
        if in_array and not self._peek():
            raise self._error("the array has no closing ']'. The file may be cut short: copy or export it again.")
        if in_array and self._peek() == "]":
            self._position += 1
            if self._peek():
                raise self._error('text follows the array. Write one array, or one object a line: {"messages": [...]}.')
        if self._peek():
            found = brief(self._buffer[self._position :].partition("\n")[0].rstrip(), 40)
            raise self._error(f'expected an object, found {found}. Write each row like {{"prompt": "..."}}.')

    def _decode_object(self) -> str:
        """Check the object at the current position, and return its text."""
        while True:
            try:
                row, end = _DECODER.raw_decode(self._buffer, self._position)
                text = self._buffer[self._position : end]
                _check_row(row, text)
                break
            except json.JSONDecodeError as error:
                # The decoder points at the start of a token that the buffer cuts, such as -Infinity or a string.
                may_be_cut = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated string")
                if not (may_be_cut and self._refill()):
                    raise self._syntax_error(error) from None
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except InputError as error:
                raise self._error(str(error)) from None
            except ValueError:
                raise self._error("an integer has too many digits. Put it in quotes.") from None
        check_record_size(len(text), self._path, self._line)
        return text

    def _peek(self) -> str:
        """Move past the gap between rows. Return the next character, or "" at the end of the file."""
        while True:
            gap = _GAP.match(self._buffer, self._position)
            assert gap
            self._advance(gap.end())
            if self._position < len(self._buffer) or not self._refill():
                return self._buffer[self._position : self._position + 1]

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _refill(self) -> bool:
        """Drop what has been read from the buffer, and add more. Return False at the end of the file."""
        rest = self._buffer[self._position :]
        check_record_size(len(rest), self._path, self._line)
        # Doubling keeps the repeated decoding of a long record linear.
        chunk = self._file.read(max(_CHUNK_CHARS, len(rest)))
        if chunk:
            self._buffer, self._position = rest + chunk, 0
            check_decoded(self._buffer, self._path, self._line)
        return bool(chunk)

    def _error(self, message: str) -> InputError:
        return error_at(self._path, self._line, message)

    def _syntax_error(self, error: json.JSONDecodeError) -> InputError:
        near = brief(self._buffer[max(self._position, error.pos - 20) : error.pos + 20])
        return error_at(
            self._path,
            self._line + self._buffer.count("\n", self._position, error.pos),
            f"invalid JSON near {near}: {error.msg.removesuffix(' at')}. Check the quotes, commas and brackets of the "
            f"record that starts on line {self._line}.",
        )


def _check_row(row: dict[str, Any], text: str) -> None:
    """Refuse valid JSON that would crash later code. The row's `text` rules most rows out cheaply."""
    if text.count("{") + text.count("[") > MAX_DEPTH and _depth(row) > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    if _SURROGATE_ESCAPE.search(text):
        try:
            json.dumps(row, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:  # Tokenizers crash on these.
            half = error.object[error.start]
            raise InputError(f"{half!r} is half of a character, such as a cut emoji. Remove it.") from None


def _depth(row: dict[str, Any]) -> int:
    """Count the levels of nested objects and lists, with the row itself as the first."""
    depth = 0
    level: list[Any] = [row]
    while level:
        depth += 1
        values = (value for parent in level for value in (parent.values() if isinstance(parent, dict) else parent))
        level = [value for value in values if isinstance(value, dict | list)]
    return depth


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object, and refuse a repeated key, of which `json` would silently keep the last."""
    row = dict(pairs)
    if len(row) < len(pairs):
        raise InputError(f"the key {brief(first_repeated(name for name, _ in pairs))} appears twice. Keep one.")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)
