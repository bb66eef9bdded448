"""The representation in which every metric tree is searched: a directed graph of points, in CSR form."""

from typing import NamedTuple

import numpy as np

from netjoin_workers.core.ragged import compute_offsets
from netjoin_workers.jit import Array
from netjoin_workers.methods.metric_trees.pivot_table import PivotTable
from netjoin_workers.spaces.pivots import TRIANGLE_MARGIN

NO_INDEX = -1


class SearchGraph(NamedTuple):
    """Edges sorted by source. Edge e leads to targets[e], which with its subtree lies in shells[e] of the source."""

    targets: Array  # int32 (edge_count,)
    child_offsets: Array  # uint32 (edge_count, 3): of the target's out-edges: to leaves, to inner nodes, and the end
    shells: Array  # float64 (edge_count, 2): the minimum and maximum distance
    radii: Array  # float64 (edge_count,): the maximum distance from the target to its subtree
    pivot_distances: Array  # float32 (edge_count, PIVOT_COUNT): of the target
    root_edges: Array  # int64 (group_count,): the edge to each group's root, or NO_INDEX
    max_degree: int


def build_graph(
    pivot_table: PivotTable, sources: Array, targets: Array, shells: Array, is_tree: bool = True
) -> SearchGraph:
    """Build a graph from an edge list, in which an edge from NO_INDEX leads to a root.

    Unless `is_tree`, a shell contains only its edge's target.
    """
    point_count = len(pivot_table)
    sources = np.where(sources == NO_INDEX, point_count, sources)  # a virtual source of all roots, which sorts last
    degrees = np.bincount(sources, minlength=point_count + 1)
    sort_keys = 2 * sources + (degrees[targets] > 0)  # each source's edges to leaves come first
    order = np.sort(sort_keys << 32 | np.arange(len(sort_keys))).astype(np.uint32)
    offsets = compute_offsets(np.bincount(sort_keys, minlength=2 * point_count + 2)).astype(np.uint32)
    targets = targets[order].astype(np.int32)

    shells = shells.take(order, axis=0)
    shells *= [1 - TRIANGLE_MARGIN, 1 + TRIANGLE_MARGIN]
    shells += [-pivot_table.space.absolute_error, pivot_table.space.absolute_error]
    point_radii = np.zeros(point_count + 1)
    if is_tree:
        np.maximum.at(point_radii, sources[order], shells[:, 1])

    first_root_edge = offsets[2 * point_count]
    root_edges = np.full(len(pivot_table.group_hashes), NO_INDEX)
    root_edges[pivot_table.groups[targets[first_root_edge:]]] = np.arange(first_root_edge, len(targets))
    return SearchGraph(
        targets=targets,
        child_offsets=np.column_stack([offsets[2 * targets + column] for column in range(3)]),
        shells=shells,
        radii=point_radii[targets],
        pivot_distances=pivot_table.pivot_distances.take(targets, axis=0),
        root_edges=root_edges,
        max_degree=int(degrees[:point_count].max()),
    )
