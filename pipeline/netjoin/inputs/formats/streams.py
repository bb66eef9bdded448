"""Arrow streams, which yield their rows only once."""

from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa

_TABLES_BY_READER: WeakKeyDictionary[pa.RecordBatchReader, pa.Table] = WeakKeyDictionary()


def read_stream(stream: Any) -> pa.Table:
    """Read an `__arrow_c_stream__` object. A RecordBatchReader's rows are retained for as long as the reader is.

    Other objects are not cached, since some, such as a database relation, yield current rows on each read.
    """
    if type(stream).__name__ == "DuckDBPyRelation":
        return _mark_dictionaries_ordered(pa.table(stream))
    if not isinstance(stream, pa.RecordBatchReader):
        return pa.table(stream)
    if stream not in _TABLES_BY_READER:
        _TABLES_BY_READER[stream] = stream.read_all()
    return _TABLES_BY_READER[stream]


def _mark_dictionaries_ordered(table: pa.Table) -> pa.Table:
    """DuckDB orders an ENUM as it was declared, but exports it as a dictionary without the `ordered` flag."""
    for index, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):
            ordered_type = pa.dictionary(field.type.index_type, field.type.value_type, ordered=True)
            table = table.set_column(index, field.with_type(ordered_type), table.column(index).cast(ordered_type))
    return table


def load_if_stream(data: Any) -> Any:
    """Return an input that can be opened repeatedly. Frames and arrays also export streams, but already can be."""
    is_frame = any(base.__module__.partition(".")[0] in ("pandas", "polars") for base in type(data).__mro__)
    if is_frame or isinstance(data, pa.Table | pa.RecordBatch | pa.ChunkedArray):
        return data
    return read_stream(data) if hasattr(data, "__arrow_c_stream__") else data
