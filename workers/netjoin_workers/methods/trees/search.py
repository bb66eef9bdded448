"""The driver of the traversal kernel, and a standalone k-NN search of a tree."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netjoin_workers.jit import Array, make_read_only
from netjoin_workers.jit.simd_float import LANES
from netjoin_workers.methods.trees.start_nodes import find_start_nodes
from netjoin_workers.methods.trees.traversal import (
    SPECIALISED_WIDTH,
    GeneralCase,
    Traversal,
    Workspace,
    traverse_packets,
)
from netjoin_workers.methods.trees.tree import Tree

UNBOUNDED_RADIUS = 3e38  # finite in float32, so that a pair excluded by an infinite distance is still out of range


class PredicateKeys(NamedTuple):
    """The predicates of `by` and `where`, and the keys that they compare."""

    comparison_masks: Array  # int64 (key_count,)
    query_keys: Array  # int64 (query_count, key_count)
    point_keys: Array  # int64 (point_count, key_count)


_NO_PREDICATES = PredicateKeys(np.empty(0, np.int64), np.empty((0, 0), np.int64), np.empty((0, 0), np.int64))


def run_traversal(
    tree: Tree, traversal: Traversal, is_priority: bool, p: float = 2.0, predicates: PredicateKeys = _NO_PREDICATES
) -> Iterator[tuple[Array, int]]:
    """Run `traversal` in batches, and yield each batch's pairs and distance count.

    The pairs are int32 (2, pair_count): query indices, then point indices. Only a range search has any.
    """
    row_count, width = tree.rows.shape
    key_count = len(predicates.comparison_masks)
    general = None
    if p != 2 or is_priority or key_count or not tree.is_plain_kdtree:
        general = GeneralCase(
            p=p,
            needs_powers=p not in (1, 2, np.inf),
            is_priority=is_priority,
            slots=tree.slots,
            thresholds=tree.thresholds,
            split_vectors=tree.split_vectors,
            row_stamps=np.zeros(row_count, np.uint32),
            comparison_masks=predicates.comparison_masks,
            query_keys=make_read_only(predicates.query_keys),
            point_keys=make_read_only(predicates.point_keys),
            predicate_boxes=tree.predicate_boxes,
            packet_key_range=np.empty((2, key_count), np.int64),
        )
    is_specialised = True if general is None and width == SPECIALISED_WIDTH else None
    workspace = Workspace.allocate(len(tree.nodes), row_count, width, traversal.k)
    position = 0
    while position < len(traversal.order):
        position, pair_count, scored_count = traverse_packets(
            tree.rows,
            tree.point_indices,
            tree.nodes,
            tree.boxes,
            traversal,
            general,
            is_specialised,
            workspace,
            position,
        )
        yield workspace.pairs[:, :pair_count], scored_count


def search_knn(
    tree: Tree,
    queries: Array,
    k: int,
    strategy: str = "descending",
    squared_radius_scale: float = 1,
    min_start_rows: int = 0,
    packet_size: int = LANES,
) -> tuple[Array, int]:
    """Return each float32 query's k nearest points, int32 (query_count, k), and the number of distances computed.

    A query starts in a node of at least `min_start_rows` rows, and visits the nodes within `squared_radius_scale`
    times its squared k-th distance. Distances are in float32, and are not verified.
    """
    start_nodes, order = find_start_nodes(tree, queries, max(k, min_start_rows))
    traversal = Traversal(
        queries=queries,
        query_indices=np.arange(len(queries), dtype=np.int32),
        order=order,
        start_nodes=start_nodes,
        max_radii=np.full(len(queries), UNBOUNDED_RADIUS, np.float32),
        k=k,
        neighbours=np.empty((len(queries), k), np.int32),
        roots=tree.roots[:0] if strategy == "defeatist" else tree.roots,
        radius_scale=float(squared_radius_scale),
        packet_size=packet_size,
    )
    scored_count = sum(count for _, count in run_traversal(tree, traversal, strategy == "priority"))
    return traversal.neighbours, scored_count
