"""Give each column the first format in a list that fits every cell, so that no value changes.

The casts are Arrow's, which are strict. DuckDB's accept 1_000 as a number, and drop the time or the zone of a cell.
"""

from bisect import bisect_left
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from netjoin.inputs.columns.column_types import classify_type
from netjoin.inputs.columns.numeric import is_number
from netjoin.inputs.formats.csv.text import UNDECODED, CsvText

_PADDING = " \t\xa0\u2007\u2009\u200b\u202f\u3000\ufeff"
_MISSING = r"^(|NA|N/A|n/a|#N/A|NULL|null|None|\\N)$"
_INTEGER = r"^[+-]?\d+$"
# Leading zeros, a plus sign and digits past a float's precision mark a code, such as a postcode or a phone number.
_CODE = rf"^[{_PADDING}]*(-?0\d|\+|(-?\d{{16,}}|\d+[eE]\d+)[{_PADDING}]*$)"
_DATE = r"^(\d{4}/|\w+[-/. ]\w+(, |[-/. ])\d{4}\b)"  # strptime alone would read 04/03/24 as the year 4
_AMBIGUOUS_DATE = r"^((0?[1-9]|1[0-2])[-/.]){2}\d{4}( [\w :.+-]*)?$"
_FRACTION = r"(:\d\d:\d\d)(\.\d+)"
_DATE_FORMATS = [
    ("%Y/%m/%d", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y"),
    ("%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y"),
    ("%m/%d/%Y", "%m-%d-%Y"),
]
_TIME_FORMATS = [" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", ""]
_SAMPLE_LENGTH = 100  # cells that are tried first, because a cast reads every cell before it reports a bad one
_MIN_HASH_LENGTH = 16

_INVALID = "Write plain numbers such as -1234.5, one in each column, or ISO 8601 times, all with a zone or none"
_THOUSANDS = "Its mark could be a decimal one or separate thousands. Write 1234 or 1.234, with commas between columns"
_DAY_OR_MONTH = "The day or the month could be first. Write dates as YYYY-MM-DD"
_ROUNDED = (
    "The column needs float64, which rounds integers from 2^53. Write only plain 64-bit integers, or give the large "
    "ones a decimal place to accept the rounding"
)


class CellFormat(NamedTuple):
    """An Arrow type, and how its values are written."""

    arrow_type: pa.DataType
    required: str = ""  # a regular expression that every cell matches
    excluded: str = ""  # one that no cell matches
    has_decimal_comma: bool = False
    date_formats: tuple[str, ...] = ()
    ambiguity: str = ""  # why such cells stay text, and the remedy

    def parse(self, cells: pa.Array) -> pa.Array:
        if pa.types.is_string(self.arrow_type):
            return trim_padding(cells)
        if cells.null_count == len(cells):
            return pa.nulls(len(cells), self.arrow_type)
        if self.date_formats:
            return self._parse_times(_normalize_cells(cells))
        if self.has_decimal_comma:  # a point must then fail
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        with suppress(pa.ArrowInvalid):  # normalising costs more than the cast, and few files need it
            return cells.cast(self.arrow_type)
        return _normalize_cells(cells).cast(self.arrow_type)

    def _parse_times(self, cells: pa.Array) -> pa.Array:
        if _match_any(cells, _FRACTION):  # strptime reads only integer seconds
            fractions = pc.replace_substring_regex(cells, f"^(?:.*{_FRACTION})?.*$", r"1970-01-01 00:00:00\2")
            seconds = self._parse_times(pc.replace_substring_regex(cells, _FRACTION, r"\1"))
            return pc.add(seconds, fractions.cast(pa.timestamp("us")).view(pa.duration("us")))
        zone = "%z" if getattr(self.arrow_type, "tz", None) else ""
        values = pa.nulls(len(cells), self.arrow_type)
        for date, time in product(self.date_formats, [""] if pa.types.is_date(self.arrow_type) else _TIME_FORMATS):
            parsed = pc.strptime(cells, date + time + zone, "us", error_is_null=True)
            values = pc.coalesce(values, parsed.cast(self.arrow_type))
            if values.null_count == cells.null_count:
                return values
        raise pa.ArrowInvalid(f"A cell has none of the date formats {self.date_formats}.")

    def try_parse(self, cells: pa.Array) -> pa.Array | None:
        """Return the values, or None if a cell does not have this format."""
        if len(cells) > _SAMPLE_LENGTH and self._replace(excluded="").try_parse(cells[:_SAMPLE_LENGTH]) is None:
            return None
        if self.required and not _match_all(_normalize_cells(cells), self.required):
            return None
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            values = self.parse(cells)
            if self in _INTEGERS:  # the cast also accepts 007 and 0x7
                canonical = values.cast(pa.string())
                return values if canonical.equals(cells) or canonical.equals(_normalize_cells(cells)) else None
            return None if self.excluded and _match_any(cells, self.excluded) else values
        return None


_TEXT = CellFormat(pa.string())
_INTEGERS = [CellFormat(pa.int64()), CellFormat(pa.uint64())]
_ISO_TIMES = [CellFormat(pa.date32())]
_ISO_TIMES += [CellFormat(pa.timestamp(unit, zone)) for zone in (None, "UTC") for unit in ("us", "ns")]
_TIMES = [*_ISO_TIMES, CellFormat(pa.string(), _AMBIGUOUS_DATE, ambiguity=_DAY_OR_MONTH)]
_TIMES += [
    CellFormat(arrow_type, _DATE, date_formats=date_formats)
    for date_formats in _DATE_FORMATS
    for arrow_type in (pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC"))
]


def _list_formats(name: str, is_measured: bool, has_semicolons: bool) -> list[CellFormat]:
    """Return the candidates before text, in order of preference."""
    default_type = pa.float64() if is_measured else pa.string()
    formats = [] if is_measured else [CellFormat(pa.null())]
    formats += [CellFormat(default_type, "^$"), *_INTEGERS, CellFormat(default_type, _INTEGER)]
    if not is_measured and name.casefold() == "id":
        return formats
    for mark in ".," if is_measured or has_semicolons else ".":
        if mark == "," or has_semicolons:
            formats.append(CellFormat(pa.string(), rf"^[+-]?(\d+|[1-9]\d?\d?[{mark}]\d{{3}})$", ambiguity=_THOUSANDS))
        formats.append(CellFormat(pa.float64(), excluded="" if is_measured else _CODE, has_decimal_comma=mark == ","))
    return formats + _TIMES


class ColumnSurvey:
    """The formats that fit every cell of a column so far."""

    def __init__(self, name: str, input_type: str | None, has_semicolons: bool) -> None:
        """`input_type` is the metric's for a column in `on`, and otherwise None."""
        self._is_symbols = input_type == "symbols"
        self._is_measured = input_type is not None and not self._is_symbols
        is_text = input_type and not classify_type(pa.int64(), input_type)
        self._formats = [] if is_text else _list_formats(name, self._is_measured, has_semicolons)
        self._lengths: set[int] = set()
        self._has_hashes = False
        self._large_integer = ""  # the location of the first one from 2^53
        self._format_error = ""
        self.is_undecoded = False

    @property
    def _would_round(self) -> bool:
        return bool(self._large_integer and self._formats and self._formats[0].arrow_type == pa.float64())

    @property
    def format(self) -> CellFormat:
        is_code = len(self._lengths) == 1 and not self._has_hashes
        return _TEXT if is_code or self._would_round or not self._formats else self._formats[0]

    @property
    def error(self) -> str:
        """The cell and the remedy, if numbers or times must stay text."""
        return f"{self._large_integer}. {_ROUNDED}" if self._would_round else self._format_error

    def add_cells(self, cells: pa.Array, text: CsvText, first_row: int) -> None:
        """Discard the formats that `cells` rule out. They start at row `first_row` of `text`."""

        def describe_cell(index: int) -> str:
            value = cells[index].as_py()
            return f"line {text.find_line(first_row + index, value)} of {text.description} holds {value!r:.60}"

        if self._is_symbols:  # digits of one length go by position, like 0110, unless they are as long as a hash
            self._lengths.update(pc.unique(pc.utf8_length(trim_padding(cells))).drop_null().to_pylist())
            self._has_hashes |= max(self._lengths, default=0) >= _MIN_HASH_LENGTH and _match_any(cells, "[2-9-]")
        previous = self._formats
        self._formats, numbers = _filter_formats(previous, cells)
        self.is_undecoded |= not self._formats and _match_any(cells, UNDECODED)
        if self._is_measured and numbers is not None and not self._large_integer:
            index = _find_large_integer(cells, numbers)
            self._large_integer = describe_cell(index) if index >= 0 else ""
        if dropped := previous[: previous.index(self._formats[0])] if self._formats else previous:
            is_numeric = previous[0].required != "^$" or _match_any(cells, r"^\s*([+-]?[.,]?\d|\[)")
            remedy = _INVALID if self._is_measured and is_numeric else ""
            remedy = self._formats[0].ambiguity if self._formats else remedy
            self._format_error = remedy and f"{describe_cell(_find_mismatch(dropped, cells))}. {remedy}"


def _filter_formats(formats: list[CellFormat], cells: pa.Array) -> tuple[list[CellFormat], pa.Array | None]:
    """Return the `formats` that fit `cells`, and the values under the first numeric one."""
    fitting, numbers = [], None
    for candidate in formats:
        if candidate is _TIMES[0] and not _match_all(_normalize_cells(cells[:_SAMPLE_LENGTH]), rf"^\d{{4}}-|{_DATE}"):
            break  # the rest are times too, and trying each would slow wide files
        if (values := candidate.try_parse(cells)) is None:
            continue
        fitting.append(candidate)
        if numbers is None and is_number(values.type):
            numbers = values
        if candidate in _INTEGERS + _ISO_TIMES:  # the extremes decide for the wider types
            cells = pa.concat_arrays([pa.repeat(extreme, 1) for extreme in pc.min_max(values).values()]).cast("utf8")
    return fitting, numbers


def _find_mismatch(formats: list[CellFormat], cells: pa.Array) -> int:
    """Return the index of the cell that rules out the last of `formats`."""
    return bisect_left(range(len(cells)), True, key=lambda index: not _filter_formats(formats, cells[: index + 1])[0])


def _find_large_integer(cells: pa.Array, numbers: pa.Array) -> int:
    """Return the index of the first cell that is an integer of magnitude 2^53 or more, or -1."""
    is_large = pc.greater_equal(pc.abs(numbers.cast(pa.float64(), safe=False)), 2.0**53)
    if not pc.any(is_large).as_py():
        return -1
    return int(pc.index(pc.and_(is_large, pc.match_substring_regex(_normalize_cells(cells), _INTEGER)), True).as_py())


def trim_padding(cells: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim(cells, _PADDING)
    return cells if trimmed.equals(cells) else _nullify_matches(trimmed, "^$")


def _normalize_cells(cells: pa.Array) -> pa.Array:
    """Trim numbers or times, make missing values null, and spell minus signs and zones as ISO 8601 does."""
    cells = pc.replace_substring(pc.utf8_trim(cells, _PADDING + "\n"), "\N{MINUS SIGN}", "-")
    if pc.any(pc.match_substring(cells, ":")).as_py():
        cells = pc.replace_substring_regex(cells, " ?(UTC|GMT|Z)$", "+00")
        cells = pc.replace_substring_regex(cells, r" ([+-][\d:]+)$", r"\1")
    return _nullify_matches(cells, _MISSING)


def _nullify_matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(cells, pattern), pa.nulls(len(cells), pa.string()), cells)


def _match_all(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py())


def _match_any(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())
