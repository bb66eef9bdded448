"""Mahabadi's search: solve for a random half of the lines, then improve that answer against all of them.

The paper builds a module for every ball and slab that a query could need. Here all queries are known, so a module is
built around the first query that lacks one, and shared by every other query that it covers.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from netjoin_workers.jit import Array
from netjoin_workers.methods.line_reductions.modules import (
    LineSet,
    compute_far_radius,
    compute_slab_depth,
    search_net,
    search_parallel,
    search_unbounded,
)

_BALL_RADIUS_FACTOR = 3  # times its queries' distance scale: a larger ball is shared more, but has more samples


def _group_by_module(scales: Array, is_covered: Callable[[int, Array], Array]) -> Iterator[Array]:
    """Yield groups of queries of equal scale, each covered by the module of its first query, the leader."""
    for scale in np.unique(scales):
        pending = np.flatnonzero(scales == scale)
        while len(pending):
            covered = is_covered(pending[0], pending) | (pending == pending[0])
            yield pending[covered]
            pending = pending[~covered]


def _search_balls(lines: LineSet, queries: Array, current: Array, scales: Array, eps: float) -> Array:
    """Search with net modules. A nearer line passes through any ball that contains the query's current ball."""
    feet = lines.take(current).compute_foot_offsets(queries)
    centres = queries + feet
    distances = np.linalg.norm(feet, axis=1)
    line_indices = current.copy()

    def compute_required_radii(leader: int, indices: Array) -> Array:
        return np.asarray(np.linalg.norm(queries[indices] - centres[leader], axis=1) + distances[indices])

    for group in _group_by_module(
        scales, lambda leader, indices: compute_required_radii(leader, indices) <= _BALL_RADIUS_FACTOR * scales[leader]
    ):
        radius = float(compute_required_radii(group[0], group).max())
        line_indices[group] = search_net(lines, centres[group[0]], radius, scales[group[0]] / 4, queries[group], eps)
    return line_indices


def _search_slabs(lines: LineSet, queries: Array, current: Array, scales: Array, delta: float, eps: float) -> Array:
    """Search with parallel modules, among the lines that are delta-close to each query's `current` line."""
    current_lines = lines.take(current)
    line_indices = current.copy()

    def is_covered(leader: int, indices: Array) -> Array:
        depths = np.abs((queries[indices] - queries[leader]) @ current_lines.units[leader])
        is_in_slab = depths <= compute_slab_depth(scales[leader] / 4, 2 * delta, eps)
        return np.asarray(
            is_in_slab & (current_lines.take(indices).compute_sines(current_lines.units[leader]) <= delta)
        )

    for group in _group_by_module(scales, is_covered):
        normal = current_lines.units[group[0]]
        parallel_lines = np.flatnonzero(lines.compute_sines(normal) <= 2 * delta)
        line_indices[group] = parallel_lines[
            search_parallel(lines.take(parallel_lines), queries[group[0]], normal, queries[group], eps)
        ]
    return line_indices


def _compute_centre(lines: LineSet) -> Array:
    """Return the point that minimises the sum of squared distances to the lines."""
    mean = lines.points.mean(axis=0)
    normal_matrix = len(lines.units) * np.eye(len(mean)) - lines.units.T @ lines.units
    return np.asarray(
        mean + np.linalg.lstsq(normal_matrix, lines.compute_foot_offsets(mean).sum(axis=0), rcond=1e-9)[0]
    )


def _improve_lines(lines: LineSet, queries: Array, best_lines: Array, eps: float) -> Array:
    """Improve `best_lines` in place, and return it.

    Each iteration finds a line within 1 + eps of the nearest, or one at most half as far as the previous line.
    """
    centre = _compute_centre(lines)
    delta = math.sqrt(eps) / 4
    sphere_radius = compute_far_radius(lines.compute_distances(centre).max(), delta, eps)
    is_outside = np.linalg.norm(queries - centre, axis=1) > sphere_radius
    reference_lines = best_lines.copy()
    if is_outside.any():
        reference_lines[is_outside] = search_unbounded(lines, centre, sphere_radius, queries[is_outside], eps)
    distances = lines.take(best_lines).compute_distances(queries)
    pending = np.arange(len(queries))

    def update_best(selection: Array, line_indices: Array) -> None:
        candidate_distances = lines.take(line_indices).compute_distances(queries[selection])
        best_lines[selection] = np.where(
            candidate_distances < distances[selection], line_indices, best_lines[selection]
        )
        distances[selection] = np.minimum(candidate_distances, distances[selection])

    update_best(pending, reference_lines)
    # float64 cannot resolve smaller distances.
    resolution = 1e-12 * (np.abs(queries).max(axis=1) + np.abs(lines.points).max()) + 1e-100
    for _ in range(len(lines.units).bit_length()):
        pending = pending[distances[pending] > resolution[pending]]
        scales = 2 ** np.ceil(np.log2(distances[pending]))
        is_remote = is_outside[pending]
        inner = pending[~is_remote]
        outer = pending[is_remote]
        update_best(inner, _search_balls(lines, queries[inner], best_lines[inner], scales[~is_remote], eps))
        update_best(outer, _search_slabs(lines, queries[outer], reference_lines[outer], scales[is_remote], delta, eps))
        pending = pending[distances[pending] <= scales / 4]
    return best_lines


def find_nearest_lines(lines: LineSet, queries: Array, eps: float, rng: np.random.Generator) -> Array:
    """Return, for each query, the index of a line that is within 1 + eps of its nearest with high probability."""
    order = rng.permutation(len(lines.units))
    best_lines = np.zeros(len(queries), np.int64)
    for halvings in reversed(range((len(order) - 1).bit_length())):  # each prefix is a random half of the next
        best_lines = _improve_lines(lines.take(order[: -(-len(order) >> halvings)]), queries, best_lines, eps)
    return np.asarray(order[best_lines])
