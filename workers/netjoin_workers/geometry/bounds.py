"""Lower bounds on the distance from a query to the points of a region, which is a cell or a shard.

With h(a, b) = |a - b|^2 / 2, every point x of the region with centre c has h(x, c) - h(x, p) <= offsets[c, p] for each
centre p, which is a half-space. A query q is at least (h(q, c) - h(q, p) - offsets[c, p]) / |c - p| from it; the pivot
p is the centre nearest to q. The points also lie in a ball. Both are computed from the points themselves, so a poor
partition only weakens the bounds.
"""

from typing import NamedTuple

import numpy as np

from netjoin_workers.jit import Array, fastmath_kernel, kernel, make_read_only

RADIUS_MARGIN = 1 + 1e-6  # covers rounding a radius to float32, to compare it with a lower bound
_UNDERFLOW_MARGIN = 1e-32
_RELATIVE_MARGIN = 1e-5  # covers the float32 square root, product and subtraction of a bound
_FLOAT64_MARGIN = 1e-10
_MIN_CENTRE_DISTANCE = 1e-15  # nearer centres define no half-space
_POINTS_PER_BATCH = 1024


class Regions(NamedTuple):
    radii: Array  # float32 (region_count,)
    halfspace_offsets: Array  # float32 (region_count, pivot_count)
    inverse_centre_distances: Array  # float32 (region_count, pivot_count)


class Pivots(NamedTuple):
    """For each query q, with shape (query_count,)."""

    nearest: Array  # int32: the index of its pivot p
    costs: Array  # float32: h(q, p) - |q|^2 / 2, rounded up
    half_norms: Array  # float32: |q|^2 / 2


def _compute_roundoff(width: int) -> np.float32:
    """Return the maximum error of h(a, b) from a float32 product, as a multiple of |a|^2 + |b|^2."""
    return np.float32((width + 16) * 2.0**-23)


def compute_products(centres: Array, rows: Array) -> Array:
    """Return the (centre_count, row_count) dot products. In this layout, kernels vectorise across rows."""
    products: Array = centres @ rows.T
    return products


@fastmath_kernel
def find_nearest_centres(products: Array, half_norms: Array) -> tuple[Array, Array]:
    """Return each row's nearest centre (int32), and h(row, centre) - |row|^2 / 2 (float32).

    `products` is float32 (centre_count, row_count), and `half_norms` is (centre_count,).
    """
    nearest, costs = np.empty(products.shape[1], np.int32), np.empty(products.shape[1], np.float32)
    for centre in range(len(products)):
        half_norm, label = half_norms[centre], np.int32(centre)
        for row in range(products.shape[1]):
            cost = half_norm - products[centre, row]
            is_nearer = (centre == 0) | (cost < costs[row])
            costs[row], nearest[row] = cost if is_nearer else costs[row], label if is_nearer else nearest[row]
    return nearest, costs


