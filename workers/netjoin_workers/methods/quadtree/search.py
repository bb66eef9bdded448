"""Level-by-level quadtree search: push the representatives, then expand only the cells that can improve on them."""

from typing import NamedTuple, Self

import numpy as np

from netjoin_workers.core.batching import PAIRS_PER_BATCH
from netjoin_workers.geometry.transform import VectorTransform, embed_rows
from netjoin_workers.jit import Array, kernel
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.methods.quadtree.tree import (
    ABSOLUTE_ERROR,
    CHILD_COUNT,
    FIRST_CHILD,
    MAX_GRID_AXES,
    RELATIVE_ERROR,
    REPRESENTATIVE,
    START,
    STOP,
    CompressedQuadtree,
    compute_distance,
)
from netjoin_workers.spaces.base import Side, Vectors
from netjoin_workers.topk.topk import TopK

_MAX_COORDINATE = 1e150  # all rows are clipped to one box, so distances can only shrink, and their squares are finite


def embed_float64(transform: VectorTransform, vectors: Vectors, side: Side) -> Array:
    """Return the embedded rows in float64, not centred.

    A shard's own float32 coordinates cannot resolve anything 1e7 times smaller than the shard.
    """
    rows = np.ascontiguousarray(embed_rows(transform.embedding.space, vectors, side), np.float64)
    with np.errstate(over="ignore"):
        rows *= transform.embedding.prescale
    return np.asarray(np.clip(rows, -_MAX_COORDINATE, _MAX_COORDINATE, out=rows))


class QueryBatch(NamedTuple):
    """Some of a join's queries, with their float64 coordinates. A position is an index into these arrays."""

    join: LocalJoin
    query_indices: Array
    rows: Array

    @classmethod
    def from_join(cls, join: LocalJoin, query_indices: Array) -> Self:
        rows = embed_float64(join.queries.transform, join.queries.points.vectors.take(query_indices), "left")
        return cls(join, query_indices.astype(np.int32), rows)

    def select_unfilled(self) -> QueryBatch:
        """Return the queries that have fewer than k candidates so far. A range search has none."""
        collector = self.join.collector
        selection = np.isinf(collector.distances[self.query_indices, -1]) if isinstance(collector, TopK) else slice(0)
        return QueryBatch(self.join, self.query_indices[selection], self.rows[selection])

    def compute_radii(self, positions: Array | slice = slice(None)) -> Array:
        """Return the search radii. A cell is expanded only if it could improve the k-th distance by 1 + eps."""
        join = self.join
        query_indices = self.query_indices[positions]
        embedding = join.queries.transform.embedding
        norms = join.queries.points.vectors.norms[query_indices]
        with np.errstate(over="ignore"):
            radii = embedding.space.compute_search_radius(join.bounds[query_indices] / (1 + join.eps), norms)
            return np.asarray(radii * embedding.prescale * (1 + RELATIVE_ERROR) + ABSOLUTE_ERROR)


class _Workspace(NamedTuple):
    """The outputs of `_expand_nodes`."""

    next_frontier: Array  # int32 (capacity, 2): query position and node
    next_bounds: Array  # float64 (capacity,)
    pairs: Array  # int32 (2, capacity): query positions and point indices


@kernel
def _expand_nodes(
    tree: CompressedQuadtree,
    queries: Array,
    search_radii: Array,
    is_knn: bool,
    frontier: Array,
    lower_bounds: Array,
    workspace: _Workspace,
) -> tuple[int, int, int, int]:
    """Expand entries from the end of `frontier` until it is empty or `workspace` holds a full batch.

    Return the counts of entries that remain, entries and pairs written to `workspace`, and distances computed. A k-NN
    search also emits the representatives of inner nodes, which tighten its radii.

    queries: float64 (query_count, width).
    search_radii: float64 (query_count,).
    frontier: int32 (entry_count, 2), query position and node.
    lower_bounds: float64 (entry_count,). Entries of -inf are computed and written.
    """
    rows, point_indices, _, nodes, _, node_radii = tree
    next_frontier, next_bounds, pairs = workspace
    remaining_count = len(frontier)
    next_count = pair_count = scored_count = 0
    while remaining_count and max(next_count, pair_count) < PAIRS_PER_BATCH:
        remaining_count -= 1
        query, node = frontier[remaining_count, 0], frontier[remaining_count, 1]
        if lower_bounds[remaining_count] == -np.inf:
            distance = compute_distance(queries, query, rows, nodes[node, REPRESENTATIVE])
            lower_bounds[remaining_count] = distance * (1 - RELATIVE_ERROR) - node_radii[node]
            scored_count += 1
        if lower_bounds[remaining_count] > search_radii[query]:
            continue
        is_leaf = nodes[node, CHILD_COUNT] == 0
        start = nodes[node, START] if is_leaf else nodes[node, FIRST_CHILD]
        stop = nodes[node, STOP] if is_leaf else start + nodes[node, CHILD_COUNT]
        for child in range(start, stop):  # a leaf's children are its rows
            row = child if is_leaf else nodes[child, REPRESENTATIVE]
            distance = compute_distance(queries, query, rows, row) * (1 - RELATIVE_ERROR)
            pairs[0, pair_count], pairs[1, pair_count] = query, point_indices[row]
            pair_count += (distance <= search_radii[query]) & (is_leaf | is_knn)
            if not is_leaf:
                child_bound = distance - node_radii[child]
                next_frontier[next_count, 0], next_frontier[next_count, 1] = query, child
                next_bounds[next_count] = child_bound
                next_count += child_bound <= search_radii[query]
        scored_count += stop - start
    return remaining_count, next_count, pair_count, scored_count


def search_subtrees(batch: QueryBatch, tree: CompressedQuadtree, positions: Array, nodes: Array) -> None:
    """Push every point under nodes[i] that is within the search radius of the query at positions[i]."""
    join = batch.join
    is_knn = bool(join.collector.k)
    leaves = tree.nodes[tree.nodes[:, CHILD_COUNT] == 0]
    max_fanout = max(int((leaves[:, STOP] - leaves[:, START]).max()), 1 << MAX_GRID_AXES)
    capacity = PAIRS_PER_BATCH + max_fanout
    workspace = _Workspace(np.empty((capacity, 2), np.int32), np.empty(capacity), np.empty((2, capacity), np.int32))
    search_radii = batch.compute_radii()

    # A stack of frontiers, so that a level larger than the workspace is finished in parts.
    stack = [(np.column_stack([positions, nodes]).astype(np.int32), np.full(len(nodes), -np.inf))]
    while stack:
        frontier, lower_bounds = stack.pop()
        remaining_count, next_count, pair_count, scored_count = _expand_nodes(
            tree, batch.rows, search_radii, is_knn, frontier, lower_bounds, workspace
        )
        if remaining_count:
            stack.append((frontier[:remaining_count], lower_bounds[:remaining_count]))
        if next_count:
            stack.append((workspace.next_frontier[:next_count].copy(), workspace.next_bounds[:next_count].copy()))
        pair_positions, pair_points = workspace.pairs[:, :pair_count]
        join.counters.scored_pairs += scored_count
        join.push_candidates(batch.query_indices.take(pair_positions), pair_points)
        if is_knn and pair_count:
            updated = slice(pair_positions.min(), pair_positions.max() + 1)
            search_radii[updated] = batch.compute_radii(updated)
