"""Methods that rerank a query's nearest points in an embedding of the shard.

The exact search is delegated to the method that "auto" would choose.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self, override

import numpy as np

from netjoin_workers.core.batching import split_array, split_range
from netjoin_workers.core.predicates import is_eligible
from netjoin_workers.core.registry import declare_integer
from netjoin_workers.jit import Array, fastmath_kernel, make_read_only
from netjoin_workers.methods import select_method
from netjoin_workers.methods.base import Method, MethodTraits, Workload
from netjoin_workers.methods.local import LocalMethod, group_by_probe_factor
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.shards.shard import Shard
from netjoin_workers.spaces.base import Space, Vectors

# Batch sizes, which trade memory against per-call overhead.
_VALUES_PER_BATCH = 1 << 17
_DISTANCES_PER_BATCH = 1 << 19

_POINTS_PER_TILE = 256  # a tile of points stays in the CPU cache for all the queries
_MAX_CANDIDATES = 4096  # per query and shard, beyond k: bounds the cost of reranking
_EXTRA_CANDIDATES = 4  # added to k before oversampling, so that a small k tolerates distortion too
_SCALE_SAMPLE_ROWS = 64  # enough for the median and the scale of the coordinates
_MAX_COORDINATE = 1e12  # float32 can sum the squares of such values


class EmbeddingFunction(NamedTuple):
    """One random instance of an embedding. Calling it embeds rows in batches."""

    apply: Callable[[Vectors], Array]
    dimensions: int
    scratch_values: int  # per row
    distance_count: int = 0  # exact distances computed per row

    def __call__(self, vectors: Vectors, dtype: type = np.float64) -> Array:
        coordinates: Array = np.empty((len(vectors.norms), self.dimensions), dtype)
        for part in split_range(len(coordinates), _VALUES_PER_BATCH // self.scratch_values):
            coordinates[part] = self.apply(vectors.take(part))
        return coordinates


def _normalise_coordinates(coordinates: Array, origin: Array, scale: float) -> Array:
    """Centre, scale and clip `coordinates` for float32. Clipping affects only the choice of candidates."""
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.clip((coordinates - origin) / scale, -_MAX_COORDINATE, _MAX_COORDINATE)))


@fastmath_kernel
def _compute_embedded_distances(
    queries: Array, points: Array, is_l2: bool, comparison_masks: Array, query_keys: Array, point_keys: Array
) -> Array:
    """Return the squared l2 or the l1 distances, float32 (query_count, point_count); infinite for ineligible pairs.

    `queries` and `points` are float32 matrices of equal width. The last three arguments are those of `is_eligible`.
    """
    distances = np.empty((len(queries), len(points)), np.float32)
    for tile_start in range(0, len(points), _POINTS_PER_TILE):
        for query in range(len(queries)):
            for point in range(np.uint64(tile_start), np.uint64(min(tile_start + _POINTS_PER_TILE, len(points)))):
                total = np.float32(0)
                for dimension in range(points.shape[1]):
                    difference = abs(queries[query, dimension] - points[point, dimension])
                    total += difference * difference if is_l2 else difference
                distances[query, point] = (
                    total if is_eligible(comparison_masks, query_keys, query, point_keys, point) else np.inf
                )
    return distances


@dataclass(frozen=True, kw_only=True)
class EmbeddingMethod(LocalMethod):
    """The base of the embeddings in `netjoin.embed`."""

    norm: ClassVar[int] = 2  # p of the target l_p space
    default_metric: ClassVar[str | None] = None
    has_exact_search = False

    seed: int = declare_integer(0, 0, 2**63 - 1)
    exact_method: Method | None = field(default=None, repr=False, compare=False)

    @abstractmethod
    def create_function(self, space: Space, rows: Vectors) -> EmbeddingFunction:
        """Return a random instance of the embedding, for data like `rows`."""

    @property
    @override
    def traits(self) -> MethodTraits:
        return (self.exact_method.traits if self.exact_method else MethodTraits())._replace(
            needs_bounds=True, is_tunable=True
        )

    @override
    def fit(self, workload: Workload) -> Self:
        return replace(self, exact_method=select_method(workload).fit(workload))

    @property
    @override
    def fallback(self) -> Method:
        assert self.exact_method is not None
        return self.exact_method

    def _build_index(self, shard: Shard) -> tuple[EmbeddingFunction, Array]:
        """Return the shard's embedding function, and its points' float32 coordinates."""
        vectors = shard.points.vectors
        function = self.create_function(shard.transform.embedding.space, vectors)
        sample = function(vectors.take(slice(_SCALE_SAMPLE_ROWS)))
        origin = np.median(sample, axis=0)
        scale = float(np.median(np.abs(sample - origin).max(axis=1))) or 1.0
        normalised = function._replace(apply=lambda batch: _normalise_coordinates(function.apply(batch), origin, scale))
        return normalised, normalised(vectors, np.float32)

    @override
    def search_shard(self, join: LocalJoin, query_indices: Array, probe_factors: Array) -> None:
        function, coordinates = join.get_or_build_index(self, self._build_index)
        query_points, comparison_masks = join.queries.points, join.predicates.comparison_masks
        for selected, probe_factor in group_by_probe_factor(query_indices.astype(np.int32), probe_factors):
            candidate_count = min(
                round((join.collector.k + _EXTRA_CANDIDATES) * (1 + probe_factor)),
                _MAX_CANDIDATES + join.collector.k,
                len(coordinates),
            )
            for batch in split_array(selected, _DISTANCES_PER_BATCH // (len(coordinates) + function.dimensions)):
                query_coordinates = function(query_points.vectors.take(batch), np.float32)
                keys = make_read_only(query_points.keys[batch])
                distances = _compute_embedded_distances(
                    query_coordinates, coordinates, self.norm == 2, comparison_masks, keys, join.shard.points.keys
                )
                point_indices = np.argpartition(distances, candidate_count - 1)[:, :candidate_count]
                join.push_candidates(batch.repeat(candidate_count), point_indices.astype(np.int32).ravel())
                join.counters.scored_pairs += len(batch) * (candidate_count + function.distance_count)
