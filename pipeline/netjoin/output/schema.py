"""The columns of a result."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

if TYPE_CHECKING:
    from netjoin_workers.spaces.base import Space

# Parquet writes a non-nullable column in 60% of the time of a nullable one.
PAIR_FIELDS = (
    pa.field("left_row", pa.int64(), nullable=False),
    pa.field("right_row", pa.int64(), nullable=False),
    pa.field("rank", pa.int32(), nullable=False),
    pa.field("distance", pa.float64(), nullable=False),
)
PAIR_NAMES = tuple(field.name for field in PAIR_FIELDS)
DEDUP_FIELDS = (
    pa.field("row", pa.int64(), nullable=False),
    pa.field("group", pa.int64(), nullable=False),
    pa.field("keep", pa.bool_(), nullable=False),
    pa.field("distance", pa.float64(), nullable=False),
)


def create_join_schema(
    left_fields: Iterable[pa.Field],
    right_fields: Iterable[pa.Field],
    how: str = "inner",
    space: Space | None = None,
) -> pa.Schema:
    """Return the pair columns, a shape's `position`, then the carried columns with their side as a prefix."""
    has_null_pairs = how == "left"
    fields = [field.with_nullable(has_null_pairs and field.name != "left_row") for field in PAIR_FIELDS]
    if position := getattr(space, "position", None):
        position_type = pa.list_(pa.float64()) if position == "list" else pa.float64()
        fields.append(pa.field("position", position_type, has_null_pairs))
    for side, carried in (("left", left_fields), ("right", right_fields)):
        fields += [pa.field(f"{side}_{field.name}", field.type) for field in carried]
    return _create_schema([field for field in fields if field.name.startswith("left_") or how not in ("semi", "anti")])


def create_dedup_schema(carried: Iterable[pa.Field]) -> pa.Schema:
    """Return the columns of `dedup`, then the carried columns under their own names."""
    return _create_schema([*DEDUP_FIELDS, *(pa.field(field.name, field.type) for field in carried)])


def _create_schema(fields: Sequence[pa.Field]) -> pa.Schema:
    # Without this metadata, pandas reads an integer column with nulls as floats, and rounds large IDs.
    columns = [
        _describe_nullable_integer(field) for field in fields if field.nullable and pa.types.is_integer(field.type)
    ]
    pandas_metadata = {"index_columns": [], "column_indexes": [], "columns": columns}
    return pa.schema(fields, metadata={"pandas": json.dumps(pandas_metadata)})


def _describe_nullable_integer(field: pa.Field) -> dict[str, str | None]:
    return {
        "name": field.name,
        "field_name": field.name,
        "pandas_type": str(field.type),
        "numpy_type": f"{'Int' if pa.types.is_signed_integer(field.type) else 'UInt'}{field.type.bit_width}",
        "metadata": None,
    }
