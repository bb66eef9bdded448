"""An anytime-valid test that the mean recall is at least a target: a test martingale, or "testing by betting".

The wealth starts at 1, and each fresh row multiplies it by 1 + stake * (recall / target - 1). If the mean recall is at
most the target, the wealth is a supermartingale, so by Ville's inequality it ever reaches 1 / risk with probability at
most `risk`. The test may therefore be repeated after every draw.
"""

import math

import numpy as np

from netjoin.common.arrow_arrays import Array

RISK = 0.01
STRATUM_TOLERANCE = 0.1  # how far the recall of a stratum may be below the target for the mean

_MIN_STRATUM_TARGET = 0.01  # the wealth divides by the target
_FULL_STAKE_WEIGHT = 0.8  # of the wealth. The rest uses a lower stake, which can prove a mean just above the target
_LOW_STAKE_DIVISOR = 3
_STAKES = np.geomspace(0.02, 0.97, 16)  # fractions of the wealth that a row with recall 0 would lose
_MARGIN_STEPS = 40  # between the target and 1


def get_attempt_risk(attempt: int) -> float:
    """Return the risk of an attempt, counted from 0. The geometric series sums to RISK."""
    return RISK * 0.8 * 0.2**attempt


def get_stratum_target(target: float) -> float:
    return max(target - STRATUM_TOLERANCE, _MIN_STRATUM_TARGET)


def compute_log_growth(recalls: Array, target: float, stake: float) -> float:
    """Return the mean growth of the log wealth for each row."""
    return float(np.log1p(stake * (recalls / target - 1)).mean())


def select_stake(recalls: Array, target: float) -> float:
    """Return the stake under which the wealth grows fastest on rows like these."""
    return float(max(_STAKES, key=lambda stake: compute_log_growth(recalls, target, stake)))


def passes(recalls: Array, target: float, stake: float, risk: float) -> bool:
    """Return whether `recalls` prove a mean of at least `target`. `stake` must be chosen before they are drawn."""
    full_log_wealth = len(recalls) * compute_log_growth(recalls, target, stake)
    low_log_wealth = len(recalls) * compute_log_growth(recalls, target, stake / _LOW_STAKE_DIVISOR)
    log_wealth = np.logaddexp(
        full_log_wealth + math.log(_FULL_STAKE_WEIGHT), low_log_wealth + math.log(1 - _FULL_STAKE_WEIGHT)
    )
    return bool(log_wealth >= -math.log(risk))


def compute_min_row_count(target: float, risk: float) -> int:
    """Return the fewest rows that can pass: all with recall 1, at the highest stake."""
    return math.ceil(-math.log(risk * _FULL_STAKE_WEIGHT) / compute_log_growth(np.ones(1), target, _STAKES[-1]))


def can_still_pass(recalls: Array, target: float, row_count: int, risk: float) -> bool:
    """Return whether `row_count` rows in all could pass, if the mean of `recalls` is one standard error too low."""
    error = recalls.std() / math.sqrt(len(recalls)) * math.sqrt(max(1 - len(recalls) / row_count, 0))
    return bool(recalls.mean() + error >= compute_required_mean(recalls, target, row_count, risk))


def compute_required_mean(recalls: Array, target: float, row_count: int, risk: float) -> float:
    """Return the lowest mean at which `row_count` rows would pass, if their misses were distributed like these."""
    misses = 1 - recalls
    miss_size = float((misses**2).mean() / misses.mean()) if misses.any() else 0.0  # E[miss^2] / E[miss]
    for margin in np.linspace(0, 1 - target, _MARGIN_STEPS + 1)[1:-1]:
        mean_miss = 1 - target - margin
        if miss_size > mean_miss:  # a two-point distribution: each row misses either `miss_size` or nothing
            log_growths = (1 - mean_miss / miss_size) * np.log1p(_STAKES * (1 / target - 1))
            log_growths += mean_miss / miss_size * np.log1p(_STAKES * ((1 - miss_size) / target - 1))
        else:
            log_growths = np.log1p(_STAKES * ((1 - mean_miss) / target - 1))
        if row_count * log_growths.max() >= -math.log(risk * _FULL_STAKE_WEIGHT):
            return float(target + margin)
    return 1.0


def is_mean_below(recalls: Array, target: float, risk: float) -> bool:
    """Return whether the Chernoff bound for values in [0, 1] shows that the true mean is below `target`."""
    mean = float(recalls.mean())
    if mean >= target or target >= 1:
        return mean < target
    divergence = (mean * math.log(mean / target) if mean else 0) + (1 - mean) * math.log((1 - mean) / (1 - target))
    return len(recalls) * divergence > -math.log(risk)
