"""The ring separator tree: each node is an empty ring around one of its points, with the others inside or outside.

A query descends to the side of the ring's middle radius on which it lies. If its nearest point is on the other side,
the centre is at most (inner + outer) / (outer - inner) times as far. Rings are chosen to keep that ratio within 4n.
"""

from typing import NamedTuple

import numpy as np

from netjoin_workers.core.ragged import compute_offsets, expand_ranges
from netjoin_workers.jit import Array, kernel
from netjoin_workers.methods.quadtree.tree import compute_distance

_MIN_SIDE_FRACTION = 1 / 16  # of a node's points. If no ring is this balanced, a median split bounds the depth instead


class RingTree(NamedTuple):
    """Node 0 is the root. A node's points are a range of `order`, and those before its split lie inside its ring."""

    order: Array  # int64 (row_count,)
    centres: Array  # int64 (node_count,): row indices
    middle_radii: Array  # float64 (node_count,)
    split_positions: Array  # int64 (node_count,): positions in `order`
    children: Array  # int64 (node_count, 2): inner, outer; 0 for a leaf


def build_ring_tree(rows: Array, leaf_rows: int, rng: np.random.Generator) -> RingTree:
    """Build a tree over float64 `rows`, one level at a time."""
    row_count = len(rows)
    order = np.arange(row_count)
    starts, sizes = np.zeros(1, np.int64), np.array([row_count])  # of the current level's nodes, in `order`
    node_count = 1
    levels = []
    while len(starts):
        # The level's points are listed node by node. Sort each node's by distance to a random centre.
        positions = expand_ranges(starts, sizes)
        node_offsets = compute_offsets(sizes)[:-1]
        point_nodes = np.repeat(np.arange(len(sizes)), sizes)
        centres = order[starts + rng.integers(sizes)]
        differences = rows.take(order[positions], axis=0) - rows[centres].take(point_nodes, axis=0)
        distances = np.sqrt(np.vecdot(differences, differences))
        permutation = np.argsort(distances)
        narrow_nodes = point_nodes.astype(np.min_scalar_type(len(sizes)))
        permutation = permutation[np.argsort(narrow_nodes[permutation], kind="stable")]
        order[positions] = order[positions[permutation]]

        # There is a candidate ring between each point and its predecessor. Take the most balanced of the valid ones.
        outer_radii = distances[permutation]
        inner_radii = np.roll(outer_radii, 1)
        inside_counts = np.arange(len(positions)) - node_offsets[point_nodes]
        min_side_counts = np.minimum(inside_counts, sizes[point_nodes] - inside_counts)
        is_wide = inner_radii + outer_radii < 4 * row_count * (outer_radii - inner_radii)
        is_valid = is_wide & (min_side_counts >= _MIN_SIDE_FRACTION * sizes[point_nodes])
        scores = min_side_counts + np.where(is_valid, row_count, 0)
        # Each score is packed with its index, so that a segmented maximum gives the argmax.
        packed_scores = scores * len(positions) + np.arange(len(positions))
        best_rings = np.maximum.reduceat(packed_scores, node_offsets) % len(positions)
        split_positions = starts + inside_counts[best_rings]

        child_starts = np.column_stack([starts, split_positions])
        child_sizes = np.column_stack([split_positions, starts + sizes]) - child_starts
        is_inner_node = child_sizes > leaf_rows
        children = np.where(is_inner_node, node_count - 1 + is_inner_node.cumsum().reshape(-1, 2), 0)
        levels.append((centres, (inner_radii + outer_radii)[best_rings] / 2, split_positions, children))
        starts, sizes = child_starts[is_inner_node], child_sizes[is_inner_node]
        node_count += len(starts)
    return RingTree(order, *map(np.concatenate, zip(*levels, strict=True)))


@kernel
def _descend_tree(tree: RingTree, rows: Array, queries: Array, centres: Array, leaf_positions: Array) -> int:
    """Route each query to a leaf, and return the number of distances computed.

    rows, queries: float64 (count, width).
    centres, leaf_positions: int64 (query_count,), written as `search_ring_tree` describes.
    """
    scored_count = 0
    for query in range(len(queries)):
        node = 0
        start, stop = 0, len(rows)
        min_distance = np.inf
        while True:
            distance = compute_distance(queries, query, rows, tree.centres[node])
            scored_count += 1
            if distance < min_distance:
                min_distance = distance
                centres[query] = tree.centres[node]
            is_outside = distance > tree.middle_radii[node]
            start, stop = (tree.split_positions[node], stop) if is_outside else (start, tree.split_positions[node])
            node = tree.children[node, np.int64(is_outside)]
            if not node:
                break
        leaf_positions[query] = (start + stop) // 2
    return scored_count


def search_ring_tree(tree: RingTree, rows: Array, queries: Array) -> tuple[Array, Array, int]:
    """Return each query's nearest centre on its path and its leaf's middle in `tree.order`, and the distance count."""
    centres, leaf_positions = np.zeros((2, len(queries)), np.int64)
    scored_count = _descend_tree(tree, rows, queries, centres, leaf_positions)
    return centres, leaf_positions, scored_count
