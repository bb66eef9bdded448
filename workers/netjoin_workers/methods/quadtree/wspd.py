"""The well-separated pair decomposition (WSPD) of two quadtrees, one over the queries and one over the data.

Each (query, point) pair lies in exactly one pair of nodes, which are either both leaves or far apart for their radii.
So one distance can prune a whole pair of nodes. The queries of the remaining pairs descend individually.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np

from netjoin_workers.core.batching import PAIRS_PER_BATCH
from netjoin_workers.core.ragged import expand_ranges
from netjoin_workers.core.registry import declare_number
from netjoin_workers.jit import Array, kernel
from netjoin_workers.methods.quadtree import QuadtreeMethod
from netjoin_workers.methods.quadtree.search import QueryBatch, search_subtrees
from netjoin_workers.methods.quadtree.tree import (
    CHILD_COUNT,
    DEPTH,
    FIRST_CHILD,
    MAX_GRID_AXES,
    RELATIVE_ERROR,
    REPRESENTATIVE,
    START,
    STOP,
    CompressedQuadtree,
    build_quadtree,
    compute_distance,
)

_QUERIES_PER_BATCH = 4 * PAIRS_PER_BATCH  # a query counts once for each pair of nodes that contains it


class NodePairs(NamedTuple):
    """A batch of the decomposition, and the number of distances computed to find it."""

    query_nodes: Array
    data_nodes: Array
    scored_count: int


@kernel
def _decompose_trees(
    query_tree: CompressedQuadtree,
    data_tree: CompressedQuadtree,
    separation: float,
    max_search_radii: Array,
    stack: Array,
    stack_size: int,
    pairs: Array,
) -> tuple[int, int, int]:
    """Refine the node pairs on `stack` until it is empty or a batch is full.

    Return the new stack size, the number of pairs written, and the number of distances computed.

    max_search_radii: float64 (query_node_count,), the largest search radius in each query node.
    stack: int32 (capacity, 2), query node and data node. Modified.
    pairs: int32 (2, _QUERIES_PER_BATCH), written.
    """
    pair_count = query_count = scored_count = 0
    while stack_size and query_count < _QUERIES_PER_BATCH:
        stack_size -= 1
        query_node, data_node = stack[stack_size, 0], stack[stack_size, 1]
        query_radius, data_radius = query_tree.radii[query_node], data_tree.radii[data_node]
        query_row, data_row = query_tree.nodes[query_node, REPRESENTATIVE], data_tree.nodes[data_node, REPRESENTATIVE]
        distance = compute_distance(query_tree.rows, query_row, data_tree.rows, data_row)
        scored_count += 1
        lower_bound = distance * (1 - RELATIVE_ERROR) - query_radius - data_radius
        if lower_bound > max_search_radii[query_node]:  # which also prunes every pair of descendants
            continue
        query_children = query_tree.nodes[query_node, CHILD_COUNT]
        data_children = data_tree.nodes[data_node, CHILD_COUNT]
        if lower_bound >= separation * max(query_radius, data_radius) or not query_children + data_children:
            pairs[0, pair_count], pairs[1, pair_count] = query_node, data_node
            pair_count += 1
            query_count += query_tree.nodes[query_node, STOP] - query_tree.nodes[query_node, START]
            continue
        splits_query = query_children > 0 and (data_children == 0 or query_radius > data_radius)
        for child in range(query_children if splits_query else data_children):
            stack[stack_size, 0] = query_tree.nodes[query_node, FIRST_CHILD] + child if splits_query else query_node
            stack[stack_size, 1] = data_node if splits_query else data_tree.nodes[data_node, FIRST_CHILD] + child
            stack_size += 1
    return stack_size, pair_count, scored_count


def find_separated_pairs(
    query_tree: CompressedQuadtree, data_tree: CompressedQuadtree, separation: float, search_radii: Array
) -> Iterator[NodePairs]:
    """Yield the decomposition in batches, omitting the pairs that are beyond the search radii of all their queries.

    `search_radii` is in the order of `query_tree.rows`.
    """
    row_ranges = query_tree.nodes[:, [START, STOP]].ravel()
    max_search_radii = np.maximum.reduceat(np.append(search_radii, 0), row_ranges)[::2].copy()
    max_depth = int(query_tree.nodes[:, DEPTH].max() + data_tree.nodes[:, DEPTH].max()) + 1
    stack = np.zeros((max_depth << MAX_GRID_AXES, 2), np.int32)
    stack_size = 1  # the two roots
    pairs = np.empty((2, _QUERIES_PER_BATCH), np.int32)
    while stack_size:
        stack_size, pair_count, scored_count = _decompose_trees(
            query_tree, data_tree, separation, max_search_radii, stack, stack_size, pairs
        )
        yield NodePairs(pairs[0, :pair_count].copy(), pairs[1, :pair_count].copy(), scored_count)


@dataclass(frozen=True, kw_only=True)
class WSPD(QuadtreeMethod):
    """A dual-tree search over the well-separated pairs of two quadtrees."""

    separation: float = declare_number(2.0, 0, 100)  # the distance between two nodes' balls, over the larger radius

    name = "wspd"

    @override
    def search_batch(self, batch: QueryBatch, tree: CompressedQuadtree) -> None:
        query_tree = build_quadtree(batch.rows, self.leaf_rows)
        batch = QueryBatch(batch.join, batch.query_indices[query_tree.point_indices], query_tree.rows)
        for pairs in find_separated_pairs(query_tree, tree, float(self.separation), batch.compute_radii()):
            starts = query_tree.nodes[pairs.query_nodes, START]
            sizes = query_tree.nodes[pairs.query_nodes, STOP] - starts
            batch.join.counters.scored_pairs += pairs.scored_count
            search_subtrees(batch, tree, expand_ranges(starts, sizes), pairs.data_nodes.repeat(sizes))
