"""The true matches of a sample of left rows, and the recall of a result against them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness.brute_force import find_kth_squared_distances, read_rows, search_range
from benchmarks.harness.workload import Workload

TIE_TOLERANCE = 1e-9  # squared distances with a smaller relative difference are tied


@dataclass(frozen=True)
class GroundTruth:
    """The sorted `sample_rows`, and their true pairs (`left_rows`, `right_rows`): with ties, more than k per row."""

    workload: Workload
    sample_rows: np.ndarray
    left_rows: np.ndarray
    right_rows: np.ndarray

    def count_matches(self, left_rows: np.ndarray, max_count: int | None = None) -> np.ndarray:
        """Count each sample row's occurrences in `left_rows`, up to `max_count`."""
        indices = np.searchsorted(self.sample_rows, left_rows[np.isin(left_rows, self.sample_rows)])
        return np.bincount(indices, minlength=len(self.sample_rows)).clip(0, max_count)

    def compute_recall(self, found_mask: np.ndarray) -> float:
        """`found_mask` marks true pairs. Return the mean recall of the sample rows that have a true match."""
        expected = self.count_matches(self.left_rows, self.workload.k)
        actual = self.count_matches(self.left_rows[found_mask], self.workload.k)
        return float((actual[expected > 0] / expected[expected > 0]).mean())

    def compute_pair_recall(self, left_rows: np.ndarray, right_rows: np.ndarray) -> float:
        found_pairs = left_rows.astype(np.int64) << 32 | right_rows
        return self.compute_recall(np.isin(self.left_rows << 32 | self.right_rows, found_pairs))

    def compute_knn_recall(self, neighbours: np.ndarray) -> float:
        """`neighbours` has shape (len(sample_rows), k), and holds right rows or -1."""
        return self.compute_pair_recall(np.repeat(self.sample_rows, neighbours.shape[1]), neighbours.ravel())

    def compute_table_recall(self, table: pa.Table) -> float:
        """Recall does not penalize surplus matches, so they raise an error."""
        pairs = table.select(["left_row", "right_row"]).drop_null()
        left_rows, right_rows = (column.to_numpy() for column in pairs.columns)
        surplus = self.sample_rows[self.count_matches(left_rows) > self.count_matches(self.left_rows, self.workload.k)]
        if len(surplus):
            raise RuntimeError(f"{self.workload.name}: left rows {surplus} have more matches than the ground truth.")
        return self.compute_pair_recall(left_rows, right_rows)

    def compute_group_recall(self, groups: np.ndarray) -> float:
        """A true pair is found if both rows have the same label in `groups`."""
        return self.compute_recall(groups[self.left_rows] == groups[self.right_rows])


def load_ground_truth(workload: Workload) -> GroundTruth:
    """The brute-force result is cached until an input file changes."""
    row_count = pq.read_metadata(workload.paths[0]).num_rows
    sample_rows = np.sort(np.random.default_rng(0).permutation(row_count)[: workload.sample_size])
    cache = workload.directory / "truth" / f"{workload.name}, {len(sample_rows)} rows.npy"
    if not cache.exists() or cache.stat().st_mtime < max(path.stat().st_mtime for path in workload.paths):
        cache.parent.mkdir(exist_ok=True)
        np.save(cache, find_true_pairs(workload, sample_rows))
    return GroundTruth(workload, sample_rows, *np.load(cache))


def find_true_pairs(workload: Workload, sample_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    left_path, right_path = workload.paths[0], workload.paths[-1]
    queries = read_rows(workload, left_path, sample_rows)
    if workload.k is None:
        squared_radii = np.full(len(queries.row_ids), workload.squared_radius)
    else:
        squared_radii = find_kth_squared_distances(workload, queries, right_path)
    left_rows, right_rows, distances = search_range(workload, queries, right_path, squared_radii * (1 + TIE_TOLERANCE))
    if workload.how != "mutual":
        return left_rows, right_rows
    matches = read_rows(workload, right_path, right_rows)
    reverse_radii = find_kth_squared_distances(workload, matches, left_path)
    is_mutual = distances <= reverse_radii[np.searchsorted(matches.row_ids, right_rows)] * (1 + TIE_TOLERANCE)
    return left_rows[is_mutual], right_rows[is_mutual]
