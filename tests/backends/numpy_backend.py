"""A back end in plain NumPy, which uses nothing but the interface in `backends.base`."""

from collections import Counter

import numpy as np

from netjoin_workers.backends.base import Backend, CandidateLists, CandidatePairs, Precision, RangeSearch, Ranking

RADIUS_MARGIN = 1 + 1e-9  # covers float64 rounding


def compute_distances(queries, points):
    return np.linalg.norm(np.subtract(queries, points, dtype=np.float64), axis=-1)


def generate_eligible_pairs(prepared, queries):
    """Yield (batch indices, point indices, distances) for each cell."""
    shard, point_ranks = prepared
    starts, probe_queries = queries.probe_lists
    for cell in range(shard.cell_count):
        grid = np.meshgrid(probe_queries[starts[cell] : starts[cell + 1]], np.flatnonzero(shard.cells == cell))
        batch_indices, point_indices = (indices.ravel().astype(np.int32) for indices in grid)
        query_side, point_side = (queries.predicate_keys, batch_indices), (shard.points.keys, point_indices)
        is_eligible = np.zeros(len(batch_indices), bool)
        is_eligible[queries.predicates.select_eligible(*query_side, *point_side)] = True
        if point_ranks is not None:
            is_eligible[queries.predicates.select_eligible(*point_side, *query_side)] = True
            is_eligible &= point_ranks[point_indices] <= queries.ranks[batch_indices]
        batch_indices, point_indices = batch_indices[is_eligible], point_indices[is_eligible]
        points = shard.coordinates[point_indices, : queries.coordinates.shape[1]]
        yield batch_indices, point_indices, compute_distances(queries.coordinates[batch_indices], points)


class NumpyRangeSearch(RangeSearch):
    """Returns one cell's pairs in each batch."""

    def __init__(self, cell_pairs, search_radii):
        self.cell_pairs = list(cell_pairs)
        self.search_radii = search_radii.copy()

    @property
    def is_finished(self):
        return not self.cell_pairs

    def fetch_candidates(self):
        batch_indices, point_indices, distances = self.cell_pairs.pop()
        in_range = distances <= self.search_radii[batch_indices] * RADIUS_MARGIN
        return CandidatePairs(batch_indices[in_range], point_indices[in_range], len(distances))

    def find_unrepresentable_queries(self):
        return np.zeros(len(self.search_radii), bool)

    def shrink_radii(self, batch_indices, search_radii):
        self.search_radii[batch_indices] = search_radii

    def cancel_queries(self, mask):
        self.search_radii[mask] = -1


class NumpyCandidateLists(CandidateLists):
    def __init__(self, max_keys, length):
        self.keys = np.repeat(max_keys[:, None], length, axis=1)
        self.ids = np.full((*self.keys.shape, 2), -1, np.int32)  # shard and point

    def insert_entries(self, list_index, keys, shard_id, point_indices):
        keys = np.append(self.keys[list_index], keys)
        ids = np.vstack([self.ids[list_index], np.column_stack([np.full(len(point_indices), shard_id), point_indices])])
        lowest = np.argsort(keys, kind="stable")[: self.keys.shape[1]]
        self.keys[list_index], self.ids[list_index] = keys[lowest], ids[lowest]

    def get_kth_keys(self, k):
        return self.keys[:, k - 1]

    def get_max_keys(self, list_indices):
        return self.keys[list_indices, -1]

    def take_pairs(self, list_indices, shard_id, point_count):
        rows, slots = np.nonzero(self.ids[list_indices, :, 0] == shard_id)
        self.ids[list_indices[rows], slots, 0] = -1
        return list_indices[rows].astype(np.int32), self.ids[list_indices[rows], slots, 1]


class NumpyBackend(Backend):
    name = "numpy"
    multiply_adds_per_second = 35e9
    fastest_precision = Precision.FLOAT32

    def __init__(self):
        self.call_counts = Counter()

    def estimate_code_bytes(self, row_count, cell_count, dimensions):
        return 0

    def prepare_shard(self, shard, query_coordinates, precision, *, prefer_reuse, point_ranks=None):
        return shard, point_ranks

    def search_range(self, prepared, queries, search_radii, batch_size):
        self.call_counts["search_range"] += 1
        return NumpyRangeSearch(generate_eligible_pairs(prepared, queries), search_radii)

    def create_candidate_lists(self, max_keys, min_length, shard_count):
        return NumpyCandidateLists(max_keys, min_length)

    def search_top_k(self, prepared, queries, candidate_lists, list_indices, shard_id):
        self.call_counts["search_top_k"] += 1
        for batch_indices, point_indices, distances in generate_eligible_pairs(prepared, queries):
            for batch_index in np.unique(batch_indices):
                pairs = batch_indices == batch_index
                keys = distances[pairs] ** 2 / 2
                candidate_lists.insert_entries(list_indices[batch_index], keys, shard_id, point_indices[pairs])
        return np.zeros(len(list_indices), bool)

    def rank_points(self, shard, query_coordinates, count):
        self.call_counts["rank_points"] += 1
        distances = compute_distances(query_coordinates[:, None], shard.coordinates)
        point_indices = np.argsort(distances, axis=1)[:, :count].astype(np.int32)
        last_distances = np.sort(distances, axis=1)[:, count - 1]
        return Ranking(point_indices, lambda radii: last_distances <= radii * RADIUS_MARGIN)
