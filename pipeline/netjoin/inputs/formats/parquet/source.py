"""Parquet files as a source. Each footer is read, since Arrow's dataset reader narrows types and invents nulls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, override

import pyarrow as pa

from netjoin.errors import InputError
from netjoin.inputs.columns.inference import infer_vector_schema
from netjoin.inputs.columns.periods import check_not_periods
from netjoin.inputs.columns.vectors import VectorSchema
from netjoin.inputs.files.file import File, map_concurrently
from netjoin.inputs.formats.parquet.file import Footer, estimate_column_bytes, read_footer, read_row_groups
from netjoin.inputs.schema import (
    ColumnMapping,
    collect_partition_keys,
    create_column_mapping,
    find_identifier_columns,
    unify_schemas,
)
from netjoin.inputs.source import DEFAULT_BATCH_BYTES, DecodedRows, Piece, Source

# Arrow decodes lists through several buffers of a chunk's size. Larger chunks cost memory and gain no speed.
_CHUNK_VALUES = 1 << 18
_MIN_CHUNK_ROWS = 64  # amortizes the fixed cost of a read, even for very long vectors
_MAX_RAGGED_CHUNK_ROWS = 1024  # their lengths are not known beforehand
_MAX_SAMPLED_FILES = 16  # each costs another read of its footer


class _Run(NamedTuple):
    """Consecutive row groups of one file; `start` is the index of their first row in that file."""

    file: File
    mapping: ColumnMapping
    groups: list[int]
    start: int
    nanosecond_columns: Sequence[str]


@dataclass(frozen=True)
class _ParquetPiece(Piece):
    schema: pa.Schema
    runs: list[_Run]

    @override
    def list_parquet_runs(self, columns: Sequence[str]) -> list[tuple[File, list[int], list[str]]]:
        return [(run.file, run.groups, run.mapping.get_stored_names(columns)) for run in self.runs]

    @override
    def decode_batches(self, carried: Sequence[str], max_rows: int) -> Iterator[DecodedRows]:
        schema = pa.schema([self.schema.field(name) for name in carried])
        chunk_rows = min(max_rows, max(_MIN_CHUNK_ROWS, _CHUNK_VALUES // (self.vectors.dimensions or 1)))
        if self.vectors.is_ragged:
            chunk_rows = min(chunk_rows, _MAX_RAGGED_CHUNK_ROWS)
        for file, mapping, groups, start, nanosecond_columns in self.runs:
            batches = read_row_groups(
                file,
                self.vectors.side,
                groups,
                mapping.get_stored_names([*self.vectors.on, *carried]),
                nanosecond_columns=nanosecond_columns,
                vector_columns=self.vector_columns,
                max_rows=chunk_rows,
                max_bytes=self.max_bytes,
            )
            for batch in self.split_batches(filter(len, batches), max_rows):
                with file.translate_errors(self.vectors.side, "Parquet"):
                    decoded = *self.vectors.decode_batch(batch), mapping.select_columns(batch, start, schema)
                yield decoded
                start += len(batch)


def open_parquet(
    paths: list[str], files: Sequence[File], side: str, on: Sequence[str] | None, input_type: str
) -> Source:
    """Read the footers of `files`, and the length of their first vectors."""
    footers = map_concurrently(partial(read_footer, side=side, schemas={}), files)
    has_int96_columns = any(footer.has_int96_columns for footer in footers)
    row_count = sum(sum(footer.group_rows) for footer in footers)
    # A part without rows often has no real types either, so its schema is ignored.
    footers = [footer for footer in footers if sum(footer.group_rows)] or footers[:1]
    mappings = _create_mappings(footers, include_default_index=False)
    index_columns = [name for mapping in mappings for name in mapping.index_columns]
    if index_columns:  # the first part of a frame written in slices has the plain range, and the others continue it
        mappings = _create_mappings(footers, include_default_index=True)

    def read_first_rows(name: str) -> Iterator[pa.Array]:
        for footer in footers:
            batches = read_row_groups(
                footer.file,
                side,
                [group for group, count in enumerate(footer.group_rows) if count],
                [name],
                nanosecond_columns=footer.nanosecond_columns,
                vector_columns=[name],
                max_rows=_MIN_CHUNK_ROWS,
                max_bytes=DEFAULT_BATCH_BYTES,
            )
            yield from (batch[name] for batch in batches if len(batch))

    parts = _find_distinct_parts(footers, mappings, side)
    stored = {description: footer.schema for description, (footer, _) in parts.items()}
    vectors = infer_vector_schema(stored, side, on, input_type, read_first_rows if row_count else None)
    for description, schema in stored.items():
        check_not_periods(schema, vectors.on, description)
    if vectors.is_ragged and vectors.dimensions:
        sampled = footers[:: -(-len(footers) // _MAX_SAMPLED_FILES)]
        byte_count = sum(estimate_column_bytes(footer.file, side, vectors.on[0]) for footer in sampled)
        vectors = vectors.with_mean_row_bytes(byte_count / sum(sum(footer.group_rows) for footer in sampled))
    schema, uncarriable = unify_schemas(
        {description: mapping.get_logical_schema(footer.schema) for description, (footer, mapping) in parts.items()}
    )
    for footer in footers:
        for name, reason in footer.unreadable.items():
            if name in vectors.on:
                raise InputError(
                    f"Column {name!r} in {footer.file.describe_location(side)} cannot be joined: {reason}."
                )
            uncarriable[name] = f"in {footer.file.name}, {reason}"
    schema = pa.schema([field for field in schema if field.name not in uncarriable])
    return Source(
        vectors,
        row_count,
        partial(_split_into_pieces, footers, mappings, vectors, schema),
        schema,
        uncarriable,
        # An index that only some parts have cannot identify the rows, and is not an error.
        find_identifier_columns(
            [*schema.names, *uncarriable], [name for name in index_columns if name not in uncarriable]
        ),
        paths,
        [file.stamp for file in files],
        in_memory=False,
        partition_keys=collect_partition_keys(mappings),
        has_int96_columns=has_int96_columns,
    )


def _create_mappings(footers: Sequence[Footer], include_default_index: bool) -> list[ColumnMapping]:
    return [
        create_column_mapping(footer.schema, sum(footer.group_rows), footer.file.partition_keys, include_default_index)
        for footer in footers
    ]


def _find_distinct_parts(
    footers: Sequence[Footer], mappings: Sequence[ColumnMapping], side: str
) -> dict[str, tuple[Footer, ColumnMapping]]:
    """Return the first file with each set of columns, by its description. `read_footer` shares equal schemas."""
    parts: dict[object, tuple[Footer, ColumnMapping]] = {}
    for footer, mapping in zip(footers, mappings, strict=True):
        parts.setdefault((id(footer.schema), *mapping.ranges, None, *mapping.constants), (footer, mapping))
    return {footer.file.describe_location(side): (footer, mapping) for footer, mapping in parts.values()}


def _split_into_pieces(
    footers: Sequence[Footer],
    mappings: Sequence[ColumnMapping],
    vectors: VectorSchema,
    schema: pa.Schema,
    piece_rows: int,
) -> list[Piece]:
    """Split at the row group boundaries that bring each piece closest to `piece_rows` rows."""
    pieces: list[Piece] = []
    runs: list[_Run] = []
    first_row = row_count = 0
    for footer, mapping in zip(footers, mappings, strict=True):
        start = 0
        for group, group_row_count in enumerate(footer.group_rows):
            if not group_row_count:
                continue
            if row_count and row_count + group_row_count / 2 > piece_rows:
                pieces.append(_ParquetPiece(first_row, row_count, vectors, schema, runs))
                first_row, row_count, runs = first_row + row_count, 0, []
            if not runs or not start:
                runs.append(_Run(footer.file, mapping, [], start, footer.nanosecond_columns))
            runs[-1].groups.append(group)
            row_count, start = row_count + group_row_count, start + group_row_count
    return [*pieces, _ParquetPiece(first_row, row_count, vectors, schema, runs)] if row_count else pieces
