"""A bounding volume hierarchy over shapes, and the packets of points that traverse it.

Each cell is itself a shape, thickened to contain its members: a capsule for segments or balls, and a cone of directions
around a ball of anchors for lines or flats.

Shapes and cells are stored as records. A record of `width` dimensions holds the anchor; a unit vector and a shift (see
`microkernel.localise_record`) for each basis vector; and the minimum and maximum position along the basis.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from netjoin_workers.core.ragged import compute_offsets
from netjoin_workers.jit import Array, inline_jit, no_nrt_kernel
from netjoin_workers.jit.simd_float import LANES, load_element
from netjoin_workers.methods.cones.transform import UNBOUNDED, ShapeTransform
from netjoin_workers.methods.trees import rules
from netjoin_workers.methods.trees.construction import CHILD, START, STOP
from netjoin_workers.methods.trees.tree import Splits, build_splits
from netjoin_workers.spaces.shapes import Shapes
from netjoin_workers.spaces.shapes.byte_matrix import ByteMatrix
from netjoin_workers.spaces.shapes.compensated import orthonormalise
from netjoin_workers.spaces.shapes.distances import FLAT

# The columns of `CellTree.cones`. SECANT and TANGENT are those of the cone's half-angle.
THICKNESS, SECANT, TANGENT, MIN_GROUP, MAX_GROUP = range(5)
MAX_LEAF_ROWS = 64  # with several levels: cell bounds prune less in many dimensions, so leaves are larger
_SINGLE_LEVEL_LEAF_ROWS = 16
_GROUP_SPACING = 1e6  # gives the group column the highest variance, so that it is split first
_MAX_SINE = 0.99  # a wider cone prunes nothing, and its secant diverges
_ROUNDING_MARGIN = 1 + 1e-5  # covers the float32 rounding of a cell's bounds
_UINT64 = np.uint64  # unsigned indices skip Numba's negative-index check


class CellTree(NamedTuple):
    """The tree of cells. A slot is a shape's index in leaf order; a level is an index into `widths`."""

    rank: int
    widths: Array  # int64 (level_count,)
    level_offsets: Array  # int64: the start of each level's records, then of the cells' records, which have widths[0]
    records: Array  # float32, flat; empty if the transform's dtype is float64
    float64_records: Array  # replaces `records` in that case
    row_indices: Array  # int32 (slot_count,): the shape in each slot
    errors: Array  # float32 (slot_count,)
    nodes: Array  # uint32, a row for each node: the kd-tree's node table
    cones: Array  # float32 (node_count, 5)


class Packets(NamedTuple):
    """Points in spatial order. Each run of LANES entries of `row_indices` is a packet."""

    row_indices: Array  # int32 (point_count,)
    coordinates: ByteMatrix  # (point_count, widths[-1]), in the original row order, like the next two
    errors: Array  # float64 (point_count,)
    groups: Array  # float32 (point_count,)


@register_jitable
def get_record_size(rank: int, width: Any) -> Any:
    return (1 + rank) * (width + 1) + 1


@no_nrt_kernel
def _write_records(
    transformed: Array, order: Array, half_lengths: Array, unit_basis: Array, coefficients: Array, out: Array
) -> None:
    """Write the record of `transformed[order[slot]]` to `out[slot]`.

    `transformed` is float (row_count, part_count, >= width), `order` int32 (row_count,), and `out` float (row_count,
    record size). `half_lengths`, float64 (row_count,), is in multiples of the first vector. `unit_basis` (rank, width)
    and `coefficients` (rank + 1, rank) are float64 scratch. Givens rotations reduce each basis to echelon form, so that
    equal spans get equal, comparable bases.
    """
    rank, width = unit_basis.shape
    for slot in range(len(order)):
        row = _UINT64(order[slot])
        for dimension in range(width):
            out[slot, dimension] = transformed[row, 0, dimension]
        for vector in range(transformed.shape[1] - 1):
            for dimension in range(width):
                unit_basis[vector, dimension] = transformed[row, vector + 1, dimension]
        orthonormalise(unit_basis, coefficients)
        for pivot in range(rank):
            for lower in range(pivot + 1, rank if pivot < width else 0):
                norm = math.hypot(unit_basis[pivot, pivot], unit_basis[lower, pivot])
                if norm:
                    cosine, sine = unit_basis[pivot, pivot] / norm, unit_basis[lower, pivot] / norm
                    for dimension in range(width):
                        pivot_value = unit_basis[pivot, dimension]
                        lower_value = unit_basis[lower, dimension]
                        unit_basis[pivot, dimension] = cosine * pivot_value + sine * lower_value
                        unit_basis[lower, dimension] = cosine * lower_value - sine * pivot_value
            sign = -1.0 if unit_basis[pivot, min(pivot, width - 1)] < 0 else 1.0
            offset = _UINT64(width + pivot * (width + 1))
            for dimension in range(_UINT64(width)):
                out[slot, offset + dimension] = sign * unit_basis[pivot, dimension]
            out[slot, offset + _UINT64(width)] = 0
        out[slot, -1] = UNBOUNDED if half_lengths[row] > UNBOUNDED / 2 else half_lengths[row] * coefficients[-1, 0]
        out[slot, -2] = -out[slot, -1]


