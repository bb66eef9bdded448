"""The schema of the `on` columns, which decodes them to a matrix or to ragged rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from netjoin.inputs.columns import column_types
from netjoin.inputs.columns.bits import decode_bytes, decode_hashes, find_set_bits
from netjoin.inputs.columns.decimals import read_numbers
from netjoin.inputs.columns.geometry import decode_points
from netjoin.inputs.columns.lists import RowErrors, decode_lists
from netjoin.inputs.columns.numeric import find_null_indices, unwrap_array
from netjoin.inputs.columns.sparse import decode_sets, decode_sparse_vectors
from netjoin.inputs.columns.text import decode_code_points, hash_string_lists
from netjoin.inputs.columns.times import decode_times
from netjoin_workers.core.ragged import Ragged
from netjoin_workers.spaces.base import Values

_STORED_BYTES_PER_CHARACTER = 2  # within a factor of two for any UTF-8 text


@dataclass(frozen=True)
class VectorSchema:
    """The columns of one side that distances are computed on, and the dtype and shape of their decoded rows."""

    side: str
    on: tuple[str, ...]
    dtype: np.dtype[Any]
    dimensions: int | None
    """The row length, or a typical one for ragged rows. None if the input has no values to infer it from."""
    column_type: str = column_types.NUMBERS
    """A constant of `column_types`, or a result of `classify_time_type`."""
    size: int | None = None
    """The dimensions of sparse vectors, if they are stored; the number of bits, for sets of bits."""
    crs: str | None = None
    """The coordinate reference system of a geometry column, if it declares one."""
    geometry_columns: tuple[tuple[str, str | None], ...] = ()
    """Each (name, CRS) that the input declares, since a shape consists of several columns."""
    normalize: str = "none"
    """The Unicode normalization of text. Indexes of version 0.3.0 do not store it, and used none."""

    @property
    def type_family(self) -> str:
        """A value of `column_types.FAMILIES`, or "time"."""
        return column_types.FAMILIES.get(self.column_type, "time")

    @property
    def is_ragged(self) -> bool:
        return self.column_type in column_types.RAGGED_TYPES

    @property
    def width(self) -> int | None:
        """The dimensions that the other side must match, if any."""
        return self.size if self.is_ragged else self.dimensions

    def with_mean_row_bytes(self, mean_row_bytes: float) -> Self:
        """Raise the typical length of ragged rows to fit their mean stored size. The sample may be far shorter."""
        if self.column_type == column_types.BIT_SETS:  # their stored size does not depend on their length
            return self
        item_bytes = _STORED_BYTES_PER_CHARACTER if self.column_type == column_types.TEXT else self.dtype.itemsize
        return replace(self, dimensions=max(self.dimensions or 1, int(mean_row_bytes / item_bytes)))

    def decode_batch(self, batch: pa.RecordBatch) -> tuple[Values, RowErrors]:
        """Return the rows of `batch`, without a copy where Arrow's layout allows, and the errors of invalid rows."""
        columns = [unwrap_array(batch.column(name)) for name in self.on]
        errors: RowErrors = {}
        values: Values
        if columns[0].null_count < len(batch):
            values, errors = self.decode_columns(columns)
        elif self.is_ragged:
            values = Ragged(np.empty(0, self.dtype), np.zeros(len(batch) + 1))
        else:
            values = np.zeros((len(batch), self.dimensions or 1), self.dtype)
        errors = {row: f"column {self.on[0]!r} {message}" for row, message in errors.items()}
        for name, column in zip(self.on[::-1], columns[::-1], strict=True):  # reversed, to report the first null
            errors |= dict.fromkeys(find_null_indices(column).tolist(), f"column {name!r} is null or NaN")
        return values, errors

    def decode_columns(self, columns: list[pa.Array]) -> tuple[Values, RowErrors]:
        """Decode the unwrapped `on` columns. The caller checks for null rows."""
        column = columns[0]
        width = self.dimensions or 1
        match self.column_type:
            case column_types.NUMBERS:
                arrays = [read_numbers(array, self.dtype) for array in columns]
                return np.stack(arrays, axis=1, dtype=self.dtype, casting="unsafe"), {}
            case column_types.NUMBER_LISTS:
                return decode_lists(column, width, self.dtype)
            case column_types.LAT_LON_POINTS | column_types.LON_LAT_POINTS | column_types.PROJECTED_POINTS:
                return decode_points(column, self.column_type, self.crs)
            case column_types.TEXT:
                return decode_code_points(column, self.normalize)
            case column_types.FIXED_LENGTH_TEXT:
                return _stack_rows(*decode_code_points(column, self.normalize), width, "characters")
            case column_types.STRING_LISTS:
                return _stack_rows(*hash_string_lists(column, self.normalize), width, "values")
            case column_types.BYTES:
                return _stack_rows(*decode_bytes(column), width, "bytes")
            case column_types.BIT_SETS:
                packed_bits, errors = _stack_rows(*decode_bytes(column), (self.size or 8) // 8, "bytes")
                return find_set_bits(packed_bits), errors
            case column_types.HASHES:
                return decode_hashes(column), {}
            case column_types.INTEGER_SETS | column_types.STRING_SETS:
                return decode_sets(column, self.normalize)
            case column_types.SPARSE:
                return decode_sparse_vectors(column, self.size)
            case _:
                return decode_times(column), {}


def _stack_rows(rows: Ragged, errors: RowErrors, width: int, unit: str) -> tuple[NDArray[Any], RowErrors]:
    """Return `rows` as a matrix, and `errors` with an entry added for each row whose length is not `width`."""
    has_width = rows.lengths == width
    if has_width.all():
        return rows.items.reshape(-1, width), errors
    matrix = np.zeros((len(rows), width), rows.dtype)
    matrix[has_width] = rows[has_width].items.reshape(-1, width)
    length_errors = {
        row: f"has {len(rows.get_row(row))} {unit}, not {width}" for row in np.flatnonzero(~has_width).tolist()
    }
    return matrix, length_errors | errors
