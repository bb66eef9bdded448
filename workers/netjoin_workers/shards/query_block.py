"""A block of queries, and its routing to the data shards that may hold their neighbours."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from netjoin_workers.geometry import bounds
from netjoin_workers.geometry.transform import VectorTransform
from netjoin_workers.jit import Array, kernel, make_read_only
from netjoin_workers.jit.intrinsics import prefetch_row
from netjoin_workers.shards.probe_lists import select_probes
from netjoin_workers.shards.shard import Shard
from netjoin_workers.shards.shard_bounds import ShardBounds, find_nearest_leaves
from netjoin_workers.spaces.points import Points

NO_PRIMARY_SHARD = -1
_MAX_PRIMARY_CANDIDATES = 96  # the shards nearest to a leaf, among which its queries' primary shards are chosen
_MAX_NARROW_WIDTH = 8  # up to this width, the tree almost always assigns a row to its nearest centre
_BOUNDS_PER_BATCH = 1 << 20
_BYTES_PER_BOUND = 72  # if it passes: the bound and its pair of indices, concatenated and sorted
_SCALAR_BYTES_PER_QUERY = 100  # about a dozen stored or derived scalars
_BALL_MARGIN = 1.001
_PREFETCH_DISTANCE = 4  # rows


@kernel
def _gather_shifted(coordinates: Array, leaf_indices: Array, offsets: Array, query_indices: Array) -> Array:
    """Return coordinates[query, :width] + offsets[leaf_indices[query]] for each of `query_indices`.

    `coordinates` is float32 (query_count, at least width), and `offsets` is float32 (leaf_count, width).
    """
    shifted = np.empty((len(query_indices), offsets.shape[1]), np.float32)
    for i in range(len(query_indices)):
        later_query = query_indices[min(i + _PREFETCH_DISTANCE, len(query_indices) - 1)]
        prefetch_row(coordinates, later_query, 4 * offsets.shape[1])
        query, leaf_index = query_indices[i], leaf_indices[query_indices[i]]
        for j in range(offsets.shape[1]):
            shifted[i, j] = coordinates[query, j] + offsets[leaf_index, j]
    return shifted


def _find_runs(sorted_values: Array) -> list[tuple[int, slice]]:
    """Return each distinct value with the slice that holds it."""
    if not len(sorted_values):
        return []
    edges = [0, *(np.flatnonzero(sorted_values[1:] != sorted_values[:-1]) + 1).tolist(), len(sorted_values)]
    return [(int(sorted_values[start]), slice(start, stop)) for start, stop in pairwise(edges)]


class WorkspaceExceededError(Exception):
    """The search of a block of queries needs more than its `workspace_bytes`. The caller must split the block."""


class CandidateShard(NamedTuple):
    """A data shard, the queries that may have one of its points in range, and a lower bound on each one's distance."""

    shard_id: int
    query_indices: Array
    lower_bounds: Array


class _LeafRoute(NamedTuple):
    """The queries of one leaf, and the shards with the nearest centres."""

    leaf: int
    query_slice: slice
    primary_shard_ids: Array
    pivots: bounds.Pivots  # `nearest` indexes `primary_shard_ids`
    allowed_shard_ids: Array | None = None  # None: every shard that can hold the same groups


