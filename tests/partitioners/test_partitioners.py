"""r-nets, LSH buckets, k-means cells and the partition tree."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netjoin_workers.geometry.transform import Embedding
from netjoin_workers.partitioners import PARTITIONERS, lsh
from netjoin_workers.partitioners.kmeans import find_cells
from netjoin_workers.partitioners.rnet import build_net
from netjoin_workers.partitioners.tree import build_partition_tree
from netjoin_workers.spaces import SPACES
from netjoin_workers.spaces.base import Vectors
from support import datasets, oracle
from support.comparisons import assert_at_most

GENERATORS = st.sampled_from(
    [
        datasets.generate_gaussian,
        datasets.generate_blobs,
        datasets.generate_integer_grid,
        datasets.generate_duplicates,
        datasets.generate_distant_clusters,
        datasets.generate_heavy_tails,
    ]
)


def generate_zeros(rng, row_count, dimensions):
    return np.zeros((row_count, dimensions))


def get_children(tree, node):
    return range(tree.first_child[node], tree.first_child[node] + tree.child_counts[node])


def collect_leaves(tree, node):
    """Return the leaves in the subtree of `node`."""
    if not tree.child_counts[node]:
        return [np.searchsorted(tree.leaves, node)]
    return [leaf for child in get_children(tree, node) for leaf in collect_leaves(tree, child)]


@given(GENERATORS, st.integers(1, 200), st.sampled_from([1, 2, 30]), st.integers(1, 40), st.integers(0, 99))
def test_a_net_packs_and_covers(generator, row_count, dimensions, max_count, seed):
    rows = datasets.create_rows(generator, row_count, dimensions, seed)
    net = build_net(rows, max_count)
    distances = oracle.compute_distance_matrix(rows, rows[net.centres])
    centre_distances = distances[net.centres][~np.eye(len(net.centres), dtype=bool)]
    assert len(net.centres) == min(max_count, len(np.unique(rows, axis=0)))
    assert distances.min(axis=1).max() <= net.radius * (1 + 1e-5)
    assert centre_distances.min(initial=np.inf) >= net.radius * (1 - 1e-5)
    assert centre_distances.min(initial=np.inf) > 0


@pytest.mark.parametrize("name", PARTITIONERS)
@pytest.mark.parametrize("generator", [*datasets.GENERATORS[:8], generate_zeros])
def test_cells_are_bounded_and_numbered_consecutively(name, generator):
    sizes = np.bincount(
        find_cells(datasets.create_rows(generator, 3000, 16), 50, PARTITIONERS[name], np.random.default_rng(0))
    )
    assert sizes.min() >= 1
    assert sizes.max() <= 200


def test_buckets_are_balanced_and_keep_near_rows_together():
    rows = datasets.create_rows(datasets.generate_gaussian, 1000, 8)
    buckets = lsh.split_into_buckets(np.concatenate([rows, rows + 1e-3]), 7, np.random.default_rng(0))
    assert np.ptp([len(bucket) for bucket in buckets]) <= 1
    np.testing.assert_array_equal(np.sort(np.concatenate(buckets)), np.arange(2000))
    assert sum(len(bucket) - len(np.unique(bucket % 1000)) for bucket in buckets) > 950


@pytest.mark.parametrize("name", PARTITIONERS)
def test_each_tree_node_is_partitioned_at_the_scale_of_its_own_rows(name):
    """The dense rows are 1e-3 apart at 5e4, which float32 resolves only relative to an origin among them."""
    rng = np.random.default_rng(0)
    sparse_rows = rng.normal(size=(3000, 6)) * 1000
    dense_rows = rng.normal(size=(9000, 6)) * 1e-3 + 5e4
    sample = np.concatenate([sparse_rows, dense_rows])[rng.permutation(12000)]
    tree, leaves = build_partition_tree(sample, None, 1.0, 100, PARTITIONERS[name], rng)
    assert np.bincount(leaves).max() <= 175
    assert sorted(collect_leaves(tree, 0)) == list(range(len(tree.leaves)))

    node_radii = []
    for node in np.flatnonzero(tree.child_counts):
        children = get_children(tree, node)
        in_node = np.isin(leaves, collect_leaves(tree, node))
        in_child = np.array([np.isin(leaves[in_node], collect_leaves(tree, child)) for child in children])
        assert len(children) > 1, f"node {node}"
        assert in_child.sum(axis=1).min() > 0, f"node {node} has an empty child"
        np.testing.assert_array_equal(in_child.sum(axis=0), 1, err_msg=f"children of node {node} for each row")

        rows = sample[in_node] - tree.origins[node]
        centres = tree.centres[children].astype(np.float64)
        radius = np.linalg.norm(rows - rows.mean(axis=0), axis=1).max()
        node_radii.append(radius)
        assert np.linalg.norm(rows.mean(axis=0)) <= radius, f"the origin of node {node} is outside its rows"
        assert_at_most(np.linalg.norm(centres - rows.mean(axis=0), axis=1), radius * (1 + 1e-5))
        # Each row is in the child with the nearest centre, up to float32 rounding at the node's own scale.
        squares = ((rows - centres[:, None]) ** 2).sum(axis=2)
        assert_at_most((squares * in_child).sum(axis=0), squares.min(axis=0) + 1e-5 * radius**2)
    assert max(node_radii) > 1e6 * min(node_radii)

    embedding = Embedding(SPACES["euclidean"](), 1.0)
    assigned = tree.assign_leaves(embedding, Vectors(sample, np.ones(12000)), np.zeros(12000, np.uint64), "right")
    assert (assigned == leaves).mean() > 0.999


@pytest.mark.parametrize("max_size", [5, 60, 400, 10_000])
def test_find_subtrees_returns_the_highest_node_that_fits(max_size):
    rng = np.random.default_rng(0)
    tree, leaves = build_partition_tree(rng.normal(size=(4000, 3)), None, 1.0, 12, PARTITIONERS["rnet"], rng)
    sizes = np.bincount(leaves, minlength=len(tree.leaves))
    expected = np.full(len(sizes), -1)
    for node in reversed(range(len(tree.child_counts))):  # parents overwrite their children
        subtree_leaves = collect_leaves(tree, node)
        if sizes[subtree_leaves].sum() <= max_size:
            expected[subtree_leaves] = node
    np.testing.assert_array_equal(tree.find_subtrees(np.arange(len(sizes)), sizes, max_size), expected)
