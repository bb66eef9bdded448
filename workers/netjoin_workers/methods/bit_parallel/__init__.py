"""The base of bit-sliced methods, which test a query against a block of 512 points at once, one bit per point.

A shard's points are sorted by group and size. A query starts at its own position in that order and proceeds outwards in
rounds, so that its bound is tight before it reaches most blocks.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, override

import numpy as np

from netjoin_workers.core.batching import split_array
from netjoin_workers.core.ragged import Ragged, expand_ranges
from netjoin_workers.jit import Array, ir_inline_jit
from netjoin_workers.jit.intrinsics import count_trailing_zeros
from netjoin_workers.jit.simd_bits import LANES, WORDS, allocate_planes
from netjoin_workers.methods.base import MethodTraits, Workload
from netjoin_workers.methods.bit_parallel.segments import SegmentTable
from netjoin_workers.methods.local import LocalMethod, push_window_candidates
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.shards.shard import Shard
from netjoin_workers.spaces.base import Vectors

SIZE_SHIFT = 42  # a row's sort key holds its size above this many bits
# Batch sizes, which trade memory against per-call overhead.
_PAIRS_PER_CALL = 1 << 15
_QUERIES_PER_BATCH = 1 << 13
_FEATURE_BYTES_PER_BATCH = 1 << 21
_CANDIDATES_PER_BATCH = 1 << 19

_MAX_SHARD_ROWS = 250_000  # trades the per-shard cost of a query against the size of a task
_ROUND_GROWTH = 8  # each round extends this many times farther: fewer rounds, against staler bounds
_BOUND_SEARCH_DIVISOR = 16  # the search for first bounds extends over at most 1/16 of the blocks in each direction
_MIN_QUERIES_WITHOUT_BOUNDS = 20_000  # fewer would form a single task: see `traits`
_MAX_DISTANCE = 1 << 24  # replaces an infinite bound
_PLANE_COUNT = 32  # one for the survivors, and enough counter digits for twice _MAX_DISTANCE
_POINTS_PER_CANDIDATE = 1024  # scanning this many points costs as much as one exact distance
# Below either of these, a segment table costs more than it saves.
_MIN_CANDIDATES = 4
_MIN_QUERIES_PER_SEGMENT = 1000


class BlockIndex(NamedTuple):
    """A shard's points in blocks. Block b holds the points `order[starts[b] : starts[b + 1]]`."""

    order: Array  # int32 (point_count,)
    starts: Array  # int64 (block_count + 1,)
    min_sizes: Array  # int64 (block_count,)
    max_sizes: Array  # int64 (block_count,)
    groups: Array  # uint64: the distinct group hashes, ascending
    sort_keys: Array  # int64 (point_count,), ascending
    point_data: Any  # from `prepare_points`


class ScanState(NamedTuple):
    """The arguments that every scan kernel takes."""

    work_items: Array  # int64 (item_count, 3): a block, and a start and stop query. The kernel advances the start
    query_features: Array  # the items of `extract_features`
    feature_starts: Array  # int64 (query_count + 1,)
    max_distances: Array  # int64 (query_count,)
    counter_planes: Array  # uint64 (_PLANE_COUNT - 1, WORDS): scratch
    survivors: Array  # uint64 (1, WORDS): scratch
    pairs: Array  # int32 (2, max_pairs): the output, as query indices and indices into `BlockIndex.order`


# Appends pairs until the work items are finished or `pairs` is nearly full, and returns the number of pairs.
type ScanKernel = Callable[[ScanState], int]


@ir_inline_jit
def append_survivors(survivors: Array, query: int, start: int, pairs: Array, pair_count: int) -> int:
    """Append (`query`, `start` + lane) to `pairs` for each set lane of `survivors[0]`. Return the new `pair_count`."""
    for word in range(WORDS):
        bits = survivors[0, word]
        while bits:
            pairs[0, pair_count] = query
            pairs[1, pair_count] = start + 64 * word + count_trailing_zeros(bits)
            bits &= bits - np.uint64(1)
            pair_count += 1
    return pair_count


