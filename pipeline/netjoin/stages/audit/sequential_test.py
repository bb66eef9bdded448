"""The test of one stratum's recall: when it has passed, when it has failed, and how many more rows to draw."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.job.strata.definition import MIN_FRACTION, Stratum
from netjoin.planning import recall_test

type Status = Literal["proved", "screened", "few_matches"]

_SCREEN_ROW_COUNT = 10  # for each region of 1% or more. A proof of every region would take thousands of rows
_FULL_SCREEN_FRACTION = 0.01

# The test that few of a stratum's rows have a match.
_SIZE_RISK_FRACTION = 0.1
_SIZE_STAKE = 0.7
_MIN_UNMATCHED_FRACTION = 0.01

_PRIOR_ROW_COUNT = 10  # the weight of the job's recall in the estimate of a stratum's
_ROW_COUNT_MARGIN = 1.15  # so that a draw of the estimated size usually suffices

# The rows drawn, from one round to the next.
_MIN_GROWTH = 1.4
_MAX_GROWTH = 3.0
_MAX_FIRST_ROW_COUNT = 100


def _get_screen_row_count(region: Stratum) -> int:
    return math.ceil(_SCREEN_ROW_COUNT * min(region.fraction / _FULL_SCREEN_FRACTION, 1))


def _get_standard_error(values: Array) -> float:
    return float(values.std() / math.sqrt(len(values)))


@dataclass(frozen=True)
class SequentialTest:
    """Its methods take the `recalls` of rows drawn uniformly from the stratum: NaN for a row without a true match."""

    target: float
    risk: float
    stake: float
    prior_recalls: Array  # of the job's rows that have a match; they size the draws, and prove nothing

    def get_status(self, stratum: Stratum, recalls: Array) -> Status | None:
        """Return how the stratum has passed, or None if it has not."""
        unmatched = np.isnan(recalls)
        if len(matched := recalls[~unmatched]):
            if recall_test.passes(matched, self.target, self.stake, (1 - _SIZE_RISK_FRACTION) * self.risk):
                return "proved"
            if matched.mean() - _get_standard_error(matched) < self.target:
                return None
        if stratum.feature == "region" and len(recalls) >= _get_screen_row_count(stratum):
            return "screened"
        min_unmatched = max(1 - MIN_FRACTION / stratum.fraction, _MIN_UNMATCHED_FRACTION)
        risk = _SIZE_RISK_FRACTION * self.risk
        if unmatched.any() and recall_test.passes(unmatched.astype(float), min_unmatched, _SIZE_STAKE, risk):
            return "few_matches"
        return None

    def estimate_row_count(self, stratum: Stratum, recalls: Array) -> float:
        """Return the total to draw before testing the stratum again, or inf if its recall is too low."""
        matched = recalls[~np.isnan(recalls)]
        if len(matched) >= _SCREEN_ROW_COUNT and matched.mean() + 2 * _get_standard_error(matched) < self.target:
            return math.inf
        if stratum.feature == "region":
            screen_row_count = _get_screen_row_count(stratum)
            return screen_row_count if len(recalls) < screen_row_count else _MAX_GROWTH * len(recalls)
        growth = recall_test.compute_log_growth(self.prior_recalls, self.target, self.stake)
        if len(matched):
            weight = len(matched) / (len(matched) + _PRIOR_ROW_COUNT)
            growth += weight * (recall_test.compute_log_growth(matched, self.target, self.stake) - growth)
        proof_rows = -math.log(self.risk) / growth if growth > 0 else math.inf
        proof_rows = min(_ROW_COUNT_MARGIN * proof_rows, max(_MAX_GROWTH * len(matched), _MAX_FIRST_ROW_COUNT))
        if len(matched) >= _MAX_FIRST_ROW_COUNT / 2:  # at least what a recall one standard error higher would take
            optimistic_growth = growth + _get_standard_error(matched) / self.target
            proof_rows = (
                max(proof_rows, -math.log(self.risk) / optimistic_growth) if optimistic_growth > 0 else math.inf
            )
        match_rate, min_match_rate = (len(matched) + 1) / (len(recalls) + 1), MIN_FRACTION / stratum.fraction
        row_count = proof_rows / match_rate
        if match_rate < min_match_rate:
            exemption_rows = -math.log(_SIZE_RISK_FRACTION * self.risk) / (_SIZE_STAKE * (min_match_rate - match_rate))
            row_count = min(row_count, _ROW_COUNT_MARGIN * exemption_rows)
        return max(row_count, _MIN_GROWTH * len(recalls))
