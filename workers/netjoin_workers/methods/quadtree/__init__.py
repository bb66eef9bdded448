"""Compressed quadtree methods. A coarse answer gives each query a search radius, and a traversal searches that ball."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import override

import numpy as np

from netjoin_workers.core.batching import split_array
from netjoin_workers.core.registry import declare_choice, declare_integer
from netjoin_workers.jit import Array
from netjoin_workers.methods.local import LocalMethod, push_window_candidates
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.methods.quadtree.ring_tree import build_ring_tree, search_ring_tree
from netjoin_workers.methods.quadtree.search import QueryBatch, embed_float64, search_subtrees
from netjoin_workers.methods.quadtree.tree import (
    REPRESENTATIVE,
    CompressedQuadtree,
    build_quadtree,
    find_enclosing_nodes,
)
from netjoin_workers.shards.shard import Shard

_VALUES_PER_BATCH = 1 << 17  # bounds the memory of a batch's float64 coordinates
_MIN_QUERIES_PER_BATCH = 256  # amortises the calls where rows are wide
_RING_LEAF_ROWS = 8  # trades the ring tree's depth for the distances computed in a leaf


@dataclass(frozen=True, kw_only=True)
class QuadtreeMethod(LocalMethod):
    """A method that indexes each shard with a compressed quadtree."""

    leaf_rows: int = declare_integer(16, 1, 4096)

    supports_small_groups = False

    @override
    def estimate_index_bytes(self, row_count: int, dimensions: int) -> float:
        return row_count * (12 * dimensions + 16 + 280 * min(8 / self.leaf_rows, 2))

    def initialise_bounds(self, batch: QueryBatch, tree: CompressedQuadtree) -> None:
        """Push a coarse answer from the smallest cell that contains each query. It may be about n times too far."""
        nodes = find_enclosing_nodes(tree, batch.rows, np.zeros(len(batch.rows)))
        positions = tree.nodes[nodes, REPRESENTATIVE]
        push_window_candidates(
            batch.join, batch.query_indices, tree.point_indices, positions, batch.join.collector.k + 1
        )

    @abstractmethod
    def search_batch(self, batch: QueryBatch, tree: CompressedQuadtree) -> None:
        """Push every pair within the queries' search radii."""

    def _build_index(self, shard: Shard) -> CompressedQuadtree:
        return build_quadtree(embed_float64(shard.transform, shard.points.vectors, "right"), self.leaf_rows)

    @override
    def search_shard_exact(self, join: LocalJoin, query_indices: Array) -> None:
        tree = join.get_or_build_index(self, self._build_index)
        for batch_indices in split_array(
            query_indices, _VALUES_PER_BATCH // tree.rows.shape[1] + _MIN_QUERIES_PER_BATCH
        ):
            batch = QueryBatch.from_join(join, batch_indices)
            unfilled = batch.select_unfilled()
            if len(unfilled.query_indices):
                self.initialise_bounds(unfilled, tree)
            self.search_batch(batch, tree)


@dataclass(frozen=True, kw_only=True)
class Quadtree(QuadtreeMethod):
    """Searches from the deepest cell that contains each query's ball."""

    coarse: str = declare_choice("shift", ("shift", "ring"))  # a second, shifted quadtree, or a ring separator tree

    name = "quadtree"

    @override
    def search_batch(self, batch: QueryBatch, tree: CompressedQuadtree) -> None:
        start_nodes = find_enclosing_nodes(tree, batch.rows, batch.compute_radii())
        search_subtrees(batch, tree, np.arange(len(batch.query_indices)), start_nodes)

    @override
    def initialise_bounds(self, batch: QueryBatch, tree: CompressedQuadtree) -> None:
        join = batch.join
        rng = np.random.default_rng(0)
        if self.coarse == "shift":
            # A randomly shifted boundary separates two rows with a probability proportional to their distance.
            super().initialise_bounds(batch, tree)
            shifted_tree = join.get_or_build_index((self, "shift"), lambda _: self._build_shifted_tree(tree, rng))
            super().initialise_bounds(batch, shifted_tree)
            return
        ring_tree = join.get_or_build_index((self, "ring"), lambda _: build_ring_tree(tree.rows, _RING_LEAF_ROWS, rng))
        centres, leaf_positions, scored_count = search_ring_tree(ring_tree, tree.rows, batch.rows)
        join.push_candidates(batch.query_indices, tree.point_indices[centres])
        join.counters.scored_pairs += scored_count
        window_size = max(join.collector.k + 1, _RING_LEAF_ROWS)
        push_window_candidates(
            join, batch.query_indices, tree.point_indices[ring_tree.order], leaf_positions, window_size
        )

    def _build_shifted_tree(self, tree: CompressedQuadtree, rng: np.random.Generator) -> CompressedQuadtree:
        """Return a randomly shifted quadtree over the same points, without a second copy of their coordinates."""
        shifted = build_quadtree(tree.rows, self.leaf_rows, rng)
        return shifted._replace(rows=shifted.rows[:0].copy(), point_indices=tree.point_indices[shifted.point_indices])
