"""One Parquet file of an input: its footer, and the batches of its row groups."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, islice

import pyarrow as pa
import pyarrow.parquet as pq

from netjoin.inputs.columns.geometry import get_arrow_schema
from netjoin.inputs.columns.ordering import annotate_categories, has_ordered_categories
from netjoin.inputs.columns.periods import register_pandas_types
from netjoin.inputs.files.file import File
from netjoin.inputs.formats.parquet.batches import READ_BUFFER_BYTES, find_leaf_indices, read_batches
from netjoin.inputs.formats.parquet.empty_pages import read_with_duckdb, stop_at_short_column
from netjoin.inputs.formats.parquet.int96 import has_int96_columns, inspect_int96_columns
from netjoin.inputs.schema import check_unique_names


@dataclass(frozen=True, slots=True)
class Footer:
    file: File
    schema: pa.Schema
    group_rows: list[int]  # without deleted rows
    has_int96_columns: bool
    nanosecond_columns: Sequence[str]  # of INT96 timestamps
    unreadable: Mapping[str, str]  # the reason for each column that cannot be read


def read_footer(file: File, side: str, schemas: dict[bytes, pa.Schema]) -> Footer:
    """Read a footer in two object store requests. Equal schemas are interned in `schemas`."""
    # `read_row_groups` checks that the file is still the one that was listed.
    with file.translate_errors(side, "Parquet"), file.open() as stream:
        reader = _open_reader(stream)
        if register_pandas_types(reader.schema_arrow):
            reader = _open_reader(stream, reader.metadata)
        schema = get_arrow_schema(reader)
        check_unique_names(schema.names, file.describe_location(side))
        open_in_nanoseconds = partial(_open_reader, stream, reader.metadata, "ns")
        has_int96 = has_int96_columns(reader)
        nanosecond_columns, unreadable = inspect_int96_columns(reader, open_in_nanoseconds) if has_int96 else ([], {})
        for name in nanosecond_columns:
            field = open_in_nanoseconds().schema_arrow.field(name)
            schema = schema.set(schema.get_field_index(name), field)
        categorical = [field.name for field in schema if has_ordered_categories(field.type)]
        schema = file.get_schema(
            annotate_categories(schema, {name: _read_dictionaries(reader, name) for name in categorical})
        )
        group_rows = [file.count_live_rows(start, row_count) for start, row_count in _get_group_ranges(reader)]
        return Footer(
            file,
            schemas.setdefault(schema.serialize().to_pybytes(), schema),
            group_rows,
            has_int96,
            nanosecond_columns,
            unreadable,
        )


def read_row_groups(
    file: File,
    side: str,
    groups: Sequence[int],
    names: Sequence[str],
    *,
    nanosecond_columns: Sequence[str],
    vector_columns: Sequence[str],
    max_rows: int,
    max_bytes: int,
) -> Iterator[pa.RecordBatch]:
    """Yield the live rows of `groups`, in batches with the columns `names`. The limits are those of `read_batches`."""
    with file.guard_read(side, "Parquet"), file.open() as stream:
        reader = _open_reader(stream)
        stored_schema = reader.schema_arrow
        ranges = _get_group_ranges(reader)
        columns = file.get_stored_names(stored_schema, names)
        vector_columns = file.get_stored_names(stored_schema, vector_columns)
        nanosecond_columns = [name for name in columns if name in nanosecond_columns]

        def read_groups(run: list[int]) -> Iterator[pa.RecordBatch]:
            batches = read_batches(file, reader, run, columns, vector_columns, max_rows, max_bytes)
            if nanosecond_columns:
                nanosecond_reader = _open_reader(stream, reader.metadata, "ns")
                batches = _replace_columns(batches, nanosecond_reader, run, nanosecond_columns)
            return stop_at_short_column(batches)

        def read_single_group(group: int) -> Iterator[pa.RecordBatch]:
            start, row_count = ranges[group]
            stop = start + row_count
            for batch in read_groups([group]):
                start += len(batch)
                yield batch
            if start < stop:
                schema = pa.schema([stored_schema.field(name) for name in columns])
                for batch in read_with_duckdb(file, schema, start, stop, max_rows):
                    start += len(batch)
                    yield batch
            if start != stop:
                raise pa.ArrowInvalid(f"row group {group} does not hold the {row_count} rows that the footer states")

        for run in _coalesce_groups(reader.metadata, groups, max_rows, max_bytes):
            start = ranges[run[0]][0]
            row_count = sum(ranges[group][1] for group in run)
            buffered = _buffer_complete_run(read_groups(run), row_count, max_bytes) if len(run) > 1 else None
            for batch in buffered or chain.from_iterable(map(read_single_group, run)):
                yield file.convert_batch(batch, start, names)
                start += len(batch)


def _coalesce_groups(
    metadata: pq.FileMetaData, groups: Sequence[int], max_rows: int, max_bytes: int
) -> Iterator[list[int]]:
    """Split `groups` into runs of adjacent row groups that should fit in one batch: each read has a fixed cost."""
    run: list[int] = []
    row_count = byte_count = 0
    for index in groups:
        group = metadata.row_group(index)
        fits = row_count + group.num_rows <= max_rows and 2 * (byte_count + group.total_byte_size) <= max_bytes
        if run and not (fits and index == run[-1] + 1):
            yield run
            run = []
            row_count = byte_count = 0
        run.append(index)
        row_count += group.num_rows
        byte_count += group.total_byte_size
    if run:
        yield run


def _buffer_complete_run(
    batches: Iterator[pa.RecordBatch], row_count: int, max_bytes: int
) -> list[pa.RecordBatch] | None:
    """Return the `row_count` rows of a run of row groups, or None if the groups must be read one at a time.

    After an empty data page, Arrow continues that column with the next group's rows. Only the total row count reveals
    the misalignment, so no batch can be used until all are read. Decoded rows may also be far larger than stored ones.
    """
    buffered = []
    byte_count = 0
    for batch in batches:
        buffered.append(batch)
        row_count -= len(batch)
        byte_count += batch.get_total_buffer_size()
        if row_count and 2 * byte_count >= max_bytes:
            return None
    return None if row_count else buffered


def estimate_column_bytes(file: File, side: str, name: str) -> int:
    """Return the approximate size of a column once it is decoded."""
    with file.translate_errors(side, "Parquet"), file.open() as stream:
        reader = _open_reader(stream)
        leaves = find_leaf_indices(reader.metadata, file.get_stored_names(reader.schema_arrow, [name]))
        groups = map(reader.metadata.row_group, range(reader.num_row_groups))
        chunks = (group.column(leaf) for group in groups for leaf in leaves)
        return sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)


def _open_reader(
    stream: pa.NativeFile, metadata: pq.FileMetaData | None = None, int96_unit: str = "us"
) -> pq.ParquetFile:
    # Without these two buffer settings, Arrow holds a whole row group in memory.
    return pq.ParquetFile(
        stream,
        metadata=metadata,
        pre_buffer=False,
        buffer_size=READ_BUFFER_BYTES,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )


def _get_group_ranges(reader: pq.ParquetFile) -> list[tuple[int, int]]:
    """Return the first row and the row count of each row group."""
    row_counts = [reader.metadata.row_group(group).num_rows for group in range(reader.num_row_groups)]
    return list(zip(accumulate(row_counts, initial=0), row_counts, strict=False))


def _read_dictionaries(reader: pq.ParquetFile, name: str) -> list[pa.Array] | None:
    """Return the dictionary of each row group. Where none is stored, Arrow makes one in order of appearance."""
    (leaf,), dictionaries = find_leaf_indices(reader.metadata, [name]), []
    for group in range(reader.num_row_groups):
        for batch in islice(reader.iter_batches(1, [group], [name], use_threads=False), 1):
            if not reader.metadata.row_group(group).column(leaf).has_dictionary_page:
                return None
            dictionaries.append(batch[name].dictionary)
    return dictionaries


def _replace_columns(
    batches: Iterator[pa.RecordBatch], reader: pq.ParquetFile, groups: list[int], names: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    """Replace the columns `names` in each batch with the same rows from `reader`."""
    replacements = None
    for batch in batches:
        replacements = replacements or reader.iter_batches(len(batch), groups, names, use_threads=False)
        reader.reader.set_batch_size(len(batch))
        replacement = next(replacements)
        for name in names:
            batch = batch.set_column(batch.schema.get_field_index(name), name, replacement[name])
        yield batch
