"""The SIMD microkernel for shapes: a packet of points, one per lane, against two records at a time, in registers.

With an orthonormal basis, a squared distance is the squared distance to the anchor minus a squared dot product for each
basis vector. That difference needs more precision than the scan's 8-bit codes have, so the lanes hold float32.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from netjoin_workers.jit import Array, inline_jit
from netjoin_workers.jit.intrinsics import prefetch_row
from netjoin_workers.jit.simd_float import (
    LANES,
    Lanes,
    allocate_lane_rows,
    broadcast_scalar,
    load_lanes,
    max_lanes,
    min_lanes,
)
from netjoin_workers.methods.cones.cells import CellTree, get_record_size
from netjoin_workers.methods.cones.transform import compute_cancellation_bound
from netjoin_workers.spaces.shapes.byte_matrix import ByteMatrix, load_value
from netjoin_workers.spaces.shapes.distances import BALL, SEGMENT, Workspace

_FLOATS_PER_CACHE_LINE = 16
_MAX_EXACT_WIDTH = 32  # up to this, the exact distance is cheap enough to need no float32 bounds
_MIN_SAFE_SQUARE = 1e-25  # float32 sums of squares within this range neither underflow nor overflow
_MAX_SAFE_SQUARE = 1e35
_MIN_SIGNAL_TO_ERROR = 16  # looser bounds would admit too many candidates
_UINT64 = np.uint64  # unsigned indices skip Numba's negative-index check


class PacketBuffers(NamedTuple):
    """The current packet's coordinates, and scratch for the microkernel."""

    packet: Array  # float32 (width, LANES), relative to the origin
    points: Array  # float32 (LANES, width): the transpose of `packet`
    origin: Array  # float64 (2, width): zeros, or one of the packet's points if records are float64; then scratch
    local_records: Array  # float32: two records, written by `localise_record`

    @classmethod
    def allocate(cls, cells: CellTree) -> PacketBuffers:
        width = cells.widths[-1]
        return cls(
            allocate_lane_rows(width),
            np.empty((LANES, width), np.float32),
            np.zeros((2, width)),
            np.empty(2 * get_record_size(cells.rank, width), np.float32),
        )


@inline_jit
def localise_record(
    records: Array, offset: int, width: int, rank: int, buffers: PacketBuffers, out_offset: int
) -> None:
    """Convert the float64 record at `records[offset]` to float32 at `buffers.local_records[out_offset]`.

    The anchor moves to the shape's point nearest to the packet's origin, which keeps the values small. Each shift
    stores how far it moved along that basis vector.
    """
    _, _, origin, out = buffers
    last = get_record_size(rank, width) - 1
    shift = 0.0
    half_length = records[_UINT64(offset + last)]
    for dimension in range(width):
        origin[1, dimension] = records[_UINT64(offset + dimension)] - origin[0, dimension]
    for vector in range(rank):
        vector_offset = width + vector * (width + 1)
        shift = 0.0
        for dimension in range(width):
            shift -= origin[1, dimension] * records[_UINT64(offset + vector_offset + dimension)]
        shift = min(max(shift, -half_length), half_length)
        for dimension in range(width):
            origin[1, dimension] += shift * records[_UINT64(offset + vector_offset + dimension)]
            out[_UINT64(out_offset + vector_offset + dimension)] = records[_UINT64(offset + vector_offset + dimension)]
        out[_UINT64(out_offset + vector_offset + width)] = shift
    for dimension in range(width):
        out[_UINT64(out_offset + dimension)] = origin[1, dimension]
    out[_UINT64(out_offset + last - 1)] = -half_length - shift
    out[_UINT64(out_offset + last)] = half_length - shift


