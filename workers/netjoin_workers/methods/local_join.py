"""The join of one query block with one data shard: exact distances, predicates and collection of the results."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from netjoin_workers.core.predicates import Predicates
from netjoin_workers.geometry.bounds import RADIUS_MARGIN
from netjoin_workers.jit import Array
from netjoin_workers.shards.cache import CellCentroids
from netjoin_workers.shards.query_block import CandidateShard, QueryBlock
from netjoin_workers.shards.shard import Shard
from netjoin_workers.spaces.base import Space
from netjoin_workers.topk.collectors import Collector


@dataclass
class WorkCounters:
    shard_ids: set[int] = field(default_factory=set)  # the data shards that were joined
    scored_pairs: int = 0  # pairs of points compared by their codes
    exact_distances: int = 0
    method_names: set[str] = field(default_factory=set)  # the methods that ran, including fallbacks

    def without_shard_ids(self) -> WorkCounters:
        """Return a copy for the driver, which lacks the memory for every task's shard IDs."""
        return WorkCounters(set(), self.scored_pairs, self.exact_distances, set(self.method_names))

    def add(self, *others: WorkCounters) -> WorkCounters:
        """Add the counts and method names of `others` in place, and return self."""
        self.scored_pairs += sum(other.scored_pairs for other in others)
        self.exact_distances += sum(other.exact_distances for other in others)
        self.method_names.update(*(other.method_names for other in others))
        return self


class ShardSource(Protocol):
    def load_shard(self, shard_id: int, /) -> Shard: ...

    def load_centroids(self, shard_id: int, /) -> CellCentroids: ...

    @property
    def fits_in_cache(self) -> bool:
        """Whether all local shards can stay loaded at once."""

    @property
    def local_mask(self) -> Array:
        """For each shard, whether this task searches it. Queries for the others are forwarded to other tasks."""


class SymmetricPairs(NamedTuple):
    """Lets a self-join score each pair once, from the point of higher rank, whose bound is no smaller."""

    query_bounds: Array
    query_ranks: Array
    point_ranks: Array
    point_collector: Collector | None  # None: matches are collected only for the queries


class _ExactSearch(Protocol):
    def search_exact(self, join: LocalJoin, query_indices: Array, /) -> None: ...


@dataclass(frozen=True)
class LocalJoin:
    """A method selects candidate pairs and passes them to `push_candidates`, which does the rest."""

    queries: QueryBlock
    shard_id: int
    shards: ShardSource
    collector: Collector
    counters: WorkCounters
    eps: float = 0.0
    symmetric_pairs: SymmetricPairs | None = None
    radius_scale: float = 1.0  # below 1, a query skips cells beyond this fraction of its radius, so it is not exact
    regrouped_shard: Shard | None = None  # the same points in other cells, to search in place of the stored shard

    @property
    def bounds(self) -> Array:
        """Each query's maximum distance. It falls as pairs are pushed, unless `symmetric_pairs` relies on it."""
        return self.collector.bounds if self.symmetric_pairs is None else self.symmetric_pairs.query_bounds

    @property
    def space(self) -> Space:
        return self.queries.transform.embedding.space

    @property
    def predicates(self) -> Predicates:
        return self.queries.transform.predicates

    @cached_property
    def shard(self) -> Shard:
        return self.regrouped_shard or self.shards.load_shard(self.shard_id)

    @property
    def mixes_groups(self) -> bool:
        """Whether the shard holds several small groups. They are sorted, so the scan prunes better than an index."""
        return self.queries.transform.mixes_groups(self.shard.leaf)

    def get_or_build_index[Index](self, key: Hashable, build: Callable[[Shard], Index]) -> Index:
        """Return build(shard), cached while the shard stays loaded. It must have `nbytes`, or be a tuple of such."""
        return self.shard.cache.get_or_build_index(key, lambda: build(self.shard))

    def search_candidate_shard(self, method: _ExactSearch, candidate: CandidateShard) -> None:
        """Search exactly for the queries that still need the shard. If their bounds have fallen, it is not loaded."""
        is_in_range = candidate.lower_bounds <= self.compute_search_radius(candidate.query_indices) * RADIUS_MARGIN
        if is_in_range.any():
            method.search_exact(self, candidate.query_indices[is_in_range])

    def compute_search_radius(self, query_indices: Array) -> Array:
        """Return the distance, in the shard's coordinates, within which lies every point that each query needs."""
        norms = self.queries.points.vectors.norms[query_indices]
        radii = self.queries.transform.compute_search_radius(self.bounds[query_indices], norms, self.eps)
        return np.add(radii, self.queries.compute_errors(self.shard_id, query_indices), out=radii)

    def select_eligible(self, query_indices: Array, point_indices: Array) -> Array | slice:
        query_keys, point_keys = self.queries.points.keys, self.shard.points.keys
        return self.predicates.select_eligible(query_keys, query_indices, point_keys, point_indices)

    def push_candidates(self, query_indices: Array, point_indices: Array) -> Array:
        """Compute and return the pairs' exact distances, and push the eligible pairs to the collector."""
        queries, points = self.queries.points, self.shard.points
        distances = self.space.compute_distances(queries.vectors, points.vectors, query_indices, point_indices)
        eligible = self.select_eligible(query_indices, point_indices)
        self.collector.push_candidates(query_indices[eligible], points, point_indices[eligible], distances[eligible])
        if self.symmetric_pairs is not None and self.symmetric_pairs.point_collector is not None:
            eligible = self.predicates.select_eligible(points.keys, point_indices, queries.keys, query_indices)
            self.symmetric_pairs.point_collector.push_candidates(
                point_indices[eligible], queries, query_indices[eligible], distances[eligible]
            )
        self.counters.shard_ids.add(self.shard_id)
        self.counters.exact_distances += len(query_indices)
        return distances
