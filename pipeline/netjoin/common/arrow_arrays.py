"""Zero-copy conversion between NumPy and Arrow arrays. Arrow's own conversions import pandas."""

from typing import Any

import numpy as np
import pyarrow as pa

Array = np.ndarray[Any, Any]


def to_arrow(values: Array, arrow_type: pa.DataType | None = None, valid_mask: Array | None = None) -> pa.Array:
    """Wrap `values` as an Arrow array, with nulls where the bool array `valid_mask` is False."""
    arrow_type = pa.from_numpy_dtype(values.dtype) if arrow_type is None else arrow_type
    validity = None if valid_mask is None else pa.py_buffer(np.packbits(valid_mask, bitorder="little"))
    return pa.Array.from_buffers(arrow_type, len(values), [validity, pa.py_buffer(np.ascontiguousarray(values))])


def to_numpy(column: pa.ChunkedArray, dtype: Any) -> Array:
    """Return the values of a fixed-width column without nulls as a flat array. A single chunk is not copied."""
    items_per_row = column.type.byte_width // np.dtype(dtype).itemsize
    views = [
        np.frombuffer(chunk.buffers()[1], dtype, len(chunk) * items_per_row, chunk.offset * column.type.byte_width)
        for chunk in column.chunks
        if len(chunk)
    ]
    return views[0] if len(views) == 1 else np.concatenate([np.empty(0, dtype), *views])
