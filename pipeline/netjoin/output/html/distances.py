"""The histogram of a result's distances. A sample determines the bins, and the counts are exact."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.output.format_v1 import ReportView
from netjoin.output.html.protocol import ReadableResult

_SAMPLE_ROWS = 100_000
_MAX_SAMPLE_PARTS = 16
_MAX_BINS = 60
_RANGE_QUANTILES = 0.001, 0.999  # outliers go in the end bins, and do not stretch the axis
_LOG_RANGE_QUANTILE = 0.005  # of the positive distances, where a logarithmic axis starts
_LONG_TAIL_RATIO = 15  # of the upper quantile to the median; beyond it, nearly all would be in the first linear bin
# A narrower linear bin would be lost in rounding, or underflow.
_MIN_RELATIVE_BIN_WIDTH = 1e-13
_MIN_BIN_WIDTH = 1e-300
_RANK_BITS = 32


@dataclass(frozen=True)
class DistanceHistogram:
    """Bin i counts distances in (edges[i - 1], edges[i]], inclusive like a radius. The last bin counts the rest."""

    edges: Array
    is_logarithmic: bool
    pair_counts: Array
    nearest_counts: Array  # of pairs with rank 1
    row_counts_by_rank: Array  # element i is the number of left rows with at least 2**i matches
    min_distance: float
    max_distance: float


def _read_distances(result: ReadableResult, part_step: int = 1) -> Iterator[tuple[Array, Array]]:
    """Yield batches of distances and ranks. For `dedup`, these are the dropped rows, with rank 1."""
    is_dedup = ReportView(result.report).dedup_options
    for batch in result.to_batches(["distance", "keep" if is_dedup else "rank"], part_step):
        columns = [column.to_numpy(zero_copy_only=False) for column in batch.drop_null().columns]
        if is_dedup:
            distances = columns[0][~columns[1]]
            ranks = np.ones(len(distances), np.int32)
        else:
            distances, ranks = columns
        if len(distances):
            yield distances, ranks


def _sample_distances(result: ReadableResult) -> Array:
    rng = np.random.default_rng(0)
    initial_step = len(result.parts) // _MAX_SAMPLE_PARTS + 1
    fraction = min(_SAMPLE_ROWS * initial_step / max(len(result), 1), 1)
    for step in dict.fromkeys([initial_step, 1]):  # the skipped parts may hold all the matches
        samples = [
            distances
            if fraction == 1
            else rng.choice(distances, math.ceil(fraction * len(distances) * step / initial_step), replace=False)
            for distances, _ in _read_distances(result, step)
        ]
        if samples:
            return np.concatenate(samples)
    return np.empty(0)


def _choose_edges(sample: Array) -> tuple[Array, bool]:
    """Return bin edges that are round numbers, to be typed as a radius, and whether they are logarithmic."""
    sample = sample[np.isfinite(sample)]
    distinct = np.unique(sample)
    if len(distinct) <= _MAX_BINS and (len(distinct) < 2 or not (distinct % 1).any()):
        return distinct, False
    low, high = np.quantile(sample, _RANGE_QUANTILES, method="nearest")
    if low >= high:
        low, high = distinct[[0, -1]]
    positive = sample[sample > 0]
    if low >= 0 and high > _LONG_TAIL_RATIO * np.median(positive):
        edges = _compute_logarithmic_edges(np.quantile(positive, _LOG_RANGE_QUANTILE), high)
        return np.unique([0.0, *edges] if low == 0 else edges), True
    return np.unique(_compute_linear_edges(low, high)), False


def _compute_logarithmic_edges(low: float, high: float) -> list[float]:
    """Return edges with two significant digits, a multiple of a tenth of a decade apart."""
    log_low, log_high = math.log10(low), math.log10(high)
    step = math.ceil(10 * (log_high - log_low) / _MAX_BINS) / 10
    exponents = np.arange(math.floor(log_low / step), math.ceil(log_high / step) + 1) * step
    return [float(f"{10**exponent:.2g}") for exponent in exponents]


def _compute_linear_edges(low: float, high: float) -> list[float]:
    """Return multiples of a bin width that is 1, 2 or 5 times a power of 10."""
    magnitude = max(abs(low), abs(high))
    min_width = max(high / _MAX_BINS - low / _MAX_BINS, _MIN_RELATIVE_BIN_WIDTH * magnitude, _MIN_BIN_WIDTH)
    decade = 10.0 ** math.floor(math.log10(min_width))
    width = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= min_width)
    return [float(f"{index * width:.15g}") for index in range(math.ceil(low / width), math.ceil(high / width) + 1)]


def _count_by_bin(distances: Array, edges: Array) -> Array:
    return np.diff(np.searchsorted(np.sort(distances), edges, side="right"), prepend=0, append=len(distances))


def compute_histogram(result: ReadableResult) -> DistanceHistogram | None:
    """Return the histogram, or None if `result` has no distances."""
    if "distance" not in result.schema.names or not len(sample := _sample_distances(result)):
        return None
    edges, is_logarithmic = _choose_edges(sample)
    pair_counts, nearest_counts = np.zeros((2, len(edges) + 1), np.int64)
    row_counts_by_rank = np.zeros(_RANK_BITS, np.int64)
    min_distance, max_distance = math.inf, -math.inf
    for distances, ranks in _read_distances(result):
        pair_counts += _count_by_bin(distances, edges)
        nearest_counts += _count_by_bin(distances[ranks == 1], edges)
        for exponent in range(int(ranks.max()).bit_length()):
            row_counts_by_rank[exponent] += np.count_nonzero(ranks == 1 << exponent)
        min_distance = min(min_distance, float(distances.min()))
        max_distance = max(max_distance, float(distances.max()))
    return DistanceHistogram(
        edges, is_logarithmic, pair_counts, nearest_counts, row_counts_by_rank, min_distance, max_distance
    )
