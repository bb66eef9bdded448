"""The working arrays of tuning and search, and the cached values, stay within their budgets."""

import threading
import tracemalloc

import numpy as np
import pytest

import netjoin
from netjoin.driver import pipeline
from netjoin.storage.cache import Cache
from netjoin_workers.shards.query_block import QueryBlock
from support import datasets
from support.forcing import force_resources
from support.guarantees import assert_within_eps, compute_recall

TASK_BYTES = 5_000_000
CACHE_BYTES = 2_500_000
CHECKED_ROWS = np.arange(0, 6000, 15)


@pytest.fixture
def one_thread(monkeypatch):
    monkeypatch.setattr("dask.system.cpu_count", lambda: 1)


def test_tuning_on_full_rank_rows_stays_within_the_budgets(monkeypatch, one_thread):
    """No bound prunes noise, so a query is forwarded to most cells of every shard group."""
    rows, peaks, run_tune = datasets.create_rows(datasets.generate_gaussian, 30_000, 32), [], pipeline.tune_search

    class TuningFinishedError(Exception):
        pass

    def trace_tune(*arguments):
        run_tune(*arguments)  # loads the kernels
        arguments[1].store.clear_cache()
        tracemalloc.start()
        try:
            run_tune(*arguments)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        raise TuningFinishedError

    monkeypatch.setattr(pipeline, "tune_search", trace_tune)
    with (
        force_resources(in_memory=False, task_bytes=TASK_BYTES, cache_bytes=CACHE_BYTES),
        pytest.raises(TuningFinishedError),
    ):
        netjoin.join(rows, k=5, recall=0.9)
    assert peaks[0] <= TASK_BYTES + CACHE_BYTES


@pytest.mark.parametrize(("row_count", "options"), [(20_000, {"recall": 0.9}), (6000, {})])
def test_query_blocks_that_exceed_the_workspace_are_split(monkeypatch, row_count, options):
    rows = datasets.create_rows(datasets.generate_embeddings, row_count, 40)
    check_workspace, accepted_bytes = QueryBlock.check_workspace, []
    rows[:3] += 60  # joined exactly with every shard group
    rows[100:150] = rows[99]
    requested_bytes, workspace_bytes = [], 30 * row_count

    def record_bytes(queries, required_bytes):
        requested_bytes.append(required_bytes)
        check_workspace(queries, required_bytes)
        accepted_bytes.append(required_bytes)

    monkeypatch.setattr(QueryBlock, "check_workspace", record_bytes)
    monkeypatch.setattr("netjoin.job.context.JobContext.workspace_bytes", workspace_bytes)
    with force_resources(in_memory=False, cache_bytes=150 * row_count):
        result = netjoin.join(rows, k=5, shard_rows=2000, **options)
    assert max(accepted_bytes) <= workspace_bytes < max(requested_bytes)
    if "recall" in options:
        assert result.report["promise"]["check"]["attempts"] == 1
        assert compute_recall(result, rows, None, 5, query_rows=CHECKED_ROWS) >= 0.9
    else:
        assert_within_eps(result, rows, None, 5, query_rows=CHECKED_ROWS)
    assert_within_eps(result, rows, None, 5, query_rows=np.r_[:3, 99:150])


def test_pinned_values_count_against_the_cache_budget():
    cache, loads = Cache(100), []
    cache.get("pinned", lambda: (np.zeros(20, np.uint8), np.zeros(20, np.uint8)), None)
    for name in "aba":
        cache.get(name, lambda name=name: loads.append(name) or [0] * 40, len)
    assert loads == ["a", "b", "a"]
    assert len(cache.get("pinned", lambda: (), None)) == 2


def test_a_value_that_grew_is_remeasured_after_other_threads_used_the_cache():
    cache, loads = Cache(10), []

    def get_values(names):
        return [cache.get(name, lambda name=name: loads.append(name) or [0], len) for name in names]

    *_, grown = get_values("abcdefg")
    thread = threading.Thread(target=get_values, args=("abcdef",))
    thread.start()
    thread.join()
    grown += [0] * 9
    get_values("fg")
    assert loads == list("abcdefgg")
