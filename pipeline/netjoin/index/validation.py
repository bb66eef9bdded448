"""Validate the rows of a new index, and the compatibility of rows that are added later."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from netjoin.errors import InputError
from netjoin.index_format import v2
from netjoin.index_format.catalog import Catalog
from netjoin.index_format.rows import StoredSource
from netjoin.index_format.spaces import record_space
from netjoin.inputs import Source, check_comparable, select_carried_columns
from netjoin.inputs.schema import unify_schemas
from netjoin.request.coordinates import check_coordinates
from netjoin.request.options import parse_options
from netjoin.request.predicates import parse_keys
from netjoin.request.request import ColumnNames
from netjoin_workers.spaces.base import Space
from netjoin_workers.spaces.split_floats import get_common_dtype

_CAST_BATCH_ROWS = 1 << 12  # small, since the vectors of each batch are decoded too


def create_catalog(
    source: Source, arguments: dict[str, Any], on: ColumnNames, by: ColumnNames, columns: ColumnNames
) -> Catalog:
    """Return the catalog of an empty index for rows like those of `source`."""
    space = parse_options(arguments, True, source.space, source.type_family, None).space
    check_coordinates({"the input": source}, space, arguments["metric"] is not None)
    if not source.row_count:
        raise InputError("An index cannot be built from no rows, since they determine its types. Pass at least one.")
    by_columns = [key.left for key in parse_keys(by, None, None, source, source)]
    _, carried = select_carried_columns(columns, source, source)
    return Catalog(
        format_version=v2.VERSION,
        space=record_space(space),
        vectors=replace(source.vectors, dtype=source.dtype, geometry_columns=()),
        on=None if on is None else source.on,
        by=by_columns,
        carried=carried,
        schema=pa.schema(map(source.get_field, dict.fromkeys(carried + by_columns))),
    )


def _check_casts(source: Source, schema: pa.Schema) -> None:
    """Reject a value that its type in `schema` cannot represent, such as the year 9999 in nanoseconds."""
    cast_fields = [
        field
        for field in schema
        if pa.types.is_primitive(field.type) and field.type != source.get_field(field.name).type
    ]
    if not cast_fields:
        return
    for piece in source.split_into_pieces(_CAST_BATCH_ROWS):
        for batch in piece.read_batches([field.name for field in cast_fields], _CAST_BATCH_ROWS):
            for field in cast_fields:
                try:
                    batch.carried[field.name].cast(field.type)
                except pa.ArrowInvalid as error:
                    raise InputError(
                        f"Column {field.name!r} has different types in the index and in the new rows, and "
                        f"{field.type} cannot hold both: {error}. Convert the new rows' column to the index's type."
                    ) from None


def _get_shape_type(space: Space | None) -> str | None:
    """Return "lines", "balls" or the like; None if the rows are not shapes."""
    return vars(space)["kind"] if space is not None and space.name == "shapes" else None


def _unify_schemas(stored: StoredSource, source: Source) -> pa.Schema:
    """Return the index's schema, with types that can represent the values of `source` too."""
    shared_names = [name for name in stored.schema.names if source.resolve_name(name) in source.schema.names]
    new_schema = pa.schema(map(source.get_field, shared_names))
    schema, omission_reasons = unify_schemas({"the index": stored.schema, "the new rows": new_schema})
    for name in stored.schema.names:
        if name in omission_reasons:
            raise InputError(f"The index keeps the column {name!r}, but {omission_reasons[name]}.")
    _check_casts(stored, schema)
    _check_casts(source, schema)
    return schema


def widen_catalog(catalog: Catalog, stored: StoredSource, source: Source) -> Catalog:
    """Return `catalog` with types that fit the new rows in `source` too. Raise InputError if they are incompatible."""
    check_comparable(replace(source, implied_space=None), stored)  # shapes may be added to shapes
    assert stored.implied_space is not None
    crs = check_coordinates({"the new data": source, "the index": stored}, stored.implied_space, is_metric_given=True)
    new_width, stored_width = source.vectors.width, stored.vectors.width
    if new_width and stored_width and new_width != stored_width:
        raise InputError(f"The new rows have {new_width} dimensions, but the index has {stored_width}.")
    if _get_shape_type(source.implied_space) != _get_shape_type(stored.implied_space):
        raise InputError(f"The index holds {catalog.space.spec}, and the new rows are of another type.")
    schema = _unify_schemas(stored, source)
    dtype = stored.dtype if stored.dtype.names else get_common_dtype([stored.dtype, source.dtype])
    return replace(catalog, schema=schema, vectors=replace(catalog.vectors, dtype=dtype, crs=crs))