@inline_jit
def _subtract_projection(
    squared_distance: Lanes,
    squared_position: Lanes,
    projection: Lanes,
    records: Array,
    shift_index: int,
    last_index: int,
) -> tuple[Lanes, Lanes]:
    """Return both squares, updated for the `projection` on one basis vector, clamped to the shape's extent."""
    clamped = min_lanes(max_lanes(projection, records[_UINT64(last_index - 1)]), records[_UINT64(last_index)])
    position = projection + records[_UINT64(shift_index)]
    return squared_distance - clamped * (projection + projection - clamped), squared_position + position * position


@inline_jit
def _compute_record_distances(
    packet: Array, records: Array, start_a: int, start_b: int, width: int, rank: int
) -> tuple[Lanes, ...]:
    """Implement `compute_packet_distances` for the float32 records at `records[start_a]` and `records[start_b]`."""
    distance_a = distance_b = projection_a = projection_b = broadcast_scalar(0)
    last = get_record_size(rank, width) - 1
    relative_error = np.float32(compute_cancellation_bound(rank, width))
    for dimension in range(width):
        points = load_lanes(packet, dimension)
        offset_a = points - records[_UINT64(start_a + dimension)]
        offset_b = points - records[_UINT64(start_b + dimension)]
        distance_a = distance_a + offset_a * offset_a
        projection_a = projection_a + offset_a * records[_UINT64(start_a + width + dimension)]
        distance_b = distance_b + offset_b * offset_b
        projection_b = projection_b + offset_b * records[_UINT64(start_b + width + dimension)]
    distance_a, position_a = _subtract_projection(
        distance_a * (1 - relative_error),
        distance_a * relative_error,
        projection_a,
        records,
        start_a + 2 * width,
        start_a + last,
    )
    distance_b, position_b = _subtract_projection(
        distance_b * (1 - relative_error),
        distance_b * relative_error,
        projection_b,
        records,
        start_b + 2 * width,
        start_b + last,
    )
    for vector in range(1, rank):
        vector_offset = width + vector * (width + 1)
        projection_a = broadcast_scalar(0)
        projection_b = broadcast_scalar(0)
        for dimension in range(width):
            points = load_lanes(packet, dimension)
            projection_a = (
                projection_a
                + (points - records[_UINT64(start_a + dimension)])
                * records[_UINT64(start_a + vector_offset + dimension)]
            )
            projection_b = (
                projection_b
                + (points - records[_UINT64(start_b + dimension)])
                * records[_UINT64(start_b + vector_offset + dimension)]
            )
        distance_a, position_a = _subtract_projection(
            distance_a, position_a, projection_a, records, start_a + vector_offset + width, start_a + last
        )
        distance_b, position_b = _subtract_projection(
            distance_b, position_b, projection_b, records, start_b + vector_offset + width, start_b + last
        )
    return distance_a, distance_b, position_a, position_b


@inline_jit
def compute_packet_distances(
    cells: CellTree, buffers: PacketBuffers, level: int, width: int, a: int, b: int
) -> tuple[Lanes, ...]:
    """Score the packet against records `a` and `b` of `level`.

    Returns four Lanes: lower bounds on the squared distances to `a` and to `b`, then upper bounds on the squared
    positions of the points' projections along `a` and along `b`, measured from the anchor.
    """
    record_size = get_record_size(cells.rank, width)
    a, b = cells.level_offsets[level] + a * record_size, cells.level_offsets[level] + b * record_size
    records = cells.records
    if not len(records):
        for side in range(2):
            localise_record(cells.float64_records, b if side else a, width, cells.rank, buffers, side * record_size)
        records = buffers.local_records
        a = 0
        b = record_size
    return _compute_record_distances(buffers.packet, records, a, b, width, cells.rank)


