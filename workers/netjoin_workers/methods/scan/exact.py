"""The scan's exact search of one shard: probe every cell that lower bounds do not prune, and rerank every candidate."""

from collections.abc import Callable

import numpy as np

from netjoin_workers import backends
from netjoin_workers.backends.base import Precision, QueryBatch
from netjoin_workers.geometry import bounds
from netjoin_workers.jit import Array
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.shards.probe_lists import ProbeLists, select_probes, select_probes_by_key
from netjoin_workers.shards.shard import sort_by_cell_and_rank

_QUERIES_PER_BATCH = 1 << 14
# Small batches of candidates shrink the radii sooner, and large ones have less overhead.
_MIN_CANDIDATE_BATCH = 1 << 11
_MAX_CANDIDATE_BATCH = 1 << 16
# With more points than this for each query, encoding the shard again costs more than finer codes save.
_REUSE_POINTS_PER_QUERY = 8

# When a query falls back from quantized codes to float32.
_MAX_FALSE_POSITIVE_FRACTION = 0.025  # of a shard's points: reranking more costs more than a float32 scan
_FALSE_POSITIVE_ALLOWANCE = 100
_REDUCED_FALSE_POSITIVE_ALLOWANCE = 20  # once the codes have failed for the batch as a whole
_MAX_TOLERATED_UNREPRESENTABLE = 2  # reranking everything for so few queries costs less than float32 codes
_SMALL_SHARD_ROWS = 4096  # below it, detecting the failure again in each shard would cost more than the scans

# From (join, query indices, their coordinates in the shard, their search radii) to the cells that they probe.
type CellSelector = Callable[[LocalJoin, Array, Array, Array], ProbeLists]


def _select_unpruned_cells(
    join: LocalJoin, query_indices: Array, coordinates: Array, search_radii: Array
) -> ProbeLists:
    shard = join.shard
    if join.mixes_groups:
        hash_groups = join.predicates.hash_groups
        return select_probes_by_key(
            hash_groups(join.queries.points.keys[query_indices]),
            hash_groups(shard.points.keys[shard.cell_starts[:-1]]),
            hash_groups(shard.points.keys[shard.cell_starts[1:] - 1]),
        )
    if not shard.is_clustered:
        starts = np.arange(shard.cell_count + 1) * len(query_indices)
        return ProbeLists(starts, np.tile(np.arange(len(query_indices), dtype=np.int32), shard.cell_count))
    coarse_coordinates = coordinates[:, : shard.coarse_dimensions]
    centres = shard.centroids.centres
    products = bounds.compute_products(centres, coarse_coordinates)
    pivots = bounds.find_pivots(coarse_coordinates, centres, products)
    lower_bounds = bounds.compute_lower_bounds(products, centres, shard.cell_regions, pivots)
    return select_probes(lower_bounds, (search_radii * join.radius_scale * bounds.RADIUS_MARGIN).astype(np.float32))


def _compute_max_false_positives(join: LocalJoin, total_false_positives: int, scored_pair_count: int) -> float:
    """Return the number of false positives above which a query falls back to float32."""
    point_count = len(join.shard.points)
    if total_false_positives < 2 * point_count:  # so far, they have cost less than float32 codes would
        return np.inf
    if total_false_positives > 2 * _MAX_FALSE_POSITIVE_FRACTION * scored_pair_count:
        return 2 * join.collector.k + _REDUCED_FALSE_POSITIVE_ALLOWANCE
    return 2 * join.collector.k + (_FALSE_POSITIVE_ALLOWANCE + _MAX_FALSE_POSITIVE_FRACTION * point_count)


def _search_batch(
    join: LocalJoin, query_indices: Array, precision: Precision, prefer_reuse: bool, select_cells: CellSelector
) -> Array:
    """Search at one precision, and return the queries that were cancelled for having too many false positives."""
    k, symmetric_pairs = join.collector.k, join.symmetric_pairs
    coordinates = join.queries.get_shard_coordinates(join.shard_id, query_indices)
    search_radii = join.compute_search_radius(query_indices)
    probe_lists = select_cells(join, query_indices, coordinates, search_radii)
    if not len(probe_lists.query_indices):
        return query_indices[:0]

    backend = backends.select_backend()
    point_ranks = None if symmetric_pairs is None else symmetric_pairs.point_ranks
    query_ranks = None if symmetric_pairs is None else symmetric_pairs.query_ranks[query_indices]
    prepared = backend.prepare_shard(
        join.shard, coordinates, precision, prefer_reuse=prefer_reuse, point_ranks=point_ranks
    )
    batch = QueryBatch(coordinates, probe_lists, join.predicates, join.queries.points.keys[query_indices], query_ranks)
    batch_size = _MAX_CANDIDATE_BATCH
    if k:
        batch_size = min(max(len(query_indices) * k, _MIN_CANDIDATE_BATCH), _MAX_CANDIDATE_BATCH)
    search = backend.search_range(prepared, batch, search_radii, batch_size)

    is_cancelled = search.find_unrepresentable_queries()
    is_cancelled &= np.count_nonzero(is_cancelled) > _MAX_TOLERATED_UNREPRESENTABLE
    search.cancel_queries(is_cancelled)
    false_positive_counts = np.zeros(len(query_indices), np.int64)
    query_indices_int32 = query_indices.astype(np.int32)
    scored_pair_count = 0
    while not search.is_finished:
        candidates = search.fetch_candidates()
        pair_queries = query_indices_int32.take(candidates.batch_indices)
        previous_bounds = join.bounds.take(pair_queries)
        distances = join.push_candidates(pair_queries, candidates.point_indices)
        scored_pair_count += candidates.scored_pair_count
        if search.is_finished:
            break
        if precision is not Precision.FLOAT32:
            false_positives = candidates.batch_indices[distances > previous_bounds]
            false_positive_counts += np.bincount(false_positives, minlength=len(query_indices))
            max_count = _compute_max_false_positives(join, int(false_positive_counts.sum()), scored_pair_count)
            is_cancelled |= false_positive_counts > max_count
        if k and symmetric_pairs is None:
            updated = np.flatnonzero(np.bincount(candidates.batch_indices))
            search.shrink_radii(updated, join.compute_search_radius(query_indices[updated]))
        search.cancel_queries(is_cancelled)
    join.counters.scored_pairs += scored_pair_count
    cancelled: Array = query_indices[is_cancelled]
    return cancelled


def search_shard(join: LocalJoin, query_indices: Array, select_cells: CellSelector = _select_unpruned_cells) -> None:
    """Push every eligible pair within the queries' search radii, in the cells that `select_cells` returns."""
    if join.symmetric_pairs is not None:  # so that consecutive queries skip nearly the same points
        ranks = join.symmetric_pairs.query_ranks[query_indices]
        query_indices = query_indices[sort_by_cell_and_rank(join.queries.cells[query_indices], ranks)]
    point_count = len(join.shard.points)
    prefer_reuse = _REUSE_POINTS_PER_QUERY * len(query_indices) < point_count
    needs_float32 = join.queries.needs_float32 if point_count < _SMALL_SHARD_ROWS else np.zeros(len(join.queries), bool)
    fastest_precision = backends.select_backend().fastest_precision
    for batch in np.array_split(query_indices, -(-len(query_indices) // _QUERIES_PER_BATCH)):
        if len(fast_batch := batch[~needs_float32[batch]]):
            needs_float32[_search_batch(join, fast_batch, fastest_precision, prefer_reuse, select_cells)] = True
        if len(float32_batch := batch[needs_float32[batch]]):
            _search_batch(join, float32_batch, Precision.FLOAT32, prefer_reuse, select_cells)
