"""Read a source as the stages do."""

import pickle

import numpy as np
import pyarrow as pa


def read_source(source, carried=(), piece_rows=7, batch_rows=3):
    """Return all vectors and carried columns, read from pickled pieces. Asserts the invariants of each batch."""
    batches = []
    row = 0
    for piece in source.split_into_pieces(piece_rows):
        assert piece.first_row == row
        for batch in pickle.loads(pickle.dumps(piece)).read_batches(carried, batch_rows):
            assert batch.first_row == row
            assert 0 < len(batch.values) == len(batch.carried) <= batch_rows
            assert not batch.rejected
            assert source.vectors.is_ragged or batch.values.flags.c_contiguous
            assert batch.values.dtype == source.dtype
            assert batch.carried.schema.types == [source.get_field(name).type for name in carried]
            batches.append(batch)
            row += len(batch.values)
        assert row == piece.first_row + piece.row_count
    assert row == source.row_count
    return np.concatenate([batch.values for batch in batches]), pa.concat_tables([batch.carried for batch in batches])
