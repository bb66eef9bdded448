"""Vectors and join results as Parquet. The peers' times include these functions, so they are tuned for speed."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROW_GROUP_ROWS = 50_000
BATCH_VALUES = 1 << 17  # a batch that fits the CPU cache decodes faster than a whole row group


def to_vector_column(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])


def to_binary_column(matrix: np.ndarray) -> pa.Array:
    """Each row of the uint8 `matrix` becomes one fixed-size binary value."""
    return pa.Array.from_buffers(pa.binary(matrix.shape[1]), len(matrix), [None, pa.py_buffer(matrix)])


def to_matrix(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return array.flatten().to_numpy().reshape(-1, array.type.list_size)


def write_dataset(tables: Iterable[pa.Table], path: Path) -> None:
    """Stream `tables` to one file with an added `id` column, and publish it atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path, remaining, start = path.with_suffix(".partial"), iter(tables), 0
    first = next(remaining)
    with pq.ParquetWriter(partial_path, first.schema.insert(0, pa.field("id", pa.int64()))) as writer:
        for table in chain([first], remaining):
            ids = pa.array(np.arange(start, start := start + len(table)))
            writer.write_table(table.add_column(0, "id", ids), ROW_GROUP_ROWS)
    partial_path.rename(path)


def read_vectors(path: Path, normalize: bool = False) -> np.ndarray:
    """Decode the row groups in parallel, directly into one float32 matrix."""
    metadata = pq.read_metadata(path)
    dimensions = pq.read_schema(path).field("vector").type.list_size
    matrix, batch_rows = np.empty((metadata.num_rows, dimensions), np.float32), BATCH_VALUES // dimensions

    def read_row_group(group: int) -> None:
        start = sum(metadata.row_group(earlier).num_rows for earlier in range(group))
        for batch in pq.ParquetFile(path).iter_batches(batch_rows, [group], ["vector"], use_threads=False):
            block = matrix[start : start + len(batch)]
            block[:] = to_matrix(batch["vector"])
            if normalize:
                block /= np.sqrt(np.einsum("ij,ij->i", block, block))[:, None]
            start += len(batch)

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        list(pool.map(read_row_group, range(metadata.num_row_groups)))
    return matrix


def read_ids(path: Path) -> np.ndarray:
    return pq.read_table(path, columns=["id"])["id"].to_numpy()


def write_columns(columns: dict[str, np.ndarray], path: Path) -> None:
    pq.write_table(pa.table(columns), path, use_dictionary=False, compression="none")
