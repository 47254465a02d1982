"""Opens a JSON, CSV or Parquet file as a table, whose rows are checked at once and read from disk when needed."""

import gzip
import hashlib
import json
import os
import tempfile
import threading
import zlib
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import IO, BinaryIO, cast
from weakref import WeakValueDictionary

import pyarrow as pa
import pyarrow.parquet as pq

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.data.csv_reader import CsvReader
from megatron_rl.data.json_reader import MAX_DEPTH, PADDING, TOO_DEEP, JsonReader, index_json_lines
from megatron_rl.data.text_files import as_text, first_repeated, open_bytes

Cells = dict[str, object]

MAX_ROW_GROUP_BYTES = 4 * 2**30

_CSV_SUFFIXES = (".csv", ".tsv")
_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", *_CSV_SUFFIXES)
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth")
_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"\x80": "a pickle, which can run code when loaded",
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    _GZIP: "a gzip archive, whose name must end in .gz",
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the data",
}
_REMEDY = "Use a .jsonl, .ndjson, .json, .csv, .tsv or .parquet file. All but the last may be gzipped."
_BLOCK_BYTES = 2**16
_BATCH_ROWS = 256
_TEMPORARY_FILES: WeakValueDictionary[int, IO[bytes]] = WeakValueDictionary()  # by the id of the writing thread


@dataclass(frozen=True)
class Row:
    """A row's cells, and where they come from."""

    cells: Mapping[str, object]
    where: str
    source: str | None = None  # the name of its data set
    is_padded: bool = False  # True for Parquet, which fills the keys that an object lacks with nulls.


def is_table(path: Path) -> bool:
    """Tell whether a path has the suffix of a format that can be read."""
    return path.suffix.lower() == ".parquet" or _inner_suffix(path) in _TEXT_SUFFIXES


def _inner_suffix(path: Path) -> str:
    """Return a path's suffix in lower case, looking past `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_table(path: str | Path, columns: Collection[str] = ()) -> "Table":
    """Read the whole file once, so that a malformed row is an `InputError` now and not hours into a run.

    `columns` are the names that will be read. They tell a CSV file's header from a title above it.
    """
    path = Path(path).expanduser()
    suffix = _inner_suffix(path)
    with open_bytes(path) as file:
        head = file.read(32)
    is_gzipped = path.suffix.lower() == ".gz" and head.startswith(_GZIP) and suffix in _TEXT_SUFFIXES
    require(suffix not in _PICKLE_SUFFIXES, f"{path}: pickles can run code when loaded, so none is read. {_REMEDY}")
    for magic, kind in _OTHER_FORMATS.items():
        require(is_gzipped or not head.startswith(magic), f"{path}: this is {kind}. {_REMEDY}")
    require(suffix in _TEXT_SUFFIXES or suffix == ".parquet", f"{path}: unknown suffix '{suffix}'. {_REMEDY}")
    require(head, f"{path}: the file is empty. Add at least one row.")
    table = _ParquetTable(path) if suffix == ".parquet" else _TextTable(path, columns, is_gzipped=is_gzipped)
    header = " below the line of column names" if suffix in _CSV_SUFFIXES else ""
    require(len(table), f"{path}: the file has no rows. Add at least one{header}.")
    return table


class Table(ABC):
    """The rows of one file, by index. `digest` is the SHA-256 of the file as it is stored, in hex.

    A table keeps no position in a file between reads, so it survives a fork, and it can be pickled.
    """

    is_padded = False
    title = ""  # what was skipped above a CSV file's header

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute_path = path.absolute()
        with open_bytes(path) as file:
            self._version = _version(file)
            self.digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    @abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Cells:
        return self.take([range(len(self))[index]])[0]

    def __iter__(self) -> Iterator[Cells]:
        return self.between(0, len(self))

    @abstractmethod
    def take(self, indices: Sequence[int]) -> list[Cells]:
        """Read the rows at any indices together, in the order given."""

    @abstractmethod
    def between(self, start: int, stop: int) -> Iterator[Cells]:
        """Yield the rows from `start` up to `stop`, holding few of them at once."""

    @abstractmethod
    def where(self, index: int) -> str:
        """Name the place of a row for a message, such as "data/p.jsonl, line 12"."""

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        """Open the file, and refuse it if its content has changed since it was checked."""
        with open_bytes(self._absolute_path) as file:
            # Stale offsets would give wrong rows without any error.
            if (version := _version(file)) != self._version:
                digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
                require(digest == self.digest, f"{self.path}: changed while in use. Start again, on a copy.")
                self._version = version
                file.seek(0)
            yield file


def _version(file: BinaryIO) -> tuple[int, int]:
    """Return a file's size and time of change, which tell cheaply that it is unchanged."""
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class _TextTable(Table):
    """A JSON or CSV file, indexed by the byte offset of each row in a file of JSON lines.

    Plain JSON lines are read in place. Any other file is converted once, into a temporary file that has no name. That
    copy is not pickled, so a process that receives the table converts the file again when it first needs a row.
    """

    def __init__(self, path: Path, columns: Collection[str], *, is_gzipped: bool) -> None:
        super().__init__(path)
        self._columns, self._is_gzipped = list(columns), is_gzipped
        self._is_csv = _inner_suffix(path) in _CSV_SUFFIXES
        self._copy: tuple[IO[bytes], int] | None = None  # the temporary file, and where this table starts in it
        with self._open() as file:
            index = None if is_gzipped or self._is_csv else index_json_lines(file)
        self._is_converted = index is None
        self._offsets, self._lines = index or self._convert()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_copy": None}

    def __len__(self) -> int:
        return len(self._lines)

    def take(self, indices: Sequence[int]) -> list[Cells]:
        return list(self._read(indices))

    def between(self, start: int, stop: int) -> Iterator[Cells]:
        return self._read(range(start, stop))

    def where(self, index: int) -> str:
        line = self._lines[index]
        neighbours = (self._lines[index - 1], self._lines[(index + 1) % len(self)])
        if len(self) > 1 and line in neighbours:
            return f"{self.path}, line {line}, row {index % len(self) + 1}"
        return f"{self.path}, line {line}"

    def _read(self, indices: Iterable[int]) -> Iterator[Cells]:
        if self._is_converted and self._copy is None:
            self._convert()
        with self._open() as original:
            file, base = self._copy or (original, 0)
            for index in indices:
                start, end = self._offsets[index], self._offsets[index + 1]
                # Forked ranks have one position in the file between them, and `pread` leaves it alone.
                line = os.pread(file.fileno(), end - start, base + start)
                yield json.loads(line.decode().strip(PADDING))

    def _convert(self) -> "tuple[array[int], array[int]]":
        """Check the rows and copy them as JSON lines. Return (byte offsets with the end last, line numbers)."""
        offsets, lines = array("q", [0]), array("q")
        with self._open() as file:
            try:
                text = as_text(cast(BinaryIO, gzip.open(file)) if self._is_gzipped else file)  # noqa: SIM115
                rows = CsvReader(self.path, text, self._columns) if self._is_csv else JsonReader(self.path, text)
                temporary = _temporary_file()
                with open(temporary.fileno(), "ab", closefd=False) as copy:
                    base = copy.tell()
                    for line, row in rows:
                        offsets.append(offsets[-1] + copy.write(f"{row}\n".encode()))
                        lines.append(line)
            except (OSError, EOFError, zlib.error) as error:
                raise InputError(
                    f"{self.path}: can't be unpacked ({error}). Copy it again; or, if {tempfile.gettempdir()} is "
                    "full, set TMPDIR to a folder with room."
                ) from None
        self.title = rows.title if isinstance(rows, CsvReader) else ""
        self._copy = temporary, base
        return offsets, lines


