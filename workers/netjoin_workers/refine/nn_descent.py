"""One NN-descent iteration on the k-NN graph of a self-join: two neighbours of a point are likely to be neighbours.

A point's join set is the point, its neighbours, and some of its reverse neighbours. All pairs in it are scored.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from netjoin_workers.core.ragged import compute_offsets
from netjoin_workers.jit import Array, fastmath_kernel, ir_inline_jit, kernel, make_read_only
from netjoin_workers.jit.intrinsics import (
    MASK_LANES,
    compute_threshold_mask,
    count_trailing_zeros,
    prefetch_row,
    view_float32_matrix,
)
from netjoin_workers.shards.shard import Shard
from netjoin_workers.topk.collectors import NO_ROW

MAX_GRAPH_DEGREE = 21  # so that a join set fits in the bits of a uint64
_SLOT_COUNT = 64
_NO_SLOT = _SLOT_COUNT - 1  # of a point that is not in the join set
_PADDING_ROWS = 4  # `_compute_gram_matrix` reads beyond the join set
_POINT_BITS = 32
_RANKS_PER_PASS = 4
_PAIR_BUFFER_SIZE = 1 << 17
_PREFETCH_COORDINATE_BYTES = 1024
_PREFETCH_NEIGHBOUR_BYTES = 128


class KnnGraph(NamedTuple):
    """Points are numbered across all shards. Short lists are padded with point_count."""

    starts: Array  # int64 (shard_count + 1,): each shard's first point
    shard_ids: Array  # int32 (point_count,)
    neighbours: Array  # int32 (point_count, k)
    reverse_neighbours: Array  # int32 (point_count + 1, degree), those that rank the point highest first
    squared_radii: Array  # float32 (point_count,): in coordinates. Only pairs within it are proposed


@kernel
def _map_rows_to_points(neighbour_rows: Array, row_points: Array, neighbours: Array, no_point: int) -> None:
    """Write row_points[neighbour_rows] to the int32 `neighbours`. `neighbour_rows` is int64 (point_count, k)."""
    for point in range(len(neighbour_rows)):
        for rank in range(neighbour_rows.shape[1]):
            row = neighbour_rows[point, rank]
            neighbours[point, rank] = no_point if row == NO_ROW else row_points[row]


@kernel
def _fill_reverse_neighbours(neighbours: Array, reverse_neighbours: Array, counts: Array) -> None:
    """Write `KnnGraph.reverse_neighbours`, and their uint8 (point_count + 1,) `counts`, which must start at 0."""
    for first_rank in range(0, neighbours.shape[1], _RANKS_PER_PASS):
        for point in range(len(neighbours)):
            for rank in range(first_rank, min(first_rank + _RANKS_PER_PASS, neighbours.shape[1])):
                neighbour = np.uint32(neighbours[point, rank])
                if counts[neighbour] < reverse_neighbours.shape[1]:
                    reverse_neighbours[neighbour, counts[neighbour]] = point
                    counts[neighbour] += 1


def build_graph(
    shards: Sequence[Shard], neighbour_rows: Sequence[Array], squared_radii: Sequence[Array], input_row_count: int
) -> KnnGraph:
    """neighbour_rows[shard_id][i] are the row IDs of the current neighbours of that shard's point i."""
    starts = compute_offsets(np.array([len(shard.points) for shard in shards]))
    point_count = int(starts[-1])
    k = neighbour_rows[0].shape[1]
    row_points = np.empty(input_row_count, np.int32)
    for start, shard in zip(starts, shards, strict=False):
        row_points[shard.points.row_ids] = start + np.repeat(np.arange(len(shard.points)), shard.points.count_copies())
    neighbours = np.empty((point_count, k), np.int32)
    for start, rows in zip(starts, neighbour_rows, strict=False):
        _map_rows_to_points(make_read_only(rows), row_points, neighbours[start:], point_count)
    reverse_degree = min(3 * k + 12, _NO_SLOT - 1 - k)
    reverse_neighbours = np.full((point_count + 1, reverse_degree), point_count, np.int32)
    _fill_reverse_neighbours(neighbours, reverse_neighbours, np.zeros(point_count + 1, np.uint8))
    shard_ids = np.repeat(np.arange(len(shards), dtype=np.int32), np.diff(starts))
    return KnnGraph(starts, shard_ids, neighbours, reverse_neighbours, np.concatenate(squared_radii, dtype=np.float32))


@ir_inline_jit
def _gather_join_set(graph: KnnGraph, point: int, point_slots: Array, join_set: Array) -> int:
    """Write the distinct points to `join_set` and their slots to `point_slots`, and return their count."""
    join_set[0], point_slots[point] = point, 0
    size, no_point = 1, len(graph.neighbours)
    for neighbours in (graph.neighbours[point], graph.reverse_neighbours[point]):
        for neighbour in neighbours:
            if neighbour == no_point:
                break
            slot = point_slots[np.uint32(neighbour)]
            join_set[size], point_slots[np.uint32(neighbour)] = neighbour, min(slot, size)
            size += slot == _NO_SLOT
    return size


