"""Columns whose order is not that of their labels: ordered categories, and integer or date partition keys.

The labels are kept in the field metadata of `Source.schema`, so an index stores them with its schema.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import xxhash

from netjoin.errors import InputError
from netjoin.inputs.columns.numeric import is_text, unwrap_array

_CATEGORIES = b"netjoin:categories"  # JSON: the labels in order, or null if the order is unknown
_PARTITION_KEYS = b"netjoin:partition_keys"  # JSON: the distinct Hive partition keys
INTEGER = re.compile(r"-?[0-9]{1,38}")
_MAX_LISTED_LABELS = 10  # in an error message
_INTEGER_TYPES = pa.int64(), pa.decimal128(38, 0)
_TIME_TYPES = pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")


class ColumnOrder(NamedTuple):
    """Maps labels to values that sort correctly: by index in `categories`, or else by parsing as `value_type`."""

    value_type: pa.DataType
    categories: tuple[str, ...] | None = None

    @property
    def spec(self) -> str:
        """The form in the report, so that a result is not reused under another order."""
        if self.categories is None:
            return str(self.value_type)
        return f"categories {xxhash.xxh3_64_hexdigest(json.dumps(self.categories).encode())}"

    def convert_column(self, column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
        import pyarrow.compute as pc

        labels = get_labels(column)
        if self.categories is None:
            try:
                return labels.cast(self.value_type)
            except pa.ArrowInvalid as error:
                raise InputError(
                    f"Column {name!r} is compared with hive keys of type {self.value_type}: {error}. "
                    "Store the column as that type, with null for a missing value."
                ) from None
        indices = pc.index_in(labels, pa.array(self.categories, pa.large_string()))
        if indices.null_count > labels.null_count:
            label = labels.filter(indices.is_null()).drop_null()[0].as_py()
            raise InputError(
                f"Column {name!r} has the value {label!r}, which is not among the ordered categories "
                f"{describe_labels(self.categories)}. Give both columns the same categories."
            )
        return indices


def get_labels(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the values as text. A pandas interval becomes "left..right"."""
    import pyarrow.compute as pc

    def convert_chunk(chunk: pa.Array) -> pa.Array:
        if pa.types.is_struct(chunk.type):
            chunk = pc.binary_join_element_wise(*(field.cast(pa.string()) for field in chunk.flatten()), "..")
        return chunk.cast(pa.large_string())

    return pa.chunked_array([convert_chunk(unwrap_array(chunk)) for chunk in column.chunks], pa.large_string())


def describe_labels(labels: Sequence[str]) -> str:
    return ", ".join(map(repr, labels[:_MAX_LISTED_LABELS])) + (", ..." if len(labels) > _MAX_LISTED_LABELS else "")


def has_ordered_categories(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_dictionary(arrow_type) and arrow_type.ordered)


def get_partition_keys(field: pa.Field) -> list[str]:
    return list(json.loads((field.metadata or {}).get(_PARTITION_KEYS, "[]")))


def get_partition_order(field: pa.Field) -> ColumnOrder | None:
    """Return None unless the column consists of partition keys that are all integers, or all ISO 8601 times."""
    keys = get_partition_keys(field)
    for value_type in _INTEGER_TYPES if all(map(INTEGER.fullmatch, keys)) else _TIME_TYPES:
        with suppress(pa.ArrowInvalid):
            if keys and pa.array(keys).cast(value_type):
                return ColumnOrder(value_type)
    return None


def get_category_order(fields: Sequence[pa.Field], option: str) -> ColumnOrder | None:
    """Return the order that `fields` share, or None if none of them has ordered categories."""
    ordered = [field for field in fields if _CATEGORIES in (field.metadata or {}) or has_ordered_categories(field.type)]
    if not ordered:
        return None
    if (categories := _merge_categories(map(_get_categories, ordered))) is None:
        raise InputError(
            f"`{option}` cannot order column {ordered[0].name!r}: the order of its categories is not stored, or "
            "differs between files or sides. Give all of them the same ordered categories, or use their codes."
        )
    return ColumnOrder(pa.int32(), tuple(categories))


def annotate_partition_keys(schema: pa.Schema, keys: Mapping[str, Sequence[str]]) -> pa.Schema:
    return _annotate_fields(schema, _PARTITION_KEYS, keys)


def annotate_categories(schema: pa.Schema, dictionaries: Mapping[str, Iterable[pa.Array] | None]) -> pa.Schema:
    """Store the order of categories. `dictionaries` has each chunk's dictionary, or None if they are unknown."""

    def merge_dictionaries(arrays: Iterable[pa.Array] | None) -> list[str] | None:
        with suppress(pa.ArrowException):  # labels without a text form, such as bytes that are not UTF-8
            labels = (get_labels(pa.chunked_array([array])).drop_null().to_pylist() for array in arrays or ())
            return None if arrays is None else _merge_categories(labels)
        return None

    return _annotate_fields(
        schema, _CATEGORIES, {name: merge_dictionaries(arrays) for name, arrays in dictionaries.items()}
    )


def merge_order_metadata(fields: Sequence[pa.Field]) -> dict[bytes, str]:
    """Return the metadata of one column, given its field in each part of an input."""
    fields = [field for field in fields if not pa.types.is_null(field.type)]
    metadata = [field.metadata or {} for field in fields]
    if any(_CATEGORIES in entries for entries in metadata):
        return {_CATEGORIES: json.dumps(_merge_categories(map(_get_categories, fields)))}
    if fields and all(
        _PARTITION_KEYS in entries and is_text(field.type) for entries, field in zip(metadata, fields, strict=True)
    ):
        return {_PARTITION_KEYS: json.dumps(sorted({key for field in fields for key in get_partition_keys(field)}))}
    return {}


def _annotate_fields(schema: pa.Schema, key: bytes, labels: Mapping[str, Sequence[str] | None]) -> pa.Schema:
    for name in labels.keys() & set(schema.names):
        field = schema.field(name)
        metadata = (field.metadata or {}) | {key: json.dumps(labels[name])}
        schema = schema.set(schema.get_field_index(name), field.with_metadata(metadata))
    return schema


def _get_categories(field: pa.Field) -> list[str] | None:
    categories: list[str] | None = json.loads((field.metadata or {}).get(_CATEGORIES, "null"))
    return categories


def _merge_categories(category_lists: Iterable[list[str] | None]) -> list[str] | None:
    """Return the longest list if every other is a subsequence of it, else None."""
    distinct = set()
    for labels in category_lists:
        if labels is None:
            return None
        distinct.add(tuple(labels))
    longest = max(distinct, key=len, default=())
    for subsequence in distinct:
        remaining = iter(longest)
        if not all(label in remaining for label in subsequence):
            return None
    return list(longest)