def _temporary_file() -> IO[bytes]:
    """Return the file that this thread appends converted tables to. It goes when the last of those tables does.

    A file for each table would run out of descriptors in a folder of many shards.
    """
    thread = threading.get_native_id()  # A fork gets a new one, so no file has two writers.
    file = _TEMPORARY_FILES.get(thread)
    if file is None:
        file = _TEMPORARY_FILES[thread] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    return file


class _ParquetTable(Table):
    """A Parquet file, read by row group. Arrow's threads stay off, since its pool doesn't survive a fork."""

    is_padded = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._metadata: pq.FileMetaData | None = None
        with self._parquet() as file:
            self._metadata = file.metadata
            self._check_fields(list(file.schema_arrow), depth=1)
            groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
            require(
                all(group.total_byte_size <= MAX_ROW_GROUP_BYTES for group in groups),
                f"{path}: a row group is over {MAX_ROW_GROUP_BYTES:,} bytes. Write it with a smaller row_group_size.",
            )
            self._starts = array("q", accumulate((group.num_rows for group in groups), initial=0))
            for group in range(len(groups)):
                for batch in file.iter_batches(_BATCH_ROWS, row_groups=[group], use_threads=False):
                    batch.validate(full=True)

    def __len__(self) -> int:
        return self._starts[-1]

    def take(self, indices: Sequence[int]) -> list[Cells]:
        found = {}
        for index in sorted(indices):
            group = bisect_right(self._starts, index) - 1
            found[index] = _row_group(self, group).slice(index - self._starts[group], 1).to_pylist()[0]
        return [found[index] for index in indices]

    def between(self, start: int, stop: int) -> Iterator[Cells]:
        with self._parquet() as file:
            for group in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
                at = self._starts[group]
                for batch in file.iter_batches(_BATCH_ROWS, row_groups=[group], use_threads=False):
                    yield from batch[max(0, start - at) : max(0, stop - at)].to_pylist()
                    at += len(batch)

    def where(self, index: int) -> str:
        return f"{self.path}, row {range(len(self))[index] + 1}"

    def read_group(self, group: int) -> pa.Table:
        with self._parquet() as file:
            return file.read_row_group(group, use_threads=False)

    def _check_fields(self, fields: list[pa.Field], depth: int) -> None:
        """Refuse a schema with a repeated name or with too many levels."""
        require(depth <= MAX_DEPTH, f"{self.path}: a column is {TOO_DEEP}")
        name = first_repeated(field.name for field in fields)
        require(name is None, f"{self.path}: the column {brief(name)} appears twice. Rename or delete one.")
        for field in fields:
            if field.type.num_fields:
                self._check_fields([field.type.field(i) for i in range(field.type.num_fields)], depth + 1)

    @contextmanager
    def _parquet(self) -> Iterator[pq.ParquetFile]:
        """Open the file with Arrow, and turn Arrow's errors into an `InputError`."""
        with self._open() as file:
            try:
                yield pq.ParquetFile(
                    file,
                    metadata=self._metadata,
                    pre_buffer=False,
                    buffer_size=_BLOCK_BYTES,
                    page_checksum_verification=True,
                )
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                cause = brief(str(error), 200)
                raise InputError(f"{self.path}: not valid Parquet ({cause}). Copy or export it again.") from None


@lru_cache(maxsize=1)
def _row_group(table: _ParquetTable, group: int) -> pa.Table:
    """Read a row group. Only the latest one is cached, however many files there are."""
    return table.read_group(group)
