"""The compressed quadtree, its coarse answers, and the well-separated pair decomposition."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netjoin
from netjoin_workers.core.batching import PAIRS_PER_BATCH
from netjoin_workers.methods.quadtree.ring_tree import build_ring_tree, search_ring_tree
from netjoin_workers.methods.quadtree.tree import (
    CHILD_COUNT,
    DEPTH,
    PARENT,
    REPRESENTATIVE,
    START,
    STOP,
    build_quadtree,
    find_enclosing_nodes,
)
from netjoin_workers.methods.quadtree.wspd import find_separated_pairs
from support import datasets, oracle
from support.comparisons import assert_at_most
from support.guarantees import assert_within_eps

METHODS = ["quadtree", "quadtree(coarse=ring)", "wspd"]
SMALL_LEAF_METHODS = ["quadtree(leaf_rows=1)", "quadtree(leaf_rows=1, coarse=ring)", "wspd(leaf_rows=1)"]


def generate_multiscale_rows(rng, row_count, dimensions):
    """Return rows at every scale from 1e-15 to 1e15."""
    return rng.normal(size=(row_count, dimensions)) * 10.0 ** rng.uniform(-15, 15, size=(row_count, 1))


ROWS = st.builds(
    datasets.create_rows,
    st.sampled_from([*datasets.GENERATORS, generate_multiscale_rows]),
    st.integers(1, 150),
    st.sampled_from([1, 2, 3, 9]),
    st.integers(0, 99),
    st.just(np.float64),
)


def compute_containment(tree, rows, radii=0.0):
    """Return a (node_count, row_count) mask of the boxes that contain each row's ball."""
    grid_rows = rows[:, tree.grid_axes]
    lower, upper = tree.boxes.transpose(1, 0, 2)[:, :, None]
    return ((grid_rows - lower >= radii) & (upper - grid_rows > radii)).all(axis=2)


@given(rows=ROWS, leaf_rows=st.sampled_from([1, 5]), is_shifted=st.booleans())
def test_tree_is_compressed_and_each_box_contains_only_its_points(rows, leaf_rows, is_shifted):
    tree = build_quadtree(rows, leaf_rows, np.random.default_rng(0) if is_shifted else None)
    nodes = tree.nodes
    positions = np.arange(len(rows))
    is_member = (nodes[:, [START]] <= positions) & (positions < nodes[:, [STOP]])
    np.testing.assert_array_equal(tree.rows[np.argsort(tree.point_indices)], rows)
    np.testing.assert_array_equal(compute_containment(tree, tree.rows), is_member)
    assert 1 not in nodes[:, CHILD_COUNT].tolist()
    np.testing.assert_array_equal(nodes[:, CHILD_COUNT], np.bincount(nodes[1:, PARENT], minlength=len(nodes)))
    np.testing.assert_array_equal(is_member[np.arange(len(nodes)), nodes[:, REPRESENTATIVE]], True)

    true_radii = (oracle.compute_distance_matrix(tree.rows[nodes[:, REPRESENTATIVE]], tree.rows) * is_member).max(
        axis=1
    )
    assert_at_most(true_radii, tree.radii)
    assert_at_most(tree.radii, true_radii * 1.001 + 1e-149)
    # A leaf exceeds leaf_rows only if the grid cannot separate its rows.
    for leaf_mask in is_member[(nodes[:, CHILD_COUNT] == 0) & (is_member.sum(axis=1) > leaf_rows)]:
        np.testing.assert_array_equal(np.ptp(tree.rows[leaf_mask][:, tree.grid_axes], axis=0), 0)


@given(rows=ROWS, relative_radius=st.sampled_from([0, 1e-3, 0.3]))
def test_search_starts_in_the_deepest_node_that_contains_the_ball(rows, relative_radius):
    tree = build_quadtree(rows, 1)
    queries = rows * np.random.default_rng(0).uniform(0.9, 1.3, rows.shape)
    radii = relative_radius * np.abs(queries).max(axis=1)
    depths = compute_containment(tree, queries, radii[:, None]) * tree.nodes[:, [DEPTH]]
    np.testing.assert_array_equal(find_enclosing_nodes(tree, queries, radii), depths.argmax(axis=0))


@pytest.mark.parametrize(
    "shape", [generate_multiscale_rows, datasets.generate_gaussian, datasets.generate_distant_clusters]
)
def test_ring_tree_is_shallow_and_approximates_within_4n(shape):
    rows, queries = (datasets.create_rows(shape, 400, 2, seed, np.float64) for seed in (0, 1))
    tree = build_ring_tree(rows, 1, np.random.default_rng(0))
    centres, leaf_positions, scored_count = search_ring_tree(tree, rows, queries)
    distances = oracle.compute_distance_matrix(queries, rows)
    candidates = np.column_stack([centres, tree.order[leaf_positions]])
    ratios = np.take_along_axis(distances, candidates, axis=1).min(axis=1) / distances.min(axis=1)
    np.testing.assert_array_equal(np.sort(tree.order), np.arange(len(rows)))
    assert_at_most(ratios, 4 * len(rows))
    assert np.median(ratios) < 2
    assert scored_count < 11 * len(queries)


