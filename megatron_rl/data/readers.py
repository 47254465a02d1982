"""Finds and checks the records of a JSON or CSV file in one pass, holding one record at a time."""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megatron_rl.base.errors import InputError, brief
from megatron_rl.data.text_files import check_decoded, open_text, unify_newlines
from megatron_rl.text.cells import normalize_name

MAX_RECORD_CHARS = 64 * 2**20
MAX_DEPTH = 32
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep. Flatten it."

_CHUNK_CHARS = 2**16
_JSON_GAP = re.compile(r"[\s,\ufeff]*")  # Joining files leaves byte order marks between records.
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_QUOTED = re.compile(r'"[^"]*(?:"|$)')
_DELIMITERS = ",;\t|"
_DECLARED_DELIMITER = re.compile(r'"?sep=([^"\w\r\n])"?[,;\s]*', re.IGNORECASE)
_NO_DELIMITER = "\x1f"  # The csv module insists on one.
_COLUMN_NAMES = re.compile(r"[a-zA-Z_][\w.]*(?:[,;\t|][a-zA-Z_][\w.]*)+\s*", re.ASCII)
_TITLE_REMEDY = "If a title stands above the column names, set rl.prompt_column to one of them, or delete it."
_MAX_TITLE_LINES = 100

Row = dict[str, Any]


class Span(NamedTuple):
    """A record's bytes in its file, and its first line."""

    start: int
    end: int
    line: int


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


class Records:
    """A position in a text file. `scan` checks every record; `parse` then turns the text of one into its row."""

    def __init__(self, path: Path, columns: Collection[str] = ()) -> None:
        self.path = path
        self.title = ""  # the lines that were skipped above the header
        self._columns = {normalize_name(name) for name in columns}
        self.encoding = "utf-8"
        self._offset = 0
        self._line = 1

    def scan(self, file: BinaryIO) -> Iterator[Span]:
        self._file, self._offset = open_text(file)
        self.encoding = self._file.encoding
        with self._file:
            yield from self._spans()
        del self._file  # Even a closed file can't be pickled.

    def parse(self, text: str) -> Row:
        raise NotImplementedError

    def _spans(self) -> Iterator[Span]:
        raise NotImplementedError

    def _error(self, message: str, line: int | None = None) -> InputError:
        return InputError(f"{self.path}, line {line or self._line}: {message}")

    def _check_size(self, chars: int, line: int) -> None:
        if chars > MAX_RECORD_CHARS:
            raise self._error(f"a record is over {MAX_RECORD_CHARS:,} characters. Close its quote, or split it.", line)


