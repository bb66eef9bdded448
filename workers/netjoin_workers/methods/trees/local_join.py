"""The join of a block of queries with one shard's tree: radii in the tree's units, traversals, and exact reranking."""

from dataclasses import dataclass

import numpy as np

from netjoin_workers.core.batching import PAIRS_PER_BATCH, split_range
from netjoin_workers.jit import Array
from netjoin_workers.jit.simd_float import LANES
from netjoin_workers.methods.local import compute_squared_radius_scale
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.methods.trees.search import UNBOUNDED_RADIUS, PredicateKeys, run_traversal
from netjoin_workers.methods.trees.start_nodes import find_self_join_start_nodes, find_start_nodes
from netjoin_workers.methods.trees.traversal import Traversal
from netjoin_workers.methods.trees.tree import Tree
from netjoin_workers.spaces.base import Space
from netjoin_workers.spaces.minkowski import Minkowski
from netjoin_workers.spaces.pivots import PivotSpace

_VALUES_PER_BATCH = 1 << 22  # bounds the memory of a batch's coordinates and neighbours
_MIN_QUERIES_PER_BATCH = 1024  # the queries of a packet are closer together in a larger batch
_DEFEATIST_ROWS_PER_PROBE = 32  # the start node's size in a defeatist search, per unit of probe_factor
_MIN_EPS_SCALE = 0.01  # radii are divided by the scale
_MAX_RADIUS = 1e30  # keeps a radius finite in float32
_POWER_ERROR = 1e-4  # the relative error allowed for the SIMD approximation of powers


def get_norm_order(space: Space) -> float:
    """Return the p of the norm in which a tree prunes for `space`."""
    return float(space.p) if isinstance(space, Minkowski | PivotSpace) else 2.0


def _compute_traversal_radii(join: LocalJoin, query_indices: Array) -> Array:
    """Return the search radii in a traversal's units, p-norm or squared Euclidean, enlarged by its rounding error."""
    transform = join.queries.transform
    p = get_norm_order(join.space)
    width = transform.centres.shape[1]
    rounding_factor = 1 + (width + 16) * 2.0**-22
    if p == 2:
        return np.asarray(join.compute_search_radius(query_indices) ** 2 * rounding_factor)
    query_norms = join.queries.points.vectors.norms[query_indices]
    with np.errstate(over="ignore"):
        radii = join.space.compute_search_radius(join.bounds[query_indices] / (1 + join.eps), query_norms)
        # The space's radius includes the ratio of the Euclidean norm to the p-norm, which does not apply here.
        radii *= transform.embedding.prescale / width ** max(0.5 - 1 / p, 0)
    errors = join.queries.compute_errors(join.shard_id, query_indices) * width ** max(1 / p - 0.5, 0)
    radii = np.minimum(radii, _MAX_RADIUS) * (1 + 2 * transform.roundoff * width**0.5) + errors
    return np.asarray(radii * (rounding_factor + _POWER_ERROR))


def _estimate_eps_scale(join: LocalJoin) -> float:
    """Return the approximate factor by which `eps` shrinks a search radius, in a traversal's units."""
    if not join.eps:
        return 1.0
    query_norms = join.queries.points.vectors.norms[[0, 0]]
    reduced_radius, full_radius = join.space.compute_search_radius(np.array([1 / (1 + join.eps), 1]), query_norms)
    if not 0 < full_radius < np.inf:
        return 1.0
    exponent = 2 if get_norm_order(join.space) == 2 else 1
    return float(max((reduced_radius / full_radius) ** exponent, _MIN_EPS_SCALE))