def test_shifted_grid_finds_the_neighbour_across_a_boundary():
    boundary = 0.55  # of the root's children, in the unshifted grid
    rows = np.concatenate([[[-1.0], [1.0]], boundary + np.geomspace(1e-12, 1e-11, 8)[:, None], [[0.4]]])
    query = np.array([[boundary - 1e-12]])

    def find_coarse_answer(tree):
        return tree.rows[tree.nodes[find_enclosing_nodes(tree, query, np.zeros(1)), REPRESENTATIVE]].item()

    assert find_coarse_answer(build_quadtree(rows, 1)) == 0.4
    assert find_coarse_answer(build_quadtree(rows, 1, np.random.default_rng(0))) == pytest.approx(boundary)


@given(rows=ROWS, separation=st.sampled_from([0.5, 2.0, 6.0]))
def test_each_pair_is_in_one_node_pair_that_is_separated_or_two_leaves(rows, separation):
    query_tree, data_tree = build_quadtree(rows[::2] * 1.01, 1), build_quadtree(rows, 2)
    distances = oracle.compute_distance_matrix(query_tree.rows, data_tree.rows)
    cover_counts = np.zeros(distances.shape, int)
    for batch in find_separated_pairs(query_tree, data_tree, separation, np.full(len(distances), np.inf)):
        for query_node, data_node in zip(batch.query_nodes, batch.data_nodes, strict=True):
            query_range = slice(*query_tree.nodes[query_node, [START, STOP]])
            data_range = slice(*data_tree.nodes[data_node, [START, STOP]])
            cover_counts[query_range, data_range] += 1
            if query_tree.nodes[query_node, CHILD_COUNT] or data_tree.nodes[data_node, CHILD_COUNT]:
                max_radius = max(query_tree.radii[query_node], data_tree.radii[data_node])
                assert distances[query_range, data_range].min() >= separation * max_radius
    np.testing.assert_array_equal(cover_counts, 1)


def test_separated_pair_count_grows_linearly():
    def count_pairs(row_count):
        query_tree, data_tree = (build_quadtree(rows, 1) for rows in np.random.default_rng(0).random((2, row_count, 2)))
        batches = find_separated_pairs(query_tree, data_tree, 1.0, np.full(row_count, np.inf))
        return sum(len(batch.query_nodes) for batch in batches)

    assert count_pairs(8000) < 5 * count_pairs(2000)


@settings(max_examples=80)
@given(
    rows=ROWS,
    method=st.sampled_from(SMALL_LEAF_METHODS),
    eps=st.sampled_from([0, 0.5]),
    metric=st.sampled_from(["euclidean", "cosine"]),
)
def test_small_leaves_are_exact_or_within_eps_on_degenerate_data(rows, method, eps, metric):
    assert_within_eps(netjoin.join(rows, k=3, eps=eps, metric=metric, method=method), rows, None, 3, metric, eps)


@pytest.mark.parametrize("method", METHODS)
def test_spread_of_1e30_needs_few_distances(method):
    left, right = (datasets.create_rows(generate_multiscale_rows, 6000, 2, seed, np.float64) for seed in (0, 1))
    result = netjoin.join(left, right, k=2, method=method)
    assert_within_eps(result, left, right, 2, query_rows=np.arange(0, 6000, 10))
    assert len(left) < result.report["work"]["distances_scored"] < 0.1 * len(left) * len(right)


@pytest.mark.parametrize("method", METHODS)
def test_eps_reduces_the_distance_count(method):
    rows = datasets.create_rows(datasets.generate_gaussian, 2000, 4)
    exact_count, approximate_count = (
        netjoin.join(rows[:500], rows[500:], eps=eps, method=method).report["work"]["distances_scored"]
        for eps in (0, 1)
    )
    assert approximate_count < 0.8 * exact_count < 0.8 * 500 * 1500 / 2


@pytest.mark.parametrize("method", ["quadtree", "wspd"])
def test_level_larger_than_the_workspace_is_searched_in_batches(method):
    rows = datasets.create_rows(datasets.generate_gaussian, 900, 2)
    expected_count = np.count_nonzero(oracle.compute_distance_matrix(rows, rows) <= 2) - len(rows)
    assert len(netjoin.join(rows, radius=2, method=method)) == expected_count > 5 * PAIRS_PER_BATCH


@pytest.mark.parametrize(
    ("method", "option_name"),
    [
        ("quadtree(coarse=best)", "coarse"),
        ("quadtree(leaf_rows=0)", "leaf_rows"),
        ("wspd(separation=-1)", "separation"),
    ],
)
def test_error_names_the_invalid_option(method, option_name):
    with pytest.raises(netjoin.NetjoinError, match=f"`{option_name}` of"):
        netjoin.join(np.eye(3), method=method)