@inline_jit
def _compute_squared_residual(vector: Array, records: Array, row: int, rank: int) -> float:
    """Return the squared distance from `vector` to shape `records[row]`, with its anchor moved to the origin.

    Overwrites `vector`, float64 (width,), with the residual.
    """
    width = len(vector)
    half_length = load_element(records, row, records.shape[1] - 1)
    total = 0.0
    for offset in range(width, width + rank * (width + 1), width + 1):
        projection = 0.0
        for dimension in range(width):
            projection += vector[dimension] * load_element(records, row, offset + dimension)
        projection = min(max(projection, -half_length), half_length)
        for dimension in range(width):
            vector[dimension] -= projection * load_element(records, row, offset + dimension)
    for dimension in range(width):
        total += vector[dimension] * vector[dimension]
    return total


def _compute_mean_records(shapes: Array, nodes: Array, rank: int, width: int) -> tuple[Array, Array]:
    """Return each cell's mean anchor and vectors, shape (node_count, 1 + rank, width), and its mean half length."""
    starts, stops = nodes[:, [START, STOP]].astype(np.int64).T
    leaves = np.sort(starts[nodes[:, CHILD] == 0])
    totals = np.add.reduceat(shapes, leaves, dtype=np.float64)
    leaf_ranges = np.searchsorted(leaves, [starts, stops]).T.ravel()
    means = np.add.reduceat(np.pad(totals, [(0, 1), (0, 0)]), leaf_ranges)[::2] / (stops - starts)[:, None]
    columns = np.append(0, width + np.arange(rank) * (width + 1))[:, None] + np.arange(width)
    return np.ascontiguousarray(means[:, columns], shapes.dtype), means[:, -1].copy()


@no_nrt_kernel
def _compute_cell_spreads(
    shapes: Array, nodes: Array, cell_records: Array, rank: int, scratch: Array, cones: Array
) -> None:
    """Compute how far each cell's members deviate from its record in `cell_records`.

    `shapes` (shape_count, record size) and `cell_records` (node_count, record size) are float, `nodes` is the uint32
    node table, and `scratch` is float64 (width,). Writes the maximum distance to `cones[:, THICKNESS]`, and the maximum
    sine to `cones[:, TANGENT]`.
    """
    width = len(scratch)
    is_flat = shapes[0, -1] >= UNBOUNDED / 2
    for node in range(len(nodes)):
        start, stop = load_element(nodes, node, START), load_element(nodes, node, STOP)
        max_squared_distance = max_squared_sine = 0.0
        for slot in range(start, stop):
            # The farthest point of a segment is one of its ends. For a flat, use its distance to the cell's anchor.
            for end in range(-1, 0 if is_flat else 2, 2):
                projection = 0.0 if is_flat else end * load_element(shapes, slot, shapes.shape[1] - 1)
                for dimension in range(width):
                    anchor = np.float64(load_element(shapes, slot, dimension))
                    scratch[dimension] = anchor - load_element(cell_records, node, dimension)
                    scratch[dimension] += projection * load_element(shapes, slot, width + dimension)
                records = shapes if is_flat else cell_records
                squared_distance = _compute_squared_residual(scratch, records, slot if is_flat else node, rank)
                max_squared_distance = max(max_squared_distance, squared_distance)
            squared_sines = 0.0
            for vector in range(rank if is_flat else 0):
                for dimension in range(width):
                    scratch[dimension] = load_element(shapes, slot, width + vector * (width + 1) + dimension)
                squared_sines += _compute_squared_residual(scratch, cell_records, node, rank)
            max_squared_sine = max(max_squared_sine, squared_sines)
        cones[node, THICKNESS] = math.sqrt(max_squared_distance)
        cones[node, TANGENT] = math.sqrt(max_squared_sine)


@no_nrt_kernel
def compute_cell_maxima(values: Array, nodes: Array, maxima: Array) -> None:
    """Write each cell's maximum of `values`, float32 (slot_count,), to `maxima`, float32 (node_count,)."""
    for node in range(len(nodes) - 1, -1, -1):
        child = nodes[node, CHILD]
        if child:
            maxima[node] = max(maxima[child], maxima[child + 1])
        else:
            maxima[node] = -np.inf
            for slot in range(nodes[node, START], nodes[node, STOP]):
                maxima[node] = max(maxima[node], values[slot])


def _get_cell_maxima(values: Array, nodes: Array) -> Array:
    maxima = np.empty(len(nodes), np.float32)
    compute_cell_maxima(values.astype(np.float32), nodes, maxima)
    return maxima