@kernel
def _compute_half_norms_of_width_8(values: Array) -> Array:
    """`values` is a flattened float32 (row_count, 8) matrix."""
    half_norms = np.empty(len(values) // 8, np.float32)
    for i in range(len(half_norms)):
        total = np.float32(0)
        for j in range(8):
            total += values[8 * i + j] * values[8 * i + j]
        half_norms[i] = total * np.float32(0.5)
    return half_norms


def compute_half_norms(rows: Array) -> Array:
    """Return |row|^2 / 2 for each row."""
    if rows.shape[1:] == (8,) and rows.dtype == np.float32:  # at the minimum width, vecdot's call per row dominates
        return _compute_half_norms_of_width_8(make_read_only(rows).ravel())
    half_norms: Array = np.vecdot(rows, rows) / 2
    return half_norms


def compute_region(points: Array, centres: Array, centre_index: int) -> tuple[float, Array]:
    """Return the radius of `points` around centres[centre_index], and their half-space offset towards each centre."""
    roundoff = _compute_roundoff(centres.shape[1])
    centre_half_norms = compute_half_norms(centres)
    point_half_norms = compute_half_norms(points)
    half_norm = centre_half_norms[centre_index]
    costs = half_norm - points @ centres[centre_index] + 4 * roundoff * point_half_norms
    offsets = np.full(len(centres), -np.inf, np.float32)
    for start in range(0, len(points), _POINTS_PER_BATCH):
        products = compute_products(centres, points[start : start + _POINTS_PER_BATCH])
        products += costs[start : start + _POINTS_PER_BATCH]
        np.maximum(offsets, products.max(axis=1), out=offsets)
    offsets += 2 * roundoff * (half_norm + centre_half_norms) + _UNDERFLOW_MARGIN - centre_half_norms
    radius = np.sqrt(max(2 * (costs + point_half_norms).max() + 4 * roundoff * half_norm, 0) + _UNDERFLOW_MARGIN)
    return float(radius), offsets


def create_regions(centres: Array, pivots: Array, *, radii: Array, halfspace_offsets: Array) -> Regions:
    """halfspace_offsets[c, p] is the offset of the region around centres[c] towards pivots[p]."""
    centres, pivots = centres.astype(np.float64), pivots.astype(np.float64)
    half_norm_sums = compute_half_norms(centres)[:, None] + compute_half_norms(pivots)
    distances = np.sqrt(2 * np.maximum(half_norm_sums * (1 + _FLOAT64_MARGIN) - centres @ pivots.T, 0))  # rounded up
    inverse_distances = np.where(
        distances > _MIN_CENTRE_DISTANCE, (1 - _RELATIVE_MARGIN) / np.maximum(distances, _MIN_CENTRE_DISTANCE), 0
    )
    arrays = radii * (1 + _RELATIVE_MARGIN), halfspace_offsets, inverse_distances
    return Regions(*(make_read_only(np.asarray(array, np.float32)) for array in arrays))


def find_pivots(queries: Array, centres: Array, products: Array | None = None) -> Pivots:
    """Find each query's nearest centre. Pass `products` if compute_products(centres, queries) is already known."""
    if products is None:
        products = compute_products(centres, queries)
    centre_half_norms = compute_half_norms(centres)
    query_half_norms = compute_half_norms(queries)
    nearest, costs = find_nearest_centres(products, centre_half_norms)
    errors = 2 * _compute_roundoff(centres.shape[1]) * (centre_half_norms[nearest] + 2 * query_half_norms)
    return Pivots(nearest, costs + errors + _UNDERFLOW_MARGIN, query_half_norms)


@fastmath_kernel
def _write_lower_bounds(
    products: Array, centre_half_norms: Array, regions: Regions, pivots: Pivots, norm_factor: np.float32
) -> None:
    """Replace the float32 (region_count, query_count) `products` by the larger of the half-space and ball bounds."""
    nearest, pivot_costs, query_half_norms = pivots
    two, zero = np.float32(2), np.float32(0)
    underflow, distance_factor = np.float32(_UNDERFLOW_MARGIN), np.float32(1 - _RELATIVE_MARGIN)
    halfspace_bounds = np.empty(products.shape[1], np.float32)
    for region in range(len(products)):
        half_norm, radius = centre_half_norms[region] * norm_factor, regions.radii[region]
        for query in range(products.shape[1]):  # a separate loop: this one gathers, and the next one vectorises
            pivot = np.uint32(nearest[query])
            excess = half_norm - products[region, query] - pivot_costs[query] - regions.halfspace_offsets[region, pivot]
            halfspace_bounds[query] = excess * regions.inverse_centre_distances[region, pivot]
        for query in range(products.shape[1]):
            square = two * (half_norm - products[region, query] + query_half_norms[query] * norm_factor) - underflow
            ball_bound = np.sqrt(max(square, zero)) * distance_factor - radius
            products[region, query] = max(halfspace_bounds[query], ball_bound, zero)


def compute_lower_bounds(products: Array, centres: Array, regions: Regions, pivots: Pivots) -> Array:
    """Overwrite and return `products`, such that products[c, q] <= |q - x| for each point x of region c."""
    norm_factor = 1 - 2 * _compute_roundoff(centres.shape[1])
    _write_lower_bounds(products, compute_half_norms(centres), regions, pivots, norm_factor)
    return products
