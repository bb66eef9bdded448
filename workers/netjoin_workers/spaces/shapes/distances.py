"""Exact point-to-shape distances, and the position of the shape's nearest point.

A shape's row holds an anchor and basis vectors (a line is a flat of rank 1), two ends, or a centre and a radius.
"""

import math
from typing import NamedTuple

import numpy as np

from netjoin_workers.jit import Array, internal_jit, ir_inline_jit, no_nrt_kernel
from netjoin_workers.spaces.base import prefetch_later_pair
from netjoin_workers.spaces.shapes.byte_matrix import ByteMatrix, load_row
from netjoin_workers.spaces.shapes.compensated import (
    ANCHOR,
    BASIS,
    DIRECTION_LOW,
    HIGH,
    LOW,
    POINT,
    compute_excess_norm,
    compute_norm,
    orthonormalise,
    refine_residual,
    two_sum,
)
from netjoin_workers.spaces.sums import compute_inner_product, compute_squared_distance

FLAT, SEGMENT, BALL = range(3)
_CANCELLATION_THRESHOLD = 2.0**-8  # a difference below this fraction of its terms is recomputed in double-double
_MIN_SAFE_SQUARE = 1e-140  # the product of two squares within this range neither underflows nor overflows
_MAX_SAFE_SQUARE = 1e140


class Workspace(NamedTuple):
    """The shape type, and the float64 scratch arrays for one pair."""

    form: int  # FLAT, SEGMENT or BALL
    rows: Array  # (BASIS + rank, dimensions), indexed by HIGH, LOW and so on
    unit_basis: Array  # (rank, dimensions)
    coefficients: Array  # (rank + 1, rank): see `orthonormalise`
    position: Array  # (rank,): the nearest point, in multiples of the basis vectors

    @classmethod
    def allocate(cls, form: int, dimensions: int, rank: int) -> Workspace:
        rows = np.zeros((BASIS + rank, dimensions))
        unit_basis = np.zeros((rank, dimensions))
        return cls(form, rows, unit_basis, np.zeros((rank + 1, rank)), np.zeros(rank))


@ir_inline_jit
def _compute_compensated_distance(from_end: bool, workspace: Workspace) -> float:
    """Return the distance of the pair in `workspace.rows` in double-double arithmetic. Writes `workspace.position`."""
    form, rows, unit_basis, coefficients, position = workspace
    for dimension in range(rows.shape[1]):
        anchor, far_end = (
            (rows[BASIS, dimension], rows[ANCHOR, dimension])
            if from_end
            else (rows[ANCHOR, dimension], rows[BASIS, dimension])
        )
        rows[HIGH, dimension], rows[LOW, dimension] = two_sum(rows[POINT, dimension], -anchor)
        if form == SEGMENT:
            rows[BASIS, dimension], rows[DIRECTION_LOW, dimension] = two_sum(far_end, -anchor)
    if form == BALL:
        return compute_excess_norm(rows, rows[BASIS, 0])
    for vector in range(len(unit_basis)):
        position[vector] = 0
        for dimension in range(rows.shape[1]):
            unit_basis[vector, dimension] = rows[BASIS + vector, dimension]
    orthonormalise(unit_basis, coefficients)
    distance = refine_residual(rows, unit_basis, coefficients, position, form == SEGMENT)
    position[0] = 1 - position[0] if from_end else position[0]
    return distance


@internal_jit
def _compute_distance_from_products(
    squared_offset: float, dot_product: float, squared_direction: float, from_end: bool, workspace: Workspace
) -> float:
    """Return the distance to a line or segment from the inner products of the point's offset and the direction.

    Writes `workspace.position`. Returns -1 if the products cancel, overflow or underflow.
    """
    determinant = squared_offset * squared_direction - dot_product * dot_product
    inward_product = -dot_product if from_end else dot_product
    distance = -1.0
    if (
        min(squared_offset, squared_direction) > _MIN_SAFE_SQUARE
        and max(squared_offset, squared_direction) < _MAX_SAFE_SQUARE
    ):
        if workspace.form == SEGMENT and (inward_product <= 0 or inward_product >= squared_direction):
            workspace.position[0] = from_end
            distance = math.sqrt(squared_offset)
        elif determinant > _CANCELLATION_THRESHOLD * squared_offset * squared_direction:
            workspace.position[0] = from_end + dot_product / squared_direction
            distance = math.sqrt(determinant / squared_direction)
    return distance


