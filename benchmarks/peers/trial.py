"""What timing a k-NN search and a range search have in common: the inputs, the timer and the output file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.datasets.parquet import read_ids, read_vectors, write_columns
from benchmarks.harness.ground_truth import load_ground_truth
from benchmarks.harness.timing import Measurement, StageTimer
from benchmarks.harness.workload import Workload
from benchmarks.peers.libraries import PEERS

MIN_TIMED_ROWS = 2048


class Trial:
    """A peer with a workload in memory. Reading is timed once, and counts towards every measurement."""

    def __init__(self, peer_name: str, workload: Workload) -> None:
        self.peer_name, self.workload, self.peer = peer_name, workload, PEERS[peer_name](workload)
        self.truth, self.timer = load_ground_truth(workload), StageTimer()
        with self.timer.time_stage("read"):
            sides = [(read_vectors(path, normalize=self.peer.is_cosine), read_ids(path)) for path in workload.paths]
        (self.left, self.left_ids), (self.right, self.right_ids) = sides[0], sides[-1]

    def select_timed_rows(self, estimate: Measurement, max_search_seconds: float) -> np.ndarray:
        """Return the sample rows, and as many more as take about `max_search_seconds` according to `estimate`."""
        row_count = int(len(self.left) * max_search_seconds / estimate.stage_seconds["search"])
        return np.union1d(self.truth.sample_rows, np.arange(min(max(MIN_TIMED_ROWS, row_count), len(self.left))))

    @contextmanager
    def time_writing(self) -> Iterator[Path]:
        with TemporaryDirectory(dir=self.workload.directory) as scratch, self.timer.time_stage("write"):
            yield Path(scratch) / "result.parquet"

    def write_pairs(
        self, path: Path, left_rows: np.ndarray, right_rows: np.ndarray, distances: np.ndarray, **columns: np.ndarray
    ) -> None:
        """Write the columns that netjoin writes."""
        columns = {"left_row": left_rows, "right_row": right_rows, **columns, "distance": distances.astype(np.float64)}
        write_columns(columns | {"left_id": self.left_ids[left_rows], "right_id": self.right_ids[right_rows]}, path)
