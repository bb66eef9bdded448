"""The schema of an input: its stored columns, plus those from a pandas index or from Hive partition keys."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from netjoin.errors import InputError, create_option_error
from netjoin.inputs.columns.numeric import is_text
from netjoin.inputs.columns.ordering import merge_order_metadata

_UNNAMED_INDEX_PREFIXES = "__index_level_", "__null_dask_index__"


@dataclass(frozen=True)
class ColumnMapping:
    """Maps the stored columns of one file or table to the logical columns that options refer to."""

    index_columns: tuple[str, ...] = ()
    """The columns that were a pandas index other than 0..n-1."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The stored name of a logical column."""
    ranges: dict[str, range] = field(default_factory=dict)
    """The columns that pandas stored only as RangeIndex metadata."""
    constants: dict[str, str | None] = field(default_factory=dict)
    """The Hive partition keys."""

    @property
    def logical_names(self) -> dict[str, str]:
        """The inverse of `renamed`."""
        return {stored_name: name for name, stored_name in self.renamed.items()}

    def get_logical_schema(self, stored_schema: pa.Schema) -> pa.Schema:
        """Return the schema of the logical columns."""
        logical_names = self.logical_names
        fields = [column.with_name(logical_names.get(column.name, column.name)) for column in stored_schema]
        fields += [pa.field(name, pa.int64()) for name in self.ranges]
        fields += [pa.field(name, pa.string()) for name in self.constants]
        return pa.schema(fields)

    def get_stored_names(self, names: Sequence[str]) -> list[str]:
        """Return the stored columns that must be read to produce the logical columns `names`."""
        computed_names = {*self.ranges, *self.constants}
        return list(dict.fromkeys(self.renamed.get(name, name) for name in names if name not in computed_names))

    def select_columns(self, batch: pa.RecordBatch, start: int, schema: pa.Schema) -> pa.Table:
        """Return the logical columns in `schema`, for a stored `batch` that begins at row `start` of its file."""
        columns = []
        for target in schema:
            if target.name in self.ranges:
                labels = self.ranges[target.name][start : start + len(batch)]
                column = pa.array(np.arange(labels.start, labels.stop, labels.step))
            elif target.name in self.constants:
                column = pa.repeat(pa.scalar(self.constants[target.name], pa.string()), len(batch))
            else:
                column = batch.column(self.renamed.get(target.name, target.name))
            if pa.types.is_dictionary(column.type) and not pa.types.is_dictionary(target.type):
                column = column.dictionary_decode()
            columns.append(column if column.type == target.type else column.cast(target.type))
        return pa.Table.from_arrays(columns, schema=schema)


def create_column_mapping(
    stored_schema: pa.Schema,
    row_count: int,
    partition_keys: Mapping[str, str | None],
    include_default_index: bool = False,
) -> ColumnMapping:
    """Read a pandas index from the schema's metadata, and add the `partition_keys` that are not stored columns.

    The default index, an unnamed range 0..n-1, has no information and is omitted unless `include_default_index`.
    """
    index_columns, renamed, ranges = [], {}, {}
    levels = (stored_schema.pandas_metadata or {}).get("index_columns", [])
    for level, entry in enumerate(levels):
        default_name = create_index_name(level, len(levels), stored_schema.names)
        if isinstance(entry, dict):
            labels = range(entry["start"], entry["stop"], entry["step"])
            name = default_name if entry["name"] is None else str(entry["name"])
            # Arrow keeps the metadata through a filter or slice, which leaves the range stale.
            if len(labels) != row_count or name in stored_schema.names:
                continue
            if labels != range(row_count):
                index_columns.append(name)
            if index_columns or include_default_index or name != default_name:
                ranges[name] = labels
        elif entry in stored_schema.names:
            name = default_name if entry.startswith(_UNNAMED_INDEX_PREFIXES) else entry
            index_columns.append(name)
            renamed[name] = entry
    constants = {name: value for name, value in partition_keys.items() if name not in stored_schema.names}
    return ColumnMapping(tuple(index_columns), renamed, ranges, constants)


def parse_column_names(option: str, value: Any) -> list[str]:
    """Return the column names in `value`: None, one name or a collection. As in pandas, a name may be a number."""
    if value is None:
        return []
    names = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if any(map(callable, names)):
        raise create_option_error(option, value, "Give a string, or a list of strings.")
    return [str(name) for name in names]


def create_index_name(level: int, level_count: int, existing_names: Collection[str]) -> str:
    """Return the name that pandas' `reset_index` would give to an unnamed index level."""
    name = "index" if level_count == 1 and "index" not in existing_names else f"level_{level}"
    while name in existing_names:
        name += "_"
    return name


def find_identifier_columns(names: Collection[str], index_columns: Sequence[str]) -> list[str]:
    """Return the columns that identify a row, and are therefore always carried."""
    return list(dict.fromkeys([*index_columns, *(["id"] if "id" in names else [])]))


def collect_partition_keys(mappings: Sequence[ColumnMapping]) -> dict[str, list[str]]:
    """Return the distinct non-null values of each Hive partition key that all files have."""
    names = [name for name in mappings[0].constants if all(name in mapping.constants for mapping in mappings)]
    return {
        name: sorted({key for mapping in mappings if (key := mapping.constants[name]) is not None}) for name in names
    }


def check_unique_names(names: Sequence[str], description: str) -> None:
    """Raise InputError if a column name occurs twice in the input that `description` names."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"There are {count} columns named {name!r} in {description}. Rename all but one.")


def unify_schemas(schemas: Mapping[str, pa.Schema]) -> tuple[pa.Schema, dict[str, str]]:
    """Return the columns that all parts have, in promoted types, and the reason for omitting each other column.

    `schemas` maps a description of each part to its schema.
    """
    fields, omitted = [], {}
    parts = {description: dict(zip(schema.names, schema, strict=True)) for description, schema in schemas.items()}
    for name in dict.fromkeys(name for columns in parts.values() for name in columns):
        if missing_from := [description for description, columns in parts.items() if name not in columns]:
            omitted[name] = f"it is missing from {missing_from[0]}"
            continue
        part_fields = [columns[name] for columns in parts.values()]
        arrow_types = list(dict.fromkeys(_normalize_type(part_field.type) for part_field in part_fields))
        if len(arrow_types) > 1:
            arrow_types = [
                arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
                for arrow_type in arrow_types
            ]
        try:
            column_schemas = [pa.schema([(name, arrow_type)]) for arrow_type in arrow_types]
            (unified,) = pa.unify_schemas(column_schemas, promote_options="permissive")
            metadata = merge_order_metadata(part_fields)
            fields.append(unified.with_metadata(metadata) if metadata else unified)
        except pa.ArrowException:
            omitted[name] = f"its files disagree on its type ({', '.join(map(str, arrow_types))})"
    return pa.schema(fields), omitted


def _normalize_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return a type with the same values, whose arrays Arrow can concatenate and reorder."""
    if pa.types.is_dictionary(arrow_type):
        value_type = _normalize_type(arrow_type.value_type)
        # Parquet round-trips only dictionaries of text; any other is read back decoded.
        return pa.dictionary(pa.int32(), value_type, arrow_type.ordered) if is_text(value_type) else value_type
    if pa.types.is_string_view(arrow_type):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(arrow_type) else arrow_type
