"""The index structures of lsh, dolphinn and twonets, and their use in joins."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import netjoin
from netjoin.methods import LSH, Dolphinn, TwoNets
from netjoin_workers.methods.hashing import HashingMethod
from netjoin_workers.methods.hashing.probe_sequences import compute_probe_sequence
from netjoin_workers.methods.hashing.tables import HashTable
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.methods.twonets import rank_data_cells
from netjoin_workers.partitioners import dolphinn
from netjoin_workers.partitioners.kmeans import assign_to_centres, find_centres
from netjoin_workers.partitioners.pstable_hash import PStableHash
from netjoin_workers.shards.shard import Shard
from support import datasets, oracle
from support.comparisons import assert_at_most
from support.guarantees import assert_within_eps, compute_recall

METHODS = ["lsh", "dolphinn", "dolphinn(refine=True)", "twonets", "twonets(seeds=dolphinn)"]
SMALL_BUCKET_METHODS = [
    LSH(bucket_rows=8),
    Dolphinn(bucket_rows=8),
    Dolphinn(bucket_rows=8, refine=True),
    TwoNets(cell_rows=8),
    TwoNets(cell_rows=8, seeds="dolphinn"),
]


def spy_on_method(owner, name):
    """Return a patch that records the calls of a method, and still runs it."""
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def capture_shard(rows, method) -> Shard:
    """Run a small join, and return its one data shard as `method` received it."""
    with spy_on_method(type(method), "search_shard") as search_shard:
        netjoin.join(rows[:50], rows, method=method)
    joins: list[LocalJoin] = [call.args[1] for call in search_shard.call_args_list]
    return max((join.shard for join in joins), key=lambda shard: len(shard.points))


@pytest.mark.parametrize("dimensions", [1, 2, 24])
@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_buckets_have_the_requested_size_and_near_rows_collide(dimensions, scale):
    rng = np.random.default_rng(0)
    rows = datasets.create_rows(datasets.generate_gaussian, 4000, dimensions) * np.float32(scale)
    hash_function = PStableHash.fit(rows, 4, 12, 100, rng)
    keys = hash_function.compute_keys(rows)
    near_rows = rows + np.float32(0.01 * hash_function.width) * rng.standard_normal(rows.shape, np.float32)
    _, buckets, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    assert 50 <= np.median(sizes[buckets]) <= 200
    assert (keys == hash_function.compute_keys(near_rows)).mean() > 0.8
    assert (keys == np.roll(keys, 1)).mean() < 0.1


@pytest.mark.parametrize("digit_bits", [1, 6])
def test_perturbations_give_the_adjacent_keys_nearest_boundary_first(digit_bits):
    hash_function = PStableHash(np.eye(3, dtype=np.float32), np.zeros(3, np.float32), digit_bits, 1.0)
    query = np.array([[0.3, -1.1, 5.55]], np.float32)
    adjacent = query + np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1], [0, 0, -1], [1, 0, 0], [0, -1, 0]], np.float32)
    keys, perturbations = hash_function.compute_keys_and_perturbations(query)
    np.testing.assert_array_equal(keys + perturbations[0], hash_function.compute_keys(adjacent))


def test_multi_probe_visits_each_adjacent_bucket_once_in_order_of_distance():
    sequence = compute_probe_sequence(4, is_hamming=False, max_probe_count=1000)
    offsets = sequence[:4] - sequence[:3:-1]
    assert len(set(map(tuple, offsets.T))) == sequence.shape[1] == 3**4
    costs = np.arange(1, 9) ** 2 @ sequence
    np.testing.assert_array_equal(costs, np.sort(costs))


def test_hamming_probing_visits_each_vertex_once_in_order_of_flipped_bits():
    sequence = compute_probe_sequence(5, is_hamming=True, max_probe_count=1000)
    np.testing.assert_array_equal(sequence[5:], 0)
    assert len(set(map(tuple, sequence.T))) == sequence.shape[1] == 2**5
    flip_counts = sequence.sum(axis=0)
    np.testing.assert_array_equal(flip_counts, np.sort(flip_counts))


@pytest.mark.parametrize(
    "method", [LSH(bucket_rows=40), Dolphinn(bucket_rows=40), Dolphinn(bucket_rows=40, refine=True)]
)
def test_point_probes_its_own_cell_within_the_budget_and_no_cell_twice(method: HashingMethod):
    shard = capture_shard(datasets.create_rows(datasets.generate_blobs, 2000, 16), method)
    table = method.build_table(0, shard)
    rows = shard.coordinates[:, : shard.coarse_dimensions]
    offsets, query_indices = table.select_probes(rows, np.full(len(rows), 8.0))
    probe_counts = np.zeros((table.cells.cell_count, len(rows)), int)
    np.add.at(probe_counts, (np.repeat(np.arange(len(probe_counts)), np.diff(offsets)), query_indices), 1)
    assert probe_counts.max() == 1
    assert probe_counts[table.cells.cells, np.arange(len(rows))].mean() > 0.99
    assert 80 < (np.diff(table.cells.cell_starts) @ probe_counts).mean() < 450


def test_lloyd_iterations_reduce_the_distance_to_the_vertex_means():
    rng = np.random.default_rng(0)
    rows = datasets.create_rows(datasets.generate_blobs, 3000, 16)
    vertex_means = dolphinn.select_seeds(rows, 30, rng)
    refined_centres, _ = find_centres(rows, 30, dolphinn.select_seeds, rng)
    assert len(vertex_means) == 30
    assert assign_to_centres(rows, refined_centres)[1].mean() < 0.9 * assign_to_centres(rows, vertex_means)[1].mean()


def test_twonets_lower_bounds_are_valid_and_prune_most_cells():
    method = TwoNets(cell_rows=40)
    shard = capture_shard(datasets.create_rows(datasets.generate_gaussian, 2000, 3), method)
    index = method.build_index(shard)
    queries = shard.coordinates[:600] * np.float32(1.1)
    ranking = rank_data_cells(queries, method.assign_cells(queries, 16, is_thorough=False), index)
    distances = oracle.compute_distance_matrix(queries, shard.coordinates)
    cell_distances = np.column_stack(
        [distances[:, index.cells == cell].min(axis=1) for cell in range(index.cell_count)]
    )
    lower_bounds = ranking.lower_bounds[ranking.query_cells] - ranking.centre_distances[:, None]
    all_cells = np.tile(np.arange(index.cell_count), (len(ranking.data_cells), 1))
    np.testing.assert_array_equal(np.sort(ranking.data_cells), all_cells)
    assert_at_most(lower_bounds, np.take_along_axis(cell_distances, ranking.data_cells[ranking.query_cells], axis=1))
    assert (lower_bounds > distances.min(axis=1, keepdims=True)).mean() > 0.7


def test_twonets_finds_neighbours_in_a_disconnected_cluster():
    rng = np.random.default_rng(0)
    left = rng.normal(size=(300, 4))
    right = np.concatenate([rng.normal(size=(3, 4)), rng.normal(size=(900, 4)) + 1e3])
    assert_within_eps(netjoin.join(left, right, k=6, method=TwoNets(cell_rows=8)), left, right, 6)


@given(
    method=st.sampled_from(SMALL_BUCKET_METHODS),
    shape=st.sampled_from(datasets.GENERATORS),
    dimensions=st.sampled_from([1, 3, 20]),
    shard_rows=st.sampled_from([None, 90]),
    eps=st.sampled_from([0, 0.5]),
)
def test_small_buckets_are_exact_or_within_eps_on_degenerate_data(method, shape, dimensions, shard_rows, eps):
    left, right = datasets.create_rows(shape, 80, dimensions, 1), datasets.create_rows(shape, 250, dimensions, 2)
    result = netjoin.join(left, right, k=4, eps=eps, method=method, shard_rows=shard_rows)
    assert_within_eps(result, left, right, 4, eps=eps)


@pytest.mark.parametrize("method", METHODS)
def test_approximate_search_meets_the_recall_target(method):
    left, right = (
        datasets.create_rows(datasets.generate_embeddings, 18000, 24, 1),
        datasets.create_rows(datasets.generate_embeddings, 16000, 24, 2),
    )
    result = netjoin.join(left, right, k=3, recall=0.8, method=method)
    assert not result.report["promise"]["ran_exactly"]
    assert result.report["work"]["distances_scored"] < 0.7 * len(left) * len(right)
    assert 0.8 <= compute_recall(result, left, right, 3, query_rows=np.arange(0, 18000, 30)) < 1


def test_approximate_range_search_probes_the_hash_tables():
    left = datasets.create_rows(datasets.generate_embeddings, 9000, 24)
    right = left + datasets.create_rows(datasets.generate_gaussian, 9000, 24, 5) / 4
    with spy_on_method(HashTable, "select_probes") as select_probes:
        result = netjoin.join(left, right, radius=3, recall=0.8, method="lsh")
    pairs = result.to_arrow()
    assert not result.report["promise"]["ran_exactly"]
    assert sum(len(call.args[1]) for call in select_probes.call_args_list) > len(left)
    assert np.count_nonzero(pairs["left_row"].to_numpy() == pairs["right_row"].to_numpy()) > 0.8 * len(left)


@pytest.mark.parametrize(
    ("method", "option_name"),
    [
        ("lsh(tables=0)", "tables"),
        ("lsh(hashes=31)", "hashes"),
        ("lsh(bucket_rows=1.5)", "bucket_rows"),
        ("dolphinn(refine=yes)", "refine"),
        ("twonets(seeds=other)", "seeds"),
    ],
)
def test_error_names_the_invalid_option(method, option_name):
    with pytest.raises(netjoin.NetjoinError, match=f"`{option_name}` of"):
        netjoin.join(np.eye(3), method=method)