@inline_jit
def compute_lane_distance(
    cells: CellTree, buffers: PacketBuffers, level: int, width: int, slot: int, lane: int
) -> float:
    """Return a lower bound on the squared distance from one `lane` to one `slot`.

    Few lanes of a packet survive to the wide levels, where this is cheaper than `compute_packet_distances`.
    """
    records = cells.records
    record_size = get_record_size(cells.rank, width)
    offset = cells.level_offsets[level] + slot * record_size
    squared_offset = np.float32(0)
    squared_projection = np.float32(0)
    for vector in range(cells.rank):
        squared_offset = np.float32(0)
        projection = np.float32(0)
        vector_offset = offset + width + vector * (width + 1)
        for dimension in range(width):
            difference = buffers.points[_UINT64(lane), dimension] - records[_UINT64(offset + dimension)]
            squared_offset = squared_offset + difference * difference
            projection = projection + difference * records[_UINT64(vector_offset + dimension)]
        clamped = min(
            max(projection, records[_UINT64(offset + record_size - 2)]), records[_UINT64(offset + record_size - 1)]
        )
        squared_projection += clamped * (projection + projection - clamped)
    return squared_offset * np.float32(1 - compute_cancellation_bound(cells.rank, width)) - squared_projection  # type: ignore[return-value]


@inline_jit
def prefetch_record(cells: CellTree, level: int, width: int, slot: int) -> None:
    record_size = get_record_size(cells.rank, width)
    for offset in range(0, record_size if len(cells.records) else 0, _FLOATS_PER_CACHE_LINE):
        prefetch_row(cells.records, cells.level_offsets[level] + slot * record_size + offset, 1)


@inline_jit
def _compute_inner_products(
    points: Array, point_index: int, shapes: Array, shape_index: int, width: int, form: int, dtype: Any
) -> tuple[Any, Any, Any]:
    """Return offset . offset, offset . direction and direction . direction in float32, for rows of `dtype`."""
    squared_offset = projection = squared_direction = np.float32(0)
    is_segment = np.float32(form == SEGMENT)
    for dimension in range(width):
        anchor = np.float32(load_value(shapes, shape_index, dimension, dtype))
        offset = np.float32(load_value(points, point_index, dimension, dtype)) - anchor
        direction = np.float32(load_value(shapes, shape_index, width + dimension, dtype)) - is_segment * anchor
        squared_offset = squared_offset + offset * offset
        projection = projection + offset * direction
        squared_direction = squared_direction + direction * direction
    return squared_offset, projection, squared_direction


@inline_jit
def bound_distance(
    points: ByteMatrix, point_index: int, shapes: ByteMatrix, shape_index: int, workspace: Workspace
) -> tuple[float, float]:
    """Return a lower and an upper bound on one pair's distance, or (0, inf) if float32 gives no tight bounds.

    This reads the stored values, and is much cheaper than the exact distance.
    """
    width = workspace.rows.shape[1]
    form = workspace.form
    pair = (points.raw_bytes, point_index, shapes.raw_bytes, shape_index)
    squared_offset = projection = squared_direction = np.float32(0)
    if width > _MAX_EXACT_WIDTH and len(workspace.position) == 1 and form != BALL:
        if shapes.itemsize == 1:
            squared_offset, projection, squared_direction = _compute_inner_products(*pair, width, form, np.uint8)
        elif shapes.itemsize == 2:
            squared_offset, projection, squared_direction = _compute_inner_products(*pair, width, form, np.int16)
        elif shapes.itemsize == 4:
            squared_offset, projection, squared_direction = _compute_inner_products(*pair, width, form, np.float32)
    if (
        min(squared_offset, squared_direction) > _MIN_SAFE_SQUARE
        and max(squared_offset, squared_direction) < _MAX_SAFE_SQUARE
    ):
        clamped: Any = np.float64(projection) / squared_direction
        clamped = min(max(clamped, 0.0), 1.0) if form == SEGMENT else clamped
        squared_distance = squared_offset - clamped * (2 * projection - clamped * squared_direction)
        error = squared_offset * compute_cancellation_bound(2, width)
        if squared_distance > _MIN_SIGNAL_TO_ERROR * error:
            return math.sqrt(squared_distance - error), math.sqrt(squared_distance + error)
    return 0.0, np.inf
