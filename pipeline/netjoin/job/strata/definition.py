"""Strata: sets of left rows, each an interval of one feature."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.job.context import JobContext
from netjoin.job.store_keys import ShardKey
from netjoin.job.strata.features import load_features
from netjoin.storage import Columns

MIN_FRACTION = 0.005  # of the left rows. Half of 1%, since under dedup only the later row of a pair has a match
# The quantiles at which each ordered feature is cut. A cluster that the search treats differently lies in a tail.
_QUANTILES = {
    "density": (0.01, 0.04, 0.15, 0.85, 0.96, 0.99),
    "residual": (0.96, 0.99),
}
_CATEGORICAL_FEATURES = "group", "region"


class Stratum(NamedTuple):
    """The left rows whose `feature` is in (low, high]."""

    feature: str
    label: str
    fraction: float
    low: float
    high: float

    def select_rows(self, features: Columns) -> Array:
        if self == ADDED:
            return np.ones(len(features["row"]), bool)
        return np.asarray((features[self.feature] > self.low) & (features[self.feature] <= self.high))


ADDED = Stratum("added", "matches among the added rows", 1.0, -math.inf, math.inf)
"""Every left row, evaluated only on its matches among the rows added to an index since its shards were built."""


class QuerySubset(NamedTuple):
    """The queries in any of `strata`, by the features that attempt number `attempt` stored."""

    strata: list[Stratum]
    attempt: int

    def select_queries(self, job: JobContext, shard_key: ShardKey) -> tuple[Array, Array]:
        """Return their ascending indices in a query shard, and their upper bounds."""
        features = load_features(job.for_attempt(self.attempt), shard_key)
        mask = np.zeros(len(features["row"]), bool)
        for stratum in self.strata:
            mask |= stratum.select_rows(features)
        query_indices, first_copies = np.unique(features["query_index"][mask], return_index=True)
        return query_indices.astype(np.int64), features["bound"][mask][first_copies]


def _split_by_quantile(feature: str, values: Array) -> list[Stratum]:
    values = np.sort(values)
    edges = [-math.inf, *np.unique(np.quantile(values, _QUANTILES[feature], method="lower")).tolist(), math.inf]
    ranks = (np.searchsorted(values, edges, side="right") / len(values)).tolist()
    return [
        Stratum(feature, f"percentiles {100 * start:.0f} to {100 * stop:.0f}", stop - start, low, high)
        for (low, high), (start, stop) in zip(pairwise(edges), pairwise(ranks), strict=True)
    ]


def _split_by_value(feature: str, values: Array) -> list[Stratum]:
    distinct_values, counts = np.unique(values, return_counts=True)
    return [
        Stratum(feature, f"{feature} {value}" if value >= 0 else "small groups", count / len(values), value - 1, value)
        for value, count in zip(distinct_values.tolist(), counts.tolist(), strict=True)
    ]


def define_strata(features: Columns) -> list[Stratum]:
    """Return the strata of a uniform sample's `features`. A feature that is constant gives none."""
    strata = [stratum for name in _QUANTILES for stratum in _split_by_quantile(name, features[name])]
    strata += [stratum for name in _CATEGORICAL_FEATURES for stratum in _split_by_value(name, features[name])]
    return [stratum for stratum in strata if MIN_FRACTION <= stratum.fraction < 1]
