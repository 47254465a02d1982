"""Finds the header of a CSV file and checks its rows, holding one row at a time."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from megatron_rl.base.errors import InputError, brief
from megatron_rl.data.text_files import MAX_RECORD_CHARS, check_decoded, check_record_size, error_at, first_repeated
from megatron_rl.text.cells import normalize_name

_QUOTED = re.compile(r'"[^"]*(?:"|$)')
_DELIMITERS = ",;\t|"
_DECLARED_DELIMITER = re.compile(r'"?sep=([^"\w\r\n])"?[,;\s]*', re.IGNORECASE)
_NO_DELIMITER = "\x1f"  # The csv module insists on one.
_COLUMN_NAMES = re.compile(r"[a-zA-Z_][\w.]*(?:[,;\t|][a-zA-Z_][\w.]*)+\s*", re.ASCII)
_TITLE_REMEDY = "If a title stands above the column names, set rl.prompt_column to one of them, or delete it."
_MAX_TITLE_LINES = 100
_MAX_TITLE_CHARS = 2**16  # in one line


class CsvReader:
    """Reads the rows below a header. `columns` are the names that tell the header from a title above it.

    Only the header decides the delimiter. `csv.Sniffer` would guess it from the prompts' punctuation.
    """

    def __init__(self, path: Path, file: TextIO, columns: Collection[str]) -> None:
        self.title = ""  # the lines that are skipped above the header
        self._path, self._file = path, file
        self._columns = {normalize_name(name) for name in columns}
        self._delimiter = _NO_DELIMITER
        self._skips_spaces = False
        self._record: list[str] = []  # the lines of the row that is being read
        # The limit is global, and its default of 128 KiB is less than a long prompt.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
        self._header_line = self._find_header()

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Yield the number of each row's first line, and the row as one line of JSON."""
        if self._header_line is None:
            return
        rows = self._rows(self._header_line)
        header_line, header = next(rows, (0, []))
        names = [normalize_name(cell) for cell in header]
        if name := first_repeated(filter(None, names)):
            raise error_at(self._path, header_line, f"the column {brief(name)} appears twice. Rename or delete one.")
        # Encoding the names once, and each cell alone, is faster than encoding a dict for each row.
        prefixes = [(index, f"{json.dumps(name)}:") for index, name in enumerate(names) if name]
        is_one_column = self._delimiter == _NO_DELIMITER
        # Under a title, a table looks like one column that starts with names, or has a delimiter in every row.
        suspects = set(_DELIMITERS) if is_one_column else set()
        count = first_width = 0
        for count, (line, cells) in enumerate(rows, 1):
            if count == 1:
                first_width = len(cells)
                if is_one_column and _COLUMN_NAMES.fullmatch(self._record[0]):
                    raise self._one_column_error("the next row looks like column names", header_line)
            self._check_row(names, cells, line, first_width)
            if suspects:
                suspects.intersection_update(_QUOTED.sub("", "".join(self._record)))
            members = [prefix + json.dumps(cells[index]) for index, prefix in prefixes]
            yield line, "{" + ",".join(members) + "}"
        if suspects and count > 1:
            raise self._one_column_error(f"every row holds {min(suspects)!r}", header_line)

    def _find_header(self) -> int | None:
        """Choose the delimiter, and return the header's line number, or None if the file holds nothing.

        The header is the first line that names a column which is read, or else the first line.
        """
        candidates: list[tuple[int, str]] = []
        declared, header, most_names = "", 0, 0
        for number, text in enumerate(self._lines(1), 1):
            self._record.clear()
            if not (declared or most_names) and (found := _DECLARED_DELIMITER.fullmatch(text)):
                declared = found[1]
            elif text.strip(_DELIMITERS + '" \n'):
                candidates.append((number, text))
                # Metadata such as "Prompt,v2" names a column too, so a later line wins if it names more.
                if (names := self._count_names(text, declared or _DELIMITERS)) > most_names:
                    header, most_names = len(candidates) - 1, names
                if most_names and text.count('"') % 2:
                    break  # The next lines are inside a cell.
                if len(candidates) == _MAX_TITLE_LINES or len(text) > _MAX_TITLE_CHARS or not self._columns:
                    break
        if not candidates:
            return None
        number, text = candidates[header]
        if declared:
            self._delimiter = declared
        else:
            self._choose_delimiter(text, number)
        self.title = "".join(above for _, above in candidates[:header])
        return number

    def _count_names(self, line: str, delimiters: str) -> int:
        """Count the wanted column names in a possible header line, under the delimiter that finds the most."""
        rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for delimiter in delimiters)
        return max(len(self._columns.intersection(map(normalize_name, cells))) for cells in rows)

    def _choose_delimiter(self, header: str, line: int) -> None:
        unquoted = _QUOTED.sub("_", header)
        found = [delimiter for delimiter in _DELIMITERS if delimiter in unquoted]
        if "\t" in found and self._path.name.lower().endswith((".tsv", ".tsv.gz")):
            found = ["\t"]
        if len(found) > 1:
            both = " and ".join(map(repr, found))
            message = f"the header holds {both}. Name the delimiter in a first line such as sep=;"
            raise error_at(self._path, line, message)
        if found:
            self._delimiter = found[0]
            # A header typed as "prompt, answer" shows that the space belongs to the delimiter.
            self._skips_spaces = unquoted.count(self._delimiter + " ") == unquoted.count(self._delimiter)

    def _check_row(self, names: list[str], cells: list[str], line: int, first_width: int) -> None:
        """Refuse a row that doesn't fit the header. `first_width` counts the cells of the first row."""
        # One row with an extra empty cell may be a split prompt; all rows with one are a trailing delimiter.
        widths = (len(names), first_width) if len(names) > 1 else (1,)
        if len(cells) not in widths or any(names[len(cells) :]) or any(map(str.strip, cells[len(names) :])):
            raise error_at(
                self._path,
                line,
                f"{len(cells)} cell(s), but the header {brief(names)} has {len(names)}. Give every column a cell, "
                f"and put double quotes around cells that hold {self._delimiter!r} or a line break. {_TITLE_REMEDY}",
            )
        if not all(names):
            self._check_unnamed_columns(names, cells, line)
        # A long first cell rules a header out, which spares normalizing every prompt.
        may_be_header = len(names) > 1 and len(cells[0].strip()) < len(names[0]) + 32
        if may_be_header and all(normalize_name(cell) == name for name, cell in zip(names, cells, strict=False)):
            raise error_at(self._path, line, "the header is repeated, as when files are joined. Delete this line.")

    def _check_unnamed_columns(self, names: list[str], cells: list[str], line: int) -> None:
        """Refuse a value in a column without a name, unless it is a row number in the first column."""
        for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
            is_index = number == 1 and cell.isdigit()  # pandas and R write theirs without a name.
            if not name and cell.strip() and not is_index:
                message = f"column {number} holds {brief(cell)} but has no name. Name it. {_TITLE_REMEDY}"
                raise error_at(self._path, line, message)

    def _one_column_error(self, doubt: str, line: int) -> InputError:
        remedy = f"{_TITLE_REMEDY} If there is only one column, put its cells in double quotes."
        return error_at(self._path, line, f"one column is named, but {doubt}. {remedy}")

    def _rows(self, first_line: int) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of each row that isn't empty, from `first_line` on."""
        lines = self._lines(first_line)
        line = first_line
        try:
            for cells in csv.reader(lines, delimiter=self._delimiter, skipinitialspace=self._skips_spaces, strict=True):
                if any(map(str.strip, cells)):
                    yield line, cells
                line += len(self._record)
                self._record.clear()
        except csv.Error:
            remedy = 'Close each quoted cell, and write a quote inside it as "".'
            title = f" {_TITLE_REMEDY}" if self._delimiter == _NO_DELIMITER else ""
            message = f"a quoted cell is left open, or text follows it. {remedy}{title}"
            raise error_at(self._path, line, message) from None

    def _lines(self, first_line: int) -> Iterator[str]:
        """Yield the lines from `first_line` on, and add each to `_record`, which the caller clears after a row."""
        self._file.seek(0)
        lines = iter(lambda: self._file.readline(MAX_RECORD_CHARS + 1), "")
        chars = 0
        for number, text in islice(enumerate(lines, 1), first_line - 1, None):
            chars = len(text) + (chars if self._record else 0)
            check_decoded(text, self._path, number)
            check_record_size(chars, self._path, number - len(self._record))
            self._record.append(text)
            yield text
