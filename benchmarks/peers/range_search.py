"""Time FAISS's range search from Parquet input to Parquet output: a radius self-join, and a deduplication."""

from bisect import bisect_left
from math import isqrt
from typing import Any

import numpy as np

from benchmarks.datasets.parquet import write_columns
from benchmarks.harness.timing import Measurement, Parameters
from benchmarks.harness.workload import Workload
from benchmarks.peers.libraries import FAISS_BATCH_ROWS, IVF, train_ivf
from benchmarks.peers.trial import Trial

NLIST_FACTORS = (1.5, 4)  # multiples of the square root of the row count


def search_range(trial: Trial, index: Any, query_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the left rows, right rows and distances of the matches of `query_rows`, without self-matches."""
    threshold = 1 - trial.workload.radius if trial.peer.is_cosine else trial.workload.squared_radius
    batches = []
    for batch in np.split(query_rows, range(FAISS_BATCH_ROWS, len(query_rows), FAISS_BATCH_ROWS)):
        offsets, scores, right_rows = index.range_search(trial.left[batch], threshold)
        batches.append((np.repeat(batch, np.diff(offsets).astype(np.int64)), right_rows, scores))
    left_rows, right_rows, scores = map(np.concatenate, zip(*batches, strict=True))
    mask = left_rows != right_rows
    return left_rows[mask], right_rows[mask], trial.peer.to_distances(scores[mask])


def measure_range_search(
    peer_name: str, workload: Workload, parameters: Parameters, max_search_seconds: float
) -> Measurement:
    """Search a subset of the queries, and repeat its pairs to write a full-size output. The output is not sorted."""
    trial = Trial(peer_name, workload)
    (row_count, dimensions), timer = trial.left.shape, trial.timer
    index = trial.peer.create_index(dimensions, "Flat")
    with timer.time_stage("build"):
        index.add(trial.left)
    with timer.time_stage("search", len(trial.truth.sample_rows) / row_count):
        search_range(trial, index, trial.truth.sample_rows)
    query_rows = trial.select_timed_rows(timer.to_measurement(peer_name), max_search_seconds)
    with timer.time_stage("search", len(query_rows) / row_count):
        pairs = search_range(trial, index, query_rows)
    repeated_pairs = [np.resize(array, len(array) * row_count // len(query_rows)) for array in pairs]
    with trial.time_writing() as path:
        trial.write_pairs(path, *repeated_pairs)
    return timer.to_measurement(peer_name, recall=trial.truth.compute_pair_recall(*pairs[:2]), parameters=parameters)


def measure_ivf_dedups(workload: Workload, recall: float) -> list[Measurement]:
    """Return one measurement for each of `NLIST_FACTORS`."""
    trial = Trial(IVF, workload)
    return [measure_ivf_dedup(trial, int(factor * isqrt(len(trial.left))), recall) for factor in NLIST_FACTORS]


def measure_ivf_dedup(trial: Trial, nlist: int, recall: float) -> Measurement:
    """The search for the minimum nprobe that reaches `recall` on the sample rows is not timed."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    (row_count, dimensions), timer, truth = trial.left.shape, trial.timer, trial.truth
    index, rows = trial.peer.create_index(dimensions, f"IVF{nlist},Flat"), np.arange(row_count)
    with timer.time_stage("build"):
        train_ivf(index, trial.left)
        index.add(trial.left)

    def reaches_recall(nprobe: int) -> bool:
        index.nprobe = nprobe
        return truth.compute_pair_recall(*search_range(trial, index, np.unique(truth.left_rows))[:2]) >= recall

    index.nprobe = bisect_left(range(nlist), True, lo=1, key=reaches_recall)
    with timer.time_stage("search"):
        left_rows, right_rows, _ = search_range(trial, index, rows)
    with timer.time_stage("components"):
        graph = coo_array((np.ones(len(left_rows), bool), (left_rows, right_rows)), shape=(row_count, row_count))
        labels = connected_components(graph, directed=False)[1]
        groups = np.unique(labels, return_index=True)[1][labels]
    with trial.time_writing() as path:
        write_columns({"row": rows, "group": groups, "keep": groups == rows, "id": trial.left_ids}, path)
    return timer.to_measurement(
        f"{IVF} (nlist={nlist}, nprobe={index.nprobe}) + scipy",
        recall=truth.compute_pair_recall(left_rows, right_rows),
        parameters={"nlist": nlist, "search_width": index.nprobe},
    )
