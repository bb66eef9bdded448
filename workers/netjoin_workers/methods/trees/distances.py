"""Distances from a packet of queries, one per SIMD lane, to rows and nodes. Euclidean distances stay squared.

`packet` is float32 (width, LANES), one row per dimension. `rows`, `boxes`, `corners` and `split_vectors` are float32
(count, width). No function writes to an array.
"""

import numpy as np

from netjoin_workers.jit import Array, inline_jit
from netjoin_workers.jit.simd_float import (
    Lanes,
    abs_lanes,
    broadcast_scalar,
    load_element,
    load_lanes,
    max_lanes,
    min_lanes,
    pow_lanes,
    select_if_less,
)
from netjoin_workers.methods.trees import rules

_MIN_SCALE = 1e-30  # keeps the reciprocal finite where every difference is 0


@inline_jit
def _compute_box_difference(packet: Array, axis: int, corners: Array, low: int, high: int) -> Lanes:
    """Return the signed distance along `axis` to the box between corners[low] and corners[high]."""
    coordinates = load_lanes(packet, axis)
    return coordinates - min_lanes(
        max_lanes(coordinates, load_element(corners, low, axis)), load_element(corners, high, axis)
    )


@inline_jit
def _accumulate_difference(total: Lanes, difference: Lanes, p: float) -> Lanes:
    """Add one axis to a distance, for p = 2, 1 or infinity."""
    if p == 2:
        return total + difference * difference
    return total + abs_lanes(difference) if p == 1 else max_lanes(total, abs_lanes(difference))


@inline_jit
def compute_child_distances(packet: Array, width: int, p: float, boxes: Array, child: int) -> tuple[Lanes, Lanes]:
    """Return the distances to the boxes of nodes `child` and `child` + 1, for p = 2, 1 or infinity."""
    left = right = broadcast_scalar(0)
    for axis in range(width):
        left_difference = _compute_box_difference(packet, axis, boxes, 2 * child, 2 * child + 1)
        right_difference = _compute_box_difference(packet, axis, boxes, 2 * child + 2, 2 * child + 3)
        left = _accumulate_difference(left, left_difference, p)
        right = _accumulate_difference(right, right_difference, p)
    return left, right


@inline_jit
def compute_row_distances(
    packet: Array, width: int, p: float, rows: Array, a: int, b: int, c: int, d: int
) -> tuple[Lanes, ...]:
    """Return the distances to rows a, b, c and d, for p = 2, 1 or infinity."""
    to_a = to_b = to_c = to_d = broadcast_scalar(0)
    for axis in range(width):
        coordinates = load_lanes(packet, axis)
        from_a, from_b = coordinates - load_element(rows, a, axis), coordinates - load_element(rows, b, axis)
        from_c, from_d = coordinates - load_element(rows, c, axis), coordinates - load_element(rows, d, axis)
        to_a, to_b = _accumulate_difference(to_a, from_a, p), _accumulate_difference(to_b, from_b, p)
        to_c, to_d = _accumulate_difference(to_c, from_c, p), _accumulate_difference(to_d, from_d, p)
    return to_a, to_b, to_c, to_d


@inline_jit
def compute_minkowski_distances(packet: Array, corners: Array, low: int, high: int, p: float) -> Lanes:
    """Return the distances, for any p, to the box between corners[low] and corners[high]. They may be one row."""
    max_difference = broadcast_scalar(0)
    for axis in range(len(packet)):
        max_difference = max_lanes(max_difference, abs_lanes(_compute_box_difference(packet, axis, corners, low, high)))
    scale = 1 / max_lanes(max_difference, _MIN_SCALE)  # so that no power overflows
    total = broadcast_scalar(0)
    for axis in range(len(packet)):
        total = total + pow_lanes(abs_lanes(_compute_box_difference(packet, axis, corners, low, high)) * scale, p)
    return max_difference * pow_lanes(total, 1 / p)


@inline_jit
def compute_split_distances(
    packet: Array, key_type: int, split_vectors: Array, key_index: int, threshold: float, query_norms: Lanes
) -> tuple[Lanes, Lanes]:
    """Return lower bounds on the distances, not squared, to the two sides of a DIRECTION or BOX split.

    The bounds hold because no key changes faster than the distance does.
    """
    keys = broadcast_scalar(0 if key_type == rules.DIRECTION else -np.inf)
    for axis in range(len(packet)):
        coordinates = load_lanes(packet, axis)
        if key_type == rules.DIRECTION:
            keys = keys + coordinates * load_element(split_vectors, key_index, axis)
        else:
            below_box = load_element(split_vectors, key_index, axis) - coordinates
            above_box = coordinates - load_element(split_vectors, key_index + 1, axis)
            keys = max_lanes(keys, max_lanes(below_box, above_box))
    # The rounding error of the query's key, plus that of a row's.
    error_bound = query_norms * ((len(packet) + 4) * 2.0**-22) + 1e-6 * abs(threshold)
    distances = max_lanes(abs_lanes(keys - threshold) - error_bound, 0)
    return select_if_less(threshold, keys, distances, 0), select_if_less(keys, threshold, distances, 0)
