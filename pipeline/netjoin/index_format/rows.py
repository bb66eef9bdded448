"""Read an index's rows: as chunks that a join uses directly, or as a source that it reads like any other input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, override

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array
from netjoin.common.uris import join_path, redact
from netjoin.index_format import v2
from netjoin.index_format.catalog import Catalog, ChunkRecord
from netjoin.inputs import Batch, Piece, Source
from netjoin.request.request import Request
from netjoin.storage import Columns, ParquetStore, Store
from netjoin.storage.chunks import Chunk, SegmentReader
from netjoin.storage.store import RowSelection
from netjoin_workers.spaces.base import Space, Vectors

_NO_VECTOR = -1


def open_store(path: str, directory: str) -> ParquetStore:
    """Open a directory of the index at `path`. The store has no cache, since readers use their job's."""
    return ParquetStore(join_path(path, directory), 0, token="index")


@dataclass(frozen=True)
class RemovedRows:
    """The tombstones of an index."""

    store: Store | None  # None if no row has been removed

    @classmethod
    def from_catalog(cls, path: str, catalog: Catalog) -> RemovedRows:
        directory = catalog.removed_rows_directory
        return cls(open_store(path, directory) if directory else None)

    def read_row_ids(self) -> Array:
        """Return the IDs in ascending order."""
        return np.empty(0, np.int64) if self.store is None else v2.read_removed_rows(self.store)

    def compute_live_mask(self, cache: Store, row_ids: Array) -> Array:
        """Return a bool array that is True for the `row_ids` that have not been removed."""
        removed_ids = cache.get_or_load("removed rows", self.read_row_ids)
        if not len(removed_ids):
            return np.ones(len(row_ids), bool)
        indices = np.minimum(np.searchsorted(removed_ids, row_ids), len(removed_ids) - 1)
        return np.asarray(removed_ids[indices] != row_ids)


@dataclass(frozen=True)
class _SegmentFiles(SegmentReader):
    store: Store
    first_row: int
    has_keys: bool
    schema: pa.Schema
    removed_rows: RemovedRows

    def read_with_removed_rows(self, chunk_name: str) -> Columns:
        """Return all stored rows of a chunk, with row IDs relative to the index."""
        columns = self.store.read(chunk_name)
        if self.has_keys:
            columns = columns | self.store.read(v2.get_keys_table_name(chunk_name))
        return columns | {v2.ROW_IDS_COLUMN: columns[v2.ROW_IDS_COLUMN] + self.first_row}

    @override
    def read_columns(self, cache: Store, name: str) -> Columns:
        columns = self.read_with_removed_rows(name)
        live_mask = self.removed_rows.compute_live_mask(cache, columns[v2.ROW_IDS_COLUMN])
        return columns if live_mask.all() else RowSelection(columns, np.flatnonzero(live_mask)).gather_columns()

    @override
    def read_carried(self, name: str, column_names: list[str]) -> pa.Table:
        table = pa.table(self.store.read(v2.get_carried_table_name(name), column_names))
        return table.cast(pa.schema([self.schema.field(column) for column in table.column_names]))


@dataclass(frozen=True)
class StoredValues:
    """The `values` of a batch from an index, whose rows were validated and prepared when they were added."""

    vectors: Vectors
    vector_indices: (
        Array  # for each row of the batch, its index in `vectors`; negative if it was removed or never stored
    )