@dataclass
class _QueryCache:
    """The mutable part of a `QueryBlock`, whose properties fill it on first use."""

    routes: list[_LeafRoute] | None = None
    distinct_leaves: tuple[Array, Array] | None = None
    primary_shards: Array | None = None
    needs_float32: Array | None = None
    indexes: dict[Hashable, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class QueryBlock:
    transform: VectorTransform
    shard_bounds: ShardBounds
    points: Points
    cells: Array
    leaves: Array  # ascending
    coordinates: Array  # float32 (query_count, width), each relative to the centre of the query's leaf
    errors: Array  # each query's contribution to the rounding error of a distance
    shard_group: int | None = None  # the group to which primary shards are restricted
    workspace_bytes: float = math.inf  # limits a method's working arrays for this block
    _cache: _QueryCache = field(default_factory=_QueryCache, init=False, repr=False, compare=False)

    @classmethod
    def from_shard(cls, transform: VectorTransform, shard_bounds: ShardBounds, shard: Shard) -> QueryBlock:
        leaves = np.full(len(shard.points), shard.leaf)
        coordinates, errors = shard.coordinates_and_errors
        shard_group = shard_bounds.find_shard_group(transform, shard.leaf)
        return cls(transform, shard_bounds, shard.points, shard.cells, leaves, coordinates, errors, shard_group)

    @classmethod
    def from_points(
        cls, transform: VectorTransform, shard_bounds: ShardBounds, points: Points, leaves: Array
    ) -> QueryBlock:
        parts = [
            transform.compute_coordinates(points.vectors.take(rows), "left", leaf) for leaf, rows in _find_runs(leaves)
        ]
        coordinates, errors = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        return cls(transform, shard_bounds, points, leaves, leaves, coordinates, errors)

    def __len__(self) -> int:
        return len(self.points)

    def check_workspace(self, required_bytes: int) -> None:
        """Raise WorkspaceExceededError. Call before allocating arrays that grow with probe_factor or shard count."""
        if required_bytes > self.workspace_bytes and len(self) > 1:
            raise WorkspaceExceededError

    def count_bytes(self) -> int:
        return int(self.points.vectors.values.nbytes + self.coordinates.nbytes + _SCALAR_BYTES_PER_QUERY * len(self))

    def take(self, indices: Array | slice) -> QueryBlock:
        return replace(
            self,
            points=self.points.take(indices),
            cells=self.cells[indices],
            leaves=self.leaves[indices],
            coordinates=self.coordinates[indices],
            errors=self.errors[indices],
        )

    def copy_for_task(self) -> QueryBlock:
        """Return a copy that shares only the routing, so that a task's work does not depend on other tasks."""
        copy = replace(self)
        copy._cache.routes = self._routes
        return copy

    def get_or_build_index[Index](self, key: Hashable, build: Callable[[], Index]) -> Index:
        """Return a method's index over the queries, which is reused for every shard that this block searches."""
        if key not in self._cache.indexes:
            self._cache.indexes[key] = build()
        index: Index = self._cache.indexes[key]
        return index

    @property
    def needs_float32(self) -> Array:
        """A writable mask in which methods record the queries for which quantized codes have failed."""
        if self._cache.needs_float32 is None:
            self._cache.needs_float32 = np.zeros(len(self), bool)
        return self._cache.needs_float32

    @property
    def _distinct_leaves(self) -> tuple[Array, Array]:
        """The distinct leaves, and each query's index into them."""
        if self._cache.distinct_leaves is None:
            is_first = np.diff(self.leaves, prepend=-1) > 0
            self._cache.distinct_leaves = self.leaves[is_first], np.cumsum(is_first) - 1
        return self._cache.distinct_leaves

    @property
    def _routes(self) -> list[_LeafRoute]:
        if self._cache.routes is None:
            self._cache.routes = list(self._route_leaves())
        return self._cache.routes

    def _route_leaves(self) -> Iterator[_LeafRoute]:
        transform, shard_leaves = self.transform, self.shard_bounds.leaves
        group_shard_ids = np.flatnonzero(
            (self.shard_bounds.shard_groups == self.shard_group) | (self.shard_group is None)
        )
        for leaf, query_slice in _find_runs(self.leaves):
            nearest = find_nearest_leaves(transform, leaf, shard_leaves[group_shard_ids], _MAX_PRIMARY_CANDIDATES)
            shard_ids = group_shard_ids[nearest]
            if not len(shard_ids):
                continue
            if transform.width <= _MAX_NARROW_WIDTH and len(same_leaf := shard_ids[shard_leaves[shard_ids] == leaf]):
                shard_ids = same_leaf[:1]
            centres = transform.get_relative_centres(leaf, shard_leaves[shard_ids])
            pivots = bounds.find_pivots(self.coordinates[query_slice], centres)
            is_used = np.bincount(pivots.nearest, minlength=len(shard_ids)) > 0
            renumbered = (np.cumsum(is_used, dtype=np.int32) - 1)[pivots.nearest]
            yield _LeafRoute(leaf, query_slice, shard_ids[is_used], pivots._replace(nearest=renumbered))

    @property
    def primary_shards(self) -> Array:
        """Each query's shard with the nearest centre, or NO_PRIMARY_SHARD if no shard's cells can guide its search."""
        if self._cache.primary_shards is None:
            shard_ids = np.full(len(self), NO_PRIMARY_SHARD)
            for route in self._routes:
                if not self.transform.mixes_groups(route.leaf):
                    shard_ids[route.query_slice] = route.primary_shard_ids[route.pivots.nearest]
            self._cache.primary_shards = shard_ids
        return self._cache.primary_shards

    def group_by_primary_shard(self) -> Iterator[tuple[int, Array]]:
        """Yield (shard ID, query indices) in ascending shard ID."""
        primary_shards = self.primary_shards
        for shard_id in np.flatnonzero(np.bincount(primary_shards[primary_shards != NO_PRIMARY_SHARD])).tolist():
            yield shard_id, np.flatnonzero(primary_shards == shard_id)

    def find_candidate_shards(self, search_radii: Array, shard_ids: Array | None = None) -> Iterator[CandidateShard]:
        """Yield, in order, those of `shard_ids` (by default all) that lower bounds do not prune for every query."""
        shard_ids = np.arange(len(self.shard_bounds)) if shard_ids is None else shard_ids
        return self._prune_shards(search_radii, shard_ids, self._routes)

    def find_nearby_candidate_shards(self, search_radii: Array, max_count: int) -> Iterator[CandidateShard]:
        """Yield candidate shards, where each query considers only the `max_count` shards nearest to its leaf."""
        shard_leaves = self.shard_bounds.leaves
        routes = [
            route._replace(allowed_shard_ids=find_nearest_leaves(self.transform, route.leaf, shard_leaves, max_count))
            for route in self._routes
        ]
        shard_ids = np.unique(np.concatenate([self.leaves[:0], *(route.allowed_shard_ids for route in routes)]))
        return self._prune_shards(search_radii, shard_ids, routes)

    def _prune_shards(
        self, search_radii: Array, shard_ids: Array, routes: list[_LeafRoute]
    ) -> Iterator[CandidateShard]:
        thresholds = ((search_radii + self.errors) * bounds.RADIUS_MARGIN).astype(np.float32)
        # Each shard has a bound for each query, and a half-space for each of their primary shards.
        max_bound_count = int(min(_BOUNDS_PER_BATCH, self.workspace_bytes / _BYTES_PER_BOUND))
        batch_size = max_bound_count // max(len(self), _MAX_PRIMARY_CANDIDATES) + 1
        if len(shard_ids) > batch_size:
            shard_ids = shard_ids[self._intersect_balls(thresholds, shard_ids)]
        for start in range(0, len(shard_ids), batch_size):
            batch = shard_ids[start : start + batch_size]
            parts = [part for route in routes if (part := self._select_pairs(route, thresholds, batch))]
            if not parts:
                continue
            shard_indices, query_indices, lower_bounds = parts[0]
            if len(parts) > 1:
                shard_indices, query_indices, lower_bounds = map(np.concatenate, zip(*parts, strict=True))
                order = np.argsort(shard_indices, kind="stable")
                shard_indices = shard_indices[order]
                query_indices = query_indices[order]
                lower_bounds = lower_bounds[order]
            for shard_index, pairs in _find_runs(shard_indices):
                yield CandidateShard(int(batch[shard_index]), query_indices[pairs], lower_bounds[pairs])

    def _intersect_balls(self, thresholds: Array, shard_ids: Array) -> Array:
        """Return a mask of the shards whose balls meet the ball that holds all search ranges of some leaf."""
        transform, shard_leaves = self.transform, self.shard_bounds.leaves[shard_ids]
        intersects = np.zeros(len(shard_ids), bool)
        for route in self._routes:
            leaf_radius = float((np.sqrt(2 * route.pivots.half_norms) + thresholds[route.query_slice]).max())
            differences = transform.leaf_coordinates[shard_leaves] - transform.leaf_coordinates[route.leaf]
            errors = transform.compute_shift_errors(shard_leaves, route.leaf)
            max_distances = (leaf_radius + self.shard_bounds.radii[shard_ids] + errors) * _BALL_MARGIN
            intersects |= np.linalg.norm(differences, axis=1) <= max_distances
        return intersects

    def _select_pairs(
        self, route: _LeafRoute, thresholds: Array, shard_ids: Array
    ) -> tuple[Array, Array, Array] | None:
        """Return (indices into `shard_ids`, query indices, lower bounds) of one leaf's unpruned pairs."""
        transform, shard_leaves = self.transform, self.shard_bounds.leaves[shard_ids]
        if route.allowed_shard_ids is None:
            allowed = np.flatnonzero(transform.group_labels[shard_leaves] == transform.group_labels[route.leaf])
        else:
            allowed = np.flatnonzero(np.isin(shard_ids, route.allowed_shard_ids))
        if not len(allowed):
            return None
        regions = self.shard_bounds.build_regions(transform, shard_ids[allowed], route.primary_shard_ids)
        centres = transform.get_relative_centres(route.leaf, shard_leaves[allowed])
        products = bounds.compute_products(centres, self.coordinates[route.query_slice])
        lower_bounds = bounds.compute_lower_bounds(products, centres, regions, route.pivots)
        lower_bounds -= transform.compute_shift_errors(shard_leaves[allowed], route.leaf).astype(np.float32)[:, None]
        starts, queries = select_probes(lower_bounds, thresholds[route.query_slice])
        shards = np.repeat(np.arange(len(allowed)), np.diff(starts))
        return allowed[shards], queries + np.int64(route.query_slice.start), lower_bounds[shards, queries]

    def compute_errors(self, shard_id: int, query_indices: Array) -> Array:
        """Return how far rounding can put a point of the shard beyond `compute_search_radius`, for each query."""
        leaves, leaf_indices = self._distinct_leaves
        shift_errors = self.transform.compute_shift_errors(leaves, self.shard_bounds.leaves[shard_id])
        if len(leaves) > 1:
            shift_errors = shift_errors[leaf_indices[query_indices]]
        errors: Array = self.errors[query_indices] + shift_errors
        return errors

    def compute_search_radius(self, distances: Array, eps: float = 0.0) -> Array:
        return self.transform.compute_search_radius(distances, self.points.vectors.norms, eps)

    def get_shard_coordinates(self, shard_id: int, query_indices: Array, width: int | None = None) -> Array:
        """Return the queries' first `width` coordinates (by default all), relative to the shard's centre."""
        leaves, leaf_indices = self._distinct_leaves
        offsets = self.transform.get_relative_centres(self.shard_bounds.leaves[shard_id], leaves)
        offsets = np.ascontiguousarray(offsets[:, :width])
        return _gather_shifted(make_read_only(self.coordinates), leaf_indices, offsets, query_indices)