@ir_inline_jit
def write_padding_mask(plane: Array, point_count: int) -> None:
    """Set the lanes from `point_count` onwards in `plane[0]`, and clear the others."""
    for word in range(WORDS):
        used_bits = min(max(point_count - 64 * word, 0), 64)
        plane[0, word] = -1 << used_bits if used_bits < 64 else 0


def _compute_sort_keys(groups: Array, distinct_groups: Array, keys: Array) -> Array:
    """Return `keys` with the group's rank in the high bits, which displaces the lowest bits."""
    shift = len(distinct_groups).bit_length()
    return np.asarray(np.searchsorted(distinct_groups, groups) << (63 - shift) | keys >> shift)


def _create_work_items(
    blocks: BlockIndex, sort_keys: Array, primary_blocks: Array, min_offset: int, max_offset: int
) -> Array:
    """Pair each block with the queries of its groups whose primary block is [min_offset, max_offset) blocks away."""
    block_ids = np.arange(len(blocks.min_sizes))
    shift = 63 - len(blocks.groups).bit_length()
    group_starts = np.searchsorted(sort_keys >> shift, blocks.sort_keys[blocks.starts[:-1]] >> shift)
    group_stops = np.searchsorted(sort_keys >> shift, blocks.sort_keys[blocks.starts[1:] - 1] >> shift, side="right")
    edges = np.searchsorted(
        primary_blocks, block_ids[:, None] + np.array([-max_offset, -min_offset, min_offset, max_offset]), side="right"
    )
    edges = np.clip(edges, group_starts[:, None], group_stops[:, None]).reshape(-1, 2)
    return np.asarray(np.column_stack([np.repeat(block_ids, 2), edges])[edges[:, 0] < edges[:, 1]])


def _iterate_rounds(block_count: int, is_knn: bool) -> Iterator[tuple[int, int]]:
    """Yield each round's range of block offsets. A range search needs one round, for its bounds are fixed."""
    min_offset = 0
    max_offset = 1 if is_knn else block_count
    while min_offset < block_count:
        yield min_offset, max_offset
        min_offset = max_offset
        max_offset *= _ROUND_GROWTH


