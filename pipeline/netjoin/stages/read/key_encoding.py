"""Dictionary encoding of the `by` and `where` keys, with codes that hold across all chunks of both sides."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from netjoin.common import files
from netjoin.common.arrow_arrays import Array
from netjoin.common.uris import join_path
from netjoin.execution import Executor
from netjoin.index_format.rows import find_usable_index, list_stored_dictionaries
from netjoin.inputs.columns.keys import convert_to_key
from netjoin.request.predicates import Key, encode_dictionary_keys
from netjoin.request.request import Request
from netjoin.stages.read.distributed_encoding import (
    VALUE_COLUMN,
    TableCodes,
    ValueTable,
    encode_in_ranges,
    estimate_encoding_bytes,
)
from netjoin.storage import ParquetStore, Store
from netjoin.storage.chunks import Chunk
from netjoin.storage.store import select_all_rows
from netjoin_workers.spaces.base import Side

_DICTIONARY_PREFIX = "dictionary-"
_RANGES_PREFIX = "value-ranges-"
_KNOWN_BATCH_ROWS = 256  # few, since one value may be a long string
_READ_BUFFER_BYTES = 1 << 20


class KeyEncoding(NamedTuple):
    """Specifies which keys to encode, and the codes that exist already."""

    keys: list[Key]
    encodes_all_keys: bool  # as an index does. Otherwise numeric keys stand for themselves
    known_dictionaries: list[tuple[Store, str]]  # for each of an index's keys, the values that have codes
    dictionary_store: Store | None = None  # where to save those, followed by the new values
    max_bytes: float = math.inf  # of the distinct values that one task may hold

    @classmethod
    def from_request(cls, request: Request, max_bytes: float = math.inf) -> Self:
        index = find_usable_index(request)
        known_dictionaries = list_stored_dictionaries(index.path, index.catalog) if index else []
        return cls(request.keys, index is not None, known_dictionaries, None, max_bytes)

    @property
    def key_indices(self) -> list[int]:
        return [
            key_index for key_index, key in enumerate(self.keys) if key.is_dictionary_encoded or self.encodes_all_keys
        ]


def get_chunk_dictionary(chunk_name: str, key_index: int) -> ValueTable:
    """Return the table of the values that a chunk's own codes stand for."""
    return ValueTable(f"{_DICTIONARY_PREFIX}{key_index}-{chunk_name}")


def remove_chunk_dictionaries(store: Store) -> None:
    store.remove(_DICTIONARY_PREFIX)


def _write_keys(store: Store, chunk: Chunk, codes: dict[int, Array]) -> None:
    """Store the chunk's keys with its own codes translated by `codes`, which is keyed by key index."""
    keys = store.read(chunk.name, ["keys"])["keys"].copy()
    for key_index, key_codes in codes.items():
        keys[:, key_index] = key_codes[keys[:, key_index]]
    store.write(f"keys-{chunk.name}", {"keys": keys})


def _read_known_values(encoding: KeyEncoding, key_index: int) -> Iterator[pa.Array]:
    """Yield an index's dictionary in batches, since it may exceed a task's memory."""
    if key_index >= len(encoding.known_dictionaries):
        return
    store, name = encoding.known_dictionaries[key_index]
    assert isinstance(store, ParquetStore)
    with files.open_for_reading(join_path(store.directory, f"{name}.parquet")) as stream:
        reader = pq.ParquetFile(
            stream, page_checksum_verification=True, pre_buffer=False, buffer_size=_READ_BUFFER_BYTES
        )
        for batch in reader.iter_batches(_KNOWN_BATCH_ROWS, use_threads=False):
            yield convert_to_key(pa.chunked_array(batch.columns), encoding.keys[key_index].arrow_type)


