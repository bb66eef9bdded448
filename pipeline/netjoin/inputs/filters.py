"""The `filters` option: row filters in disjunctive normal form, as in pyarrow."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from netjoin.errors import OptionError, create_option_error, format_value
from netjoin.inputs.columns.keys import convert_to_key, find_common_type
from netjoin.inputs.columns.normalization import normalize_key
from netjoin.inputs.columns.numeric import is_number, is_text, unwrap_type, view_as_numpy
from netjoin.inputs.columns.ordering import (
    INTEGER,
    describe_labels,
    get_category_order,
    get_labels,
    get_partition_keys,
    get_partition_order,
)
from netjoin.inputs.columns.periods import create_period_array, get_frequency
from netjoin.inputs.columns.times import classify_time_type
from netjoin.inputs.formats.sequences import CONVERSION_ERRORS, convert_to_array
from netjoin.inputs.source import Source

_COMPARISON_FUNCTIONS = {
    "==": "equal",
    "!=": "not_equal",
    "<=": "less_equal",
    ">=": "greater_equal",
    "<": "less",
    ">": "greater",
}
_MEMBERSHIP_OPERATORS = "in", "not in"
_ORDERING_OPERATORS = "<", "<=", ">", ">="
_OPERATORS = *_COMPARISON_FUNCTIONS, *_MEMBERSHIP_OPERATORS
_EXPRESSION = re.compile(r"\s*(.+?)\s*(==|!=|<=|>=|<|>|=|\snot\s+in\s|\sin\s)\s*(.*?)\s*", re.DOTALL)
_SECOND_CONDITION = re.compile(r"(?i)(\s(and|or)\s|[&|]).*([=<>]|\sin\s)")
_QUOTED = re.compile("\"[^\"]*\"|'[^']*'")
_LIST_ITEM = re.compile(rf"\s*({_QUOTED.pattern}|[^,]+)\s*(?:,|$)")
_EXAMPLE = '{"left": [("split", "==", "test")]}'


@dataclass(frozen=True)
class _Condition:
    column: str
    operator: str
    values: pa.Array
    """The literals, in the type in which the column is compared."""
    value_texts: list[str]
    """The literals as the report stores them."""

    def compute_mask(self, table: pa.Table, normalize: str = "none") -> NDArray[np.bool_]:
        import pyarrow.compute as pc

        stored = table.column(self.column)
        keys = convert_to_key(get_labels(stored) if is_text(self.values.type) else stored, self.values.type)
        keys = normalize_key(keys, normalize)
        values = normalize_key(self.values, normalize)
        if self.operator in _MEMBERSHIP_OPERATORS:
            mask = view_as_numpy(pc.is_in(keys, values)) == (self.operator == "in")
        else:
            mask = view_as_numpy(pc.call_function(_COMPARISON_FUNCTIONS[self.operator], [keys, values[0]]))
        return np.asarray(mask & view_as_numpy(keys.is_valid()))


@dataclass(frozen=True)
class RowFilter:
    """Selects the rows that satisfy all conditions of at least one conjunction."""

    conjunctions: list[list[_Condition]]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(condition.column for conjunction in self.conjunctions for condition in conjunction))

    @property
    def spec(self) -> list[list[list[Any]]]:
        """The JSON form, which `restore_filters` inverts."""
        return [
            [[condition.column, condition.operator, condition.value_texts] for condition in conjunction]
            for conjunction in self.conjunctions
        ]

    def compute_mask(self, table: pa.Table, normalize: str = "none") -> NDArray[np.bool_]:
        """Return a bool array of the selected rows. A null or NaN satisfies no condition."""
        masks = [
            np.all([condition.compute_mask(table, normalize) for condition in conjunction], axis=0)
            for conjunction in self.conjunctions
        ]
        return np.asarray(np.any(masks, axis=0))


def parse_filters(filters: Any, left: Source, right: Source) -> tuple[RowFilter | None, RowFilter | None]:
    """Validate `filters` against both schemas. Return each side's filter, or None if it has no conditions."""
    filters = {} if filters is None else filters
    if not isinstance(filters, Mapping) or not set(filters) <= {"left", "right"}:
        raise create_option_error("filters", filters, f"Give conditions for 'left', 'right' or both: {_EXAMPLE}.")
    return _parse_row_filter(filters.get("left"), left, "left"), _parse_row_filter(filters.get("right"), right, "right")


def restore_filters(specs: Mapping[str, Any], left: Source, right: Source) -> dict[str, Any]:
    """Return the `filters` option that produced `specs`, which holds each side's `RowFilter.spec`."""

    def restore_condition(side: str, name: str, operator: str, texts: list[str]) -> tuple[str, str, Any]:
        arrow_type = (left if side == "left" else right).get_column_type(name, "filters", side)
        values = [_parse_literal(text, name, arrow_type) for text in texts]
        return name, operator, values if operator in _MEMBERSHIP_OPERATORS else values[0]

    return {
        side: [[restore_condition(side, *condition) for condition in conjunction] for conjunction in conjunctions]
        for side, conjunctions in specs.items()
    }


