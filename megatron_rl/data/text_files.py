"""Opens a user's text file in the encoding that it declares, and refuses to guess any other."""

import codecs
import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from megatron_rl.base.errors import InputError, require

# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_MARKED_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")

# A decoder fails a whole buffer at a time. Leaving a NUL instead lets `check_decoded` name the line.
_BAD_BYTES_TO_NUL = "megatron_rl.nul"
codecs.register_error(_BAD_BYTES_TO_NUL, lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def read_text(path: Path, max_bytes: int) -> str:
    """The whole of a small file, without its byte order mark and with "\\n" line ends."""
    with open_bytes(path) as file:
        data = file.read(max_bytes + 1)
    require(len(data) <= max_bytes, f"{path}: larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    encoding, start = detect_encoding(data)
    text = unify_newlines(data[start:].decode(encoding, _BAD_BYTES_TO_NUL))
    check_decoded(text, path, first_line=1)
    return text


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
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


def open_text(file: BinaryIO) -> tuple[io.TextIOWrapper, int]:
    """The text with its line ends as they are, so that byte offsets can be counted, and the offset of its start."""
    file.seek(0)
    encoding, start = detect_encoding(file.read(4))
    file.seek(start)
    return io.TextIOWrapper(file, encoding, _BAD_BYTES_TO_NUL, newline=""), start


def detect_encoding(head: bytes) -> tuple[str, int]:
    """The encoding and the length of its byte order mark."""
    for encoding in _MARKED_ENCODINGS:
        if head.startswith(mark := "\ufeff".encode(encoding)):
            return encoding, len(mark)
    return "utf-8", 0


def unify_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_decoded(text: str, path: Path, first_line: int) -> None:
    if (position := text.find("\0")) >= 0:
        line = first_line + text.count("\n", 0, position)
        raise InputError(
            f"{path}, line {line}: not UTF-8 text. The file is binary, damaged, or in an encoding that it doesn't "
            'declare, such as Windows-1252. Save it as UTF-8 (in Excel, "CSV UTF-8").'
        )
