"""The cost of an in-memory join, for the suites that compare netjoin's methods with each other."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import netjoin
from benchmarks.harness.timing import time_call

WARM_UP_ROWS = 3000


@dataclass(frozen=True)
class JoinCost:
    seconds: float
    report: dict[str, Any]

    @property
    def distances_per_query(self) -> float:
        return self.report["work"]["distances_scored"] / self.report["rows"]["left"]

    def __str__(self) -> str:
        note = ", ran exactly" if self.report["promise"].get("ran_exactly") else ""
        return f"{self.seconds:.3g} s ({self.distances_per_query:,.0f}{note})"


def measure_join_cost(*inputs: np.ndarray, repeats: int = 1, **options: Any) -> JoinCost:
    """Return the fastest of `repeats` runs, after a warm-up. The time includes building the method's index."""
    netjoin.join(*(points[:WARM_UP_ROWS] for points in inputs), progress=False, **options)
    runs = (time_call(netjoin.join, *inputs, progress=False, **options) for _ in range(repeats))
    return min((JoinCost(seconds, result.report) for seconds, result in runs), key=lambda cost: cost.seconds)
