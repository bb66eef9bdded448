"""The CPU back end's candidate lists and code cache."""

import numba
import numpy as np
import pytest

import netjoin
from netjoin_workers.backends import select_backend
from netjoin_workers.backends.base import MAX_KEY, Precision
from netjoin_workers.backends.cpu import CpuBackend
from netjoin_workers.backends.cpu.candidate_lists import CpuCandidateLists, insert_entry
from support import datasets
from support.guarantees import assert_within_eps, compute_recall


@numba.njit
def insert_keys(entries, keys):
    for point_id, key in enumerate(keys):
        insert_entry(entries, 0, key, point_id)


@pytest.mark.parametrize("length", [8, 96, 100, 1000])
def test_candidate_lists_keep_the_lowest_keys(length):
    keys = 1.0 + np.random.default_rng(0).permutation(2000)
    first_list = np.zeros(1, np.int64)
    candidate_lists = CpuCandidateLists(np.array([MAX_KEY]), length, shard_count=1)
    insert_keys(candidate_lists.entries, keys)
    assert int(candidate_lists.get_max_keys(first_list)[0]) == length
    assert int(candidate_lists.get_kth_keys(5)[0]) == 5
    _, point_indices = candidate_lists.take_pairs(first_list, 0, len(keys))
    np.testing.assert_array_equal(np.sort(keys[point_indices]), np.arange(1, length + 1))


@pytest.mark.skipif(select_backend().fastest_precision is Precision.FLOAT32, reason="needs 8-bit codes")
def test_rows_in_a_subspace_are_scanned_in_fewer_dimensions(monkeypatch):
    rng = np.random.default_rng(0)
    subspace_rows = rng.normal(size=(14_000, 10)) @ rng.normal(size=(10, 64))
    rows = np.concatenate([subspace_rows, 9 + datasets.create_rows(datasets.generate_embeddings, 6000, 64)]).astype(
        np.float32
    )
    rows[:20] += 0.5 * rng.normal(size=(20, 64))
    checked_rows = np.arange(0, 20_000, 25)
    search_top_k = CpuBackend.search_top_k
    widths = set()

    def record_width(backend, prepared, *arguments):
        widths.add(prepared.dimension_checkpoints[-1])
        return search_top_k(backend, prepared, *arguments)

    monkeypatch.setattr(CpuBackend, "search_top_k", record_width)
    result = netjoin.join(rows, k=5, recall=0.9, method="scan", shard_rows=5000)
    assert min(widths) < max(widths)
    assert compute_recall(result, rows, None, 5, query_rows=checked_rows) >= 0.9
    exact_result = netjoin.join(rows, k=5, method="scan", shard_rows=5000)
    assert_within_eps(exact_result, rows, None, 5, query_rows=np.r_[:20, checked_rows[1:]])


def test_a_shard_caches_codes_at_a_bounded_number_of_scales(monkeypatch):
    prepare_shard = CpuBackend.prepare_shard
    cached_counts = []

    def prepare_at_many_scales(backend, shard, coordinates, precision, **options):
        for exponent in range(20):
            prepare_shard(backend, shard, coordinates * 2.0**exponent, backend.fastest_precision, **options)
        cached_counts.append(len(shard.cache._codes))
        return prepare_shard(backend, shard, coordinates, precision, **options)

    monkeypatch.setattr(CpuBackend, "prepare_shard", prepare_at_many_scales)
    rows = datasets.create_rows(datasets.generate_gaussian, 3000, 64)
    assert_within_eps(netjoin.join(rows, k=3, method="scan"), rows, None, 3, query_rows=np.arange(100))
    assert 1 <= max(cached_counts) <= 8