def _encode_in_one_task(task: tuple[Store, KeyEncoding, list[Chunk]]) -> bool:
    """Encode every chunk's keys. Return False, and change no chunk, if the values exceed `max_bytes`."""
    store, encoding, chunks = task
    chunk_codes, byte_count = {}, 0
    for key_index in encoding.key_indices:
        key, parts = encoding.keys[key_index], []
        known_parts = (pa.chunked_array([batch]) for batch in _read_known_values(encoding, key_index))
        chunk_parts = (get_chunk_dictionary(chunk.name, key_index).load(store) for chunk in chunks)
        for part in chain(known_parts, chunk_parts):
            parts.append(part)
            byte_count += estimate_encoding_bytes(part)
            if byte_count > encoding.max_bytes:
                return False
        # The cast is for timestamps in seconds, which Parquet returns in milliseconds.
        values = pa.chunked_array(
            [array.cast(key.arrow_type) for part in parts for array in part.chunks], key.arrow_type
        )
        codes = encode_dictionary_keys(values, key.operator not in ("==", "!="))
        chunk_codes[key_index] = np.split(codes, np.cumsum([*map(len, parts[:-1])], dtype=np.int64))[-len(chunks) :]
        if encoding.dictionary_store is not None:
            ValueTable(str(key_index)).save(encoding.dictionary_store, pa.chunked_array([values.unique()]))
    for chunk_index, chunk in enumerate(chunks):
        _write_keys(store, chunk, {key_index: parts[chunk_index] for key_index, parts in chunk_codes.items()})
    return True


def _copy_known_values(task: tuple[Store, KeyEncoding, int]) -> tuple[list[ValueTable], int]:
    """Copy an index's dictionary into tables that each fit in a task. Return them and the number of values."""
    store, encoding, key_index = task
    tables: list[ValueTable] = []
    batches: list[pa.Array] = []
    byte_count = value_count = 0
    for batch in chain(_read_known_values(encoding, key_index), [None]):
        if batches and (batch is None or byte_count + estimate_encoding_bytes(batch) > encoding.max_bytes):
            tables.append(ValueTable(f"{_RANGES_PREFIX}{key_index}-known-{len(tables)}", value_count))
            tables[-1].save(store, pa.chunked_array(batches))
            value_count += sum(map(len, batches))
            batches, byte_count = [], 0
        if batch is not None:
            batches.append(batch)
            byte_count += estimate_encoding_bytes(batch)
    return tables, value_count


def _save_dictionary(task: tuple[Store, Store, int, list[ValueTable]]) -> None:
    store, dictionary_store, key_index, tables = task
    buckets = (select_all_rows({VALUE_COLUMN: table.load(store)}) for table in tables)
    dictionary_store.write_buckets(str(key_index), buckets)


def _encode_key_in_ranges(
    executor: Executor, store: Store, encoding: KeyEncoding, chunks: list[Chunk], key_index: int
) -> list[TableCodes]:
    known_tables: list[ValueTable] = []
    known_count = 0
    if encoding.known_dictionaries:
        ((known_tables, known_count),) = executor.map("copy values", _copy_known_values, [(store, encoding, key_index)])
    codes, new_tables = encode_in_ranges(
        executor,
        store,
        f"{_RANGES_PREFIX}{key_index}",
        [get_chunk_dictionary(chunk.name, key_index) for chunk in chunks],
        encoding.max_bytes,
        known_tables,
        known_count,
        saves_new_values=encoding.dictionary_store is not None,
    )
    if encoding.dictionary_store is not None:
        task = store, encoding.dictionary_store, key_index, known_tables + new_tables
        executor.map("save values", _save_dictionary, [task])
    return codes


def _apply_codes(task: tuple[Store, Chunk, dict[int, TableCodes]]) -> None:
    store, chunk, codes = task
    _write_keys(store, chunk, {key_index: key_codes.load() for key_index, key_codes in codes.items()})


def encode_keys(
    executor: Executor, store: Store, encoding: KeyEncoding, chunks: dict[Side, list[Chunk]]
) -> dict[Side, list[Chunk]]:
    """Store the final keys of the chunks, and return chunks that read them."""
    if not encoding.key_indices:
        return chunks
    # Both sides of a self-join list the same chunks, and an index's chunks have their codes already.
    chunks_by_name = {
        chunk.name: chunk for chunk in chain(*chunks.values()) if chunk.row_count and not chunk.segment_reader
    }
    new_chunks = list(chunks_by_name.values())
    if new_chunks and not all(executor.map("keys", _encode_in_one_task, [(store, encoding, new_chunks)])):
        codes = {
            key_index: _encode_key_in_ranges(executor, store, encoding, new_chunks, key_index)
            for key_index in encoding.key_indices
        }
        tasks = [
            (store, chunk, {key_index: key_codes[chunk_index] for key_index, key_codes in codes.items()})
            for chunk_index, chunk in enumerate(new_chunks)
        ]
        executor.map("keys", _apply_codes, tasks)
        store.remove(_RANGES_PREFIX)
    return {side: [chunk._replace(has_encoded_keys=True) for chunk in chunks[side]] for side in chunks}
