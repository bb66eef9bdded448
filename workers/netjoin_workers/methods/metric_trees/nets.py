"""Nested r-nets that support insertion and deletion: the cover tree and, with extra edges, the navigating net.

Each point has a scale, a power of two, and the net of scale r holds the points whose scale is at least r.
Packing: the points of that net are at least r apart. Covering: a point of scale r is less than 2r from its parent,
whose scale is higher. A root's scale is infinite, and a point at distance 0 from its parent has the scale 0.
"""

from typing import override

import numpy as np

from netjoin_workers.jit import Array
from netjoin_workers.methods.metric_trees.graph import NO_INDEX, SearchGraph, build_graph
from netjoin_workers.methods.metric_trees.pivot_table import PivotTable
from netjoin_workers.methods.metric_trees.search import GraphQueries, search_graph
from netjoin_workers.methods.metric_trees.vantage_tree import build_vantage_tree
from netjoin_workers.spaces.pivots import TRIANGLE_MARGIN
from netjoin_workers.spaces.points import Points
from netjoin_workers.topk.topk import TopK

MAX_EDGE_SCALES = 4  # a navigation edge's maximum length, in its target's scale: twice the scale of the coarser net
# A batch has _MIN_BATCH_SIZE points, plus _BATCH_GROWTH times those that the last batch attached. Larger batches
# rebuild the search graph less often, but have more conflicts.
_MIN_BATCH_SIZE = 16
_BATCH_GROWTH = 1.75
_CONFLICT_LEAF_ROWS = 32  # of the vantage-point tree that finds a batch's conflicts


class NestedNets:
    """A cover tree over a subset of the pivot table's points, initially empty."""

    def __init__(self, pivot_table: PivotTable) -> None:
        point_count = len(pivot_table)
        self.pivot_table = pivot_table
        self.is_member = np.zeros(point_count, bool)
        self.scales = np.zeros(point_count)
        self.parents = np.full(point_count, NO_INDEX)
        self.shells = np.zeros((point_count, 2))  # the range of distances from a point's parent to its subtree
        self._points = Points.create(pivot_table.vectors, np.empty((point_count, 0), np.int64), np.arange(point_count))

    def build_tree(self) -> SearchGraph:
        members = np.flatnonzero(self.is_member)
        return build_graph(self.pivot_table, self.parents[members], members, self.shells[members])

    def insert_points(self, points: Array) -> None:
        new_points = np.unique(points[~self.is_member[points]])
        self._attach_points(np.random.default_rng(0).permutation(new_points), np.zeros(len(self.pivot_table)))

    def remove_points(self, points: Array) -> None:
        """Remove `points`, and reattach their children with their subtrees. An uncovered child gets a higher scale."""
        self.is_member[points] = False
        children = np.flatnonzero(self.is_member & (self.parents != NO_INDEX))
        subtree_radii = np.zeros(len(self.pivot_table))
        np.maximum.at(subtree_radii, self.parents[children], self.shells[children, 1])
        orphans = children[~self.is_member[self.parents[children]]]
        self.is_member[orphans] = False
        orphan_scales = self.scales[orphans]
        for scale in np.unique(orphan_scales)[::-1]:  # so that every point of a higher scale is reachable
            self._attach_points(orphans[orphan_scales == scale], subtree_radii)

    def _create_queries(self, points: Array, bounds: Array) -> GraphQueries:
        table = self.pivot_table
        return GraphQueries(np.arange(len(points)), table.pivot_distances[points], table.groups[points], bounds)

    def _attach_points(self, points: Array, subtree_radii: Array) -> None:
        """Attach each point to the nearest member whose scale exceeds their distance, at the scale just below that.

        Points are attached in batches. One that would violate packing with an earlier one of its batch is retried.
        """
        rooted_groups = self.pivot_table.groups[self.is_member & (self.parents == NO_INDEX)]
        groups, first_positions = np.unique(self.pivot_table.groups[points], return_index=True)
        root_positions = first_positions[~np.isin(groups, rooted_groups)]
        roots = points[root_positions]
        self.is_member[roots] = True
        self.scales[roots] = np.inf
        self.parents[roots] = NO_INDEX

        pending = np.delete(points, root_positions)
        batch_size = _MIN_BATCH_SIZE
        while len(pending):
            batch = pending[:batch_size]
            parents, distances = self._find_covering_parents(batch)
            # The largest power of two that is at most the distance, or 0.
            self.scales[batch] = np.ldexp(np.sign(distances) / 2, np.frexp(distances)[1])
            has_conflict = self._find_conflicts(batch)
            accepted = batch[~has_conflict]
            self._set_parents(accepted, parents[~has_conflict], subtree_radii[accepted])
            pending = np.concatenate([batch[has_conflict], pending[batch_size:]])
            batch_size = _MIN_BATCH_SIZE + int(_BATCH_GROWTH * len(accepted))

    def _find_covering_parents(self, points: Array) -> tuple[Array, Array]:
        """Return for each point the nearest member whose scale exceeds their distance, and that distance."""
        top_k = TopK(np.full(len(points), np.inf), 1)

        def evaluate_pairs(positions: Array, members: Array) -> Array:
            distances = self.pivot_table.compute_distances(points[positions], members)
            scales = self.scales[members]
            is_covered = distances < scales
            top_k.push_candidates(positions[is_covered], self._points, members[is_covered], distances[is_covered])
            top_k.bounds[positions[is_covered & (distances == 0)]] = -np.inf
            # Scales at least halve at each level, so no descendant covers a point beyond twice the member's scale.
            max_distances = scales * (2 + 8 * TRIANGLE_MARGIN) + 8 * self.pivot_table.space.absolute_error
            return np.where(distances < max_distances, distances, np.inf)

        search_graph(self.pivot_table, self.build_tree(), self._create_queries(points, top_k.bounds), evaluate_pairs)
        return top_k.right_rows[:, 0], top_k.distances[:, 0]

    def _find_conflicts(self, points: Array) -> Array:
        """Return a mask of the points that violate packing with an earlier one in `points`."""
        bounds = np.where(self.scales[points] > 0, self.scales[points], -np.inf)
        positions_by_point = np.empty(len(self.pivot_table), int)
        positions_by_point[points] = np.arange(len(points))
        has_conflict = np.zeros(len(points), bool)

        def evaluate_pairs(positions: Array, other_points: Array) -> Array:
            distances = self.pivot_table.compute_distances(points[positions], other_points)
            is_too_close = distances < np.minimum(bounds[positions], self.scales[other_points])
            conflicting = positions[is_too_close & (positions_by_point[other_points] < positions)]
            has_conflict[conflicting] = True
            bounds[conflicting] = -np.inf
            return distances

        tree = build_vantage_tree(self.pivot_table, points, _CONFLICT_LEAF_ROWS)
        search_graph(self.pivot_table, tree, self._create_queries(points, bounds), evaluate_pairs)
        return has_conflict

    def _set_parents(self, points: Array, parents: Array, subtree_radii: Array) -> None:
        """Make `points` members under `parents`, and widen the shell of every edge on their paths to the roots."""
        self.is_member[points] = True
        self.parents[points] = parents
        self.shells[points] = np.inf, 0
        radii = np.where(subtree_radii > 0, subtree_radii + self.pivot_table.space.absolute_error, 0)
        children, ancestors = points, parents  # the current edge on each path
        while len(points):
            distances = self.pivot_table.compute_distances(points, ancestors)
            padded_radii = radii + np.where(radii > 0, TRIANGLE_MARGIN, 0) * (radii + distances)
            np.minimum.at(self.shells[:, 0], children, np.maximum(distances - padded_radii, 0))
            np.maximum.at(self.shells[:, 1], children, distances + padded_radii)
            has_parent = self.parents[ancestors] != NO_INDEX
            points, radii, children = points[has_parent], radii[has_parent], ancestors[has_parent]
            ancestors = self.parents[children]


