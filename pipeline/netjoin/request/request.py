"""`Request`: a join's validated options and opened inputs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from netjoin.errors import OptionError
from netjoin.inputs import RowFilter, Source, parse_filters, select_carried_columns
from netjoin.inputs.columns.column_types import TEXT_TYPES
from netjoin.inputs.columns.numeric import is_text, unwrap_type
from netjoin.inputs.formats.parquet.piece_sizes import estimate_row_bytes
from netjoin.inputs.interpretation import check_bit_encoding
from netjoin.output.schema import DEDUP_FIELDS, create_dedup_schema, create_join_schema
from netjoin.request.coordinates import check_coordinates
from netjoin.request.keep import describe_keep_order, get_keep_key
from netjoin.request.options import Deduplication, Options, check_radius, parse_options
from netjoin.request.plugin_lookup import parse_metric
from netjoin.request.predicates import Key, describe_where_orders, parse_keys
from netjoin.request.validation import check_sides, open_sides
from netjoin_workers.core.predicates import Predicates
from netjoin_workers.spaces.split_floats import may_need_split

ColumnNames = str | Sequence[str] | None

_FIXED_WIDTH_BYTES = 8  # estimated for each carried column


class Input(NamedTuple):
    """One side of a join: its source, the columns to carry into the output, and its row filter."""

    source: Source
    carried: list[str]
    filter: RowFilter | None
    carried_row_bytes: int  # an estimate


@dataclass(frozen=True)
class Request:
    """What to compute. Where and with which resources it runs is not part of it."""

    options: Options
    inputs: tuple[Input, Input]  # left and right; a self-join has the same source in both
    keys: list[Key]

    @property
    def left(self) -> Source:
        return self.inputs[0].source

    @property
    def right(self) -> Source:
        return self.inputs[1].source

    @property
    def dimensions(self) -> int:
        return max(self.left.dimensions or 1, self.right.dimensions or 1)

    @property
    def carried_row_bytes(self) -> int:
        return sum(side.carried_row_bytes for side in self.inputs)

    @property
    def predicates(self) -> Predicates:
        operators = tuple(key.operator for key in self.keys)
        return Predicates(operators, operators.count("=="))

    @property
    def has_identical_sides(self) -> bool:
        """Whether the input can be read once for both sides."""
        filters = [side.filter and side.filter.spec for side in self.inputs]
        return (
            self.options.is_self_join and filters[0] == filters[1] and all(key.left == key.right for key in self.keys)
        )

    @property
    def compares_text(self) -> bool:
        """Whether `normalize` can affect the result."""
        filter_fields = [
            side.source.get_field(name) for side in self.inputs if side.filter for name in side.filter.columns
        ]
        key_types = [*(key.arrow_type for key in self.keys), *(unwrap_type(field.type) for field in filter_fields)]
        return any(side.source.vectors.column_type in TEXT_TYPES for side in self.inputs) or any(
            map(is_text, key_types)
        )

    @property
    def schema(self) -> pa.Schema:
        """The schema of the output."""
        left_fields, right_fields = ([side.source.get_field(name) for name in side.carried] for side in self.inputs)
        if self.options.dedup:
            return create_dedup_schema(left_fields)
        return create_join_schema(left_fields, right_fields, self.options.how, self.options.space)

    def swap_sides(self) -> Request:
        """Return the request for the same pairs with left and right exchanged."""
        keys = [key.swap_sides() for key in self.keys]
        return replace(self, inputs=self.inputs[::-1], keys=keys)

    def to_spec(self) -> dict[str, Any]:
        """Return all that distinguishes this job from another on the same rows, as it is read back from JSON."""
        sides = {"left": self.inputs[0], "right": self.inputs[1]}
        group_keys = self.keys[: self.predicates.group_key_count]
        where_keys = self.keys[len(group_keys) :]
        spec: dict[str, Any] = self.options.to_spec() | {
            "normalize": self.options.normalize if self.compares_text else None,
            # Reports of version 0.3.0 lack the next two, so its results are not reused where they could differ.
            "exact_numbers": self.options.space.may_be_split or None,
            "empty_set_distance": self.options.space.empty_set_distance,
            "on": self.left.on,
            "right_on": self.right.on,
            "by": [key.left for key in group_keys],
            "right_by": [key.right for key in group_keys],
            "where": [f"{key.left} {key.operator} {key.right}" for key in where_keys],
            "where_orders": describe_where_orders(self.keys),
            "keep_order": describe_keep_order(self.options.dedup, self.left),
            "filters": {name: side.filter.spec for name, side in sides.items() if side.filter},
            "columns": {name: side.carried for name, side in sides.items()},
        }
        return dict(json.loads(json.dumps(spec)))


def _check_dedup_columns(dedup: Deduplication, source: Source, carried: list[str]) -> None:
    for field in DEDUP_FIELDS:
        if field.name in carried:
            raise OptionError(
                f"Column {field.name!r} would collide with the output's own. Rename it, or leave it out of `columns`."
            )
    get_keep_key(dedup, source)  # raises if `keep` cannot order the column


def _create_input(source: Source, carried: list[str], row_filter: RowFilter | None, key_columns: list[str]) -> Input:
    """Estimate the bytes of a row. Variable-width key and filter columns use memory as if they were carried."""
    row_bytes = _FIXED_WIDTH_BYTES * len(carried)
    if source.row_count:
        names = [*carried, *key_columns, *(row_filter.columns if row_filter else [])]
        variable_width_names = [name for name in names if not pa.types.is_primitive(source.get_field(name).type)]
        if variable_width_names:
            first_piece = source.split_into_pieces(source.row_count)[0]
            row_bytes += estimate_row_bytes(first_piece, list(dict.fromkeys(carried + variable_width_names)))
    return Input(source, carried, row_filter, row_bytes)


def create_request(
    left: Source, right: Source, arguments: Mapping[str, Any], dedup: Deduplication | None = None
) -> Request:
    """Validate `arguments` against the opened sources. In a self-join, `left` is `right`."""
    row_type = (left if left.row_count else right).type_family
    options = parse_options(arguments, left is right, left.space or right.space, row_type, dedup)
    if options.space.supports_split and (may_need_split(left.dtype) or may_need_split(right.dtype)):
        options = replace(options, space=replace(options.space, may_be_split=True))
    check_sides(left, right, options)
    is_metric_given = arguments["metric"] is not None
    check_coordinates({"the left input": left, "the right input": right}, options.space, is_metric_given)
    left_carried, right_carried = select_carried_columns(arguments["columns"], left, right)
    left_filter, right_filter = parse_filters(arguments["filters"], left, right)
    if dedup:
        _check_dedup_columns(dedup, left, left_carried)
        if left_filter and right_filter and left_filter.spec != right_filter.spec:
            raise OptionError("`dedup` has one table, so its `filters` cannot differ by side. Pass only 'left'.")
        left_filter = right_filter = left_filter or right_filter
    if dedup or options.how in ("semi", "anti"):
        right_carried = []
    keys = parse_keys(arguments["by"], arguments["right_by"], arguments["where"], left, right)
    left_input = _create_input(left, left_carried, left_filter, [key.left for key in keys])
    right_input = _create_input(right, right_carried, right_filter, [key.right for key in keys])
    return Request(options, (left_input, right_input), keys)


def open_request(left: Any, right: Any, arguments: Mapping[str, Any], dedup: Deduplication | None = None) -> Request:
    """Open the inputs and validate `arguments`, which has every keyword argument of `join`."""
    left_source, right_source = open_sides(left, right, arguments)
    if not (left_source.space or right_source.space):  # an index has already determined how its rows are read
        space = parse_metric(arguments["metric"])
        check_bit_encoding(left_source, space)
        if right is not None:
            check_bit_encoding(right_source, space)
    request = create_request(left_source, right_source, arguments, dedup)
    if request.left.row_count:
        check_radius(request.options, request.dimensions)
    return request
