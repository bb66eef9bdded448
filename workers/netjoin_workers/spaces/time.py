"""The absolute difference between two times, in seconds."""

from typing import override

import numpy as np

from netjoin_workers.jit import Array
from netjoin_workers.spaces.base import RADIUS_MARGIN, EmbeddedRows, Side, Space, Vectors

_NANOSECONDS_PER_SECOND = 1e9
_EMBEDDING_ERROR = 1e-15  # relative; the embedding rounds the sum of a row's two parts to one float64


class Time(Space):
    """A row is (integer seconds, fraction of a second), since one float64 would lose the nanoseconds."""

    name = "time"
    accepts_duration_radius = True

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        seconds, fractions = (left.values[left_indices].astype(np.float64) - right.values[right_indices]).T
        nanoseconds = seconds * _NANOSECONDS_PER_SECOND + np.rint(fractions * _NANOSECONDS_PER_SECOND)
        return np.asarray(np.abs(nanoseconds) / _NANOSECONDS_PER_SECOND)

    @override
    def embed(self, vectors: Vectors, side: Side) -> EmbeddedRows:
        return EmbeddedRows(np.zeros(len(vectors.norms)), vectors.values.sum(axis=1, dtype=np.float64))

    @override
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        return np.asarray(distances * (1 + RADIUS_MARGIN) + (norms + 1) * _EMBEDDING_ERROR)