@dataclass(frozen=True)
class _StoredPiece(Piece):
    chunk_name: str
    segment_files: _SegmentFiles
    has_live_rows: bool

    @override
    def decode_batches(self, carried: Sequence[str], max_rows: int) -> Iterator[Any]:
        raise TypeError("the rows of an index are already decoded: call read_batches")

    @override
    def read_batches(self, carried: Sequence[str], max_rows: int) -> Iterator[Batch]:
        vector_indices = np.full(self.row_count, _NO_VECTOR)
        vectors = Vectors(np.empty((0, 1), np.uint8), np.empty(0))
        if self.has_live_rows:
            columns = self.segment_files.read_with_removed_rows(self.chunk_name)
            row_ids = columns[v2.ROW_IDS_COLUMN]
            live_indices = np.flatnonzero(~np.isin(row_ids, self.segment_files.removed_rows.read_row_ids()))
            vector_indices[row_ids[live_indices] - self.first_row] = live_indices
            vectors = v2.decode_vector_columns(columns)
        if carried:
            table = self.segment_files.read_carried(self.chunk_name, list(carried))
        else:  # a placeholder column gives the table its row count
            table = pa.table([vector_indices], [""])
        for start in range(0, self.row_count, max_rows):
            batch_slice = slice(start, start + max_rows)
            values = StoredValues(vectors, vector_indices[batch_slice])
            yield Batch(self.first_row + start, values, table[batch_slice].select(carried), [])


@dataclass(frozen=True)
class StoredSource(Source):
    """One generation of an index, as the right input of a join."""

    path: str = field(kw_only=True, repr=False)
    catalog: Catalog = field(kw_only=True, repr=False)
    chunks: list[Chunk] = field(kw_only=True, repr=False)
    cache_token: str = field(kw_only=True)  # names the cache that keeps its shards loaded between joins
    was_joined_before: bool = field(kw_only=True, default=False)

    @property
    def removed_rows(self) -> RemovedRows:
        return RemovedRows.from_catalog(self.path, self.catalog)


def _create_chunk(record: ChunkRecord, segment_files: _SegmentFiles) -> Chunk:
    return Chunk(
        name=record.name,
        first_row=segment_files.first_row + record.first_row,
        input_row_count=record.input_row_count,
        selected_row_count=record.live_row_count,
        row_count=record.live_row_count,
        dtype=record.dtype,
        max_norm=record.max_norm,
        carried_bytes=record.carried_bytes,
        segment_reader=segment_files,
    )


def open_stored_source(path: str, catalog: Catalog, space: Space, cache_token: str) -> StoredSource:
    removed_rows = RemovedRows.from_catalog(path, catalog)
    chunks: list[Chunk] = []
    pieces: list[Piece] = []
    for segment in catalog.segments:
        store = open_store(path, segment.directory)
        segment_files = _SegmentFiles(store, segment.first_row, bool(catalog.by), catalog.schema, removed_rows)
        for record in segment.chunks:
            chunk = _create_chunk(record, segment_files)
            chunks.append(chunk)
            has_live_rows = chunk.row_count > 0
            pieces.append(
                _StoredPiece(
                    chunk.first_row, chunk.input_row_count, catalog.vectors, chunk.name, segment_files, has_live_rows
                )
            )
    return StoredSource(
        catalog.vectors,
        catalog.next_row,
        lambda _: pieces,
        catalog.schema,
        always_carried=catalog.carried,
        paths=[redact(path)],
        stamp=[[redact(path), catalog.generation]],
        in_memory=False,
        implied_space=space,
        path=path,
        catalog=catalog,
        chunks=chunks,
        cache_token=cache_token,
    )


def list_stored_dictionaries(path: str, catalog: Catalog) -> list[tuple[Store, str]]:
    """Return the store and table name of each `by` column's dictionary. A value's key is its index in that table."""
    if not catalog.dictionary_directory:
        return []
    store = open_store(path, catalog.dictionary_directory)
    return [(store, v2.get_dictionary_table_name(key_index)) for key_index in range(len(catalog.by))]


def find_usable_index(request: Request) -> StoredSource | None:
    """Return the right input if it is an index whose chunks have exactly the rows and keys that `request` needs."""
    source = request.right
    if not isinstance(source, StoredSource) or request.inputs[1].filter:
        return None
    requested_keys = [(key.operator, key.right) for key in request.keys]
    return source if requested_keys == [("==", name) for name in source.catalog.by] else None
