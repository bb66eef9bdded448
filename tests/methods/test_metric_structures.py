"""The nets and the vantage-point tree: their invariants, insertion, deletion, and the cost of a search."""

from unittest import mock

import numpy as np
import pytest

from netjoin_workers.methods.metric_trees import CoverTree, NavNet, VPTree
from netjoin_workers.methods.metric_trees.graph import NO_INDEX
from netjoin_workers.methods.metric_trees.nets import MAX_EDGE_SCALES, NavigatingNets
from netjoin_workers.methods.metric_trees.pivot_table import PivotTable
from netjoin_workers.methods.metric_trees.search import DEFEATIST, DESCENDING, PRIORITY, GraphQueries, search_graph
from netjoin_workers.spaces.euclidean import Euclidean
from netjoin_workers.spaces.pivots import select_pivots
from support import datasets, oracle
from support.comparisons import assert_at_most

SPACE = Euclidean()
SHAPES = [
    datasets.generate_gaussian,
    datasets.generate_integer_grid,
    datasets.generate_duplicates,
    datasets.generate_distant_clusters,
    datasets.generate_outliers,
    datasets.generate_heavy_tails,
]


def create_pivot_table(rows, group_count=1) -> PivotTable:
    return PivotTable(SPACE, SPACE.prepare_rows(rows + np.float32(0.25), "right"), np.arange(len(rows)) % group_count)


def search_nearest(pivot_table, graph, queries, strategy=DESCENDING):
    """Return each query's smallest distance in group 0, and the mean number of distances computed per query."""
    vectors = SPACE.prepare_rows(queries, "left").to_read_only()
    bounds = np.full(len(queries), np.inf)
    requested_batches = []

    def evaluate_pairs(query_indices, point_indices):
        distances = SPACE.compute_distances(vectors, pivot_table.vectors, query_indices, point_indices)
        np.minimum.at(bounds, query_indices, distances)
        requested_batches.append(query_indices.astype(np.int64) << 32 | point_indices)
        return distances

    all_indices = np.arange(len(queries))
    pivot_distances = pivot_table.compute_pivot_distances(vectors, all_indices)
    graph_queries = GraphQueries(all_indices, pivot_distances, np.zeros_like(all_indices), bounds)
    search_graph(pivot_table, graph, graph_queries, evaluate_pairs, strategy)
    requested_pairs = np.concatenate(requested_batches)
    assert strategy == DEFEATIST or len(np.unique(requested_pairs)) == len(requested_pairs)
    return bounds, len(requested_pairs) / len(queries)


def validate_subtree(tree, distances, edge):
    """Assert that every shell and radius below `edge` holds, and return the subtree's points."""
    point = tree.targets[edge]
    start, _, stop = tree.child_offsets[edge]
    subtree_points = [point]
    for child_edge in range(start, stop):
        child_points = validate_subtree(tree, distances, child_edge)
        child_distances = distances[point, child_points]
        assert (
            tree.shells[child_edge, 0] <= child_distances.min() <= child_distances.max() <= tree.shells[child_edge, 1]
        )
        subtree_points += child_points
    assert distances[point, subtree_points].max() <= tree.radii[edge]
    return subtree_points


def assert_valid_tree(tree, pivot_table, distances, is_member):
    for group, root_edge in enumerate(tree.root_edges):
        points = [] if root_edge == NO_INDEX else validate_subtree(tree, distances, root_edge)
        assert sorted(points) == np.flatnonzero(is_member & (pivot_table.groups == group)).tolist()


def assert_valid_nets(nets, distances, is_member):
    members = np.flatnonzero(is_member)
    np.testing.assert_array_equal(nets.is_member, is_member)
    assert_valid_tree(nets.build_tree(), nets.pivot_table, distances, is_member)

    # Packing.
    groups = nets.pivot_table.groups[members]
    is_same_group = (groups[:, None] == groups) & (members[:, None] != members)
    min_distances = np.where(is_same_group, np.minimum.outer(nets.scales[members], nets.scales[members]), 0)
    assert_at_most(min_distances, distances[np.ix_(members, members)])

    # Covering.
    children = members[nets.parents[members] != NO_INDEX]
    parents, scales = nets.parents[children], nets.scales[children]
    is_distinct = scales > 0
    np.testing.assert_array_equal(np.frexp(scales[is_distinct])[0], 0.5, err_msg="a scale is not a power of two")
    np.testing.assert_array_less(scales, nets.scales[parents])
    np.testing.assert_array_less(distances[children, parents][is_distinct], 2 * scales[is_distinct])
    np.testing.assert_array_equal(distances[children, parents][~is_distinct], 0)

    # Navigation edges.
    linked_points = children[is_distinct]
    np.testing.assert_array_equal(np.isfinite(nets.edge_lengths[linked_points, 0]), True)
    positions, ranks = np.nonzero(nets.edge_lengths[linked_points] < np.inf)
    targets = linked_points[positions]
    sources = nets.edge_sources[targets, ranks]
    assert set(sources) <= set(members)
    np.testing.assert_array_less(nets.scales[targets], nets.scales[sources])
    assert_at_most(distances[sources, targets], MAX_EDGE_SCALES * nets.scales[targets])


