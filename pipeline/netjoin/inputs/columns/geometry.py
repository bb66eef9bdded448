"""Points as GeoParquet and GeoArrow store them: as well-known binary (WKB), structs of x and y, or lists."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from netjoin.errors import InputError
from netjoin.inputs.columns import column_types
from netjoin.inputs.columns.crs import CRS84, find_common_crs, get_crs_properties, normalize_crs
from netjoin.inputs.columns.lists import NULL_ELEMENT_ERROR, RowErrors, decode_lists, is_list
from netjoin.inputs.columns.numeric import find_null_indices, is_binary, is_number, unwrap_type, view_as_numpy
from netjoin.inputs.columns.text import view_bytes

_WKB_HEADER_BYTES = 5  # the byte order and the geometry type
_WKB_POINT_BYTES = 21
_WKB_POINT_TYPE = 1
_EWKB_SRID_FLAG = 0x20000000
SPHERICAL_COLUMN_TYPES = {"places": column_types.LAT_LON_POINTS, "angles": column_types.LON_LAT_POINTS}
"""The column type of points, for each input type that takes degrees."""
_METADATA_ERRORS = ValueError, AttributeError, TypeError, KeyError


def get_arrow_schema(reader: pq.ParquetFile) -> pa.Schema:
    """Return the schema, with the GEOMETRY and GEOGRAPHY columns, which Arrow reads as binary, in its `geo` key."""
    schema = reader.schema_arrow
    columns = {}
    if not any(is_binary(unwrap_type(arrow_type)) for arrow_type in schema.types):
        return schema
    metadata = schema.metadata or {}
    for column in reader.schema:
        if column.logical_type.type in ("GEOMETRY", "GEOGRAPHY"):
            crs = json.loads(column.logical_type.to_json()).get("crs") or CRS84
            if crs.startswith("projjson:"):  # the name of a key in the file's metadata
                crs = metadata.get(crs.removeprefix("projjson:").encode(), crs.encode()).decode(errors="replace")
            edges = "spherical" if column.logical_type.type == "GEOGRAPHY" else "planar"
            columns[column.path] = {"crs": crs, "edges": edges}
    if not columns:
        return schema
    return schema.with_metadata(metadata | {b"geo": json.dumps({"columns": columns | _read_geo_columns(schema)})})


def _read_geo_columns(schema: pa.Schema) -> dict[str, Any]:
    try:
        return dict(json.loads((schema.metadata or {}).get(b"geo", "{}")).get("columns", {}))
    except _METADATA_ERRORS as error:
        raise InputError("An input's GeoParquet metadata is damaged. Write that input again.") from error


def _read_declared_crs(schema: pa.Schema, fields: Iterable[pa.Field]) -> dict[str, str | None]:
    """Return the CRS of each of `fields` that is declared to be a geometry column; None where it is undefined."""
    geo_columns = _read_geo_columns(schema)
    declared = {}
    for field in fields:
        metadata = field.metadata or {}
        try:
            if field.name in geo_columns:
                entry = {"crs": CRS84} | geo_columns[field.name]
            elif getattr(field.type, "extension_name", "").startswith("geoarrow."):
                entry = json.loads(field.type.__arrow_ext_serialize__() or "{}")
            elif metadata.get(b"ARROW:extension:name", b"").startswith(b"geoarrow."):
                entry = json.loads(metadata.get(b"ARROW:extension:metadata") or "{}")
            else:
                continue
            is_spherical = entry.get("edges", "planar") != "planar"
            declared[field.name] = normalize_crs(entry.get("crs")) or (CRS84 if is_spherical else None)
        except _METADATA_ERRORS as error:
            raise InputError(f"The geometry metadata for column {field.name!r} is damaged. Write it again.") from error
    return declared


def find_crs(schemas: Mapping[str, pa.Schema], name: str) -> tuple[str | None, tuple[tuple[str, str | None], ...]]:
    """Return the CRS of column `name`, on which all parts must agree, and each distinct (geometry column, CRS)."""
    declared = {part: _read_declared_crs(schema, schema) for part, schema in schemas.items()}
    crs = find_common_crs((f"column {name!r} in {part}", columns.get(name)) for part, columns in declared.items())
    return crs, tuple(dict.fromkeys(pair for columns in declared.values() for pair in columns.items()))


def classify_geometry(schema: pa.Schema, field: pa.Field, input_type: str) -> str | None:
    """Return the column type of a geometry column, or None for any other. Without a CRS, `input_type` decides."""
    arrow_type = unwrap_type(field.type)
    declared = _read_declared_crs(schema, [field])
    if not declared and not (
        input_type in SPHERICAL_COLUMN_TYPES and (is_binary(arrow_type) or _is_xy_struct(arrow_type))
    ):
        return None
    if not (
        is_binary(arrow_type) or _is_xy_struct(arrow_type) or (is_list(arrow_type) and is_number(arrow_type.value_type))
    ):
        return column_types.OTHER_GEOMETRIES
    if (crs := declared.get(field.name)) is None:
        return SPHERICAL_COLUMN_TYPES.get(input_type, column_types.PROJECTED_POINTS)
    if get_crs_properties(crs).is_geographic:
        return SPHERICAL_COLUMN_TYPES.get(input_type, column_types.LAT_LON_POINTS)
    return column_types.PROJECTED_POINTS


def decode_points(column: pa.Array, column_type: str, crs: str | None) -> tuple[NDArray[Any], RowErrors]:
    """Return a `(row_count, 2)` matrix: projected (x, y), or degrees in the axis order of `column_type`."""
    points, errors = _decode_xy(column)
    if column_type != column_types.PROJECTED_POINTS and crs is not None:
        properties = get_crs_properties(crs)
        if properties.degrees_per_unit != 1 or properties.prime_meridian:
            points = points.astype(np.float64) * properties.degrees_per_unit
            longitudes = points[:, 0] + properties.prime_meridian
            is_valid = (points[:, 0] >= -180) & (points[:, 0] <= 360)  # an invalid longitude must stay invalid
            wrapped = longitudes + 360 * (longitudes < -180) - 360 * (longitudes > 360)
            points[:, 0] = np.where(is_valid, wrapped, points[:, 0])
    return points[:, ::-1] if column_type == column_types.LAT_LON_POINTS else points, errors


def _is_xy_struct(arrow_type: pa.DataType) -> bool:
    return pa.types.is_struct(arrow_type) and all(
        name in arrow_type.names and is_number(arrow_type.field(name).type) for name in "xy"
    )


def _decode_xy(column: pa.Array) -> tuple[NDArray[Any], RowErrors]:
    """Return x and y, without heights. In a geographic CRS, x is the longitude regardless of its axis order."""
    if is_binary(column.type):
        return _decode_wkb(column)
    if is_list(column.type):
        points, errors = decode_lists(column, getattr(column.type, "list_size", 2))
        return points[:, :2], errors
    x, y = column.field("x"), column.field("y")
    null_rows = np.union1d(find_null_indices(x), find_null_indices(y)).tolist()
    return np.column_stack([view_as_numpy(x), view_as_numpy(y)]), dict.fromkeys(null_rows, NULL_ELEMENT_ERROR)


def _decode_wkb(column: pa.Array) -> tuple[NDArray[Any], RowErrors]:
    rows = view_bytes(column)
    starts = rows.starts[:-1]
    content = np.append(rows.items, np.zeros(2 * _WKB_POINT_BYTES, np.uint8))  # a truncated row reads into padding
    byte_orders = content[starts]

    def read_scalars(offsets: NDArray[Any], dtype: str) -> NDArray[Any]:
        raw = np.lib.stride_tricks.sliding_window_view(content, np.dtype(dtype).itemsize)[offsets]
        return np.asarray(np.where(byte_orders == 1, raw.view(f"<{dtype}")[:, 0], raw.view(f">{dtype}")[:, 0]))

    geometry_types = read_scalars(starts + 1, "u4")
    srid_bytes = np.where(geometry_types & _EWKB_SRID_FLAG, 4, 0)
    # For Z and M coordinates, ISO adds multiples of 1000 to the type, and PostGIS sets high bits.
    is_point = (geometry_types & 0x0FFFFFFF) % 1000 == _WKB_POINT_TYPE
    is_valid = is_point & (byte_orders <= 1) & (rows.lengths >= _WKB_POINT_BYTES + srid_bytes)
    x_offsets = starts + _WKB_HEADER_BYTES + srid_bytes
    points = np.column_stack([read_scalars(x_offsets, "f8"), read_scalars(x_offsets + 8, "f8")])
    return points, dict.fromkeys(np.flatnonzero(~is_valid).tolist(), "holds a geometry that is not a point")
