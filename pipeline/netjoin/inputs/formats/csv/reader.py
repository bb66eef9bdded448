"""Parse the rows of a CSV file with Arrow's reader, one block of lines at a time, so that memory stays bounded.

Arrow lets a stray quote swallow the rows after it, so each block's quoting is validated first.
"""

import io
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from netjoin.errors import InputError
from netjoin.inputs.formats.csv.text import CsvText

_BLOCK_LENGTH = 1 << 22  # characters; larger blocks take more memory, and smaller ones more calls for each column
_MAX_ROW_LENGTH = 1 << 24
_PADDING = "[ \xa0]*"
_UNCLOSED_VALUE = '"[^"]*(?:""[^"]*)*'
_UNQUOTED_VALUE = _PADDING + '([^" \xa0{terminators}][^{terminators}]*)?'


def read_cells(text: CsvText, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Yield the columns `names` as strings. An empty cell is null."""
    parse_options = ParseOptions(
        delimiter=text.delimiter,
        newlines_in_values=True,
        ignore_empty_lines=len(text.names) > 1,  # with one column, an empty line is a null
        invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
    )
    convert_options = ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()),
        include_columns=names,
        strings_can_be_null=True,
        null_values=[""],
    )
    first_line = text.header_line + 1
    with text.open() as lines:
        while block := _read_block(lines, text):
            content = _normalize_quotes(block, text, first_line).encode()
            read_options = ReadOptions(column_names=text.names, block_size=len(content) + 1, use_threads=False)
            try:
                table = read_csv(pa.BufferReader(content), read_options, parse_options, convert_options)
            except pa.ArrowInvalid as error:
                raise pa.ArrowInvalid(f"with line {first_line:,} as row 1, {error}") from None
            yield from table.to_batches()
            first_line += _count_lines(block)


def _read_block(lines: io.TextIOWrapper, text: CsvText) -> str:
    """Read to the end of a line, and on to the end of the row if a quoted value is open there."""
    parts = [lines.read(_BLOCK_LENGTH), lines.readline(_MAX_ROW_LENGTH)]
    remaining_length = _MAX_ROW_LENGTH - len(parts[1])
    if not remaining_length:
        raise InputError(f"A row of {text.description} is longer than the limit, 16 MiB. Use Parquet.")
    block, terminators = "".join(parts), text.delimiter + "\r\n"
    value = f'{_PADDING}{_UNCLOSED_VALUE}"{_PADDING}|{_UNQUOTED_VALUE.format(terminators=terminators)}'
    if not ('"' in block and _is_full_match(block, f"(({value})[{terminators}])*{_PADDING}{_UNCLOSED_VALUE}")):
        return block
    while remaining_length and (line := lines.readline(remaining_length)):
        parts.append(line)
        remaining_length = 0 if line.count('"') % 2 else remaining_length - len(line)
    return "".join(parts)


def _normalize_quotes(block: str, text: CsvText, first_line: int) -> str:
    """Remove the padding around quoted values, and raise InputError for a value whose quote does not close."""
    terminators = text.delimiter + "\r\n"
    value = f'{_UNCLOSED_VALUE}"|{_UNQUOTED_VALUE.format(terminators=terminators)}'
    if '"' not in block or _is_full_match(block, f"(({value})([{terminators}]|$))*"):
        return block

    def get_quoted_value(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        raise InputError(
            f"On line {first_line + _count_lines(block[: match.start()])} of {text.description}, a value has an "
            'unterminated quote. Quote such values, and double the quotes inside them ("").'
        )

    padded_value = f'{_PADDING}({_UNCLOSED_VALUE}"){_PADDING}(?![^{terminators}])'
    return re.sub(f'(?<![^{terminators}])(?:{padded_value}|")', get_quoted_value, block)


def _is_full_match(block: str, pattern: str) -> bool:
    """Match with Arrow's regular expressions, which are many times faster than `re`."""
    content = pa.py_buffer(block.encode())
    array = pa.Array.from_buffers(pa.binary(content.size), 1, [None, content]).cast(pa.string())
    return bool(pc.match_substring_regex(array, f"^{pattern}$")[0].as_py())


def _count_lines(block: str) -> int:
    return block.count("\n") or block.count("\r")
