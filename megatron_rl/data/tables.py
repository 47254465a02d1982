"""The rows of a JSON, CSV or Parquet file: checked when it is opened, and read from disk when they are needed."""

import hashlib
import os
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from megatron_rl.data.records import MAX_DEPTH, TOO_DEEP, CsvRecords, JsonRecords, Records, Row, key, repeated
from megatron_rl.data.text_files import open_bytes
from megatron_rl.errors import InputError, brief, require

__all__ = ["Table", "column", "key", "open_table"]

MAX_ROW_GROUP_BYTES = 4 * 2**30

_TEXT_FORMATS = dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonRecords) | dict.fromkeys((".csv", ".tsv"), CsvRecords)
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth")
_OTHER_FORMATS = {
    b"\x80": "a pickle, which can run code when loaded",
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\x1f\x8b": "a gzip archive",
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the data",
}
_REMEDY = "Use a .jsonl, .ndjson, .json, .csv, .tsv or .parquet file."
_BLOCK_BYTES = 2**16
_BATCH_ROWS = 256
_MISSING = object()


def open_table(path: str | Path) -> "Table":
    """Reads the whole file once, so that a malformed row is an `InputError` now and not hours into a run."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    with open_bytes(path) as file:
        head = file.read(32)
    require(suffix not in _PICKLE_SUFFIXES, f"{path}: pickles can run code when loaded, so none is read. {_REMEDY}")
    for magic, kind in _OTHER_FORMATS.items():
        require(not head.startswith(magic), f"{path}: this is {kind}. {_REMEDY}")
    require(suffix in _TEXT_FORMATS or suffix == ".parquet", f"{path}: unknown suffix '{suffix}'. {_REMEDY}")
    require(head, f"{path}: the file is empty. Add at least one row.")
    table = _ParquetTable(path) if suffix == ".parquet" else _TextTable(path, _TEXT_FORMATS[suffix](path))
    header = " below the line of column names" if suffix in (".csv", ".tsv") else ""
    require(len(table), f"{path}: the file has no rows. Add at least one{header}.")
    return table


def column(row: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """The value under `name`, else under a name with the same `key`, else along a dotted path such as "a.b"."""
    if name in row:
        return row[name]
    wanted = key(name)
    if matches := [found for found in row if key(found) == wanted]:
        require(len(matches) == 1, f"The column '{name}' could be any of {brief(matches)}. Spell it exactly.")
        return row[matches[0]]
    # A name may itself hold dots, so each one is tried as the step down.
    for dot in (i for i, char in enumerate(name) if char == "."):
        parent = column(row, name[:dot])
        if isinstance(parent, Mapping) and (value := column(parent, name[dot + 1 :], _MISSING)) is not _MISSING:
            return value
    return default


class Table(ABC):
    """Holds no open file between reads, so it survives a fork. `digest` is the SHA-256 of the file, in hex."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute_path = path.absolute()
        with open_bytes(path) as file:
            self._version = _version(file)
            self.digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Row]: ...

    @abstractmethod
    def where(self, index: int) -> str:
        """The place of a row, for messages: "data/p.jsonl, line 12"."""

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        with open_bytes(self._absolute_path) as file:
            # Stale offsets would give wrong rows without any error.
            require(_version(file) == self._version, f"{self.path}: changed while in use. Start again, on a copy.")
            yield file


def _version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class _TextTable(Table):
    def __init__(self, path: Path, records: Records) -> None:
        super().__init__(path)
        self._records = records
        self._starts, self._ends, self._lines = array("q"), array("q"), array("q")
        with self._open() as file:
            for span in records.scan(file):
                self._starts.append(span.start)
                self._ends.append(span.end)
                self._lines.append(span.line)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Row:
        return self._parse(self._read(self._starts[index], self._ends[index]))

    def __iter__(self) -> Iterator[Row]:
        block, block_start = b"", 0
        for start, end in zip(self._starts, self._ends, strict=True):
            if end > block_start + len(block):
                block, block_start = self._read(start, max(end, start + _BLOCK_BYTES)), start
            yield self._parse(block[start - block_start : end - block_start])

    def where(self, index: int) -> str:
        line = self._lines[index]
        shares_line = len(self) > 1 and line in (self._lines[index - 1], self._lines[(index + 1) % len(self)])
        return f"{self.path}, line {line}" + (f", row {index % len(self) + 1}" if shares_line else "")

    def _read(self, start: int, end: int) -> bytes:
        with self._open() as file:
            file.seek(start)
            return file.read(end - start)

    def _parse(self, data: bytes) -> Row:
        return self._records.parse(data.decode(self._records.encoding))


class _ParquetTable(Table):
    """Arrow's threads stay off: its pool doesn't outlive a fork."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._metadata: Any = None
        self._cached: tuple[int, Any] = (-1, None)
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

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        group = bisect_right(self._starts, index) - 1
        return self._group(group).slice(index - self._starts[group], 1).to_pylist()[0]

    def __iter__(self) -> Iterator[Row]:
        for group in range(len(self._starts) - 1):
            for batch in self._group(group).to_batches(_BATCH_ROWS):
                yield from batch.to_pylist()

    def where(self, index: int) -> str:
        return f"{self.path}, row {range(len(self))[index] + 1}"

    def _group(self, group: int) -> Any:
        cached, rows = self._cached
        if cached != group:
            with self._parquet() as file:
                rows = file.read_row_group(group, use_threads=False)
            self._cached = group, rows
        return rows

    def _check_fields(self, fields: list[Any], depth: int) -> None:
        require(depth <= MAX_DEPTH, f"{self.path}: a column is {TOO_DEEP}")
        name = repeated(field.name for field in fields)
        require(name is None, f"{self.path}: the column {brief(name)} appears twice. Rename or delete one.")
        for field in fields:
            if field.type.num_fields:
                self._check_fields([field.type.field(i) for i in range(field.type.num_fields)], depth + 1)

    @contextmanager
    def _parquet(self) -> Iterator[Any]:
        with self._open() as file:
            try:
                yield pq.ParquetFile(file, metadata=self._metadata, pre_buffer=False, page_checksum_verification=True)
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                cause = brief(str(error), 200)
                raise InputError(f"{self.path}: not valid Parquet ({cause}). Copy or export it again.") from None
