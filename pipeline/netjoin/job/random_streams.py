"""Random number generators that depend only on the job's seed and their purpose, never on the order of tasks."""

from enum import IntEnum

import numpy as np


class RandomStream(IntEnum):
    """The purposes of random numbers. Changing a value changes the approximate results for a given seed."""

    GEOMETRY = 0
    CELLS = 1
    QUERY_SAMPLE = 2
    PLAN_SAMPLE = 3
    AUDIT_CHUNKS = 4
    REFERENCE_POINTS = 5
    FEATURE_SAMPLE = 6
    STRATUM_SAMPLE = 7
    RANGE_BOUNDARIES = 8


def create_rng(seed: int, stream: RandomStream, *indices: int) -> np.random.Generator:
    return np.random.default_rng([seed, int(stream), *indices])