def _parse_row_filter(option: Any, source: Source, side: str) -> RowFilter | None:
    """Parse one condition, one conjunction or a list of conjunctions. A condition may be a string."""
    if option is None or (isinstance(option, list | tuple) and not option):
        return None
    option = [option] if isinstance(option, str) else option
    if isinstance(option, list) and not (_is_condition(option) and option[1] in _OPERATORS):
        option = [_parse_expression(item, source, side) if isinstance(item, str) else item for item in option]
    for conjunctions in ([[option]], [option], option):
        if _is_list_of(conjunctions, lambda conjunction: _is_list_of(conjunction, _is_condition)):
            return RowFilter(
                [
                    [_create_condition(source, side, *condition) for condition in conjunction]
                    for conjunction in conjunctions
                ]
            )
    raise OptionError(
        f"The {side} `filters` are {format_value(option)}. Give (column, operator, value) tuples: {_EXAMPLE}."
    )


def _is_list_of(value: Any, predicate: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(predicate, value))


def _is_condition(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 3 and all(isinstance(item, str) for item in value[:2])


def _parse_expression(text: str, source: Source, side: str) -> tuple[str, str, Any]:
    """Parse "split == test" or "year in 2020,2021" into a condition tuple, with values of the column's type."""
    match = _EXPRESSION.fullmatch(text)
    if not match or not match[3]:
        raise OptionError(f"Cannot read the filter {text!r}. Write it like 'split == test' or 'year in 2020,2021'.")
    name = _remove_quotes(match[1])
    operator = " ".join(match[2].split())
    operand = match[3]
    if _SECOND_CONDITION.search(_QUOTED.sub("", operand)):
        raise OptionError(
            f"The filter {text!r} has several conditions. Give each as a separate filter to require all of them, "
            "or write 'g in a,b'."
        )
    field = _get_field(source, name, side)

    def parse_token(token: str) -> Any:
        if INTEGER.fullmatch(token) and token == str(int(token)) and _has_integer_keys(field):
            return int(token)
        return _parse_literal(_remove_quotes(token), name, field.type)

    if operator not in _MEMBERSHIP_OPERATORS:
        return name, operator, parse_token(operand)
    if operand[0] + operand[-1] in ("()", "[]"):
        operand = operand[1:-1]
    return name, operator, [parse_token(token.strip()) for token in _LIST_ITEM.findall(operand)]


def _get_field(source: Source, name: str, side: str) -> pa.Field:
    source.get_column_type(name, "filters", side)  # raises if the column cannot be filtered on
    return source.get_field(name)


def _has_integer_keys(field: pa.Field) -> bool:
    order = get_partition_order(field)
    return order is not None and is_number(order.value_type)


def _remove_quotes(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _parse_literal(text: str, name: str, column_type: pa.DataType) -> Any:
    """Parse `text` as a Python value to compare with column `name`."""
    arrow_type = unwrap_type(column_type)
    if get_frequency(column_type) or pa.types.is_struct(arrow_type):  # a period, or an interval's label
        return text
    try:
        if pa.types.is_integer(arrow_type) or pa.types.is_decimal(arrow_type):  # a bound need not fit the type
            number = Decimal(text)
            return int(number) if number == int(number) else number
        if pa.types.is_time(arrow_type):
            return pa.scalar(f"1970-01-01 {text}").cast(pa.timestamp("us")).as_py().time()
        return text if pa.types.is_null(arrow_type) else pa.scalar(text).cast(arrow_type).as_py()
    except (ArithmeticError, ValueError, pa.ArrowException) as error:
        zone_hint = ", with an offset such as Z or +01:00" if getattr(arrow_type, "tz", None) else ""
        raise OptionError(
            f"The filter compares {name!r} with {text!r}. Give a value of type {arrow_type}{zone_hint}."
        ) from error


def _create_condition(source: Source, side: str, name: str, operator: str, value: Any) -> _Condition:
    error_prefix = f"The {side} filter {name} {operator} {value!r:.60} cannot be applied"
    operator = "==" if operator == "=" else operator
    if operator not in _OPERATORS:
        raise OptionError(f"{error_prefix}. Choose an operator from: {', '.join(_OPERATORS)}.")
    is_collection = isinstance(value, Collection | pa.Array | pa.ChunkedArray) and not isinstance(value, str | bytes)
    if is_collection != (operator in _MEMBERSHIP_OPERATORS):
        raise OptionError(f"{error_prefix}: 'in' and 'not in' take a list, and the other operators one value.")
    field = _get_field(source, name, side)
    literals = list(value) if is_collection else [value]
    labels = _select_categories(field, operator, literals, error_prefix)
    if labels is None:
        labels = _select_partition_keys(field, operator, literals, error_prefix)
    if labels is None:
        return _create_comparison(field, operator, literals, error_prefix)
    return _Condition(name, "in", pa.array(labels, pa.large_string()), sorted(labels))


def _create_comparison(field: pa.Field, operator: str, literals: list[Any], error_prefix: str) -> _Condition:
    literals = [_coerce_literal(literal, field) for literal in literals]
    frequency = get_frequency(field.type)
    try:
        array = create_period_array(literals, frequency) if frequency else _convert_literals(literals)
    except (OverflowError, TypeError, ValueError, pa.ArrowException) as error:
        raise OptionError(f"{error_prefix}: {error}. Give values of one type, that of the column.") from error
    key_type = find_common_type(field.type, array.type, f"{error_prefix} to a column of {field.type}")
    keys = convert_to_key(pa.chunked_array([array]), key_type)
    if keys.null_count:
        raise OptionError(f"{error_prefix}: nothing compares with a null or NaN, and such rows pass no filter.")
    value_texts = {str(value) for value in (literals if frequency else array.to_pylist())}
    return _Condition(field.name, operator, keys, sorted(value_texts))


def _coerce_literal(value: Any, field: pa.Field) -> Any:
    """Unwrap Arrow and NumPy scalars. Accept a float for a decimal column, and a string for a time column."""
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        value = value.item()
    if isinstance(value, float) and pa.types.is_decimal(field.type):
        return Decimal(str(value))
    if isinstance(value, str) and classify_time_type(field.type):
        return _parse_literal(value, field.name, field.type)
    return value


def _convert_literals(literals: list[Any]) -> pa.Array:
    """Convert to Arrow, whose own type inference stops at int64 and at microseconds."""
    if any(isinstance(literal, int) and literal >= 2**63 for literal in literals):
        return pa.array(literals, pa.uint64())
    return convert_to_array(literals)


def _select_labels(
    labels: Sequence[str], values: pa.Array, operator: str, literals: list[Any], error_prefix: str
) -> list[str]:
    """Return the `labels` whose `values` satisfy the condition."""
    comparison = _create_comparison(pa.field("value", values.type), operator, literals, error_prefix)
    return list(compress(labels, comparison.compute_mask(pa.table({"value": values}))))


def _select_categories(field: pa.Field, operator: str, literals: list[Any], error_prefix: str) -> list[str] | None:
    """Return the labels that satisfy the condition, or None if it does not depend on the order of categories."""
    value_type = unwrap_type(field.type)
    if operator not in _ORDERING_OPERATORS and not pa.types.is_struct(value_type):  # Arrow cannot compare intervals
        return None
    order = get_category_order([field], "filters")
    if order is None or order.categories is None:
        return None
    indices = []
    for literal in literals:
        try:
            array = _convert_category(literal, value_type)
            indices.append(order.categories.index(get_labels(pa.chunked_array([array]))[0].as_py()))
        except (ValueError, *CONVERSION_ERRORS):
            raise OptionError(
                f"{error_prefix}. Give one of the categories: {describe_labels(order.categories)}."
            ) from None
    codes = pa.array(range(len(order.categories)), pa.int64())
    return _select_labels(order.categories, codes, operator, indices, error_prefix)


def _convert_category(literal: Any, value_type: pa.DataType) -> pa.Array:
    if not pa.types.is_struct(value_type):
        return convert_to_array([literal]).cast(value_type)
    import pandas as pd

    return pa.array(pd.array([literal]))  # an interval, or its label


def _select_partition_keys(field: pa.Field, operator: str, literals: list[Any], error_prefix: str) -> list[str] | None:
    """Return the Hive partition keys whose values satisfy the condition, or None to compare them as text."""
    order = get_partition_order(field)
    if order is None:
        return None
    keys = get_partition_keys(field)
    is_ordering = operator in _ORDERING_OPERATORS
    is_text_only = all(isinstance(literal, str) for literal in literals)
    if is_text_only and not is_ordering and set(literals) <= set(keys):  # "01" selects g=01 and not g=1
        return None
    # A bound may be finer than the keys, such as noon for days.
    value_type = pa.timestamp("us") if order.value_type == pa.date32() else order.value_type
    try:
        literals = [
            _parse_literal(literal, field.name, value_type) if isinstance(literal, str) else literal
            for literal in literals
        ]
    except OptionError:
        if is_text_only and not (is_ordering and is_number(value_type)):  # such as day >= "2025"
            return None
        raise
    return _select_labels(keys, pa.array(keys).cast(order.value_type), operator, literals, error_prefix)
