"""Joins of random sizes and distributions, in shards so small that every stage runs."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import netjoin
from netjoin.stages.search import forwarded
from netjoin.storage import ParquetStore
from support import datasets, oracle
from support.comparisons import assert_same_neighbours, assert_tables_equal
from support.forcing import force_resources
from support.guarantees import assert_within_eps

DIMENSIONS = st.sampled_from([1, 2, 3, 8, 17, 40, 70])
ROW_COUNTS = st.one_of(st.integers(1, 12), st.integers(60, 160))
K_VALUES = st.integers(1, 14)
METRICS = st.sampled_from(["euclidean", "cosine", "dot"])
LAYOUTS = st.fixed_dictionaries(
    {
        "shard_rows": st.sampled_from([None, 9, 40, 150]),
        "partition": st.sampled_from(["auto", "rnet", "lsh"]),
        "method": st.sampled_from(["auto", "scan", "direct"]),
        "seed": st.integers(0, 3),
    }
)


@st.composite
def draw_inputs(draw, generators=datasets.GENERATORS):
    """Draw (left, right), where `right` is None, or comes from the same generator as `left`, or from any."""
    dimensions = draw(DIMENSIONS)
    seed = draw(st.integers(0, 2**16))
    dtype = draw(st.sampled_from([np.float32, np.float64]))
    left_generator = draw(st.sampled_from(generators))
    left = datasets.create_rows(left_generator, draw(ROW_COUNTS), dimensions, seed, dtype)
    right_generator = draw(st.sampled_from([None, left_generator, draw(st.sampled_from(generators))]))
    if right_generator is None:
        return left, None
    return left, datasets.create_rows(right_generator, draw(ROW_COUNTS), dimensions, seed + 1, dtype)


@settings(max_examples=150)
@given(draw_inputs(), K_VALUES, METRICS, LAYOUTS)
def test_exact_join_matches_brute_force(inputs, k, metric, layout):
    assert_within_eps(netjoin.join(*inputs, k=k, metric=metric, **layout), *inputs, k, metric)


@given(draw_inputs([datasets.generate_integer_grid]), K_VALUES, st.sampled_from(["euclidean", "dot"]), LAYOUTS)
def test_ties_go_to_the_lowest_rows(inputs, k, metric, layout):
    expected = oracle.find_nearest(*inputs, k, metric)
    neighbour_count = expected[0].shape[1]
    padded = netjoin.join(*inputs, k=k, metric=metric, **layout).to_arrays()
    assert_same_neighbours([matrix[:, :neighbour_count] for matrix in padded], expected)


@given(draw_inputs(), K_VALUES, st.sampled_from(["euclidean", "cosine"]), st.sampled_from([0.05, 0.5, 3]), LAYOUTS)
def test_eps_holds_at_every_rank(inputs, k, metric, eps, layout):
    assert_within_eps(netjoin.join(*inputs, k=k, metric=metric, eps=eps, **layout), *inputs, k, metric, eps)


@settings(max_examples=25)
@given(draw_inputs(), METRICS, LAYOUTS)
def test_exact_output_is_identical_for_any_layout_and_store(inputs, metric, layout):
    in_memory = netjoin.join(*inputs, k=4, metric=metric)
    with force_resources(in_memory=False, cache_bytes=20_000):
        on_disk = netjoin.join(*inputs, k=4, metric=metric, **layout)
    assert on_disk.path is not None
    assert_tables_equal(on_disk.to_arrow(), in_memory.to_arrow())


def test_forwarding_queries_to_their_shards_keeps_the_output(monkeypatch):
    rows = datasets.create_rows(datasets.generate_gaussian, 6000, 3).round(1)
    forwarded_counts = []
    original_search = forwarded._search_partition

    def count_forwarded_queries(task):
        forwarded_counts.append(task.partition.row_count)
        return original_search(task)

    monkeypatch.setattr(forwarded, "_search_partition", count_forwarded_queries)
    with force_resources(in_memory=False, cache_bytes=300_000):
        on_disk = netjoin.join(rows, k=5, shard_rows=400)
    assert sum(forwarded_counts) > 100
    assert_tables_equal(on_disk.to_arrow(), netjoin.join(rows, k=5).to_arrow())


def test_two_hop_shuffle_carries_both_top_k_lists_and_single_pairs(monkeypatch):
    monkeypatch.setattr(ParquetStore, "max_buckets", 2)
    rows = datasets.create_rows(datasets.generate_gaussian, 6000, 3)
    with force_resources(in_memory=False, cache_bytes=300_000):
        on_disk = netjoin.join(rows, k=5, shard_rows=400)
    assert_tables_equal(on_disk.to_arrow(), netjoin.join(rows, k=5).to_arrow())
