"""The vantage-point tree: each point splits its descendants at their median distance from it."""

import numpy as np

from netjoin_workers.core.ragged import compute_offsets
from netjoin_workers.jit import Array
from netjoin_workers.methods.metric_trees.graph import NO_INDEX, SearchGraph, build_graph
from netjoin_workers.methods.metric_trees.pivot_table import PivotTable


def _argsort_segments(sizes: Array, distances: Array) -> Array:
    """Return the permutation that sorts each segment of `distances` by its values' leading bits.

    The other bits cannot affect correctness, because shells are computed from the actual distances.
    """
    segment_bits = len(sizes).bit_length()
    index_bits = len(distances).bit_length()
    keys = (distances + 0.0).view(np.int64) >> (segment_bits + index_bits) << index_bits  # + 0.0 clears -0.0's sign
    keys |= np.repeat(np.arange(len(sizes)) << (63 - segment_bits), sizes)
    keys |= np.arange(len(distances))
    keys.sort()
    return keys & ((1 << index_bits) - 1)


def build_vantage_tree(pivot_table: PivotTable, points: Array, leaf_rows: int) -> SearchGraph:
    """Build a tree over each group of `points`, one level at a time."""
    # `points` lists the subtrees that are yet to be split, of `sizes` points each, with the vantage point last.
    points = points[np.argsort(pivot_table.groups[points], kind="stable")].astype(np.int32)
    sizes = np.bincount(pivot_table.groups[points])
    sizes = sizes[sizes > 0]
    edge_lists = [(np.full(len(sizes), NO_INDEX), points[np.cumsum(sizes) - 1], np.zeros((len(sizes), 2)))]
    while len(points) > len(sizes):
        last_positions = np.cumsum(sizes) - 1
        vantage_points = points[last_positions][sizes > 1]
        points = np.delete(points, last_positions)
        sizes = sizes[sizes > 1] - 1
        sources = np.repeat(vantage_points, sizes)
        distances = pivot_table.compute_distances(points, sources)

        is_small = sizes <= leaf_rows
        if is_small.any():
            is_leaf = np.repeat(is_small, sizes)
            edge_lists.append((sources[is_leaf], points[is_leaf], np.repeat(distances[is_leaf], 2).reshape(-1, 2)))
            vantage_points, sizes = vantage_points[~is_small], sizes[~is_small]
            points, distances = points[~is_leaf], distances[~is_leaf]

        # Each half's farthest point becomes its vantage point: distances from the periphery discriminate best.
        order = _argsort_segments(sizes, distances)
        points, distances = points[order], distances[order]
        sizes = np.column_stack([sizes // 2, sizes - sizes // 2]).ravel()
        offsets = compute_offsets(sizes)
        shells = np.column_stack([ufunc.reduceat(distances, offsets[:-1]) for ufunc in (np.minimum, np.maximum)])
        edge_lists.append((np.repeat(vantage_points, 2), points[offsets[1:] - 1], shells))
    sources, targets, shells = map(np.concatenate, zip(*edge_lists, strict=True))
    return build_graph(pivot_table, sources, targets, shells)
