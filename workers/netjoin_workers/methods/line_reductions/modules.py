"""The three modules of Mahabadi's approximate nearest line search. Each reduces it to a nearest point search.

A module returns a line for each query. Either that line is within 1 + eps of the nearest, or the alternative in the
module's lemma holds. The point search uses eps / 3, and the constants are chosen to fit in the remainder.
"""

import math
from typing import NamedTuple

import numpy as np

from netjoin_workers.core.batching import split_by_weight
from netjoin_workers.core.ragged import expand_ranges
from netjoin_workers.jit import Array
from netjoin_workers.methods.trees import KDTree
from netjoin_workers.methods.trees.search import search_knn

_VALUES_PER_BATCH = 1 << 20  # bounds the memory of a net's samples


class LineSet(NamedTuple):
    """Lines, as a point and a unit direction each: float64 (line_count, dimensions)."""

    points: Array
    units: Array

    def take(self, selection: Array | slice) -> LineSet:
        return LineSet(self.points[selection], self.units[selection])

    def compute_foot_offsets(self, queries: Array) -> Array:
        """Return the vectors from `queries` to their projections: one point on every line, or point i on line i."""
        offsets = self.points - queries
        return np.asarray(offsets - np.vecdot(offsets, self.units)[:, None] * self.units)

    def compute_distances(self, queries: Array) -> Array:
        return np.asarray(np.linalg.norm(self.compute_foot_offsets(queries), axis=1))

    def compute_sines(self, unit: Array) -> Array:
        """Return the sine of each line's angle with the direction `unit`."""
        return np.asarray(np.linalg.norm(self.units - np.outer(self.units @ unit, unit), axis=1))


def find_nearest_points(points: Array, queries: Array, eps: float) -> Array:
    """Return the index of a point within 1 + eps / 3 of each query's nearest, using a kd-tree."""
    scale = 1 / (max(np.abs(points).max(), np.abs(queries).max()) or 1.0)
    tree = KDTree().build_tree((points * scale).astype(np.float32))
    rows = (queries * scale).astype(np.float32)
    return search_knn(tree, rows, 1, squared_radius_scale=(1 + eps / 3) ** -2)[0][:, 0]


def compute_net_spacing(min_distance: float, eps: float) -> float:
    """Return the distance between samples along a line.

    Some sample is within half of it of the query's projection on the nearest line, orthogonally to the query's offset.
    """
    return 2 * min_distance / (1 + eps) * math.sqrt(((1 + eps) / (1 + eps / 3)) ** 2 - 1)


def search_net(lines: LineSet, centre: Array, radius: float, min_distance: float, queries: Array, eps: float) -> Array:
    """Run the net module: sample the lines inside a ball, which must contain the projection on the nearest line.

    The lemma's alternative: the returned line is within `min_distance`.
    """
    feet = lines.compute_foot_offsets(centre)
    spacing = compute_net_spacing(min_distance, eps)
    squared_half_chords = radius**2 - np.vecdot(feet, feet)
    crossing = np.flatnonzero(squared_half_chords >= 0)
    step_counts = np.rint(np.sqrt(squared_half_chords[crossing]) / spacing).astype(np.int64)
    best_lines, distances = np.zeros(len(queries), np.int64), np.full(len(queries), np.inf)
    for part in split_by_weight((2 * step_counts + 1) * len(centre), _VALUES_PER_BATCH):
        batch_step_counts = step_counts[part]
        sample_lines = crossing[part].repeat(2 * batch_step_counts + 1)
        samples = (
            feet[sample_lines]
            + (expand_ranges(-batch_step_counts, 2 * batch_step_counts + 1) * spacing)[:, None]
            * lines.units[sample_lines]
        )
        line_indices = sample_lines[find_nearest_points(samples, queries - centre, eps)]
        candidate_distances = lines.take(line_indices).compute_distances(queries)
        best_lines = np.where(candidate_distances < distances, line_indices, best_lines)
        distances = np.minimum(candidate_distances, distances)
    return best_lines


def compute_far_radius(radius: float, delta: float, eps: float) -> float:
    """Return the distance from which lines through a ball of `radius` can be treated as meeting in its centre."""
    return 16 * radius / (eps * delta)


def search_unbounded(lines: LineSet, centre: Array, sphere_radius: float, queries: Array, eps: float) -> Array:
    """Run the unbounded module: intersect the lines with a sphere, which the queries must lie outside.

    The lemma's alternative: the returned line is delta-close to the nearest.
    """
    feet = lines.compute_foot_offsets(centre) / (sphere_radius or 1.0)
    offsets = queries - centre
    half_chords = np.sqrt(1 - np.vecdot(feet, feet))[:, None] * lines.units
    query_directions = offsets / np.linalg.norm(offsets, axis=1, keepdims=True)
    return find_nearest_points(np.concatenate([feet + half_chords, feet - half_chords]), query_directions, eps) % len(
        feet
    )


def compute_slab_depth(min_distance: float, delta: float, eps: float) -> float:
    """Return the distance from a hyperplane within which lines delta-close to its normal have negligible drift."""
    return min_distance * eps / (8 * delta)


def search_parallel(lines: LineSet, origin: Array, normal: Array, queries: Array, eps: float) -> Array:
    """Run the parallel module: intersect the lines with a hyperplane, whose slab must contain the queries.

    The lines must be delta-close to `normal`, with delta at most sqrt(eps) / 4. The lemma's alternative: the returned
    line is within the `min_distance` of `compute_slab_depth`.
    """
    offsets = lines.points - origin
    query_offsets = queries - origin
    intersections = offsets - (offsets @ normal / (lines.units @ normal))[:, None] * lines.units
    return find_nearest_points(intersections, query_offsets - np.outer(query_offsets @ normal, normal), eps)
