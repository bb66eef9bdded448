"""INT96 timestamps, as Spark, Hive and Impala write them. No Arrow unit has both their range and their precision."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from netjoin.inputs.columns.numeric import unwrap_array, view_as_numpy
from netjoin.inputs.formats.parquet.batches import find_leaf_indices

_SCAN_BATCH_ROWS = 1 << 14
_MAX_MICROSECONDS = np.iinfo(np.int64).max // 1000  # of a time that timestamp[ns] can hold


def has_int96_columns(reader: pq.ParquetFile) -> bool:
    return any(leaf.physical_type == "INT96" for leaf in reader.schema)


def inspect_int96_columns(
    reader: pq.ParquetFile, open_in_nanoseconds: Callable[[], pq.ParquetFile]
) -> tuple[list[str], dict[str, str]]:
    """Return the columns that must be read in nanoseconds, and the reason for each that no unit can hold.

    `reader` gives microseconds, which hold every date.
    """
    if b"org.apache.spark.version" in (reader.metadata.metadata or {}):  # Spark has only microseconds
        return [], {}
    nanosecond_columns, unreadable = [], {}
    for name in reader.schema_arrow.names:
        column_leaves = map(reader.schema.column, find_leaf_indices(reader.metadata, [name]))
        paths = [leaf.path for leaf in column_leaves if leaf.physical_type == "INT96"]
        has_nanoseconds, exceeds_range = _scan_leaves(reader, open_in_nanoseconds(), paths) if paths else (False, False)
        if has_nanoseconds and exceeds_range:
            unreadable[name] = (
                "its INT96 timestamps have both nanoseconds and years outside 1677 to 2262, which no Arrow type holds; "
                "rewrite it in microseconds"
            )
        elif has_nanoseconds:
            nanosecond_columns.append(name)
    return nanosecond_columns, unreadable


def _scan_leaves(coarse: pq.ParquetFile, fine: pq.ParquetFile, paths: Sequence[str]) -> tuple[bool, bool]:
    """Return whether a value within the range of timestamp[ns] has nanoseconds, and whether one is outside it."""
    has_nanoseconds = exceeds_range = False
    for path in paths:
        batches = (reader.iter_batches(_SCAN_BATCH_ROWS, None, [path], use_threads=False) for reader in (coarse, fine))
        for pair in zip(*batches, strict=True):
            microseconds, nanoseconds = (view_as_numpy(_get_leaf(batch.column(0)).drop_null()) for batch in pair)
            in_range = np.abs(microseconds) < _MAX_MICROSECONDS
            has_nanoseconds |= bool((nanoseconds[in_range] % 1000).any())
            exceeds_range |= not in_range.all()
    return has_nanoseconds, exceeds_range


def _get_leaf(array: pa.Array) -> pa.Array:
    array = unwrap_array(array)
    if isinstance(array, pa.StructArray):
        return _get_leaf(
            next(child for child in array.flatten() if child.type.num_fields or pa.types.is_timestamp(child.type))
        )
    return _get_leaf(array.values) if array.type.num_fields else array
