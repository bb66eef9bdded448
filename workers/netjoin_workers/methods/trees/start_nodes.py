"""The node in which each query starts its search, and an order of queries in which consecutive ones are close.

A query's start node is the first on its root-to-leaf path that has a child of fewer than `min_rows` rows. So no start
node lies within another.
"""

from typing import Any

import numpy as np

from netjoin_workers.jit import Array, make_read_only, no_nrt_kernel
from netjoin_workers.jit.simd_float import load_element
from netjoin_workers.methods.trees.construction import CHILD, KEY_INDEX, KEY_TYPE, MIN_CHILD_ROWS, START
from netjoin_workers.methods.trees.rules import compute_key
from netjoin_workers.methods.trees.tree import Tree

_INTERLEAVED_QUERIES = 64  # they descend together, because each step of one query waits for its previous load
_U = np.uint64


@no_nrt_kernel
def _descend_tree(
    nodes: Array,
    thresholds: Array,
    split_vectors: Any,
    root: int,
    queries: Array,
    min_rows: int,
    start_nodes: Array,
    sort_keys: Array,
) -> None:
    """Route each query from `root` to a leaf.

    nodes, thresholds, split_vectors: as in `Tree`; `split_vectors` is None if every key is a coordinate.
    queries: float32 (query_count, width).
    start_nodes: uint32 (query_count,), written.
    sort_keys: int64 (query_count,), written: the leaf's first slot << 32 | the query's index. Until then it holds the
        query's current node.
    """
    for batch_start in range(0, len(queries), _INTERLEAVED_QUERIES):
        start, stop = _U(batch_start), _U(min(batch_start + _INTERLEAVED_QUERIES, len(queries)))
        for query in range(start, stop):
            sort_keys[query] = start_nodes[query] = root
        is_descending = True
        while is_descending:
            is_descending = False
            for query in range(start, stop):
                node = sort_keys[query]
                if load_element(nodes, node, CHILD):
                    is_descending = True
                    key_index = load_element(nodes, node, KEY_INDEX)
                    if split_vectors is None:
                        key = load_element(queries, query, key_index)
                    else:
                        key = compute_key(load_element(nodes, node, KEY_TYPE), key_index, split_vectors, queries, query)
                    sort_keys[query] = child = load_element(nodes, node, CHILD) + (key >= thresholds[_U(node)])
                    start_nodes[query] = (
                        child
                        if load_element(nodes, node, MIN_CHILD_ROWS) >= min_rows and start_nodes[query] == node
                        else np.int64(start_nodes[query])
                    )
        for query in range(start, stop):
            sort_keys[query] = load_element(nodes, sort_keys[query], START) << 32 | np.int64(query)


def find_start_nodes(tree: Tree, queries: Array, min_rows: int) -> tuple[Array, Array]:
    """Return the start nodes, uint32 (tree_count, query_count), and the queries in the first tree's leaf order."""
    start_nodes = np.empty((len(tree.roots), len(queries)), np.uint32)
    sort_keys = np.empty(len(queries), np.int64)
    split_vectors = tree.split_vectors if len(tree.split_vectors) else None
    queries = make_read_only(queries)
    # The first tree goes last, so that its sort keys remain.
    for root, tree_start_nodes in zip(tree.roots[::-1].tolist(), start_nodes[::-1], strict=True):
        _descend_tree(tree.nodes, tree.thresholds, split_vectors, root, queries, min_rows, tree_start_nodes, sort_keys)
    sort_keys.sort()
    return start_nodes, sort_keys.astype(np.uint32)


def find_self_join_start_nodes(tree: Tree, min_rows: int) -> tuple[Array, Array]:
    """Return what `find_start_nodes` does, where the queries are the points of a plain kd-tree.

    Their leaf order is known, so only one row of each leaf needs to descend.
    """
    leaf_starts = np.sort(tree.nodes[tree.nodes[:, CHILD] == 0, START]).astype(np.int64)
    leaf_start_nodes, _ = find_start_nodes(tree, tree.rows[leaf_starts], min_rows)
    start_nodes = np.empty((1, len(tree.rows)), np.uint32)
    start_nodes[0, tree.point_indices] = leaf_start_nodes[0].repeat(np.diff(leaf_starts, append=len(tree.rows)))
    return start_nodes, tree.point_indices
