"""Higher probe factors for sparse queries, where one factor for all would concentrate the misses on them.

A query's sparsity is the k-th distance that a search of its nearest cell finds. The probe factor of the other queries
is then tuned lower, so the ramp costs far less than searching the sparse queries twice.
"""

from typing import NamedTuple, Self

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.planning.recall_test import STRATUM_TOLERANCE
from netjoin_workers.methods.base import SearchParameters

SPARSITY_PARAMETERS = SearchParameters(0.0, refine_factor=0.0)  # the nearest cell, without oversampling

_QUANTILES = 0.7, 0.9, 0.97, 0.99  # of the sparsity
_EXPONENTS = 0.0, 0.7, 1.0, 1.35  # of the tail's multiplier, at those quantiles
_TAIL_FRACTION = 0.1
_TUNED_MISS_FRACTION = 0.8  # of 1 - recall: the mean miss rate at which tuning usually ends
_TAIL_MISS_FRACTION = 0.63  # of a stratum's allowed miss rate: the rest is the margin that lets few rows prove it
_REFINED_CONCENTRATION = 1.85  # NN-descent recovers about 58% of all misses, but only 22% of those in sparse regions
_EXCESS_EXPONENT = 2.0  # of the tail's excess of misses: its probe factor must rise, and that of the others falls
_MIN_MULTIPLIER = 1.3  # a lower one does not repay the search for the sparsity
_MAX_MULTIPLIER = 4.0
_STEPS_PER_DOUBLING = 4  # multipliers are rounded, since some methods search each distinct probe factor separately


def choose_tail_multiplier(recalls: Array, search_radii: Array, target: float, is_refined: bool) -> float | None:
    """Return the multiplier of the sparsest queries' probe factor, or None if no ramp is needed.

    `recalls` and the true `search_radii` are a sample's. If `is_refined`, NN-descent will follow the search, and
    `recalls` are from before it.
    """
    misses = 1 - recalls
    tail = misses[search_radii >= np.quantile(search_radii, 1 - _TAIL_FRACTION, method="lower")]
    if not tail.any():
        return None
    concentration = max(tail.mean() - tail.std() / np.sqrt(len(tail)) / 2, 0) / misses.mean()
    tail_misses = concentration * (_REFINED_CONCENTRATION if is_refined else 1) * _TUNED_MISS_FRACTION * (1 - target)
    multiplier = (tail_misses / (_TAIL_MISS_FRACTION * (1 - target + STRATUM_TOLERANCE))) ** _EXCESS_EXPONENT
    return float(min(multiplier, _MAX_MULTIPLIER)) if multiplier >= _MIN_MULTIPLIER else None


class ProbeRamp(NamedTuple):
    """The probe factor's multiplier, as a piecewise linear function of a query's sparsity."""

    sparsities: Array
    multipliers: Array

    @classmethod
    def fit(cls, sparsities: Array, tail_multiplier: float) -> Self:
        return cls(np.quantile(sparsities, _QUANTILES), tail_multiplier ** np.array(_EXPONENTS))

    def compute_multipliers(self, sparsities: Array) -> Array:
        doublings = np.log2(np.interp(sparsities, self.sparsities, self.multipliers))
        return np.asarray(2 ** (np.round(_STEPS_PER_DOUBLING * doublings) / _STEPS_PER_DOUBLING))
