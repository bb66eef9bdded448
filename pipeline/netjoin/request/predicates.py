"""Parse `by` and `where` into column comparisons, and encode column values as order-preserving int64 keys."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array, to_numpy
from netjoin.errors import OptionError
from netjoin.inputs import Source, find_key_types
from netjoin.inputs.columns.keys import convert_to_key, find_common_type, format_comparison_error
from netjoin.inputs.columns.numeric import is_number, is_text, unwrap_type, view_as_numpy
from netjoin.inputs.columns.ordering import ColumnOrder, get_category_order, get_partition_order
from netjoin.inputs.schema import parse_column_names

_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(!=|<=|>=|<|>)\s*([^<>=!]+?)\s*")
_SWAPPED_OPERATORS = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


class Key(NamedTuple):
    """A condition that a pair of rows must meet: `left operator right`, on two named columns."""

    left: str
    operator: str
    right: str
    arrow_type: pa.DataType  # both columns are cast to it
    left_order: ColumnOrder | None = None  # if the column is not compared by its stored values
    right_order: ColumnOrder | None = None

    def swap_sides(self) -> Key:
        return Key(
            self.right, _SWAPPED_OPERATORS[self.operator], self.left, self.arrow_type, self.right_order, self.left_order
        )

    def read_column(self, table: pa.Table, side: str) -> pa.Array:
        """Return that `side`'s column of `table`, cast to `arrow_type`."""
        name, order = (self.left, self.left_order) if side == "left" else (self.right, self.right_order)
        return convert_to_key(order.convert_column(table[name], name) if order else table[name], self.arrow_type)

    @property
    def is_dictionary_encoded(self) -> bool:
        """Whether the values do not fit in 64 bits, so that their keys come from a dictionary of distinct values."""
        return not pa.types.is_primitive(self.arrow_type)


def parse_keys(by: Any, right_by: Any, where: Any, left: Source, right: Source) -> list[Key]:
    """Return the conditions of `by`, followed by those of `where`."""
    left_names = parse_column_names("by", by)
    right_names = parse_column_names("right_by", by if right_by is None else right_by)
    arrow_types = find_key_types(left, left_names, right, right_names, "by")
    keys = [
        Key(left_name, "==", right_name, arrow_type)
        for left_name, right_name, arrow_type in zip(left_names, right_names, arrow_types, strict=True)
    ]
    for text in parse_column_names("where", where):
        if not (match := _CONDITION.fullmatch(text)):
            raise OptionError(
                f"`where` is {text!r}. Write a left column, one of != < <= > >=, and a right column, such as "
                "'label != label'. For equality use `by`, and for a constant `filters`."
            )
        keys.append(_create_where_key(match[1], match[2], match[3], left, right))
    return keys


def describe_where_orders(keys: Sequence[Key]) -> list[str] | None:
    """Return the report's `where_orders`: None if every column is compared as it is stored."""
    return [order.spec for key in keys for order in (key.left_order, key.right_order) if order] or None


def _create_where_key(left_name: str, operator: str, right_name: str, left: Source, right: Source) -> Key:
    types = left.get_column_type(left_name, "where", "left"), right.get_column_type(right_name, "where", "right")
    orders = _get_orders([left.get_field(left_name), right.get_field(right_name)], operator)
    left_type, right_type = (order.value_type if order else stored for order, stored in zip(orders, types, strict=True))
    arrow_type = find_common_type(
        left_type, right_type, format_comparison_error("where", (left_name, right_name), types)
    )
    return Key(left_name, operator, right_name, arrow_type, *orders)


def _get_orders(fields: Sequence[pa.Field], operator: str) -> list[ColumnOrder | None]:
    """Return the order by which each of two columns is compared; None for the order of its stored values."""
    if operator != "!=" and (category_order := get_category_order(fields, "where")):
        return [category_order, category_order]
    orders = [*map(get_partition_order, fields)]
    if not all(is_text(unwrap_type(field.type)) for field in fields):
        return orders
    if operator == "!=":  # the complement of `by`, which tells g=01 from g=1
        return [None, None]
    if all(orders):
        return orders
    # The other column is plain text, which sorts correctly if it holds ISO dates, but not if it holds integers.
    order = next((order for order in orders if order and is_number(order.value_type)), None)
    return [order, order]


def encode_primitive_keys(column: pa.Array) -> Array:
    """Return int64 keys that have the order of the values in `column`, which has a primitive type."""
    values = view_as_numpy(column)
    if values.dtype.kind == "f":
        bits = values.astype(np.float64).view(np.int64)
        # Negative floats sort in reverse of their bit patterns, so flip all their bits but the sign.
        return np.asarray(bits ^ ((bits >> 63) & np.iinfo(np.int64).max))
    return np.asarray(values.view(np.int64) ^ np.iinfo(np.int64).min if values.dtype == np.uint64 else values, np.int64)


def encode_dictionary_keys(values: pa.ChunkedArray, ordered: bool) -> Array:
    """Return int64 keys that are equal for equal `values` and, if `ordered`, preserve their order."""
    import pyarrow.compute as pc

    if ordered:
        return to_numpy(pa.chunked_array([pc.rank(values.combine_chunks(), tiebreaker="dense")]), np.int64)
    return view_as_numpy(values.combine_chunks().dictionary_encode().indices).astype(np.int64)
