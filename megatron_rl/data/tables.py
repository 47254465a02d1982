"""The rows of a JSON, CSV or Parquet file: checked when it is opened, and read from disk when they are needed."""

import gzip
import hashlib
import os
import shutil
import tempfile
import zlib
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import IO, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.data.readers import MAX_DEPTH, TOO_DEEP, CsvRecords, JsonRecords, Records, repeated
from megatron_rl.data.text_files import open_bytes
from megatron_rl.text.cells import column, normalize_name

__all__ = ["column", "key"]
key = normalize_name

Cells = dict[str, object]

MAX_ROW_GROUP_BYTES = 4 * 2**30

_TEXT_FORMATS = dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonRecords) | dict.fromkeys((".csv", ".tsv"), CsvRecords)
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


@dataclass(frozen=True)
class Row:
    """A row's cells, and where they come from."""

    cells: Mapping[str, object]
    where: str
    source: str | None = None  # the name of its set
    is_padded: bool = False  # A null in a nested object may be the file format's, not the author's.


def is_table(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" or _inner_suffix(path) in _TEXT_FORMATS


def _inner_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_table(path: str | Path, columns: Collection[str] = ()) -> "Table":
    """Read the whole file once, so that a malformed row is an `InputError` now and not hours into a run.

    `columns` are the names that will be read. They tell a CSV file's header from a title above it.
    """
    path = Path(path).expanduser()
    suffix = _inner_suffix(path)
    with open_bytes(path) as file:
        head = file.read(32)
    is_gzipped = path.suffix.lower() == ".gz" and head.startswith(_GZIP) and suffix in _TEXT_FORMATS
    require(suffix not in _PICKLE_SUFFIXES, f"{path}: pickles can run code when loaded, so none is read. {_REMEDY}")
    for magic, kind in _OTHER_FORMATS.items():
        require(is_gzipped or not head.startswith(magic), f"{path}: this is {kind}. {_REMEDY}")
    require(suffix in _TEXT_FORMATS or suffix == ".parquet", f"{path}: unknown suffix '{suffix}'. {_REMEDY}")
    require(head, f"{path}: the file is empty. Add at least one row.")
    text_table = _GzipTable if is_gzipped else _TextTable
    table = _ParquetTable(path) if suffix == ".parquet" else text_table(path, _TEXT_FORMATS[suffix](path, columns))
    header = " below the line of column names" if suffix in (".csv", ".tsv") else ""
    require(len(table), f"{path}: the file has no rows. Add at least one{header}.")
    return table


class Table(ABC):
    """Holds no open file between reads, so it survives a fork. `digest` is the SHA-256 of the file, in hex."""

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
        """Rows from anywhere, read together."""

    @abstractmethod
    def between(self, start: int, stop: int) -> Iterator[Cells]:
        """Rows in order, of which few are held at once."""

    @abstractmethod
    def where(self, index: int) -> str:
        """The place of a row, for messages: "data/p.jsonl, line 12"."""

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        with open_bytes(self._absolute_path) as file:
            # Stale offsets would give wrong rows without any error.
            if (version := _version(file)) != self._version:
                digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
                require(digest == self.digest, f"{self.path}: changed while in use. Start again, on a copy.")
                self._version = version
                file.seek(0)
            yield file


def _version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class _TextTable(Table):
    def __init__(self, path: Path, records: Records) -> None:
        super().__init__(path)
        self._records = records
        self._starts, self._ends, self._lines = array("q"), array("q"), array("q")
        with self._text() as file:
            for span in records.scan(file):
                self._starts.append(span.start)
                self._ends.append(span.end)
                self._lines.append(span.line)
        self.title = records.title

    def __len__(self) -> int:
        return len(self._starts)

    def take(self, indices: Sequence[int]) -> list[Cells]:
        with self._text() as file:
            return [self._parse(file, index) for index in indices]

    def between(self, start: int, stop: int) -> Iterator[Cells]:
        with self._text() as file:
            for index in range(start, stop):
                yield self._parse(file, index)

    def where(self, index: int) -> str:
        line = self._lines[index]
        shares_line = len(self) > 1 and line in (self._lines[index - 1], self._lines[(index + 1) % len(self)])
        return f"{self.path}, line {line}" + (f", row {index % len(self) + 1}" if shares_line else "")

    def _text(self) -> AbstractContextManager[BinaryIO]:
        return self._open()

    def _parse(self, file: BinaryIO, index: int) -> Cells:
        # By `pread`, since forked ranks share the position in an unpacked file.
        data = os.pread(file.fileno(), self._ends[index] - self._starts[index], self._starts[index])
        return self._records.parse(data.decode(self._records.encoding))


class _GzipTable(_TextTable):
    """gzip can't be read out of order, so it is unpacked into a temporary file that has no name."""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_unpacked"}

    def _text(self) -> AbstractContextManager[BinaryIO]:
        return open(self._unpacked.fileno(), "rb", closefd=False)

    @cached_property
    def _unpacked(self) -> IO[bytes]:
        unpacked = tempfile.TemporaryFile()  # noqa: SIM115
        with self._open() as file:
            try:
                shutil.copyfileobj(gzip.GzipFile(fileobj=file), unpacked)
                unpacked.flush()
            except (OSError, EOFError, zlib.error) as error:
                raise InputError(
                    f"{self.path}: can't be unpacked ({error}). Copy it again; or, if {tempfile.gettempdir()} is "
                    "full, set TMPDIR to a folder with room."
                ) from None
        return unpacked


class _ParquetTable(Table):
    """Arrow's threads stay off: its pool doesn't outlive a fork."""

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
        require(depth <= MAX_DEPTH, f"{self.path}: a column is {TOO_DEEP}")
        name = repeated(field.name for field in fields)
        require(name is None, f"{self.path}: the column {brief(name)} appears twice. Rename or delete one.")
        for field in fields:
            if field.type.num_fields:
                self._check_fields([field.type.field(i) for i in range(field.type.num_fields)], depth + 1)

    @contextmanager
    def _parquet(self) -> Iterator[pq.ParquetFile]:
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
    """One is held for all files together, however many shards there are."""
    return table.read_group(group)
