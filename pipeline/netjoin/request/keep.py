"""The `keep` option of `dedup`: the sort key by which rows are preferred."""

from typing import Any, NamedTuple

import pyarrow as pa

from netjoin.errors import OptionError
from netjoin.inputs import Source
from netjoin.inputs.columns.keys import convert_to_key
from netjoin.inputs.columns.numeric import is_text, unwrap_type
from netjoin.inputs.columns.ordering import ColumnOrder, get_category_order, get_partition_order
from netjoin.request.options import Deduplication

_LENGTH_ORDERS = {"max": "longest", "min": "shortest"}


class KeepKey(NamedTuple):
    """Rows are preferred in the stable sort order of `compute_keys`, in `direction`, with nulls last."""

    column: str
    direction: str  # "ascending" or "descending"
    by_length: bool
    order: ColumnOrder | None

    def compute_keys(self, column: pa.ChunkedArray) -> pa.Array:
        import pyarrow.compute as pc

        column = self.order.convert_column(column, self.column) if self.order else column
        value_type = unwrap_type(column.type)
        keys = convert_to_key(column, pa.float64() if pa.types.is_floating(value_type) else value_type)
        return pc.utf8_length(keys) if self.by_length else keys


def _get_value_type(source: Source, column: str) -> pa.DataType:
    return unwrap_type(source.get_column_type(column, "keep", "left"))


def get_keep_key(dedup: Deduplication | None, source: Source) -> KeepKey | None:
    """Validate `keep` against the schema of `source`. Return None if rows are preferred in input order."""
    if dedup is None or dedup.column is None:
        return None
    value_type = _get_value_type(source, dedup.column)
    field = source.get_field(dedup.column)
    direction = "descending" if dedup.keep in ("max", "longest") else "ascending"
    if dedup.keep in _LENGTH_ORDERS.values():
        if not is_text(value_type):
            raise OptionError(
                f"`keep` is {dedup.keep!r}, but column {dedup.column!r} has the type {value_type}, not text. "
                "Name a text column, or use 'max' or 'min'."
            )
        return KeepKey(dedup.column, direction, True, None)
    order = get_category_order([field], "keep") or get_partition_order(field)
    if not (order or pa.types.is_primitive(value_type) or pa.types.is_decimal(value_type) or is_text(value_type)):
        raise OptionError(f"`keep` cannot order rows by {dedup.column!r} ({value_type}). Use numbers, times or text.")
    return KeepKey(dedup.column, direction, False, order)


def describe_keep_order(dedup: Deduplication | None, source: Source) -> str | None:
    """Return the report's `keep_order`: None where "max" and "min" mean what they did in version 0.3."""
    key = get_keep_key(dedup, source)
    if key is None or key.by_length:
        return None
    if key.order:
        return key.order.spec
    return "text" if is_text(unwrap_type(source.get_field(key.column).type)) else None


def restore_deduplication(options: dict[str, Any], source: Source) -> Deduplication | None:
    """Return the `dedup` of a report's options. Without `keep_order`, "max" and "min" of text meant its length."""
    if options["dedup"] is None:
        return None
    dedup = Deduplication(*options["dedup"])
    if dedup.column and not options.get("keep_order") and is_text(_get_value_type(source, dedup.column)):
        return dedup._replace(keep=_LENGTH_ORDERS.get(dedup.keep, dedup.keep))
    return dedup
