"""Conversion between `Columns` and Arrow tables. Stored indexes use this encoding too."""

import json
import math
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from netjoin.common.arrow_arrays import to_arrow, to_numpy
from netjoin.storage.store import Columns
from netjoin_workers.core.ragged import Ragged

_LAYOUT_METADATA_KEY = b"numpy"  # field metadata: the dtype and the shape of a row, which is null for ragged rows


def to_table(columns: Columns) -> pa.Table:
    """Encode each row of a NumPy array as one binary value, which Parquet copies at memory bandwidth."""
    fields, arrays = [], []
    for name, column in columns.items():
        if isinstance(column, np.ndarray):
            arrow_type = pa.binary(column.itemsize * math.prod(column.shape[1:]))
            layout = json.dumps([column.dtype.str, column.shape[1:]])
            fields.append(pa.field(name, arrow_type, nullable=False, metadata={_LAYOUT_METADATA_KEY: layout}))
            arrays.append(to_arrow(column, arrow_type))
        elif isinstance(column, Ragged):
            layout = json.dumps([dtype_to_descr(column.dtype), None])
            buffers = map(pa.py_buffer, column.byte_view[::-1])
            fields.append(pa.field(name, pa.large_binary(), nullable=False, metadata={_LAYOUT_METADATA_KEY: layout}))
            arrays.append(pa.Array.from_buffers(pa.large_binary(), len(column), [None, *buffers]))
        else:
            fields.append(pa.field(name, column.type))
            arrays.append(column)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _to_ragged(column: pa.LargeBinaryArray, dtype: np.dtype[Any]) -> Ragged:
    offsets = np.frombuffer(column.buffers()[1], np.int64, len(column) + 1) // dtype.itemsize
    return Ragged(np.frombuffer(column.buffers()[2] or b"", dtype, offsets[-1]), offsets)


def from_table(table: pa.Table) -> Columns:
    columns = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        if layout := (field.metadata or {}).get(_LAYOUT_METADATA_KEY):
            dtype, shape = json.loads(layout)
            if shape is None:
                column = _to_ragged(column.combine_chunks(), descr_to_dtype(dtype))
            else:
                column = to_numpy(column, dtype).reshape(len(column), *shape)
        columns[field.name] = column
    return columns


def compute_digests(columns: Columns) -> dict[str, str]:
    """Return a digest of each NumPy or ragged column. An Arrow column's buffers may change in a round trip."""
    digests = {}
    for name, column in columns.items():
        if isinstance(column, np.ndarray | Ragged):
            digest = xxhash.xxh3_64(f"{len(column)} {column.dtype.str}".encode())
            for array in column.byte_view if isinstance(column, Ragged) else [column]:
                digest.update(np.ascontiguousarray(array).view(np.uint8).data)
            digests[name] = digest.hexdigest()
    return digests