@pytest.mark.parametrize("leaf_rows", [1, 7])
@pytest.mark.parametrize("shape", SHAPES)
def test_vantage_tree_holds_each_point_once_in_balanced_shells(shape, leaf_rows):
    pivot_table = create_pivot_table(datasets.create_rows(shape, 300, 3), group_count=3)
    tree = VPTree(leaf_rows=leaf_rows).build_index(pivot_table).tree
    distances = oracle.compute_distance_matrix(pivot_table.vectors.values, pivot_table.vectors.values)
    assert_valid_tree(tree, pivot_table, distances, np.ones(300, bool))
    inner_edge, outer_edge = range(*tree.child_offsets[tree.root_edges[0], 1:])
    assert {len(validate_subtree(tree, distances, edge)) for edge in (inner_edge, outer_edge)} == {49, 50}
    assert tree.max_degree <= max(leaf_rows, 2)


@pytest.mark.parametrize("group_count", [1, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_nets_stay_valid_and_exact_through_insertions_and_deletions(shape, group_count):
    pivot_table = create_pivot_table(datasets.create_rows(shape, 260, 3), group_count)
    rows = pivot_table.vectors.values
    queries = datasets.create_rows(shape, 40, 3, seed=1) + np.float32(0.3)
    distances = oracle.compute_distance_matrix(rows, rows)
    nets = NavigatingNets(pivot_table, in_degree=3)
    is_member = np.zeros(260, bool)

    def update_and_validate(points, is_insertion):
        (nets.insert_points if is_insertion else nets.remove_points)(points)
        is_member[points] = is_insertion
        assert_valid_nets(nets, distances, is_member)
        if len(searchable_rows := rows[is_member & (pivot_table.groups == 0)]):
            expected = oracle.compute_distance_matrix(queries, searchable_rows).min(axis=1)
            np.testing.assert_allclose(search_nearest(pivot_table, nets.build_tree(), queries)[0], expected, rtol=1e-12)

    def select_coarsest(count):
        return np.argsort(np.where(is_member, -nets.scales, np.inf))[:count]

    update_and_validate(np.arange(120), is_insertion=True)
    update_and_validate(np.random.default_rng(0).choice(120, 40), is_insertion=False)
    update_and_validate(np.array([200]), is_insertion=True)
    update_and_validate(select_coarsest(12), is_insertion=False)  # including the roots
    update_and_validate(np.arange(260), is_insertion=True)
    update_and_validate(select_coarsest(1), is_insertion=False)
    update_and_validate(np.arange(1, 260), is_insertion=False)
    update_and_validate(np.arange(0, 260, 4), is_insertion=True)


def test_update_computes_few_distances():
    pivot_table = create_pivot_table(datasets.create_rows(datasets.generate_gaussian, 4000, 2))
    nets = NavigatingNets(pivot_table, in_degree=3)
    nets.insert_points(np.arange(3980))
    with mock.patch.object(pivot_table, "compute_distances", wraps=pivot_table.compute_distances) as compute_distances:
        nets.insert_points(np.arange(3980, 4000))
        nets.remove_points(np.arange(20))
    assert 40 < sum(len(call.args[0]) for call in compute_distances.call_args_list) < 40 * 400


@pytest.mark.parametrize("method", [VPTree(), CoverTree()])
def test_distances_per_query_grow_logarithmically_on_doubling_data(method):
    """On a plane rotated into 12 dimensions, each doubling of the row count adds one or two distances."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(12, 2)))[0].T
    distance_counts = []
    for row_count in (250, 2000, 16_000):
        rows = (np.random.default_rng(row_count).random((row_count + 400, 2)) @ basis).astype(np.float32)
        pivot_table = create_pivot_table(rows[400:])
        tree = method.build_index(pivot_table).tree
        distance_counts.append(search_nearest(pivot_table, tree, rows[:400] + np.float32(0.25))[1])
    assert distance_counts[0] < 30
    for increase in np.diff(distance_counts):
        assert 0 < increase < 3 * 2.5


def test_greedy_search_has_higher_recall_on_the_navigation_graph_than_on_the_tree():
    pivot_table = create_pivot_table(datasets.create_rows(datasets.generate_gaussian, 3000, 3))
    queries = datasets.create_rows(datasets.generate_gaussian, 400, 3, seed=1)
    index = NavNet().build_index(pivot_table)
    expected, _ = search_nearest(pivot_table, index.tree, queries)
    navigation_recall, tree_recall = (
        np.mean(search_nearest(pivot_table, graph, queries, DEFEATIST)[0] == expected)
        for graph in (index.navigation_graph, index.tree)
    )
    assert navigation_recall > 1.2 * tree_recall > 0


def test_distance_count_increases_from_defeatist_to_priority_to_descending():
    pivot_table = create_pivot_table(datasets.create_rows(datasets.generate_gaussian, 3000, 6))
    queries = datasets.create_rows(datasets.generate_gaussian, 300, 6, seed=1)
    tree = VPTree(leaf_rows=8).build_index(pivot_table).tree
    defeatist_distances, defeatist_count = search_nearest(pivot_table, tree, queries, DEFEATIST)
    priority_distances, priority_count = search_nearest(pivot_table, tree, queries, PRIORITY)
    descending_distances, descending_count = search_nearest(pivot_table, tree, queries, DESCENDING)
    assert defeatist_count < priority_count < descending_count
    assert np.count_nonzero(defeatist_distances > priority_distances) > 0
    np.testing.assert_array_equal(priority_distances, descending_distances)


def test_pivots_form_an_r_net():
    rows = datasets.create_rows(datasets.generate_gaussian, 32, 2)
    pivots = select_pivots(SPACE, SPACE.prepare_rows(rows, "right"), 8)[0].values
    covering_radius = oracle.compute_distance_matrix(rows, pivots).min(axis=1).max()
    assert len(pivots) == 8
    assert oracle.compute_distance_matrix(pivots, pivots)[~np.eye(8, dtype=bool)].min() >= covering_radius > 0