def _encode_groups(hashes: Array) -> Array:
    """Return the top 24 bits of each group hash, which float32 holds exactly."""
    return (hashes >> np.uint64(40)).astype(np.float32)


def _split_rows(features: Array, groups: Array, leaf_rows: int) -> Splits:
    """Build a kd-tree over `features`, splitting by group first."""
    rows = np.column_stack([features, groups * _GROUP_SPACING]) if groups.any() else features
    rule = rules.SplitRule(rules.VARIANCE, rules.MEDIAN)
    return build_splits(np.ascontiguousarray(rows, np.float32), rule, leaf_rows, 2.0, np.random.default_rng(0))


def build_packets(transform: ShapeTransform, space: Shapes, values: Array, hashes: Array) -> Packets:
    """Transform the points in `values` and order them into packets. `hashes` holds each row's group hash."""
    transformed, errors = transform.apply(space, values)
    groups = _encode_groups(hashes)
    # Reversed, so that the partial leaf comes last.
    order = _split_rows(transformed[:, 0, : transform.widths[0]], groups, LANES).slots[::-1].astype(np.int32)
    return Packets(order, ByteMatrix.from_array(transformed[:, 0]), errors, groups)


def build_cell_tree(transform: ShapeTransform, space: Shapes, values: Array, hashes: Array) -> CellTree:
    """Transform the shapes in `values` and build their tree. `hashes` holds each row's group hash."""
    transformed, errors = transform.apply(space, values)
    groups = _encode_groups(hashes)
    rank = space.rank
    half_lengths = np.full(len(transformed), UNBOUNDED if space.form == FLAT else 1.0)
    coarse_width = transform.widths[0]

    def write_records(rows: Array, order: Array, half_lengths: Array, width: int, out: Array) -> None:
        _write_records(
            rows, order.astype(np.int32), half_lengths, np.zeros((rank, width)), np.zeros((rank + 1, rank)), out
        )

    coarse_records = np.empty((len(transformed), get_record_size(rank, coarse_width)), transform.dtype)
    write_records(transformed, np.arange(len(transformed)), half_lengths, coarse_width, coarse_records)
    # Weight each direction by the shape's extent along it, or by the points' radius if that is smaller.
    features = coarse_records[:, :-3].astype(np.float32)
    features[:, coarse_width:] *= np.minimum(coarse_records[:, -1:], transform.radius)
    splits = _split_rows(features, groups, MAX_LEAF_ROWS if len(transform.widths) > 1 else _SINGLE_LEVEL_LEAF_ROWS)
    order = splits.slots.astype(np.int32)
    nodes = splits.nodes.copy()

    record_counts = [len(transformed)] * len(transform.widths) + [len(nodes)]
    level_offsets = compute_offsets(get_record_size(rank, np.array([*transform.widths, coarse_width])) * record_counts)
    records = np.empty(level_offsets[-1], transform.dtype)
    *shapes, cells = (
        part.reshape(count, -1)
        for part, count in zip(np.split(records, level_offsets[1:-1]), record_counts, strict=True)
    )
    coarse_records.take(order, axis=0, out=shapes[0], mode="clip")
    for width, out in zip(transform.widths[1:], shapes[1:], strict=True):
        write_records(transformed, order, half_lengths, width, out)

    means, half_lengths = _compute_mean_records(shapes[0], nodes, rank, coarse_width)
    cones = np.empty((len(nodes), 5), np.float32)
    write_records(means, np.arange(len(nodes)), half_lengths, coarse_width, cells)
    _compute_cell_spreads(shapes[0], nodes, cells, rank, np.empty(coarse_width), cones)
    errors = errors[order]
    roundoff = transform.compute_roundoff(rank) if space.form == FLAT else 0.0
    sines = cones[:, TANGENT] * np.float64(_ROUNDING_MARGIN) + roundoff
    thickness = cones[:, THICKNESS] * _ROUNDING_MARGIN + 2 * _get_cell_maxima(errors, nodes)
    cones[:, SECANT] = _ROUNDING_MARGIN / np.sqrt(1 - np.minimum(sines, _MAX_SINE) ** 2)
    cones[:, THICKNESS] = np.where(sines < _MAX_SINE, thickness, UNBOUNDED)
    cones[:, TANGENT] = sines * cones[:, SECANT]
    cones[:, MIN_GROUP] = -_get_cell_maxima(-groups[order], nodes)
    cones[:, MAX_GROUP] = _get_cell_maxima(groups[order], nodes)
    float32_records, float64_records = (
        records if records.dtype == dtype else np.empty(0, dtype) for dtype in (np.float32, np.float64)
    )
    return CellTree(
        rank,
        np.array(transform.widths),
        level_offsets,
        float32_records,
        float64_records,
        order,
        errors.astype(np.float32),
        nodes,
        cones,
    )