class JsonRecords(Records):
    """Objects one after another, or in one array, however they are spread over lines."""

    _buffer = ""
    _position = 0
    _after_cr = False

    def parse(self, text: str) -> Row:
        return json.loads(text)

    def _spans(self) -> Iterator[Span]:
        decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
        if in_array := self._peek() == "[":
            self._take(self._position + 1)
        while self._peek() == "{":
            start, line = self._offset, self._line
            self._take(self._object_end(decoder))
            yield Span(start, self._offset, line)
        if in_array and not self._peek():
            raise self._error("the array has no closing ']'. The file may be cut short: copy or export it again.")
        if in_array and self._peek() == "]":
            self._take(self._position + 1)
            if self._peek():
                raise self._error('text follows the array. Write one array, or one object a line: {"messages": [...]}.')
        if self._peek():
            found = brief(self._buffer[self._position :].partition("\n")[0].rstrip(), 40)
            raise self._error(f'expected an object, found {found}. Write each row like {{"prompt": "..."}}.')

    def _object_end(self, decoder: json.JSONDecoder) -> int:
        while True:
            try:
                row, end = decoder.raw_decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                # The decoder blames the start of a token that the buffer cuts, such as -Infinity or a string.
                if error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated string"):
                    self._check_size(len(self._buffer) - self._position, self._line)
                    if self._refill():
                        continue
                line = self._line + self._buffer.count("\n", self._position, error.pos)
                near = brief(self._buffer[max(self._position, error.pos - 20) : error.pos + 20])
                cause = f"invalid JSON near {near}: {error.msg.removesuffix(' at')}"
                raise self._error(
                    f"{cause}. Check the quotes, commas and brackets of the record that starts on line {self._line}.",
                    line,
                ) from None
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except InputError as error:
                raise self._error(str(error)) from None
            except ValueError:
                raise self._error("an integer has too many digits. Put it in quotes.") from None
        self._check_object(row, self._buffer[self._position : end])
        return end

    def _check_object(self, row: Row, text: str) -> None:
        self._check_size(len(text), self._line)
        if text.count("{") + text.count("[") > MAX_DEPTH and _depth(row) > MAX_DEPTH:
            raise self._error(TOO_DEEP)
        if _SURROGATE_ESCAPE.search(text):
            try:
                json.dumps(row, ensure_ascii=False).encode()
            except UnicodeEncodeError as error:  # Tokenizers crash on these.
                half = error.object[error.start]
                raise self._error(f"{half!r} is half of a character, such as a cut emoji. Remove it.") from None

    def _peek(self) -> str:
        """Moves to the next character that matters and returns it, or "" at the end of the file."""
        while True:
            gap = _JSON_GAP.match(self._buffer, self._position)
            assert gap
            self._take(gap.end())
            if self._position < len(self._buffer) or not self._refill():
                return self._buffer[self._position : self._position + 1]

    def _take(self, end: int) -> None:
        text = self._buffer[self._position : end]
        self._position = end
        self._offset += len(text.encode(self.encoding))
        self._line += text.count("\n")

    def _refill(self) -> bool:
        rest = self._buffer[self._position :]
        # Doubling keeps the repeated decoding of a long record linear.
        chunk = self._file.read(min(max(_CHUNK_CHARS, len(rest)), MAX_RECORD_CHARS + 1 - len(rest)))
        if not chunk:
            return False
        # Every line end becomes one "\n" without a change of length, so offsets stay true.
        if self._after_cr and chunk[0] == "\n":
            chunk = " " + chunk[1:]
        self._after_cr = chunk[-1] == "\r"
        self._buffer, self._position = rest + chunk.replace("\r\n", "\n ").replace("\r", "\n"), 0
        check_decoded(self._buffer, self.path, self._line)
        return True


