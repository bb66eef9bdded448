"""Lookup of stored rows by row ID."""

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.storage.chunks import Chunk, group_rows_by_chunk
from netjoin.storage.store import Store
from netjoin_workers.spaces.base import Vectors


def find_chunk_indices(first_rows: Array, row_ids: Array) -> Array:
    """Return the index of the chunk that holds each row, given each chunk's first row."""
    return np.searchsorted(first_rows, row_ids, side="right") - 1


def locate_rows(store: Store, chunk: Chunk, row_ids: Array) -> tuple[Vectors, Array]:
    """Return all vectors of `chunk`, and the index of each of `row_ids` among them."""
    points = chunk._replace(is_renumbered=False).read_points(store)
    if chunk.row_count == chunk.input_row_count:
        return points.vectors, row_ids - chunk.first_row
    return points.vectors, np.searchsorted(points.row_ids, row_ids)


def read_vectors(store: Store, chunks: list[Chunk], row_ids: Array) -> Vectors:
    """Return the vectors of the sorted `row_ids`."""
    parts = [
        Vectors.take(*locate_rows(store, chunk, chunk_row_ids))
        for chunk, chunk_row_ids in group_rows_by_chunk(chunks, row_ids)
        if len(chunk_row_ids)
    ]
    return Vectors(*map(np.concatenate, zip(*parts, strict=True))).to_read_only()
