"""The transform that the cone search applies to both sides: centre on the points, scale, and project with PCA.

Projection never increases a point-to-shape distance, so a transformed distance, less both rows' errors, is a lower
bound.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from netjoin_workers.core.batching import split_range
from netjoin_workers.geometry.pca import fit_projection
from netjoin_workers.jit import Array, make_read_only, no_nrt_kernel
from netjoin_workers.partitioners.tree import compute_median_row
from netjoin_workers.spaces.base import Side, Vectors
from netjoin_workers.spaces.shapes import Shapes
from netjoin_workers.spaces.shapes.byte_matrix import ByteMatrix, load_row
from netjoin_workers.spaces.shapes.compensated import ANCHOR, HIGH, compute_norm, orthonormalise
from netjoin_workers.spaces.shapes.distances import BALL, FLAT, Workspace
from netjoin_workers.spaces.sums import compute_inner_product

UNBOUNDED = 1e18  # as an error or a radius, it exceeds every transformed distance
_MAX_COORDINATE = 1e15  # a row beyond this is moved to the centre, with an error of UNBOUNDED
_VALUES_PER_BATCH = 1 << 18  # bounds the scratch memory of `apply`
_COARSE_WIDTH = 16  # dimensions of the first test, which every scored pair pays for
_MIN_WIDTH_RATIO = 3  # each test starts again from dimension 0, so similar widths would repeat work
_MIN_PCA_ROWS = 256  # a smaller side does not amortise the projection of the other side
_PCA_COST_IN_PAIRS = 20  # per squared dimension; a join with fewer pairs does not amortise the fit
_MAX_FLOAT64_CODIMENSION = 4  # up to this, neighbours are too near for float32 to distinguish
_FLOAT32_ERROR_MARGIN = 8  # the neighbour distance must exceed the float32 error by this factor
# Sample sizes. They trade planning time against the speed of the search, and cannot change an exact result.
_PCA_SAMPLE_ROWS = 2048
_SCALE_SAMPLE_ROWS = 256
_DISTANCE_SAMPLE_POINTS = 16
_DISTANCE_SAMPLE_SHAPES = 128


@no_nrt_kernel
def _centre_rows(
    values: ByteMatrix, centre: Array, scale: float, workspace: Workspace, out: Array, statistics: Array
) -> None:
    """Centre and scale each row of `values`. `centre` is float64 (dimensions,).

    Writes `out`, float32 or float64 (row_count, 1 + vector_count, dimensions): a point; or a flat's point nearest to
    the centre and its orthonormal basis; or a segment's midpoint and half vector. Writes `statistics`, float64
    (row_count, 3): the row's extent from the centre, its anchor's distance from the centre, and its basis's error
    amplification.
    """
    form, rows, unit_basis, coefficients, _ = workspace
    vector_count = out.shape[1] - 1
    for row in range(len(out)):
        load_row(values, row, 0, rows, ANCHOR, len(centre))
        for dimension in range(len(centre)):
            rows[HIGH, dimension] = rows[ANCHOR, dimension] - centre[dimension]
        statistics[row, 1] = compute_norm(rows, HIGH)
        statistics[row, 2] = 1.0
        extent = 0.0
        factor = 1.0
        for vector in range(vector_count):
            load_row(values, row, (vector + 1) * len(centre), unit_basis, vector, len(centre))
        if vector_count:
            if form == FLAT:
                statistics[row, 2] = orthonormalise(unit_basis, coefficients)
            else:
                for dimension in range(len(centre)):
                    unit_basis[0, dimension] = (unit_basis[0, dimension] - rows[ANCHOR, dimension]) / 2
                extent = compute_norm(unit_basis, vector_count - 1)
                factor = scale
        for vector in range(vector_count):
            projection = compute_inner_product(unit_basis, vector, rows, HIGH) if form == FLAT else -1.0
            for dimension in range(len(centre)):
                rows[HIGH, dimension] -= projection * unit_basis[vector, dimension]
                out[row, vector + 1, dimension] = unit_basis[vector, dimension] * factor
        for dimension in range(len(centre)):
            out[row, 0, dimension] = rows[HIGH, dimension] * scale
        statistics[row, 0] = compute_norm(rows, HIGH) + extent


class ShapeTransform(NamedTuple):
    """Centring, scaling and projection, with the error bounds that they need."""

    centre: Array
    scale: float  # a power of two
    axes: Array  # (dimensions, widths[-1]); without columns, rows are not projected
    stretch: float = 1.0  # the maximum factor by which `axes` lengthen a vector
    widths: tuple[int, ...] = ()  # ascending; a pair is tested in each of these prefixes of the dimensions
    dtype: str = "float64"
    radius: float = 1.0  # the 90th percentile of the transformed points' norms

    def compute_roundoff(self, rank: int) -> float:
        """Return a row's maximum error, as a fraction of its distance from the centre.

        That distance also bounds how far along a flat a point's projection lies.
        """
        rotation_error = (len(self.axes) + 2) * math.sqrt(self.widths[-1]) if self.axes.size else 0
        min_roundoff = 2.0**-44 if rank == 1 else 2.0**-30  # allows for ill-conditioned bases
        return (1 + rank) * max(
            (rotation_error + 4) * float(np.finfo(self.dtype).epsneg) * 1.02, min_roundoff * len(self.axes)
        )

    def apply(self, space: Shapes, values: Array) -> tuple[Array, Array]:
        """Return the transformed rows, laid out as by `_centre_rows`, and each row's error, plus a ball's radius."""
        holds_shapes = space.holds_shapes(values)
        dimensions = space.dimensions
        part_count = 1 + space.rank if holds_shapes and space.form != BALL else 1
        transformed = np.empty((len(values), part_count, self.widths[-1]), self.dtype)
        statistics = np.empty((len(values), 3))
        batch_rows = max(_VALUES_PER_BATCH // (part_count * dimensions), 64)
        workspace = space.create_workspace()
        scratch = np.empty((min(batch_rows, len(values)), part_count, dimensions), self.dtype)
        with np.errstate(all="ignore"):
            for batch in split_range(len(values), batch_rows):
                centred = scratch[: batch.stop - batch.start] if self.axes.size else transformed[batch]
                _centre_rows(
                    ByteMatrix.from_array(values[batch]),
                    make_read_only(self.centre),
                    self.scale,
                    workspace,
                    centred,
                    statistics[batch],
                )
                if self.axes.size:
                    np.matmul(
                        centred.reshape(-1, dimensions), self.axes, out=transformed[batch].reshape(-1, self.widths[-1])
                    )
            extents = statistics[:, 0] * self.scale
            anchor_distances = statistics[:, 1] * self.scale
            basis_errors = statistics[:, 2] * 2.0**-48
            errors = self.compute_roundoff(space.rank) * extents + space.rank * basis_errors * anchor_distances + 1e-15
            if holds_shapes and space.form == BALL:
                errors += values[:, dimensions].astype(np.float64) * (self.scale * self.stretch)
        is_out_of_range = ~(
            (extents < _MAX_COORDINATE)
            & (errors < _MAX_COORDINATE)
            & (4 * space.rank * basis_errors < self.compute_roundoff(space.rank))
        )
        transformed[is_out_of_range] = 0
        errors[is_out_of_range] = UNBOUNDED
        return transformed, errors


def _estimate_neighbour_distance(space: Shapes, points: Vectors, shapes: Vectors) -> float:
    """Return the median distance from a few sample points to their nearest sample shape."""
    points = points.take(slice(_DISTANCE_SAMPLE_POINTS))
    shapes = shapes.take(slice(_DISTANCE_SAMPLE_SHAPES))
    pairs = np.indices([len(points.values), len(shapes.values)], np.int32)
    distances = space.compute_distances(points, shapes, *pairs.reshape(2, -1)).reshape(pairs[0].shape)
    return float(np.median(distances.min(axis=1)))


def _add_principal_axes(transform: ShapeTransform, space: Shapes, sample: Array) -> ShapeTransform:
    """Return `transform` with as many principal axes as reduce the cost, or unchanged if none do."""
    rng = np.random.default_rng(0)
    dimensions = space.dimensions
    projection = fit_projection(
        rng.permutation(sample), np.zeros(len(sample), np.int64), 10 * space.width, UNBOUNDED, rng
    )
    # Past a sixth of the dimensions, projecting costs more than testing the survivors on their stored values.
    max_width = 0.8 * dimensions if space.rank > 1 or space.form == BALL else dimensions / 6
    checkpoints = [width for width in projection.dimension_checkpoints.tolist() if width <= max_width]
    if not checkpoints:
        return transform
    widths = checkpoints[-1:]
    axes = projection.axes[:, : checkpoints[-1]].copy()
    for width in reversed([min(checkpoints[0] // 2, _COARSE_WIDTH), *checkpoints]):
        if _MIN_WIDTH_RATIO * width <= widths[0]:
            widths = [width, *widths]
    # `fit_projection` mixes the leading axes. Order them by variance, so that a prefix of them is useful.
    coarse_axes = axes[:, : checkpoints[0]]
    coarse_axes[:] = coarse_axes @ np.linalg.eigh(np.cov((sample @ coarse_axes).T))[1][:, ::-1]
    return transform._replace(axes=axes, stretch=projection.max_stretch * (1 + 1e-5), widths=tuple(widths))


def fit_shape_transform(space: Shapes, samples: Mapping[Side, Vectors], row_counts: tuple[int, int]) -> ShapeTransform:
    """Fit the transform to a sample of each side. `row_counts` holds the sizes of the two inputs."""
    points, shapes = sorted(samples.values(), key=lambda sample: sample.values.shape[1])
    dimensions = space.dimensions
    centre = compute_median_row(points.values).astype(np.float64)
    neighbour_distance = _estimate_neighbour_distance(space, points, shapes)
    offsets = points.values[:_SCALE_SAMPLE_ROWS] - centre
    typical_offset = max(np.median(np.abs(offsets).max(axis=1)), neighbour_distance) or 1.0
    scale = math.ldexp(1.0, min(max(-math.frexp(typical_offset)[1], -1000), 1000))
    widths = [_COARSE_WIDTH, dimensions] if dimensions > 2 * _COARSE_WIDTH else [dimensions]
    scaled_offsets = np.clip(offsets, -_MAX_COORDINATE / scale, _MAX_COORDINATE / scale) * scale
    radius = float(np.quantile(np.linalg.norm(scaled_offsets, axis=1), 0.9))
    transform = ShapeTransform(
        centre, scale, np.empty((dimensions, 0), np.float32), 1.0, tuple(widths), "float32", radius
    )
    amortises_pca = (
        min(row_counts) >= _MIN_PCA_ROWS and row_counts[0] * row_counts[1] > _PCA_COST_IN_PAIRS * dimensions**2
    )
    if len(widths) > 1 and amortises_pca:
        point_sample = points.values[: _PCA_SAMPLE_ROWS // 2]
        sample = point_sample, shapes.values[: _PCA_SAMPLE_ROWS - len(point_sample)]
        transform = _add_principal_axes(
            transform, space, np.concatenate([transform.apply(space, values)[0][:, 0] for values in sample])
        )
    # In few dimensions, or in widely separated clusters, float32 cannot distinguish neighbours.
    cancellation_error = math.sqrt(compute_cancellation_bound(space.rank, transform.widths[-1]))
    relative_error = transform.compute_roundoff(space.rank) + cancellation_error
    if (
        dimensions - space.rank <= _MAX_FLOAT64_CODIMENSION
        or _FLOAT32_ERROR_MARGIN * relative_error * radius > neighbour_distance * scale
    ):
        return transform._replace(axes=transform.axes.astype(np.float64), dtype="float64")
    return transform


@register_jitable
def compute_cancellation_bound(rank: int, width: int) -> float:
    """Return the microkernel's maximum error in a squared distance, relative to the squared distance to the anchor."""
    return (2 * rank + 1) * (width + 8) * 2.0**-23
