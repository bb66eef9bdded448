"""Read Parquet in batches of a bounded number of bytes. A footer gives a column's total size, but no row's."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from netjoin.common.row_bytes import compute_row_bytes, get_fixed_width
from netjoin.inputs.files.file import File

READ_BUFFER_BYTES = 1 << 20  # per column
# A read has so few rows that it fits even if each of them turns out to have this size.
_ASSUMED_ROW_BYTES = 1 << 16
_MIN_INSPECTED_READ_ROWS = 8  # smaller reads cannot expand enough to repay decoding the dictionaries twice


def read_batches(
    file: File,
    reader: pq.ParquetFile,
    row_groups: list[int],
    columns: list[str],
    vector_columns: Sequence[str],
    max_rows: int,
    max_bytes: int,
) -> Iterator[pa.RecordBatch]:
    """Yield `columns` in batches of at most `max_rows` rows and about `max_bytes` of variable-width values.

    `vector_columns` are known to have one length, whatever their type. Columns of dictionary type stay encoded.
    """
    schema = reader.schema_arrow
    variable = [name for name in columns if name not in vector_columns and _is_variable(schema.field(name).type)]
    fixed = [name for name in columns if name not in variable]
    read_rows = _choose_read_rows(file, reader.metadata, row_groups, variable, max_rows, max_bytes)
    if not variable:
        yield from reader.iter_batches(max_rows, row_groups, columns, use_threads=False)
        return
    fixed_batches = None
    for batch in _read_variable_columns(reader, row_groups, variable, read_rows, max_rows, max_bytes):
        if not fixed:
            yield batch
            continue
        fixed_batches = fixed_batches or reader.iter_batches(len(batch), row_groups, fixed, use_threads=False)
        while len(batch):  # a dictionary column ends its batch at the end of a row group
            reader.reader.set_batch_size(len(batch))
            if (fixed_batch := next(fixed_batches, None)) is None:  # an empty data page; the caller counts the rows
                return
            arrays = [*fixed_batch.columns, *batch.slice(0, len(fixed_batch)).columns]
            yield pa.RecordBatch.from_arrays(arrays, schema=pa.schema([*fixed_batch.schema, *batch.schema]))
            batch = batch.slice(len(fixed_batch))


def _is_variable(arrow_type: pa.DataType) -> bool:
    return get_fixed_width(arrow_type) is None and not pa.types.is_dictionary(arrow_type)


def _read_variable_columns(
    reader: pq.ParquetFile, row_groups: list[int], columns: list[str], read_rows: int, max_rows: int, max_bytes: int
) -> Iterator[pa.RecordBatch]:
    """Concatenate reads of at most `read_rows` rows, which shrink after a read that is too large."""
    parts: list[pa.RecordBatch] = []
    row_count = byte_count = 0
    for part in reader.iter_batches(read_rows, row_groups, columns, use_threads=False):
        part_bytes = part.get_total_buffer_size()
        parts.append(part)
        row_count, byte_count = row_count + len(part), byte_count + part_bytes
        next_rows = max(min(read_rows, 2 * len(part), len(part) * max_bytes // (2 * part_bytes + 1)), 1)
        if row_count >= max_rows or 2 * byte_count >= max_bytes:
            batch, parts, row_count, byte_count = _concatenate(parts), [], 0, 0
            yield batch
        reader.reader.set_batch_size(min(next_rows, max_rows - row_count))  # shared by the reader's iterators
    if parts:
        yield _concatenate(parts)


def _concatenate(parts: list[pa.RecordBatch]) -> pa.RecordBatch:
    return parts[0] if len(parts) == 1 else pa.concat_batches(parts)


def find_leaf_indices(metadata: pq.FileMetaData, columns: Sequence[str]) -> list[int]:
    prefixes = tuple(f"{name}." for name in columns)
    return [index for index, leaf in enumerate(metadata.schema) if f"{leaf.path}.".startswith(prefixes)]


def _choose_read_rows(
    file: File, metadata: pq.FileMetaData, row_groups: list[int], columns: list[str], max_rows: int, max_bytes: int
) -> int:
    """Return the maximum number of rows of `columns` to decode at once."""
    if not columns:
        return max_rows
    leaves = find_leaf_indices(metadata, columns)
    read_rows = max_rows
    total_bytes = 0
    for group in map(metadata.row_group, row_groups):
        chunks = [group.column(leaf) for leaf in leaves]
        group_bytes = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
        # Lists of dictionary values, and values that share prefixes, expand by a factor that nothing records.
        expands = any(chunk.num_values > group.num_rows or "DELTA_BYTE_ARRAY" in chunk.encodings for chunk in chunks)
        total_bytes += group_bytes + (max_bytes if expands else 0)
        read_rows = min(read_rows, group.num_rows * max_bytes // (2 * group_bytes + 1))
    if total_bytes > max_bytes:
        read_rows = min(read_rows, max_bytes // _ASSUMED_ROW_BYTES)
    for index in row_groups:
        chunks = [chunk for chunk in map(metadata.row_group(index).column, leaves) if _has_binary_dictionary(chunk)]
        may_exceed = read_rows * sum(chunk.total_uncompressed_size for chunk in chunks) > max_bytes
        if may_exceed and read_rows >= _MIN_INSPECTED_READ_ROWS:
            longest = _read_longest_values(file, metadata, index, [chunk.path_in_schema for chunk in chunks])
            read_rows = min(read_rows, max_bytes // (longest + 1))
    return max(read_rows, 1)


def _has_binary_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    return chunk.physical_type == "BYTE_ARRAY" and any(name.endswith("DICTIONARY") for name in chunk.encodings)


def _read_longest_values(file: File, metadata: pq.FileMetaData, row_group: int, paths: list[str]) -> int:
    """Return the sum, over the leaves at `paths`, of the size of the longest value in the row group's dictionary."""
    with file.open() as stream:
        reader = pq.ParquetFile(
            stream, metadata=metadata, read_dictionary=paths, pre_buffer=False, buffer_size=READ_BUFFER_BYTES
        )
        batches = (reader.iter_batches(1, [row_group], [path], use_threads=False) for path in paths)
        return sum(_find_longest_value(batch.column(0)) for iterator in batches if (batch := next(iterator, None)))


def _find_longest_value(array: pa.Array) -> int:
    """Return the size of the longest dictionary value in `array`, which has one leaf."""
    if isinstance(array, pa.ExtensionArray):
        return _find_longest_value(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return int(compute_row_bytes([array.dictionary], len(array.dictionary)).max(initial=0))
    if isinstance(array, pa.StructArray):
        return _find_longest_value(array.field(0))
    return _find_longest_value(array.values) if array.type.num_fields else 0