@ir_inline_jit
def _compute_gram_matrix(rows: Array, size: int, products: Array) -> None:
    """Write rows[:size] @ rows[:size].T to `products`, in blocks of 2 by 4 so that the sums stay in registers."""
    for a in range(0, size, 2):
        for b in range(0, a + 2, 4):
            s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = np.float32(0)
            for j in range(rows.shape[1]):
                x, y = rows[np.uint64(a), j], rows[np.uint64(a + 1), j]
                p, q = rows[np.uint64(b), j], rows[np.uint64(b + 1), j]
                r, s = rows[np.uint64(b + 2), j], rows[np.uint64(b + 3), j]
                s0, s1, s2, s3 = s0 + x * p, s1 + x * q, s2 + x * r, s3 + x * s
                t0, t1, t2, t3 = t0 + y * p, t1 + y * q, t2 + y * r, t3 + y * s
            for offset, (s, t) in enumerate(((s0, t0), (s1, t1), (s2, t2), (s3, t3))):
                products[a, b + offset] = products[b + offset, a] = s
                products[a + 1, b + offset] = products[b + offset, a + 1] = t


@fastmath_kernel
def _score_join_sets(
    graph: KnnGraph,
    addresses: Array,
    offsets: Array,
    point: int,
    stop: int,
    point_slots: Array,
    rows: Array,
    pairs: Array,
) -> tuple[int, int, int]:
    """Write the new pairs in range in the join sets of point:stop to the int64 `pairs`, until it could overflow.

    For each shard, `addresses` (uint64) locates its coordinates, and `offsets` (float32) translates them to a common
    origin. The uint8 (point_count + 1,) `point_slots` is all _NO_SLOT before and after. `rows` is float32 workspace.
    Returns the next point, the number of pairs written, and the number of pairs scored.
    """
    width, pair_count, scored_count = rows.shape[1], 0, 0
    join_set = np.empty(_SLOT_COUNT, np.int32)
    products = np.empty((_SLOT_COUNT, _SLOT_COUNT), np.float32)
    negated_norms = np.empty(_SLOT_COUNT, np.float32)
    while point < stop and pair_count + _SLOT_COUNT * _SLOT_COUNT <= len(pairs):
        size = _gather_join_set(graph, point, point_slots, join_set)
        for slot in range(size):
            member = join_set[slot]
            shard_id = graph.shard_ids[member]
            coordinates = view_float32_matrix(addresses[shard_id], width)
            prefetch_row(coordinates, member - graph.starts[shard_id], _PREFETCH_COORDINATE_BYTES)
            prefetch_row(graph.neighbours, member, _PREFETCH_NEIGHBOUR_BYTES)
        for slot in range(size):
            shard_id = graph.shard_ids[join_set[slot]]
            coordinates = view_float32_matrix(addresses[shard_id], width)
            row = np.uint64(join_set[slot] - graph.starts[shard_id])
            for j in range(width):
                rows[slot, j] = coordinates[row, j] + offsets[shard_id, j]
        _compute_gram_matrix(rows, size, products)
        for slot in range(size):
            negated_norms[slot] = -products[slot, slot]
        for slot in range(size):
            member, known_mask = np.uint32(join_set[slot]), np.uint64(1) << np.uint64(slot)
            for rank in range(graph.neighbours.shape[1]):
                known_mask |= np.uint64(1) << point_slots[np.uint32(graph.neighbours[member, rank])]
            mask, addend = np.uint64(0), products[slot, slot] - graph.squared_radii[member]
            for start in range(0, size, MASK_LANES):
                mask |= compute_threshold_mask(products, slot, start, -2, addend, negated_norms) << np.uint64(start)
            mask &= ~known_mask & ~(~np.uint64(0) << np.uint64(size))
            while mask:
                pairs[pair_count] = np.int64(member) << _POINT_BITS | join_set[count_trailing_zeros(mask)]
                mask, pair_count = mask & (mask - np.uint64(1)), pair_count + 1
        for slot in range(size):
            point_slots[join_set[slot]] = _NO_SLOT
        point, scored_count = point + 1, scored_count + size * (size - 1) // 2
    return point, pair_count, scored_count


def deduplicate_pairs(pairs: Array) -> Array:
    pairs = np.sort(pairs)
    return np.asarray(pairs[np.diff(pairs, prepend=-1) > 0])


def propose_pairs(
    graph: KnnGraph, shards: Sequence[Shard], shard_id: int, max_pairs: int
) -> Iterator[tuple[Array, int]]:
    """Yield (packed pairs, scored pair count) from the join sets of one shard's points, about `max_pairs` at a time."""
    transform = shards[shard_id].transform
    coordinates = [shard.coordinates for shard in shards]  # keeps the memory at `addresses` alive
    addresses = np.array([matrix.ctypes.data for matrix in coordinates], np.uint64)
    offsets = transform.get_relative_centres(shards[shard_id].leaf, np.array([shard.leaf for shard in shards]))
    point_slots = np.full(len(graph.reverse_neighbours), _NO_SLOT, np.uint8)
    rows = np.zeros((_SLOT_COUNT + _PADDING_ROWS, transform.width), np.float32)
    pairs = np.empty(_PAIR_BUFFER_SIZE, np.int64)
    point, stop = graph.starts[shard_id : shard_id + 2]
    parts = []
    total_scored_count = 0
    while point < stop:
        point, pair_count, scored_count = _score_join_sets(
            graph, addresses, offsets, point, stop, point_slots, rows, pairs
        )
        parts.append(deduplicate_pairs(pairs[:pair_count]))
        total_scored_count += scored_count
        if point == stop or sum(map(len, parts)) >= max_pairs:
            yield np.concatenate(parts), total_scored_count
            parts = []
            total_scored_count = 0


def unpack_pairs(pairs: Array) -> tuple[Array, Array]:
    """Return the int32 points, and the candidate neighbour of each."""
    return (pairs >> _POINT_BITS).astype(np.int32), pairs.astype(np.int32)