@dataclass(frozen=True)
class BitSlicedMethod(LocalMethod):
    """A bit-sliced scan, with a pigeonhole filter for small radii. Subclasses supply the encoding and the kernel."""

    by_radius: bool = field(default=False, repr=False)
    few_queries: bool = field(default=False, repr=False)

    @property
    @override
    def traits(self) -> MethodTraits:
        # Few queries form one task, unless they get bounds first: then the data shards are divided among tasks.
        return super().traits._replace(
            needs_bounds=self.few_queries, supports_symmetric_pairs=self.by_radius, max_shard_rows=_MAX_SHARD_ROWS
        )

    @override
    def fit(self, workload: Workload) -> BitSlicedMethod:
        return replace(
            self, by_radius=workload.k is None, few_queries=workload.left_row_count < _MIN_QUERIES_WITHOUT_BOUNDS
        )

    @override
    def estimate_index_bytes(self, rows: int, dimensions: int) -> float:
        return rows * (16 + 4 * dimensions + 16 * min(dimensions, 32))  # the last term is the segment table

    @abstractmethod
    def compute_keys(self, space: Any, vectors: Vectors) -> Array:
        """Return each row's size << SIZE_SHIFT, with low bits that sort similar rows together."""

    @abstractmethod
    def find_block_boundaries(self, sizes: Array) -> Array:
        """Return, for each sorted point but the first, whether it must start a new block."""

    @abstractmethod
    def prepare_points(self, space: Any, vectors: Vectors, order: Array) -> Any:
        """Return the kernel's encoding of the shard's points, in `order`."""

    @abstractmethod
    def extract_features(self, space: Any, vectors: Vectors) -> Ragged:
        """Return the kernel's encoding of the queries."""

    @abstractmethod
    def create_kernel(self, space: Any, queries: Vectors, blocks: BlockIndex) -> ScanKernel:
        """Return the scan kernel, bound to `blocks` and to its scratch arrays."""

    @abstractmethod
    def get_max_segments(self, space: Any, vectors: Vectors) -> int:
        """Return the number of segments beyond which they are too short to be selective."""

    @abstractmethod
    def hash_segments(self, space: Any, vectors: Vectors, segment_count: int, is_query: bool) -> Ragged:
        """Hash each point's segments, or all that a query may share with a point nearer than `segment_count`."""

    def _build_blocks(self, shard: Shard) -> BlockIndex:
        space = shard.transform.embedding.space
        vectors = shard.points.vectors
        keys = self.compute_keys(space, vectors)
        groups = shard.transform.predicates.hash_groups(shard.points.keys)
        distinct_groups = np.unique(groups) if shard.transform.predicates.group_key_count else groups[:1].copy()
        sort_keys = _compute_sort_keys(groups, distinct_groups, keys)
        order = np.argsort(sort_keys).astype(np.int32)
        sizes = keys[order] >> SIZE_SHIFT
        run_starts = np.flatnonzero(np.append(True, self.find_block_boundaries(sizes)))
        block_counts = -(-np.diff(run_starts, append=len(order)) // LANES)
        starts = np.repeat(run_starts, block_counts) + LANES * expand_ranges(np.zeros_like(block_counts), block_counts)
        size_ranges = np.minimum.reduceat(sizes, starts), np.maximum.reduceat(sizes, starts)
        return BlockIndex(
            order,
            np.append(starts, len(order)),
            *size_ranges,
            distinct_groups,
            sort_keys[order],
            self.prepare_points(space, vectors, order),
        )

    @override
    def search_shard(self, join: LocalJoin, query_indices: Array, probe_factors: Array) -> None:
        # `search_exact` repeats this work, so limit it to a small part of the shard.
        max_block_offset = min(_ROUND_GROWTH, len(join.shard.points) // (_BOUND_SEARCH_DIVISOR * LANES))
        self._search_by_blocks(join, query_indices, max_block_offset)

    @override
    def search_shard_exact(self, join: LocalJoin, query_indices: Array) -> None:
        remaining = self._search_by_segments(join, query_indices)
        if len(remaining):
            self._search_by_blocks(join, remaining, len(join.shard.points))

    def _search_by_segments(self, join: LocalJoin, query_indices: Array) -> Array:
        """Search with the pigeonhole filter where that is cheaper, and return the queries that still need the scan."""
        space = join.space
        query_vectors = join.queries.points.vectors
        point_vectors = join.shard.points.vectors
        segment_count = int(_get_max_distances(join, query_indices).max()) + 1
        max_candidates = len(point_vectors.norms) // _POINTS_PER_CANDIDATE
        if (
            segment_count > self.get_max_segments(space, point_vectors)
            or max_candidates < _MIN_CANDIDATES
            or (
                len(query_indices) < segment_count * _MIN_QUERIES_PER_SEGMENT
                and not join.shard.cache.has_index((self.name, segment_count))
            )
            or join.mixes_groups
        ):
            return query_indices
        table = join.get_or_build_index(
            (self.name, segment_count),
            lambda _: SegmentTable.build(self.hash_segments(space, point_vectors, segment_count, is_query=False)),
        )
        skipped = []
        batch_size = _CANDIDATES_PER_BATCH // (max_candidates + segment_count**2)
        for batch in split_array(query_indices.astype(np.int32), batch_size):
            probes = self.hash_segments(space, query_vectors.take(batch), segment_count, is_query=True)
            batch_indices, point_indices, is_skipped = table.find_pairs(probes, max_candidates)
            join.counters.scored_pairs += len(point_indices)
            _push_eligible_pairs(join, batch[batch_indices], point_indices)
            skipped.append(batch[is_skipped])
        return np.concatenate(skipped)

    def _search_by_blocks(self, join: LocalJoin, query_indices: Array, max_block_offset: int) -> None:
        """Scan the blocks that are fewer than `max_block_offset` blocks from each query's primary block."""
        blocks = join.get_or_build_index(self.name, self._build_blocks)
        queries = join.queries.points
        space = join.space
        groups = join.predicates.hash_groups(queries.keys[query_indices])
        sort_keys = _compute_sort_keys(
            groups, blocks.groups, self.compute_keys(space, queries.vectors.take(query_indices))
        )
        order = np.argsort(sort_keys, kind="stable")
        scan_kernel = self.create_kernel(space, queries.vectors, blocks)
        block_count = min(len(blocks.min_sizes), max_block_offset)
        row_bytes = queries.vectors.values.nbytes // len(queries) + 1
        for batch in split_array(order, min(_QUERIES_PER_BATCH, _FEATURE_BYTES_PER_BATCH // (4 * row_bytes))):
            batch_queries = query_indices[batch].astype(np.int32)
            insertion_points = np.searchsorted(blocks.sort_keys, sort_keys[batch])
            initial_count = 2 * join.collector.k + 8
            if initial_count < LANES // 2:  # without a bound, a query would compute exact distances to a whole block
                is_unbounded = np.isinf(join.bounds[batch_queries])
                push_window_candidates(
                    join, batch_queries[is_unbounded], blocks.order, insertion_points[is_unbounded], initial_count
                )
            features = self.extract_features(space, queries.vectors.take(batch_queries))
            primary_blocks = np.searchsorted(blocks.starts[1:-1], insertion_points, side="right")
            for min_offset, max_offset in _iterate_rounds(block_count, is_knn=join.collector.k > 0):
                work_items = _create_work_items(blocks, sort_keys[batch], primary_blocks, min_offset, max_offset)
                _scan_blocks(join, blocks, scan_kernel, batch_queries, features, work_items)


def _scan_blocks(
    join: LocalJoin,
    blocks: BlockIndex,
    scan_kernel: ScanKernel,
    query_indices: Array,
    features: Ragged,
    work_items: Array,
) -> None:
    """Run `scan_kernel` until `work_items` are finished, with updated bounds after each batch of pairs."""
    join.counters.scored_pairs += int((work_items[:, 2] - work_items[:, 1]) @ np.diff(blocks.starts)[work_items[:, 0]])
    pairs = np.empty((2, _PAIRS_PER_CALL + LANES), np.int32)
    planes = allocate_planes(_PLANE_COUNT)
    while len(work_items := work_items[work_items[:, 1] < work_items[:, 2]]):
        max_distances = _get_max_distances(join, query_indices)
        pair_count = scan_kernel(
            ScanState(work_items, features.items, features.starts, max_distances, planes[1:], planes[:1], pairs)
        )
        _push_eligible_pairs(join, query_indices.take(pairs[0, :pair_count]), blocks.order.take(pairs[1, :pair_count]))


def _get_max_distances(join: LocalJoin, query_indices: Array) -> Array:
    return np.asarray(np.minimum(join.bounds[query_indices] / (1 + join.eps), _MAX_DISTANCE), np.int64)


def _push_eligible_pairs(join: LocalJoin, query_indices: Array, point_indices: Array) -> None:
    """Push only the pairs that can enter the result, to save exact distances."""
    if join.symmetric_pairs is None:
        selection = join.select_eligible(query_indices, point_indices)
    else:
        selection = join.symmetric_pairs.point_ranks[point_indices] <= join.symmetric_pairs.query_ranks[query_indices]
    join.push_candidates(query_indices[selection], point_indices[selection])
