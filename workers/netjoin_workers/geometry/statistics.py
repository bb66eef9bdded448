"""Statistics of a sample, for the planner and the report."""

from typing import NamedTuple

import numpy as np

from netjoin_workers.core.ragged import Ragged, compute_offsets, expand_ranges
from netjoin_workers.geometry.bounds import compute_half_norms, compute_products
from netjoin_workers.jit import Array
from netjoin_workers.spaces.base import Space, Vectors
from netjoin_workers.spaces.pivots import compute_distance_matrix, compute_sample_divisor

# These sizes trade the precision of the estimates for planning time.
_QUERY_COUNT = 64
_NEIGHBOUR_COUNT = 8
_MAX_RESIDUAL_ROWS = 4096
_MAX_SAMPLE_ROWS = 1024
_BALL_COUNT = 4
_BALL_ROWS = 40
_BALL_SAMPLE_ROWS = 512
_MAX_TEXT_LENGTH = 400  # code points

_MEDIAN_TO_MEAN_RATIO = 0.95  # of the maximum-likelihood estimator's log ratios


class SampleStatistics(NamedTuple):
    rows: int
    intrinsic_dimension: float
    contrast: float  # the distance to a typical row of the same leaf, divided by that to the nearest sample row
    copies: float  # the fraction of rows that have a duplicate in the sample
    skew: float  # the size of the largest leaf, divided by the mean
    doubling_dimension: float | None = None  # of the right rows, in the metric itself

    def __str__(self) -> str:
        doubling = "" if self.doubling_dimension is None else f"doubling dimension {self.doubling_dimension:.1f}, "
        return (
            f"{self.rows:,} rows: intrinsic dimension {self.intrinsic_dimension:.1f}, {doubling}"
            f"contrast {self.contrast:.1f}, {self.copies:.0%} copies, skew {self.skew:.1f}"
        )


def compute_sample_statistics(residuals: Array, leaves: Array) -> SampleStatistics:
    """`residuals` are sample rows, in random order, minus the centres of their `leaves`."""
    leaf_sizes = np.bincount(leaves)
    queries = residuals[:_QUERY_COUNT]
    rows, leaves = residuals[:_MAX_RESIDUAL_ROWS], leaves[:_MAX_RESIDUAL_ROWS]
    costs = compute_half_norms(rows) - compute_products(queries, rows)
    costs[leaves[: len(queries), None] != leaves] = np.inf
    np.fill_diagonal(costs, np.inf)
    neighbours = np.argpartition(costs, min(_NEIGHBOUR_COUNT, len(rows)) - 1, axis=1)[:, :_NEIGHBOUR_COUNT]
    distances = np.sort(np.linalg.norm(rows[neighbours] - queries[:, None], axis=2), axis=1).astype(np.float64)
    has_all_neighbours = np.isfinite(np.take_along_axis(costs, neighbours, axis=1)).all(axis=1)
    positive = distances[has_all_neighbours & (distances[:, 0] > 0)]
    dimension = float(residuals.shape[1])
    contrast = 1.0
    if len(positive):
        # The maximum-likelihood estimate, from how fast the distances to the nearest rows grow. It takes the median,
        # so that a few queries with a near duplicate do not decide it.
        log_ratios = np.log(positive[:, -1:] / positive[:, :-1]).mean(axis=1)
        dimension = min(dimension, 1 / max(float(np.median(log_ratios)) / _MEDIAN_TO_MEAN_RATIO, 1e-9))
        contrast = float(np.sqrt(4 * np.median(compute_half_norms(rows))) / np.median(positive[:, 0]))
    duplicate_fraction = float(np.mean(has_all_neighbours & (distances[:, 0] == 0)))
    skew = float(leaf_sizes.max() / leaf_sizes.mean())
    return SampleStatistics(len(residuals), float(dimension), contrast, duplicate_fraction, skew)


def estimate_intrinsic_dimension(rows: Array) -> float:
    """Estimate it from a sample in random order, before the rows are assigned to leaves."""
    residuals = (rows[:_MAX_SAMPLE_ROWS] - rows[0]).astype(np.float32)
    return compute_sample_statistics(residuals, np.zeros(len(residuals), np.int64)).intrinsic_dimension


def _truncate_sample(space: Space, sample: Vectors) -> Vectors:
    """Return the first rows, with texts cut to prefixes, because a distance costs the product of two lengths."""
    rows = sample.take(slice(_MAX_SAMPLE_ROWS))
    if space.input_type != "text":
        return rows
    lengths = np.minimum(rows.values.lengths, _MAX_TEXT_LENGTH)
    items = rows.values.items[expand_ranges(rows.values.starts[:-1], lengths)]
    return space.prepare_rows(Ragged(items, compute_offsets(lengths)), "right")


def estimate_doubling_dimension(space: Space, sample: Vectors) -> float | None:
    """Estimate the base-2 logarithm of the number of balls of half the radius that cover a ball.

    That number is about the inverse of the fraction of a ball's pairs that are within half its radius. The balls, of
    two sizes, hold the sample rows nearest to a few others. They can show a dimension of up to 12.
    """
    sample = _truncate_sample(space, sample)
    divisor = compute_sample_divisor(space, sample)
    rows = sample.take(slice(_BALL_SAMPLE_ROWS // max(divisor // _BALL_COUNT, 1))).to_read_only()
    if not space.has_triangle_inequality or len(rows.norms) < _BALL_ROWS:
        return None
    pair_counts = np.full((2, 2), [[1.0], [2.0]])  # for each ball size: all pairs and near pairs, from a prior
    max_ball_rows = min(_BALL_ROWS, len(rows.norms) // 4)
    for centre_distances in compute_distance_matrix(space, rows, rows, np.arange(max(_BALL_COUNT // divisor, 1))):
        ball = np.flatnonzero(centre_distances > 0).astype(np.int32)
        ball = ball[np.argsort(centre_distances[ball], kind="stable")[:max_ball_rows]]
        outer, inner = np.tril_indices(len(ball), -1)
        all_distances = space.compute_distances(rows, rows, ball[inner], ball[outer])
        for size_index, ball_rows in enumerate((max_ball_rows, max_ball_rows // 4)):
            distances = all_distances[(outer < ball_rows) & (all_distances > 0)]
            half_radius = centre_distances[ball[:ball_rows]].max(initial=0) / (4 if space.is_squared else 2)
            pair_counts[size_index] += len(distances), np.count_nonzero(distances <= half_radius)
    return float(np.log2(pair_counts[:, 0] / pair_counts[:, 1]).max())


def estimate_match_fraction(
    space: Space, left: Vectors | None, right: Vectors, radius: float, count_copies: bool
) -> float:
    """Estimate the fraction of pairs within `radius`. If `left` is None, the pairs are of different rows of `right`."""
    untruncated_bytes = right.take(slice(_MAX_SAMPLE_ROWS)).values.nbytes
    right = _truncate_sample(space, right)
    queries = right if left is None else _truncate_sample(space, left)
    radius = radius * (right.values.nbytes / untruncated_bytes)
    divisor = compute_sample_divisor(space, right)
    matrix = compute_distance_matrix(
        space, queries.take(slice(_QUERY_COUNT // divisor)), right.take(slice(_MAX_SAMPLE_ROWS // divisor))
    )
    distances = matrix[np.not_equal(*np.indices(matrix.shape))] if left is None else matrix.ravel()
    is_match = (distances <= radius) & ((distances != 0) | count_copies)
    return float(is_match.mean()) if len(is_match) else 0.0
