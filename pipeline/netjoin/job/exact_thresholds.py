"""Selecting the queries that an approximate search serves badly, so that they are joined exactly instead."""

import math
from typing import NamedTuple, Self

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin_workers.geometry.bounds import compute_half_norms
from netjoin_workers.shards.query_block import NO_PRIMARY_SHARD, QueryBlock

_TAIL_FRACTION = 0.05  # of the tuning sample
_TAIL_FACTOR = 2.0  # each threshold lies this far beyond the quantile at which that tail starts
_HARMLESS_RESIDUAL_RATIO = 0.25


def compute_residuals(queries: QueryBlock) -> Array:
    """Return each query's distance from the span of the principal axes through its leaf's centre."""
    transform = queries.transform
    squared_residuals = np.zeros(len(queries), np.float32)
    if not transform.axes.size or transform.width >= len(transform.axes):
        return squared_residuals
    leaves, starts, counts = np.unique(queries.leaves, return_index=True, return_counts=True)
    for leaf, start, count in zip(leaves, starts, counts, strict=True):
        block = slice(start, start + count)
        lengths = transform.get_lengths(queries.errors[block], leaf)
        squared_residuals[block] = lengths**2 - 2 * compute_half_norms(queries.coordinates[block])
    return np.asarray(np.sqrt(np.maximum(squared_residuals, 0)))


class ExactThresholds(NamedTuple):
    """Limits on a query's search radius, which is its k-th distance in the embedded space."""

    max_radius: float
    # Cells are probed within a multiple of the radius. In a very tight cluster that can omit the query's own cell.
    min_radius: float = 0.0
    # Of residual to radius. Codes hold only the axes, so they cannot rank neighbours that differ outside them.
    max_residual_ratio: float = math.inf

    @classmethod
    def fit(cls, search_radii: Array, residuals: Array) -> Self:
        """Return the thresholds for a sample with these true search radii."""
        max_radius = _TAIL_FACTOR * float(np.quantile(search_radii, 1 - _TAIL_FRACTION, method="higher"))
        if not (positive := search_radii > 0).any():
            return cls(max_radius)
        min_radius = float(np.quantile(search_radii[positive], _TAIL_FRACTION, method="lower")) / _TAIL_FACTOR
        ratio = float(np.quantile(residuals[positive] / search_radii[positive], 1 - _TAIL_FRACTION, method="higher"))
        return cls(max_radius, min_radius, max(_TAIL_FACTOR * ratio, _HARMLESS_RESIDUAL_RATIO))

    def select_queries(self, queries: QueryBlock, bounds: Array, residuals: Array) -> Array:
        """Return a mask of the queries to join exactly, given upper `bounds` on their k-th distances."""
        radii = queries.compute_search_radius(bounds)
        is_outlier = (radii > self.max_radius) | np.isinf(bounds) | (queries.primary_shards == NO_PRIMARY_SHARD)
        is_unreliable = (radii < self.min_radius) | (residuals / self.max_residual_ratio > radii)
        return np.asarray(is_outlier | (is_unreliable & (radii > 0)))