def _unique_keys(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise InputError(f"the key {brief(repeated(name for name, _ in pairs))} appears twice. Keep one.")
    return row


def _depth(row: Row) -> int:
    depth = 0
    level: list[Any] = [row]
    while level:
        values = (value for parent in level for value in (parent.values() if isinstance(parent, dict) else parent))
        depth, level = depth + 1, [value for value in values if isinstance(value, dict | list)]
    return depth


class CsvRecords(Records):
    """A header and its rows. Only the header decides the delimiter, since prompts are full of punctuation."""

    def parse(self, text: str) -> Row:
        cells = next(self._reader([unify_newlines(text)]))
        return {name: cell for name, cell in zip(self._names, cells, strict=False) if name}

    def _spans(self) -> Iterator[Span]:
        # The limit is global, and its default of 128 KiB is less than a long prompt.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
        self._record: list[str] = []
        if not self._find_header():
            return
        rows = self._rows(self._lines())
        if not (first := next(rows, None)):
            return
        self._read_header(*first)
        one_column = self._delimiter == _NO_DELIMITER
        # Under a title, a table looks like one column that starts with names, or has a delimiter in every row.
        suspects = set(_DELIMITERS) if one_column else set()
        count = width = 0
        for count, (cells, span) in enumerate(rows, 1):
            if count == 1:
                width = len(cells)
                if one_column and _COLUMN_NAMES.fullmatch(self._record[0]):
                    raise self._one_column_error("the next row looks like column names", first[1].line)
            self._check_row(cells, span.line, width)
            if suspects:
                suspects.intersection_update(_QUOTED.sub("", "".join(self._record)))
            yield span
        if suspects and count > 1:
            raise self._one_column_error(f"every row holds {min(suspects)!r}", first[1].line)

    def _find_header(self) -> bool:
        """Move to the header, and choose the delimiter. Return False if the file holds nothing.

        The header is the first line that names a column which is read, or else the first line.
        """
        lines: list[tuple[str, int, int]] = []  # each with its offset and its number
        declared, header, most_names = "", 0, 0
        for text in self._lines():
            self._record.clear()
            if not (declared or most_names) and (found := _DECLARED_DELIMITER.fullmatch(text)):
                declared = found[1]
            elif text.strip(_DELIMITERS + '" \r\n'):
                lines.append((text, self._offset - len(text.encode(self.encoding)), self._line - 1))
                # Metadata such as "Prompt,v2" names a column too, so a later line wins if it names more.
                if (names := self._count_names(text, declared or _DELIMITERS)) > most_names:
                    header, most_names = len(lines) - 1, names
                if most_names and text.count('"') % 2:
                    break  # The next lines are inside a cell.
                if len(lines) == _MAX_TITLE_LINES or len(text) > _CHUNK_CHARS or not self._columns:
                    break
        if not lines:
            return False
        text, self._offset, self._line = lines[header]
        self._file.seek(self._offset)
        if declared:
            self._delimiter, self._padded = declared, False
        else:
            self._choose_delimiter(text, self._line)
        self.title = "".join(above for above, _, _ in lines[:header])
        return True

    def _count_names(self, line: str, delimiters: str) -> int:
        """Count the columns which are read that a line names, under the delimiter that gives the most."""
        rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for delimiter in delimiters)
        return max(len(self._columns.intersection(map(normalize_name, cells))) for cells in rows)

    def _one_column_error(self, doubt: str, line: int) -> InputError:
        remedy = f"{_TITLE_REMEDY} If there is only one column, put its cells in double quotes."
        return self._error(f"one column is named, but {doubt}. {remedy}", line)

    def _choose_delimiter(self, header: str, line: int) -> None:
        bare = _QUOTED.sub("_", header)
        found = [delimiter for delimiter in _DELIMITERS if delimiter in bare]
        if "\t" in found and self.path.name.lower().endswith((".tsv", ".tsv.gz")):
            found = ["\t"]
        if len(found) > 1:
            both = " and ".join(map(repr, found))
            raise self._error(f"the header holds {both}. Name the delimiter in a first line such as sep=;", line)
        self._delimiter = found[0] if found else _NO_DELIMITER
        # A header typed as "prompt, answer" shows that the space belongs to the delimiter.
        self._padded = bool(found) and bare.count(self._delimiter + " ") == bare.count(self._delimiter)

    def _read_header(self, cells: list[str], span: Span) -> None:
        self._names = [normalize_name(cell) for cell in cells]
        if name := repeated(filter(None, self._names)):
            raise self._error(f"the column {brief(name)} appears twice. Rename or delete one.", span.line)
        self._needed = max((i + 1 for i, name in enumerate(self._names) if name), default=0)

    def _check_row(self, cells: list[str], line: int, first_width: int) -> None:
        names = self._names
        # One row with an extra empty cell may be a split prompt; all rows with one are a trailing delimiter.
        widths = (len(names), first_width) if len(names) > 1 else (1,)
        if len(cells) < self._needed or len(cells) not in widths or any(map(str.strip, cells[len(names) :])):
            raise self._error(
                f"{len(cells)} cell(s), but the header {brief(names)} has {len(names)}. Give every column a cell, "
                f"and put double quotes around cells that hold {self._delimiter!r} or a line break. {_TITLE_REMEDY}",
                line,
            )
        for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
            is_index = number == 1 and cell.isdigit()  # pandas and R write theirs without a name.
            if not name and cell.strip() and not is_index:
                raise self._error(
                    f"column {number} holds {brief(cell)} but has no name. Name it. {_TITLE_REMEDY}", line
                )
        if len(names) > 1 and all(normalize_name(cell) == name for name, cell in zip(names, cells, strict=False)):
            raise self._error("the header is repeated, as when files are joined. Delete this line.", line)

    def _rows(self, lines: Iterator[str]) -> Iterator[tuple[list[str], Span]]:
        reader = self._reader(lines)
        while True:
            start, line = self._offset, self._line
            self._record.clear()
            try:
                cells = next(reader, None)
            except csv.Error:
                remedy = 'Close each quoted cell, and write a quote inside it as "".'
                title = f" {_TITLE_REMEDY}" if self._delimiter == _NO_DELIMITER else ""
                raise self._error(f"a quoted cell is left open, or text follows it. {remedy}{title}", line) from None
            if cells is None:
                return
            if any(map(str.strip, cells)):
                yield cells, Span(start, self._offset, line)

    def _reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=self._padded, strict=True)

    def _lines(self) -> Iterator[str]:
        chars = 0
        while text := self._file.readline(MAX_RECORD_CHARS + 1):
            chars = len(text) + (chars if self._record else 0)
            check_decoded(text, self.path, self._line)
            self._check_size(chars, self._line - len(self._record))
            self._record.append(text)
            self._offset += len(text.encode(self.encoding))
            self._line += 1
            yield text