@internal_jit
def compute_distance(
    points: ByteMatrix, point_index: int, shapes: ByteMatrix, shape_index: int, workspace: Workspace
) -> float:
    """Return the distance from `points[point_index]` to `shapes[shape_index]`. Writes `workspace.position`."""
    form, rows, _, _, position = workspace
    width = rows.shape[1]
    direction = BASIS
    from_end = False
    if form == FLAT and len(position) == 1 and points.itemsize == shapes.itemsize == 1:
        # uint8 rows: compute the same inner products in integers.
        point_values = points.raw_bytes
        anchors = shapes.raw_bytes
        directions = shapes.raw_bytes[:, width:]
        dot_product = compute_inner_product(directions, shape_index, point_values, point_index) - compute_inner_product(
            directions, shape_index, anchors, shape_index
        )
        squared_offset = compute_squared_distance(point_values, point_index, anchors, shape_index)
        squared_direction = compute_inner_product(directions, shape_index, directions, shape_index)
        distance = _compute_distance_from_products(squared_offset, dot_product, squared_direction, from_end, workspace)
        if distance >= 0:
            return distance
    load_row(points, point_index, 0, rows, POINT, width)
    for part in range(1 + len(position)):
        load_row(shapes, shape_index, part * width, rows, ANCHOR + part, 1 if part and form == BALL else width)
    if form == SEGMENT:  # start from the nearer end, so that segments that share it tie exactly
        for dimension in range(width):
            rows[HIGH, dimension], rows[LOW, dimension] = (
                rows[POINT, dimension] - rows[ANCHOR, dimension],
                rows[POINT, dimension] - rows[BASIS, dimension],
            )
            rows[DIRECTION_LOW, dimension] = rows[BASIS, dimension] - rows[ANCHOR, dimension]
        from_end = compute_norm(rows, LOW) < compute_norm(rows, HIGH)
        direction = DIRECTION_LOW
    else:
        for dimension in range(width):
            rows[HIGH, dimension] = rows[POINT, dimension] - rows[ANCHOR, dimension]
    if form == BALL:
        excess = compute_norm(rows, HIGH) - rows[BASIS, 0]
        if abs(excess) >= _CANCELLATION_THRESHOLD * rows[BASIS, 0]:
            return max(excess, 0.0)
    elif len(position) == 1:
        offset = LOW if from_end else HIGH
        squared_offset = compute_inner_product(rows, offset, rows, offset)
        squared_direction = compute_inner_product(rows, direction, rows, direction)
        distance = _compute_distance_from_products(
            squared_offset, compute_inner_product(rows, offset, rows, direction), squared_direction, from_end, workspace
        )
        if distance >= 0:
            return distance
    return _compute_compensated_distance(from_end, workspace)


@no_nrt_kernel
def compute_pair_distances(
    points: ByteMatrix,
    shapes: ByteMatrix,
    point_indices: Array,
    shape_indices: Array,
    workspace: Workspace,
    distances: Array,
    positions: Array,
) -> None:
    """Compute the distance of each pair of `point_indices` and `shape_indices`, both int32 (pair_count,).

    Writes `distances`, float64 (pair_count,), and, unless it is empty, `positions`, float64 (pair_count, rank).
    """
    position = workspace.position
    for pair in range(len(point_indices)):
        prefetch_later_pair(points.raw_bytes, shapes.raw_bytes, point_indices, shape_indices, pair)
        distances[pair] = compute_distance(points, point_indices[pair] + 0, shapes, shape_indices[pair] + 0, workspace)
        for vector in range(len(position) if len(positions) else 0):
            positions[pair, vector] = position[vector]


@no_nrt_kernel
def compute_amplifications(flats: ByteMatrix, workspace: Workspace, out: Array) -> None:
    """Write each basis's error amplification (see `orthonormalise`) to `out`, float64 (row_count,)."""
    rank, width = workspace.unit_basis.shape
    for shape_index in range(len(out)):
        for vector in range(rank):
            load_row(flats, shape_index, (vector + 1) * width, workspace.unit_basis, vector, width)
        out[shape_index] = orthonormalise(workspace.unit_basis, workspace.coefficients)


@no_nrt_kernel
def compute_part_norms(
    values: ByteMatrix, part: int, subtract_previous: bool, workspace: Workspace, out: Array
) -> None:
    """Write the norm of each row's point or vector number `part` to `out`, float64 (row_count,).

    If `subtract_previous`, write its distance from the preceding part instead: a segment's length.
    """
    rows = workspace.rows
    width = workspace.rows.shape[1]
    for row in range(len(out)):
        for part_offset in range(1 + subtract_previous):
            load_row(values, row, (part - part_offset) * width, rows, ANCHOR + part_offset, width)
        for dimension in range(width if subtract_previous else 0):
            rows[ANCHOR, dimension] -= rows[BASIS, dimension]
        out[row] = compute_norm(rows, ANCHOR)
