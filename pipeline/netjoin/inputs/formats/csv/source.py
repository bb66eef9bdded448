"""CSV and TSV files as a source. Having no footer, they are surveyed for their rows and types before they are read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import isclose, nan
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from netjoin.common.batching import batch_by_weight
from netjoin.errors import InputError
from netjoin.inputs.columns.inference import SAMPLE_ROW_COUNT, infer_vector_schema
from netjoin.inputs.columns.numeric import is_number, view_as_numpy
from netjoin.inputs.files.file import File
from netjoin.inputs.formats.csv.reader import read_cells
from netjoin.inputs.formats.csv.text import ENCODING_REMEDY, UNDECODED, CsvText, find_header
from netjoin.inputs.formats.csv.values import CellFormat, ColumnSurvey, trim_padding
from netjoin.inputs.names import match_name
from netjoin.inputs.schema import ColumnMapping, collect_partition_keys, unify_schemas
from netjoin.inputs.source import DecodedRows, Piece, Source

_TOTAL_LABEL = re.compile(r"(?i)\s*((grand )?totals?|sum)\W*")
_TOTAL_TOLERANCE = 1e-3  # relative; a spreadsheet rounds the cells and their sum separately


class _Part(NamedTuple):
    """One surveyed file."""

    text: CsvText
    row_count: int = 0
    has_total_label: bool = False  # in its last row
    measured_bytes: int = 0

    @property
    def extras(self) -> ColumnMapping:
        return ColumnMapping(
            constants={name: key for name, key in self.text.file.partition_keys.items() if name not in self.text.names}
        )

    def read_columns(self, formats: Mapping[str, CellFormat]) -> Iterator[pa.RecordBatch]:
        first_row = 0
        for batch in read_cells(self.text, list(formats)):
            if len(cells := batch[: max(self.row_count - first_row, 0)]):
                yield pa.record_batch({name: formats[name].parse(cells[name]) for name in formats})
            first_row += len(batch)


@dataclass(frozen=True)
class _CsvPiece(Piece):
    schema: pa.Schema
    formats: dict[str, CellFormat]
    parts: list[_Part]

    def decode_batches(self, carried: Sequence[str], max_rows: int) -> Iterator[DecodedRows]:
        schema = pa.schema([self.schema.field(match_name(name, self.schema.names)) for name in carried])
        for part in self.parts:
            names = part.extras.get_stored_names([*self.vectors.on, *schema.names])
            for batch in self.split_batches(part.read_columns({name: self.formats[name] for name in names}), max_rows):
                yield (
                    *self.vectors.decode_batch(batch),
                    part.extras.select_columns(batch, 0, schema).rename_columns(carried),
                )


def open_csv(
    paths: list[str], files: Sequence[File], side: str, on: Sequence[str] | None, takes: str, encoding: str | None
) -> Source:
    """Open `files` as one source, in which each column has one name and one type."""
    texts, names = [], dict.fromkeys(on or [])
    for file in files:
        if text := find_header(CsvText(file, side, encoding), on or [], {"id": None} | names):
            texts.append(text)
            names |= dict.fromkeys(text.names)
    if not texts:
        raise InputError(f"The {side} input {paths[0]} is empty. Give it a header row that names the columns.")
    if not on:  # nothing else distinguishes the header from a title, or from a first row of text
        raise InputError(f"Set `on` to say what to measure in {texts[0].description}. It has {[*names][:20]!r:.300}.")
    keys = {key for file in files for key in file.partition_keys}
    has_semicolons = any(text.delimiter == ";" for text in texts)
    surveys = {
        name: ColumnSurvey(name, "text" if name in keys else takes if name in on else None, has_semicolons)
        for name in [*names, *keys]
    }
    parts = [_survey_file(text, surveys, on[0]) for text in texts]
    parts = [part for part in parts if part.row_count] or parts[:1]

    row_count = sum(part.row_count for part in parts)
    formats = {name: survey.format for name, survey in surveys.items()}
    undecoded = [name for name, survey in surveys.items() if survey.is_undecoded or UNDECODED in name]
    errors = {name: survey.error for name, survey in surveys.items() if survey.error}
    for name in on:
        if name in undecoded:
            raise InputError(f"Column {name!r} of the {side} input is not UTF-8, and {ENCODING_REMEDY}.")
        if name in errors and takes not in ("any", "symbols"):  # those can measure text too
            raise InputError(f"Cannot read column {name!r}: {errors[name]}.")
    schemas = {
        part.text.description: part.extras.get_logical_schema(
            pa.schema([(name, formats[name].arrow_type) for name in part.text.names if name not in undecoded])
        )
        for part in parts
    }
    schema, uncarriable = unify_schemas(schemas)
    uncarriable |= dict.fromkeys(undecoded, f"it is not UTF-8, and {ENCODING_REMEDY}")

    def read_first_rows(name: str) -> Iterator[pa.Array]:
        for batch in (batch for part in parts for batch in part.read_columns({name: formats[name]})):
            yield from (batch[name].slice(start, SAMPLE_ROW_COUNT) for start in range(0, len(batch), SAMPLE_ROW_COUNT))

    vectors = infer_vector_schema(schemas, side, on, takes, read_first_rows if row_count else None)
    if vectors.is_ragged and vectors.dimensions:
        vectors = vectors.with_mean_row_bytes(sum(part.measured_bytes for part in parts) / row_count)
    for part in parts:
        _refuse_total(part, {name: formats[name] for name in on if is_number(formats[name].arrow_type)})

    def create_pieces(target_row_count: int) -> list[Piece]:
        groups = batch_by_weight(parts if row_count else [], lambda part: part.row_count, target_row_count)
        sizes = [sum(part.row_count for part in group) for group in groups]
        return [
            _CsvPiece(first_row, size, vectors, schema, formats, group)
            for first_row, size, group in zip(accumulate(sizes, initial=0), sizes, groups, strict=False)
        ]

    columns = [*schema.names, *uncarriable]
    return Source(
        vectors,
        row_count,
        create_pieces,
        schema,
        uncarriable,
        always_carried=["id"] if match_name("id", columns) in columns else [],
        paths=paths,
        stamp=[[*file.stamp, *filter(None, [encoding])] for file in files],
        partition_keys=collect_partition_keys([part.extras for part in parts]),
        ignores_case=True,
        unordered_columns=errors,
    )


def _survey_file(text: CsvText, surveys: Mapping[str, ColumnSurvey], measured_name: str) -> _Part:
    """Update the `surveys` of a file's columns, and count its rows."""
    part, first_row = _Part(text), 0
    for batch in read_cells(text, text.names):
        # Spreadsheets pad a table with empty rows. Those inside it stay, so that rows keep their numbers.
        filled_count = 0
        for name, cells in zip(text.names, batch.columns, strict=True):
            surveys[name].add_cells(cells, text, first_row)
            if filled_count < len(batch):
                filled_count = max(filled_count, len(np.trim_zeros(view_as_numpy(trim_padding(cells).is_valid()), "b")))
        if filled_count:
            has_label = any(_TOTAL_LABEL.fullmatch(cells[filled_count - 1].as_py() or "") for cells in batch.columns)
            part = _Part(text, first_row + filled_count, has_label, part.measured_bytes + batch[measured_name].nbytes)
        first_row += len(batch)
    return part


def _refuse_total(part: _Part, formats: Mapping[str, CellFormat]) -> None:
    """Refuse a spreadsheet's row of sums, which would be joined as one more point."""
    if part.row_count < 3 or not (part.has_total_label and formats):
        return
    sums = np.zeros(len(formats))
    for batch in part.read_columns(formats):
        sums += [pc.sum(column).as_py() or 0 for column in batch.columns]
    last_row = [column[-1].as_py() or nan for column in batch.columns]
    if any(isclose(last, total - last, rel_tol=_TOTAL_TOLERANCE) for last, total in zip(last_row, sums, strict=True)):
        raise InputError(f"The last row of {part.text.description} is a total of the others. Remove it.")
