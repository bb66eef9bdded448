"""Select the rows that a change removes from an index."""

import itertools
from collections.abc import Iterator, Set
from typing import Any

import numpy as np
import pyarrow as pa

from netjoin.common import files
from netjoin.common.arrow_arrays import Array, to_arrow
from netjoin.common.batching import batch_by_weight
from netjoin.common.uris import join_path
from netjoin.errors import OptionError
from netjoin.index_format import v2
from netjoin.index_format.rows import StoredSource, open_store
from netjoin.inputs.columns.keys import convert_to_key, find_common_type
from netjoin.storage.chunks import Chunk

ID_COLUMN = "id"
_BATCH_ROWS = 1 << 18  # bounds the row numbers or `id` values that are converted at once


def parse_row_ids(rows: Any, next_row: int) -> Array:
    """Return `rows` as int64. A range or an iterator that exceeds `next_row` is rejected before it is expanded."""
    error = OptionError(f"`rows` must be integers from 0 to {next_row - 1:,}, as in `right_row`.")

    def convert_batch(batch: Any) -> Array:
        try:
            row_ids = np.asarray(batch).ravel()
        except ValueError:
            raise error from None
        if row_ids.size and (row_ids.dtype.kind not in "iu" or row_ids.min() < 0 or row_ids.max() >= next_row):
            raise error
        return row_ids.astype(np.int64)

    if isinstance(rows, range):
        convert_batch([*rows[:1], *rows[-1:]])
    if isinstance(rows, Set | Iterator):
        batches = itertools.batched(rows, _BATCH_ROWS, strict=False)
        return np.concatenate([convert_batch([]), *map(convert_batch, batches)])
    return convert_batch(rows)


def _read_id_values(chunks: list[Chunk], key_type: pa.DataType) -> Iterator[tuple[Array, pa.Array]]:
    """Yield row IDs and the values of their `id` column, in batches."""
    for batch in batch_by_weight(chunks, lambda chunk: chunk.input_row_count, _BATCH_ROWS):
        id_values = [
            convert_to_key(chunk.segment_reader.read_carried(chunk.name, [ID_COLUMN])[ID_COLUMN], key_type)
            for chunk in batch
            if chunk.segment_reader
        ]
        row_ids = np.arange(batch[0].first_row, batch[-1].first_row + batch[-1].input_row_count)
        yield row_ids, pa.concat_arrays(id_values)


def _find_skipped_rows(source: StoredSource) -> Array:
    """Return the IDs of the last segment's rows that on_invalid="skip" left out."""
    segment = source.catalog.segments[-1]
    store = open_store(source.path, segment.directory)
    skipped_ids = [np.empty(0, np.int64)]
    for chunk in segment.chunks:
        mask_path = join_path(store.directory, f"{v2.get_valid_mask_table_name(chunk.name)}.parquet")
        # Null keys reduce `row_count` too, but are not in a mask.
        if chunk.row_count < chunk.input_row_count and files.exists(mask_path):
            valid_mask = v2.read_valid_mask(store, chunk.name)
            skipped_ids.append(segment.first_row + chunk.first_row + np.flatnonzero(~valid_mask))
    return np.concatenate(skipped_ids)


def find_rows_replaced_by_id(source: StoredSource) -> Array:
    """Return the earlier rows whose `id` is that of a valid row of the last segment. A null `id` matches nothing."""
    import pyarrow.compute as pc

    id_type = source.schema.field(ID_COLUMN).type
    key_type = find_common_type(id_type, id_type, f'replace="id" cannot compare values of the type {id_type}')
    first_new_row = source.catalog.segments[-1].first_row
    old_chunks = [chunk for chunk in source.chunks if chunk.first_row < first_new_row]
    new_chunks = source.chunks[len(old_chunks) :]
    skipped_rows = _find_skipped_rows(source)
    replaced_rows = [np.empty(0, np.int64)]
    for new_rows, new_values in _read_id_values(new_chunks, key_type):
        valid_values = new_values.take(to_arrow(np.flatnonzero(~np.isin(new_rows, skipped_rows))))
        for old_rows, old_values in _read_id_values(old_chunks, key_type):
            is_replaced = pc.is_in(old_values, valid_values, skip_nulls=True)
            replaced_rows.append(old_rows[is_replaced.to_numpy(zero_copy_only=False)])
    return np.concatenate(replaced_rows)
