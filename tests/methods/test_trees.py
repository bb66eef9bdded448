"""The trees' structure and options, pruning in Minkowski norms, and when method="auto" selects a kd-tree."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import netjoin
import netjoin.methods
from netjoin.metrics import Minkowski
from netjoin_workers.methods.trees import BBD, Forest, KDTree, PCATree, RPTree, Spill, TwoMeans, rules
from netjoin_workers.methods.trees.base import TreeMethod
from netjoin_workers.methods.trees.construction import CHILD, KEY_INDEX, KEY_TYPE, START, STOP
from support import datasets
from support.comparisons import assert_at_most
from support.guarantees import compute_recall

TREE_METHODS = [
    *(KDTree(split=split) for split in ("median", "midpoint", "variance", "cycle")),
    KDTree(rotate=True), BBD(), RPTree(), PCATree(), TwoMeans(), Spill(overlap=0.1),
    Forest(), Forest(split="geraf"), Forest(split="geraf", rotate=False, trees=2),
]  # fmt: skip


def get_node_slots(tree, node):
    return tree.slots[tree.nodes[node, START] : tree.nodes[node, STOP]]


def compute_split_keys(tree, node, rows):
    key_type, key_index = tree.nodes[node, [KEY_TYPE, KEY_INDEX]]
    match key_type:
        case rules.COORDINATE:
            return rows[:, key_index]
        case rules.DIRECTION:
            return rows.astype(float) @ tree.split_vectors[key_index]
        case rules.BOX:
            low_corner, high_corner = tree.split_vectors[key_index : key_index + 2]
            return np.maximum(low_corner - rows, rows - high_corner).max(axis=1)


def count_scored_pairs(*inputs, **options):
    return netjoin.join(*inputs, **options).report["work"]["distances_scored"]


@pytest.mark.parametrize("method", TREE_METHODS, ids=lambda method: method.spec)
@pytest.mark.parametrize("shape", [datasets.generate_heavy_tails, datasets.generate_integer_grid])
def test_rows_are_on_their_side_of_each_split_and_inside_their_boxes(method: TreeMethod, shape):
    rows = datasets.create_rows(shape, 700, 4)
    tree = method.build_tree(rows)
    np.testing.assert_array_equal(tree.rows, rows[tree.point_indices])
    for root in tree.roots:
        np.testing.assert_array_equal(np.unique(tree.point_indices[get_node_slots(tree, root)]), np.arange(700))
    for node, child in enumerate(tree.nodes[:, CHILD]):
        slots = get_node_slots(tree, node)
        node_rows = tree.rows[slots]
        expected_box = [node_rows.min(axis=0), node_rows.max(axis=0)]
        np.testing.assert_array_equal(tree.boxes[2 * node : 2 * node + 2], expected_box, err_msg=f"node {node}")
        if not child:
            assert 0 < len(slots) <= method.leaf_rows
            continue
        margins = compute_split_keys(tree, node, node_rows) - tree.thresholds[node]
        tolerance = 1e-5 * np.abs(node_rows).max(axis=1)
        assert set(slots[margins < -tolerance]) <= set(get_node_slots(tree, child))
        assert set(slots[margins > tolerance]) <= set(get_node_slots(tree, child + 1))


@pytest.mark.parametrize("method_class", [BBD, Forest, KDTree, PCATree, RPTree, Spill, TwoMeans])
def test_tree_method_is_public(method_class):
    assert getattr(netjoin.methods, method_class.__name__) is method_class


def test_bbd_tree_shrinks_to_a_dense_cluster():
    rows = datasets.create_rows(datasets.generate_gaussian, 2000, 3)
    rows[:1800] *= 1e-4
    tree = BBD().build_tree(rows)
    assert tree.nodes[0, KEY_TYPE] == rules.BOX
    assert 2000 / 4 < len(get_node_slots(tree, tree.nodes[0, CHILD])) < 2000 * 3 / 4


def test_spill_tree_children_overlap():
    tree = Spill(overlap=0.1).build_tree(datasets.create_rows(datasets.generate_gaussian, 1000, 3))
    assert len(np.intersect1d(get_node_slots(tree, 1), get_node_slots(tree, 2))) == 200


def test_pca_finds_the_direction_and_two_means_separates_the_clusters():
    direction = np.full(6, 6**-0.5, np.float32)
    rows = datasets.create_rows(datasets.generate_gaussian, 1000, 6)
    rows[:300] += 20 * direction
    assert abs(PCATree().build_tree(rows).split_vectors[0] @ direction) > 0.99
    two_means_tree = TwoMeans().build_tree(rows)
    assert sorted(len(get_node_slots(two_means_tree, child)) for child in (1, 2)) == [300, 700]


def test_forest_trees_have_different_rotations():
    forest = Forest(trees=3).build_tree(datasets.create_rows(datasets.generate_gaussian, 500, 8))
    root_directions = forest.split_vectors[forest.nodes[forest.roots, KEY_INDEX]]
    assert np.abs(np.triu(root_directions @ root_directions.T, 1)).max() < 0.95


@pytest.mark.parametrize("method", [RPTree(), KDTree(strategy="priority"), Forest()], ids=lambda method: method.name)
def test_approximate_search_meets_the_recall_target(method):
    rows = datasets.create_rows(datasets.generate_embeddings, 9000, 16)
    result = netjoin.join(rows, k=3, recall=0.7, method=method)
    assert not result.report["promise"]["ran_exactly"]
    assert compute_recall(result, rows, None, 3, query_rows=np.arange(0, 9000, 20)) >= 0.7


def test_eps_reduces_the_distance_count():
    rows = datasets.create_rows(datasets.generate_gaussian, 4000, 6)
    assert count_scored_pairs(rows, method="kdtree", eps=1) < 0.7 * count_scored_pairs(rows, method="kdtree")


def test_predicates_prune_subtrees():
    rows = datasets.create_rows(datasets.generate_gaussian, 6000, 2)
    table = pa.table({"vector": rows.tolist(), "side": rows[:, 0] > 0})
    assert count_scored_pairs(table, where="side != side", method="kdtree") < 6000**2 / 8


@settings(max_examples=80)
@given(
    shape=st.sampled_from(datasets.GENERATORS),
    dimensions=st.sampled_from([1, 2, 3, 9, 30]),
    p=st.sampled_from([1, 1.01, 1.5, 2, 3, 7.5, 200, np.inf]),
    method=st.sampled_from([*TREE_METHODS, "scan", "vptree"]),
    eps=st.sampled_from([0, 0, 0.5]),
    shard_rows=st.sampled_from([None, 50]),
)
def test_minkowski_joins_are_exact_or_within_eps(shape, dimensions, p, method, eps, shard_rows):
    left, right = datasets.create_rows(shape, 60, dimensions), datasets.create_rows(shape, 200, dimensions, seed=1)
    differences = np.abs(left[:, None].astype(float) - right)
    scales = np.maximum(differences.max(axis=2), 1e-300)
    true_distances = scales * np.linalg.norm(differences / scales[..., None], p, axis=2)
    result = netjoin.join(left, right, k=5, metric=Minkowski(p), method=method, eps=eps, shard_rows=shard_rows)
    right_rows, distances = result.to_arrays()
    np.testing.assert_allclose(distances, np.take_along_axis(true_distances, right_rows, axis=1), rtol=1e-12)
    assert_at_most(distances, np.sort(true_distances)[:, :5] * (1 + eps) * (1 + 1e-12))


@pytest.mark.parametrize(
    ("metric", "p"), [("manhattan", 1), ("chebyshev", np.inf), ("minkowski(3)", 3), ("minkowski(p=inf)", np.inf)]
)
def test_minkowski_ties_go_to_the_lowest_rows_and_the_radius_is_inclusive(metric, p):
    left, right = np.random.default_rng(0).integers(0, 7, size=(2, 200, 3)).astype(np.uint8)
    powers = cdist(left, right, "chebyshev") if p == np.inf else (np.abs(left[:, None] * 1.0 - right) ** p).sum(axis=2)
    right_rows, distances = netjoin.join(left, right, k=9, metric=metric).to_arrays()
    np.testing.assert_array_equal(right_rows, np.argsort(powers, kind="stable")[:, :9])
    range_result = netjoin.join(left, right, radius=distances[0, -1], metric=metric)
    assert len(range_result) == np.count_nonzero(powers <= powers[0, right_rows[0, -1]])


@pytest.mark.parametrize("metric", ["manhattan", "chebyshev", "minkowski(1.3)", "minkowski(6)"])
def test_tree_prunes_in_the_minkowski_norm(metric):
    """Euclidean bounds would need several times as many exact distances."""
    work = netjoin.join(datasets.create_rows(datasets.generate_gaussian, 3000, 6), k=4, metric=metric).report["work"]
    assert work["distances_measured"] < 1.2 * 5 * 3000


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_minkowski_powers_neither_overflow_nor_underflow(scale):
    result = netjoin.join(np.zeros((1, 3)), np.array([[3.0, 4, 5], [7, 0, 0]]) * scale, k=2, metric=Minkowski(3))
    np.testing.assert_allclose(result.to_arrays().distances, [[6 * scale, 7 * scale]], rtol=1e-14)


@pytest.mark.parametrize(
    ("options", "option_name"),
    [
        ({"metric": "minkowski(0.5)"}, "p"),
        ({"metric": "minkowski(nan)"}, "p"),
        ({"method": "kdtree(split=best)"}, "split"),
        ({"method": "rptree(strategy=greedy)"}, "strategy"),
        ({"method": "bbd(leaf_rows=0)"}, "leaf_rows"),
        ({"method": "spill(overlap=0.4)"}, "overlap"),
        ({"method": "forest(trees=1000)"}, "trees"),
    ],
)
def test_error_names_the_invalid_option(options, option_name):
    with pytest.raises(netjoin.NetjoinError, match=f"`{option_name}`"):
        netjoin.join(np.eye(3), **options)


@pytest.mark.parametrize(
    ("intrinsic_dimension", "width", "k", "expected_method"),
    [(3, 3, 10, "kdtree"), (3, 32, 10, "kdtree"), (20, 32, 10, "scan"), (3, 3, 100, "kdtree"), (14, 96, 1000, "scan")],
)
def test_auto_selects_by_intrinsic_dimension(intrinsic_dimension, width, k, expected_method):
    basis = np.linalg.qr(datasets.create_rows(datasets.generate_gaussian, width, intrinsic_dimension, seed=1))[0]
    rows = datasets.create_rows(datasets.generate_gaussian, 20_000, intrinsic_dimension) @ basis.T
    assert netjoin.plan(rows, k=k).method == expected_method
