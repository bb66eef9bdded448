"""Fit the job's projection to a sample: PCA, with a random rotation between checkpoints to balance the codes."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from netjoin_workers.geometry.bounds import compute_half_norms, compute_products
from netjoin_workers.geometry.transform import pad_width
from netjoin_workers.jit import Array

SAMPLE_ROWS = 4096
HELD_OUT_ROWS = 128
_MAX_SAMPLED_LEAVES = 48
_CANDIDATE_WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536)

# A narrower projection is considered only if it saves enough dimensions, and retains enough of near pairs' distances.
_MAX_WIDTH_FRACTION = 0.8
_MIN_RETAINED_VARIANCE = 0.7
_MIN_COARSE_RETAINED_VARIANCE = 0.55
# The cost of one axis for one row, in nanoseconds: rotation grows with the input dimensions, and packing is fixed.
_ROTATED_VALUES_PER_NANOSECOND = 45
_PACKING_NANOSECONDS = 15
# The candidate count grows as retained_variance ** -exponent. These limits keep single queries from deciding the mean.
_EXPONENT_RANGE = 4, 16
_MAX_CANDIDATE_GROWTH = 3000
# A small radius needs only the axes along which nearly all random pairs are far beyond it.
_NEAREST_PAIR_QUANTILE = 0.02
_SQUARED_RADIUS_MARGIN = 5
# An early exit pays for its test if enough dimensions follow it, and a typical pair is already out of range.
_MIN_SKIPPED_DIMENSIONS = 16
_EARLY_EXIT_MARGIN = 1.15
# The false positives for each query that make a projection too lossy: the larger of these.
_MAX_FALSE_POSITIVE_FRACTION = 0.02
_MAX_FALSE_POSITIVE_COUNT = 4


class Projection(NamedTuple):
    """The fields of the same names in `VectorTransform`."""

    axes: Array
    dimension_checkpoints: Array
    coarse_dimensions: int
    retained_variance: float = 1.0
    max_stretch: float = 1.0


def create_identity_projection(dimensions: int) -> Projection:
    width = pad_width(dimensions)
    return Projection(np.empty((dimensions, 0), np.float32), np.array([width]), width)


def select_leaf_sample(leaves: Array) -> Array:
    """Return indices of sample rows from only a few leaves. In a sample of many leaves, no rows would be neighbours."""
    uses_all_leaves = len(leaves) <= SAMPLE_ROWS or leaves.max() < _MAX_SAMPLED_LEAVES
    return np.flatnonzero(np.isin(leaves, leaves if uses_all_leaves else leaves[:_MAX_SAMPLED_LEAVES]))[:SAMPLE_ROWS]


def _compute_principal_axes(residuals: Array) -> Array:
    """Return the eigenvectors as columns, by descending variance."""
    norms = np.sqrt(2 * compute_half_norms(residuals))
    max_norm = np.median(norms) or 1.0  # neither outliers nor the distances between clusters should decide the axes
    clipped = residuals / np.maximum(norms, max_norm)[:, None]
    axes: Array = scipy.linalg.eigh(clipped.T @ clipped, driver="evd", check_finite=False)[1][:, ::-1]
    return axes


def _choose_checkpoints(near: Array, far: Array, rerank_nanoseconds: float, radius: float) -> tuple[Array, int, float]:
    """Return the dimension checkpoints, the coarse dimensions and the retained variance.

    near[i, j] and far[i, j] are the squared distances along the first j + 1 principal axes, from held-out row i to its
    nearest sample row and to a random one.
    """
    dimensions = near.shape[1]
    near_square = np.median(near[:, -1])
    fractions = near / near[:, -1:]
    # Each omitted axis multiplies the candidates to rerank, and more so the less near and far pairs differ. The mean
    # of that growth counts, not the median, because clusters may each lie along different axes.
    exponent = float(np.clip(4 / np.log(max(np.median(far[:, -1]) / near_square, 1.01)), *_EXPONENT_RANGE))
    growth = np.minimum(np.maximum(fractions, 0.01, dtype=np.float64) ** -exponent, _MAX_CANDIDATE_GROWTH).mean(axis=0)
    retained = np.minimum(growth ** (-1 / exponent), np.median(fractions, axis=0))

    def estimate_nanoseconds(width: int) -> float:
        axis_nanoseconds = dimensions / _ROTATED_VALUES_PER_NANOSECOND + _PACKING_NANOSECONDS
        return float(width * axis_nanoseconds + rerank_nanoseconds * growth[min(width, dimensions) - 1])

    reduced_widths = [
        end
        for end in _CANDIDATE_WIDTHS
        if end < _MAX_WIDTH_FRACTION * dimensions and retained[end - 1] > _MIN_RETAINED_VARIANCE
    ]
    width = min([*reduced_widths, pad_width(dimensions)], key=estimate_nanoseconds)
    if radius**2 < near_square / 4:  # so small a radius rejects pairs well before the last axis
        min_square = _SQUARED_RADIUS_MARGIN * radius**2
        for end in _CANDIDATE_WIDTHS:
            if end < width and np.quantile(far[:, end - 1], _NEAREST_PAIR_QUANTILE) > min_square:
                width = end
                break
    coarse_dimensions = next(
        (end for end in _CANDIDATE_WIDTHS if end <= width / 2 and retained[end - 1] > _MIN_COARSE_RETAINED_VARIANCE),
        width,
    )
    exit_square = _EARLY_EXIT_MARGIN * min(near_square, 2 * radius**2)
    early_exits = [
        end
        for end in _CANDIDATE_WIDTHS
        if end <= width - _MIN_SKIPPED_DIMENSIONS and np.median(far[:, end - 1]) > exit_square
    ]
    checkpoints = np.array(sorted({*early_exits, coarse_dimensions, width}))
    return checkpoints, coarse_dimensions, float(retained[min(width, dimensions) - 1])


def fit_projection(
    residuals: Array,
    leaves: Array,
    rerank_nanoseconds: float,
    radius: float,
    rng: np.random.Generator,
    training_residuals: Array | None = None,
) -> Projection:
    """Choose the axes, and how many of them to keep.

    `residuals` are sample rows, in random order, minus the centres of their `leaves`. The last few are held out.
    `rerank_nanoseconds` is the cost of one query's exact distances if no axis is omitted. No match is beyond `radius`.
    The axes are fitted to `training_residuals` if those are given.
    """
    dimensions = residuals.shape[1]
    query_count = min(HELD_OUT_ROWS, len(residuals) // 4)
    queries, query_leaves = residuals[-query_count:], leaves[-query_count:]
    rows, row_leaves = residuals[:-query_count], leaves[:-query_count]
    principal_axes = _compute_principal_axes(rows if training_residuals is None else training_residuals)

    costs = compute_half_norms(rows) - compute_products(queries, rows)
    costs[query_leaves[:, None] != row_leaves] = np.inf
    near, far = (
        np.cumsum(((queries - others) @ principal_axes) ** 2, axis=1) + 1e-30
        for others in (rows[costs.argmin(axis=1)], rows[: len(queries)])
    )
    checkpoints, coarse_dimensions, retained_variance = _choose_checkpoints(near, far, rerank_nanoseconds, radius)

    width = checkpoints[-1]
    axes = np.zeros((dimensions, width), np.float32)
    for start, stop in zip([0, *checkpoints[:-1]], checkpoints, strict=True):
        rotation = np.linalg.qr(rng.standard_normal((stop - start, stop - start), np.float32))[0]
        block = principal_axes[:, start:stop]
        axes[:, start:stop] = block @ rotation[: block.shape[1]]
    exact_axes = axes.astype(np.float64)
    gram = exact_axes.T @ exact_axes if width <= dimensions else exact_axes @ exact_axes.T
    max_stretch = np.sqrt(np.abs(gram).sum(axis=1).max()) * (1 + 1e-9)  # Gershgorin's bound
    return Projection(axes, checkpoints, coarse_dimensions, retained_variance, float(max_stretch))


def is_too_lossy(axes: Array, queries: Array, rows: Array, radius: float) -> bool:
    """Return whether many rows are nearer to a query after projection than its nearest row is before it.

    That happens if queries are far from all rows, as under metric="dot" with rows of very different norms.
    """

    def compute_half_squares(left: Array, right: Array) -> Array:
        half_norm_sums = compute_half_norms(left)[:, None] + compute_half_norms(right)
        return np.asarray(half_norm_sums - compute_products(left, right))

    queries, rows = queries - rows[0], rows - rows[0]
    thresholds = np.minimum(compute_half_squares(queries, rows).min(axis=1, keepdims=True), radius**2 / 2)
    false_positive_count = np.count_nonzero(compute_half_squares(queries @ axes, rows @ axes) < thresholds)
    max_per_query = max(_MAX_FALSE_POSITIVE_FRACTION * len(rows), _MAX_FALSE_POSITIVE_COUNT)
    return bool(false_positive_count > max_per_query * len(queries))