@dataclass(frozen=True)
class TreeJoin:
    """A local join whose data shard is indexed by `tree`."""

    join: LocalJoin
    tree: Tree
    strategy: str
    packet_size: int = LANES

    def search_exact(self, query_indices: Array) -> None:
        """Push every eligible pair within the queries' search radii.

        Every tree of a forest holds all rows, so beyond the start nodes only the first is searched.
        """
        first_root = self.tree.roots[:1]
        if k := self.join.collector.k:
            eps_scale = _estimate_eps_scale(self.join)
            is_defeatist = self.strategy == "defeatist"
            roots = first_root[:0] if is_defeatist else first_root
            omitted_bounds = self._traverse_tree(query_indices, k, roots, eps_scale, max_radius_scale=1 / eps_scale)
            if not is_defeatist:
                query_indices = query_indices[omitted_bounds <= _compute_traversal_radii(self.join, query_indices)]
        # A range search handles what remains: ties, rows that float32 cannot distinguish, and joins without k.
        if len(query_indices):
            self._traverse_tree(query_indices, 0, first_root, self.join.radius_scale**2)

    def search_approximate(self, query_indices: Array, probe_factor: float) -> None:
        """Push each query's likely k nearest points."""
        k = self.join.collector.k
        if self.strategy == "defeatist":
            min_start_rows = int(probe_factor * _DEFEATIST_ROWS_PER_PROBE)
            self._traverse_tree(query_indices, k, self.tree.roots[:0], 1, min_start_rows=min_start_rows)
        else:
            self._traverse_tree(query_indices, k, self.tree.roots, compute_squared_radius_scale(probe_factor))

    def _traverse_tree(
        self,
        query_indices: Array,
        k: int,
        roots: Array,
        radius_scale: float,
        min_start_rows: int = 0,
        max_radius_scale: float = 1,
    ) -> Array:
        """Push each query's k nearest points or, if k is 0, all points within its radius.

        If k > 0, return a lower bound for each query on the distance to any point that was omitted.
        """
        join = self.join
        row_count, width = self.tree.rows.shape
        k = min(k, row_count)
        max_radii = np.full(len(query_indices), UNBOUNDED_RADIUS, np.float32)
        if (join.bounds[query_indices] < np.inf).any():
            radii = _compute_traversal_radii(join, query_indices) * (max_radius_scale * (1 + 1e-6))
            max_radii[:] = np.minimum(radii, UNBOUNDED_RADIUS)
        for batch in split_range(len(query_indices), max(_VALUES_PER_BATCH // max(width, k), _MIN_QUERIES_PER_BATCH)):
            batch_indices = query_indices[batch]
            queries = join.queries.get_shard_coordinates(join.shard_id, batch_indices, width)
            start_nodes, order = self._find_start_nodes(batch_indices, queries, max(k, min_start_rows))
            traversal = Traversal(
                queries=queries,
                query_indices=batch_indices.astype(np.int32),
                order=order,
                start_nodes=start_nodes if k else start_nodes[:0],
                max_radii=max_radii[batch],
                k=k,
                neighbours=np.empty((len(batch_indices), k), np.int32),
                roots=roots,
                radius_scale=float(radius_scale),
                packet_size=self.packet_size,
            )
            self._run_traversal(traversal)
            if k:
                self._push_neighbours(traversal)
        return max_radii

    def _find_start_nodes(self, query_indices: Array, queries: Array, min_rows: int) -> tuple[Array, Array]:
        if (
            self.tree.is_plain_kdtree
            and self.join.queries.points is self.join.shard.points
            and np.array_equal(query_indices, np.arange(len(self.tree.rows)))
        ):
            return find_self_join_start_nodes(self.tree, min_rows)
        return find_start_nodes(self.tree, queries, min_rows)

    def _run_traversal(self, traversal: Traversal) -> None:
        """Run `traversal`, and push the pairs of a range search as they are found."""
        join = self.join
        is_priority = self.strategy == "priority" and traversal.k > 0
        predicates = PredicateKeys(join.predicates.comparison_masks, join.queries.points.keys, join.shard.points.keys)
        for pairs, scored_count in run_traversal(
            self.tree, traversal, is_priority, get_norm_order(join.space), predicates
        ):
            join.counters.scored_pairs += scored_count
            for batch in split_range(pairs.shape[1], 2 * PAIRS_PER_BATCH):
                join.push_candidates(*pairs[:, batch])

    def _push_neighbours(self, traversal: Traversal) -> None:
        """Push a k-NN traversal's results in query order, which is the memory order of the top-k lists."""
        for batch in split_range(len(traversal.queries), PAIRS_PER_BATCH // traversal.k):
            query_indices = traversal.query_indices[batch].repeat(traversal.k)
            point_indices = traversal.neighbours[batch].ravel()
            if not (is_found := point_indices >= 0).all():
                query_indices, point_indices = query_indices[is_found], point_indices[is_found]
            self.join.push_candidates(query_indices, point_indices)
