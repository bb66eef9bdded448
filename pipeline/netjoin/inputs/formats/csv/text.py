"""Decode a CSV file and find its header."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from json import detect_encoding
from typing import NamedTuple

from netjoin.errors import InputError
from netjoin.inputs.files.file import File
from netjoin.inputs.names import match_name
from netjoin.inputs.schema import check_unique_names

ENCODING_REMEDY = (
    "a CSV file does not declare its encoding. Pass it, as in netjoin.Csv(path, encoding='cp1252') or "
    "--encoding cp1252 (--right-encoding for RIGHT), or save the file as CSV UTF-8"
)
UNDECODED = "\uffff"  # marks each byte that is not UTF-8, which is an error only in a column that is used
_MAX_HEAD_LENGTH = 1 << 20  # characters searched for the header
_MAX_HEADER_LINE = 100
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")

codecs.register_error("netjoin", lambda error: (f"{UNDECODED}{error.object[error.start]:x}", error.start + 1))


class CsvText(NamedTuple):
    """The text below the header of one file."""

    file: File
    side: str
    encoding: str | None
    delimiter: str = ","
    names: Sequence[str] = ()
    header_line: int = 0

    @property
    def description(self) -> str:
        return self.file.describe_location(self.side)

    @contextmanager
    def open(self) -> Iterator[io.TextIOWrapper]:
        with self.file.guard_read(self.side, "CSV"), io.BufferedReader(self.file.open_decompressed()) as stream:
            encoding = self.encoding or detect_encoding(stream.peek(4))
            is_default = not self.encoding and encoding.startswith("utf-8")
            try:
                lines = io.TextIOWrapper(stream, encoding, "netjoin" if is_default else "strict", newline="")
                for _ in range(self.header_line):
                    lines.readline()
                yield lines
            except UnicodeError as error:
                raise InputError(f"Cannot read {self.description} as CSV in {encoding}: {ENCODING_REMEDY}.") from error

    def find_line(self, row_index: int, value: str) -> int:
        """Return the line number of a cell, allowing for blank lines and multi-line values above it."""
        min_line = self.header_line + row_index + 1
        with self.open() as lines:
            numbered_lines = enumerate(islice(lines, row_index, None), min_line)
            return next((line_number for line_number, line in numbered_lines if value in line), min_line)


def find_header(text: CsvText, on: Sequence[str], spellings: Collection[str]) -> CsvText | None:
    """Return `text` below the first row that has the `on` columns under some delimiter, or None if it is empty.

    DuckDB's sniffer cannot be told those names, and prefers the delimiter that gives the most columns, which is the
    decimal comma in `1,5;2,5`. A name that differs only in case from one of `spellings` gets that spelling.
    """
    with text.open() as stream:
        head = stream.read(_MAX_HEAD_LENGTH).removeprefix("\ufeff")
    if not head.strip():
        return None
    lines = list(islice(io.StringIO(head, newline=""), _MAX_HEADER_LINE))
    rows = []
    for delimiter in ",\t;|":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # under the wrong delimiter a row is one field, which may be too long
            for cells in reader:
                names = [cell.strip() for cell in cells]
                # Below the first line, a row with a number is data, even if one of its cells spells a column name.
                if reader.line_num == 1 or not any(map(_NUMBER.fullmatch, set(names) - set(on))):
                    rows.append(text._replace(delimiter=delimiter, names=names, header_line=reader.line_num))

    def count_missing(row: CsvText) -> int:
        return len({*map(str.casefold, on)} - {*map(str.casefold, row.names)})

    def rank_row(row: CsvText) -> tuple[int, ...]:
        filled = [*filter(None, row.names)]
        is_title = not filled or (has_several_columns and len(filled) == 1 and filled[0] not in on)
        return count_missing(row), is_title, row.header_line, -len(row.names)

    has_several_columns = any(len(row.names) > 1 and not count_missing(row) for row in rows)
    header = min(rows, key=rank_row, default=text)
    check_unique_names([*filter(None, header.names)], text.description)
    renamed = {match_name(name, header.names): name for name in spellings if name not in header.names}
    names = [name if name in spellings else renamed.get(name, name) for name in header.names]
    if missing := [name for name in on if name not in names]:
        remedy = "It needs a header row with the `on` columns, separated by commas, tabs, semicolons or bars"
        if UNDECODED in "".join(names):
            remedy = f"That is not UTF-8, and {ENCODING_REMEDY}"
        raise InputError(
            f"There is no column {missing[0]!r} in {text.description}: "
            f"line {header.header_line} has {header.names[:20]!r:.300}. {remedy}."
        )
    return header._replace(names=[name or f"Unnamed: {index}" for index, name in enumerate(names)])
