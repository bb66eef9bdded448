"""Time a peer's k-NN join, from Parquet input to Parquet output."""

import numpy as np

from benchmarks.harness.timing import Measurement, Parameters
from benchmarks.harness.workload import Workload
from benchmarks.peers.libraries import Neighbours
from benchmarks.peers.trial import Trial

WARM_UP_ROWS = 5000


class KnnTrial(Trial):
    def warm_up(self, parameters: Parameters) -> None:
        vectors = self.right[:WARM_UP_ROWS]
        self.peer.build_index(vectors, parameters)(vectors[:100], self.workload.k + 1, parameters)

    def build_index(self, parameters: Parameters) -> None:
        with self.timer.time_stage("build"):
            self.search = self.peer.build_index(self.right, parameters)

    def measure_sample(self, parameters: Parameters) -> Measurement:
        """Measure the recall and a rough time, searching only the sample rows if the peer supports that."""
        left_rows = self.truth.sample_rows if self.peer.supports_query_subset else np.arange(len(self.left))
        return self.measure_rows(parameters, left_rows)

    def remeasure(self, estimate: Measurement, max_search_seconds: float) -> Measurement:
        """Repeat a result of `measure_sample` on as many queries as take about `max_search_seconds`."""
        if not estimate.extrapolated:
            return estimate
        return self.measure_rows(estimate.parameters, self.select_timed_rows(estimate, max_search_seconds))

    def measure_rows(self, parameters: Parameters, left_rows: np.ndarray) -> Measurement:
        """Search `left_rows`, which are sorted and include the sample rows, and extrapolate to all rows."""
        k, row_fraction = self.workload.k, len(left_rows) / len(self.left)
        queries = self.left[left_rows] if row_fraction < 1 else self.left
        with self.timer.time_stage("search", row_fraction):
            if self.workload.right:
                neighbours = self.search(queries, k, parameters)
            else:
                neighbours = drop_self_matches(self.search(queries, k + 1, parameters), left_rows)
        if "write" not in self.timer.stage_seconds:
            self.write_neighbours(neighbours)
        recall = self.truth.compute_knn_recall(neighbours[0][np.searchsorted(left_rows, self.truth.sample_rows)])
        return self.timer.to_measurement(self.peer_name, recall=recall, parameters=parameters)

    def write_neighbours(self, neighbours: Neighbours) -> None:
        """The neighbours of a query subset are repeated, so that the output has its full size."""
        row_count, k = len(self.left), self.workload.k
        right_rows, distances = (np.resize(array, row_count * k) for array in neighbours)
        with self.time_writing() as path:
            left_rows = np.repeat(np.arange(row_count), k)
            ranks = np.tile(np.arange(1, k + 1, dtype=np.int32), row_count)
            self.write_pairs(path, left_rows, right_rows.astype(np.int64, copy=False), distances, rank=ranks)


def drop_self_matches(neighbours: Neighbours, left_rows: np.ndarray) -> Neighbours:
    """Drop each row's match with itself, or its last match if it did not find itself."""
    rows, distances = neighbours
    is_self = rows == left_rows[:, None]
    is_self[:, -1] = True
    keep_mask = np.ones(rows.shape, bool)
    keep_mask[np.arange(len(rows)), is_self.argmax(axis=1)] = False
    return rows[keep_mask].reshape(len(rows), -1), distances[keep_mask].reshape(len(rows), -1)


def measure_knn_search(
    peer_name: str, workload: Workload, parameters: Parameters, max_search_seconds: float
) -> Measurement:
    trial = KnnTrial(peer_name, workload)
    trial.warm_up(parameters)
    trial.build_index(parameters)
    return trial.remeasure(trial.measure_sample(parameters), max_search_seconds)