class NavigatingNets(NestedNets):
    """Nets in which each point also has edges from its nearest points in the next coarser net, as of its insertion."""

    def __init__(self, pivot_table: PivotTable, in_degree: int) -> None:
        super().__init__(pivot_table)
        self.edge_sources = np.zeros((len(pivot_table), in_degree), np.int64)
        self.edge_lengths = np.full((len(pivot_table), in_degree), np.inf)  # infinite where there is no edge

    def build_navigation_graph(self) -> SearchGraph:
        roots = np.flatnonzero(self.is_member & (self.parents == NO_INDEX))
        targets, ranks = np.nonzero(self.is_member[:, None] & (self.edge_lengths < np.inf))
        sources = np.append(self.edge_sources[targets, ranks], np.full(len(roots), NO_INDEX))
        lengths = np.append(self.edge_lengths[targets, ranks], np.zeros(len(roots)))
        shells = np.column_stack([lengths, lengths])
        return build_graph(self.pivot_table, sources, np.append(targets, roots), shells, is_tree=False)

    @override
    def insert_points(self, points: Array) -> None:
        new_points = np.unique(points[~self.is_member[points]])
        super().insert_points(new_points)
        self._update_edges(new_points)

    @override
    def remove_points(self, points: Array) -> None:
        old_parents = self.parents.copy()
        super().remove_points(points)
        has_lost_edge = (np.isin(self.edge_sources, points) & (self.edge_lengths < np.inf)).any(axis=1)
        self._update_edges(np.flatnonzero(self.is_member & (has_lost_edge | (self.parents != old_parents))))

    def _update_edges(self, points: Array) -> None:
        """Recompute the navigation edges that lead to `points`."""
        scales = self.scales[points]
        bounds = np.where((scales > 0) & (scales < np.inf), MAX_EDGE_SCALES * scales, -np.inf)
        top_k = TopK(bounds, self.edge_sources.shape[1])

        def evaluate_pairs(positions: Array, members: Array) -> Array:
            distances = self.pivot_table.compute_distances(points[positions], members)
            is_coarser = self.scales[members] > scales[positions]
            top_k.push_candidates(positions[is_coarser], self._points, members[is_coarser], distances[is_coarser])
            return np.where(is_coarser, distances, np.inf)  # the descendants of a finer point are finer too

        search_graph(self.pivot_table, self.build_tree(), self._create_queries(points, top_k.bounds), evaluate_pairs)
        self.edge_sources[points] = top_k.right_rows
        self.edge_lengths[points] = top_k.distances
