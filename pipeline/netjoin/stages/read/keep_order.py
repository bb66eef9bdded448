"""Renumbering a deduplication's rows in the order of `keep`, so that a lower number is always preferred."""

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import to_arrow, to_numpy
from netjoin.execution import Executor
from netjoin.job.store_keys import DEDUP_ORDER
from netjoin.request.keep import KeepKey
from netjoin.stages.read.distributed_encoding import TableCodes, ValueTable, encode_in_ranges
from netjoin.storage import Store
from netjoin.storage.chunks import Chunk, read_carried
from netjoin_workers.topk.duplicate_groups import create_row_ids

_KEYS_LABEL = "keep-keys"


def _read_keys(store: Store, chunk: Chunk, key: KeepKey) -> pa.Array:
    return key.compute_keys(read_carried(store, [chunk], [key.column]).column(0))


def _write_distinct_keys(task: tuple[Store, Chunk, KeepKey]) -> ValueTable | None:
    store, chunk, key = task
    if not len(distinct_keys := _read_keys(store, chunk, key).dictionary_encode().dictionary):
        return None
    table = ValueTable(f"{_KEYS_LABEL}-{chunk.name}")
    table.save(store, pa.chunked_array([distinct_keys]))
    return table


def _sort_rows(task: tuple[Store, list[Chunk], KeepKey, float, dict[str, TableCodes] | None]) -> bool:
    """Store the order and each row's rank. Return False if keys wider than 8 bytes exceed `max_bytes`.

    `codes`, if given, are keyed by chunk name and replace the keys.
    """
    import pyarrow.compute as pc

    store, chunks, key, max_bytes, codes = task
    parts, byte_count = [], 0
    for chunk in chunks:
        keys = _read_keys(store, chunk, key)
        if codes is not None and chunk.name in codes:
            keys = to_arrow(codes[chunk.name].load()).take(keys.dictionary_encode().indices)
        elif codes is not None:
            keys = pa.nulls(len(keys), pa.int64())
        elif not pa.types.is_primitive(keys.type):
            byte_count += keys.nbytes
            if byte_count > max_bytes:
                return False
        parts.append(keys)
    keys = pa.concat_arrays(parts)
    parts.clear()
    order = pc.array_sort_indices(keys, key.direction)  # stable, with nulls last
    del keys
    row_ids = create_row_ids(len(order))
    order = to_numpy(pa.chunked_array([order]), np.int64).astype(row_ids.dtype)
    ranks = np.empty_like(row_ids)
    ranks[order] = row_ids
    store.write(DEDUP_ORDER, {"rows": order})
    for chunk in chunks:
        if chunk.row_count:
            rows = store.read(chunk.name, ["rows"])["rows"]
            store.write(f"places-{chunk.name}", {"rows": ranks[rows].astype(rows.dtype)})
    return True


def renumber_rows(
    executor: Executor, store: Store, chunks: list[Chunk], key: KeepKey | None, max_bytes: float
) -> list[Chunk]:
    """Return chunks whose row IDs are the rows' ranks by `key`. With no key, the input order is the preference."""
    if key is None or not chunks:
        return chunks
    if not all(executor.map("order", _sort_rows, [(store, chunks, key, max_bytes, None)])):
        outputs = executor.map("distinct keys", _write_distinct_keys, [(store, chunk, key) for chunk in chunks])
        tables = {chunk.name: table for chunk, table in zip(chunks, outputs, strict=True) if table}
        codes = encode_in_ranges(executor, store, _KEYS_LABEL, [*tables.values()], max_bytes).codes if tables else []
        executor.map("order", _sort_rows, [(store, chunks, key, max_bytes, dict(zip(tables, codes, strict=True)))])
        store.remove(_KEYS_LABEL)
    return [chunk._replace(is_renumbered=True) for chunk in chunks]
