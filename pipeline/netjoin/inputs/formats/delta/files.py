"""A data file of a Delta table, and the conversion of its stored columns and rows to the table's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from pyarrow.fs import FileSystem, PyFileSystem

from netjoin.inputs.columns.numeric import view_as_numpy
from netjoin.inputs.files.file import File

_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_COLUMN_ID = b"delta.columnMapping.id"


class TableSchema(NamedTuple):
    columns: pa.Schema
    mapping_mode: str  # "none", "name" or "id"

    def find_stored_field(self, logical: pa.Field, stored_fields: Sequence[pa.Field]) -> pa.Field | None:
        """Return None if the field was added to the table after the file was written."""
        metadata = {} if self.mapping_mode == "none" else logical.metadata or {}
        if self.mapping_mode == "id" and _COLUMN_ID in metadata:
            ids = ((candidate.metadata or {}).get(b"PARQUET:field_id") for candidate in stored_fields)
            return dict(zip(ids, stored_fields, strict=True)).get(metadata[_COLUMN_ID])
        name = metadata.get(_PHYSICAL_NAME, logical.name.encode()).decode().lower()  # Delta's names ignore case
        return next((candidate for candidate in stored_fields if candidate.name.lower() == name), None)

    def rename_nested_fields(self, stored: pa.DataType, logical: pa.DataType) -> pa.DataType:
        """Return the type `stored` with the struct field names of `logical`."""

        def rename_children(stored_field: pa.Field, logical_field: pa.Field) -> pa.Field:
            return stored_field.with_type(self.rename_nested_fields(stored_field.type, logical_field.type))

        if pa.types.is_struct(stored) and pa.types.is_struct(logical):
            pairs = ((self.find_stored_field(child, stored.fields), child) for child in logical.fields)
            renamed = {old.name: rename_children(old, new).with_name(new.name) for old, new in pairs if old}
            return pa.struct(
                [renamed.get(candidate.name, candidate.with_name(f"\0{candidate.name}")) for candidate in stored.fields]
            )
        if pa.types.is_map(stored) and pa.types.is_map(logical):
            keys = rename_children(stored.key_field, logical.key_field)
            return pa.map_(keys, rename_children(stored.item_field, logical.item_field))
        if (pa.types.is_list(stored) or pa.types.is_large_list(stored)) and pa.types.is_list(logical):
            create_list = pa.list_ if pa.types.is_list(stored) else pa.large_list
            return create_list(rename_children(stored.value_field, logical.value_field))
        return stored


@dataclass(frozen=True, kw_only=True)
class DeltaFile(File):
    table_location: str = field(repr=False)
    schema: TableSchema = field(repr=False)
    partition_values: Mapping[str, pa.Scalar] = field(default_factory=dict)
    selection: pa.BooleanArray | None = field(default=None, repr=False)
    """False for each row that the deletion vector removes. Rows past its end are live."""
    storage_options: Mapping[str, str] | None = field(default=None, repr=False)
    """Unless None, the file is read through deltalake's file system, with these options."""
    live_names: Collection[str] = field(default=(), repr=False, compare=False)
    """The `name` of every file of this version of the table. It is not sent to workers."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"live_names": ()}

    def compute_digest(self, side: str) -> str:
        return super().compute_digest(side) + compute_selection_digest(self.selection)

    def resolve(self) -> tuple[FileSystem, str]:
        if self.storage_options is None:
            return super().resolve()
        parts = urlsplit(self.location)
        return _connect(f"{parts.scheme}://{parts.netloc}/", tuple(self.storage_options.items())), unquote(
            parts.path[1:]
        )

    def check_unchanged(self, side: str) -> None:
        """A table's data files are immutable."""

    def get_schema(self, stored: pa.Schema) -> pa.Schema:
        geo_metadata = (stored.metadata or {}).get(b"geo")
        return self.schema.columns.with_metadata({"geo": geo_metadata}) if geo_metadata else self.schema.columns

    def get_stored_names(self, stored: pa.Schema, names: Sequence[str]) -> list[str]:
        stored_fields = list(stored)
        logical = (self.schema.columns.field(name) for name in names if name not in self.partition_values)
        return [match.name for column in logical if (match := self.schema.find_stored_field(column, stored_fields))]

    def count_live_rows(self, start: int, row_count: int) -> int:
        if self.selection is None or start >= len(self.selection):
            return row_count
        return int(row_count - self.selection.slice(start, row_count).false_count)

    def convert_batch(self, batch: pa.RecordBatch, start: int, names: Sequence[str]) -> pa.RecordBatch:
        columns, stored_fields = [], list(batch.schema)
        for logical in map(self.schema.columns.field, names):
            if logical.name in self.partition_values:
                column = pa.repeat(self.partition_values[logical.name], len(batch))
            elif stored := self.schema.find_stored_field(logical, stored_fields):
                column = batch[stored.name]
                renamed_type = self.schema.rename_nested_fields(stored.type, logical.type)
                column = column if renamed_type == stored.type else column.view(renamed_type)
            else:
                column = pa.nulls(len(batch), logical.type)
            columns.append(column.cast(logical.type))
        converted = pa.record_batch(columns, list(names))
        if self.selection is None or self.count_live_rows(start, len(batch)) == len(batch):
            return converted
        mask = self.selection.slice(start, len(batch))
        return converted.filter(pa.concat_arrays([mask, pa.repeat(True, len(batch) - len(mask))]))


class EmptyDeltaFile(DeltaFile):
    """Stands for a table without data files, which still has a schema."""

    def open(self) -> pa.NativeFile:
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({}), sink)
        return pa.BufferReader(sink.getvalue())


def compute_selection_digest(selection: pa.BooleanArray | None) -> str:
    return "" if selection is None else xxhash.xxh3_128_hexdigest(view_as_numpy(selection).data)


@lru_cache(maxsize=16)
def _connect(root_uri: str, storage_options: tuple[tuple[str, str], ...]) -> FileSystem:
    from deltalake.fs import DeltaStorageHandler

    return PyFileSystem(DeltaStorageHandler(root_uri, dict(storage_options)))
