"""A float64 brute-force search that holds one block of a file at a time. It shares no code with netjoin."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow.parquet as pq

from benchmarks.datasets.parquet import to_matrix
from benchmarks.harness.workload import Workload

BLOCK_ROWS = 20_000
QUERY_BLOCK_ROWS = 100
CANCELLATION_ERROR = 1e-12  # bounds the error of |x|^2 + |y|^2 - 2xy, as a fraction of the squared norms


@dataclass(frozen=True)
class Block:
    """`row_ids` (n,) and `vectors` (n, d) of some rows of a file, with the columns (n,) that predicates read."""

    row_ids: np.ndarray
    vectors: np.ndarray
    keys: dict[str, np.ndarray]

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return Block(self.row_ids[index], self.vectors[index], {name: key[index] for name, key in self.keys.items()})


def read_blocks(workload: Workload, path: Path) -> Iterator[Block]:
    """Yield the rows that pass the workload's filter; for cosine, normalized."""
    names = [name for name in (workload.by, workload.unequal_column, workload.split and "split") if name]
    start = 0
    for batch in pq.ParquetFile(path, pre_buffer=False).iter_batches(BLOCK_ROWS, columns=["vector", *names]):
        vectors = to_matrix(batch["vector"]).astype(np.float64)
        if workload.metric == "cosine":
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        keys = {name: batch[name].to_numpy(zero_copy_only=False) for name in names}
        block = Block(np.arange(start, start := start + len(batch)), vectors, keys)
        yield block[keys["split"] == workload.split] if workload.split else block


def read_rows(workload: Workload, path: Path, row_ids: np.ndarray) -> Block:
    parts = [block[np.isin(block.row_ids, row_ids)] for block in read_blocks(workload, path)]
    keys = {name: np.concatenate([part.keys[name] for part in parts]) for name in parts[0].keys}
    vectors = np.concatenate([part.vectors for part in parts])
    return Block(np.concatenate([part.row_ids for part in parts]), vectors, keys)


def generate_lower_bounds(workload: Workload, queries: Block, path: Path) -> Iterator[tuple[int, Block, np.ndarray]]:
    """Yield a query's index, a block, and lower bounds on their squared distances: NaN where a predicate fails."""
    for block in read_blocks(workload, path):
        squared_norms = np.einsum("ij,ij->i", block.vectors, block.vectors) * (1 - CANCELLATION_ERROR)
        for start in range(0, len(queries.row_ids), QUERY_BLOCK_ROWS):
            batch = queries[start : start + QUERY_BLOCK_ROWS]
            bounds = (-2 * batch.vectors) @ block.vectors.T
            bounds += squared_norms
            bounds += np.square(batch.vectors).sum(axis=1, keepdims=True) * (1 - CANCELLATION_ERROR)
            if workload.right is None:
                bounds[batch.row_ids[:, None] == block.row_ids] = np.nan
            if column := workload.by:
                bounds[batch.keys[column][:, None] != block.keys[column]] = np.nan
            if column := workload.unequal_column:
                bounds[batch.keys[column][:, None] == block.keys[column]] = np.nan
            yield from ((query_index, block, row) for query_index, row in enumerate(bounds, start))


def compute_squared_distances(query: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.square(vectors - query).sum(axis=1)


def find_kth_squared_distances(workload: Workload, queries: Block, path: Path) -> np.ndarray:
    """The result is infinite for a query with fewer than `workload.k` matches."""
    top_k = np.full((len(queries.row_ids), workload.k), np.inf)
    rerank_count = 2 * workload.k + 10  # the bounds suffer from cancellation, so the smallest are recomputed exactly
    for query_index, block, bounds in generate_lower_bounds(workload, queries, path):
        candidates = np.flatnonzero(bounds <= top_k[query_index, -1])
        if len(candidates) > rerank_count:
            candidates = candidates[np.argpartition(bounds[candidates], rerank_count)[:rerank_count]]
        distances = compute_squared_distances(queries.vectors[query_index], block.vectors[candidates])
        top_k[query_index] = np.sort(np.concatenate([top_k[query_index], distances]))[: workload.k]
    return top_k[:, -1]


def search_range(workload: Workload, queries: Block, path: Path, squared_radii: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the left rows, right rows and squared distances of the pairs within each query's radius."""
    pairs = []
    for query_index, block, bounds in generate_lower_bounds(workload, queries, path):
        candidates = np.flatnonzero(bounds <= squared_radii[query_index])
        distances = compute_squared_distances(queries.vectors[query_index], block.vectors[candidates])
        mask = distances <= squared_radii[query_index]
        left_rows = np.full(mask.sum(), queries.row_ids[query_index])
        pairs.append((left_rows, block.row_ids[candidates[mask]], distances[mask]))
    return tuple(map(np.concatenate, zip(*pairs, strict=True)))
