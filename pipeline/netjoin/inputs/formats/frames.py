"""A pandas or Polars frame as a source."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from netjoin.errors import InputError
from netjoin.inputs.formats.sequences import CONVERSION_ERRORS, convert_to_array
from netjoin.inputs.formats.tables import open_table
from netjoin.inputs.schema import check_unique_names, create_index_name
from netjoin.inputs.source import Source
from netjoin_workers.spaces.split_floats import split_large_integers


def open_pandas(frame: Any, side: str, on: Sequence[str] | None, input_type: str) -> Source:
    """Open a pandas or GeoPandas frame. An index other than 0..n-1 becomes identifier columns."""
    import pandas as pd

    check_unique_names([str(name) for name in frame.columns], f"the {side} input")
    series = {str(name): column for name, column in frame.items()}
    has_default_index = not len(frame) or frame.index.equals(pd.RangeIndex(len(frame)))
    index_columns = []
    for level, name in enumerate(frame.index.names):
        if name is None and has_default_index:
            continue
        if name is None or str(name) in series:
            name = create_index_name(level, frame.index.nlevels, series)
        series[str(name)] = frame.index.get_level_values(level).to_series()
        index_columns.append(str(name))

    geometries = {}
    for name, column in series.items():
        if column.dtype.name == "geometry":
            import shapely

            geometries[name] = {"crs": column.array.crs and column.array.crs.to_json_dict()}
            series[name] = shapely.to_wkb(column.to_numpy())
    arrays, unconverted = _convert_columns(series, _convert_pandas_column, side, on)
    table = pa.table(arrays, metadata={"geo": json.dumps({"columns": geometries})})
    return open_table(table, side, on, input_type, [] if has_default_index else index_columns, unconverted)


def open_polars(frame: Any, side: str, on: Sequence[str] | None, input_type: str) -> Source:
    fields = {}

    def convert_column(column: Any) -> pa.Array | pa.ChunkedArray:
        if column.dtype.is_object():  # Polars would export the objects' addresses
            return convert_to_array(column.to_list())
        table = column.to_frame().to_arrow()
        fields[column.name] = table.schema.field(0)  # its metadata may declare a geometry
        return table.column(0)

    arrays, unconverted = _convert_columns(frame.to_dict(), convert_column, side, on)
    schema = pa.schema([fields.get(name) or pa.field(name, array.type) for name, array in arrays.items()])
    return open_table(pa.table(arrays, schema), side, on, input_type, unconverted=unconverted)


def _convert_columns(
    columns: Mapping[str, Any], convert: Callable[[Any], Any], side: str, on: Sequence[str] | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """Convert columns separately, so that a failure matters only if the join needs that column.

    Return the arrays, and the reason for each failure.
    """
    arrays, unconverted = {}, {}
    for name, column in columns.items():
        try:
            arrays[name] = convert(column)
        except CONVERSION_ERRORS as error:
            unconverted[name] = f"Arrow cannot hold its values ({error})"
            if name in (on or []):
                raise InputError(
                    f"Column {name!r} of the {side} input cannot be joined: {unconverted[name]}. "
                    "Give every row the same type of value, such as a flat list of numbers."
                ) from error
    return arrays, unconverted


def _convert_pandas_column(column: Any) -> pa.Array:
    import pandas as pd

    if isinstance(getattr(column, "dtype", None), pd.SparseDtype):
        column = column.sparse.to_dense()
    return convert_to_array(_promote_array_dtypes(column))


def _promote_array_dtypes(column: Any) -> Any:
    """Promote the arrays in an object column to a common dtype, which Arrow requires."""
    if column.dtype != object:
        return column
    dtypes = {value.dtype for value in column if isinstance(value, np.ndarray)}
    if len(dtypes) < 2:
        return column
    common_dtype = np.result_type(*dtypes)
    if common_dtype.kind == "f" and any(
        split_large_integers(value) is not value for value in column if isinstance(value, np.ndarray)
    ):
        return column  # promotion would round them
    return [value.astype(common_dtype) if isinstance(value, np.ndarray) else value for value in column]
