"""Opens a user's file, and turns what is wrong with its path, its bytes or its size into an `InputError`."""

import codecs
import io
import json
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from megatron_rl.base.errors import InputError, require

MAX_RECORD_CHARS = 64 * 2**20

# A decoder fails a whole buffer at a time. Leaving a NUL instead lets `check_decoded` name the line.
_BAD_BYTES_TO_NUL = "megatron_rl.nul"
codecs.register_error(_BAD_BYTES_TO_NUL, lambda error: ("\0", error.end))  # type: ignore[attr-defined]


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open a regular file for reading. An `OSError` inside the block becomes an `InputError` that names the file."""
    try:
        mode = path.stat().st_mode
        require(not stat.S_ISDIR(mode), f"{path}: this is a directory. Name a file in it.")
        require(stat.S_ISREG(mode), f"{path}: this is a pipe or a device. Save its content to a file.")
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Check the path; a relative one starts at {Path.cwd()}.") from None
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror or error}). Check the path and its rights.") from None


def as_text(file: BinaryIO) -> TextIO:
    """Decode a file as UTF-8, UTF-16 or UTF-32, with LF line ends. Pass what is read to `check_decoded`."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, _BAD_BYTES_TO_NUL)


def read_text(path: Path, max_bytes: int) -> str:
    """Read the whole of a small file, without its byte order mark and with LF line ends."""
    with open_bytes(path) as file:
        data = file.read(max_bytes + 1)
    require(len(data) <= max_bytes, f"{path}: larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    text = as_text(io.BytesIO(data)).read()
    check_decoded(text, path, first_line=1)
    return text


def error_at(path: Path, line: int, message: str) -> InputError:
    """Make an error that names a file and a line."""
    return InputError(f"{path}, line {line}: {message}")


def check_decoded(text: str, path: Path, first_line: int) -> None:
    """Refuse text from `as_text` in which some bytes could not be decoded."""
    if (position := text.find("\0")) >= 0:
        raise error_at(
            path,
            first_line + text.count("\n", 0, position),
            "not UTF-8 text. The file is binary, damaged, or in an encoding that it doesn't declare, such as "
            'Windows-1252. Save it as UTF-8 (in Excel, "CSV UTF-8").',
        )


def check_record_size(chars: int, path: Path, line: int) -> None:
    """Refuse a record that is too long, so that an unclosed quote can't pull a whole file into memory."""
    if chars > MAX_RECORD_CHARS:
        raise error_at(path, line, f"a record is over {MAX_RECORD_CHARS:,} characters. Close its quote, or split it.")


def first_repeated(names: Iterable[str]) -> str | None:
    """Return the first name that appears more than once, if any does."""
    for name, count in Counter(names).items():
        if count > 1:
            return name
    return None
