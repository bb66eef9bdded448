"""The base class of metrics that count edits."""

from typing import override

import numpy as np

from netjoin_workers.jit import Array
from netjoin_workers.spaces.base import EmbeddedRows, Side, Space, Vectors


class EditSpace(Space):
    """One edit changes a row's norm by at most 1, so the norm alone is a one-dimensional embedding."""

    @override
    def embed(self, vectors: Vectors, side: Side) -> EmbeddedRows:
        return EmbeddedRows(np.ones(len(vectors.norms)), values=vectors.norms[:, None])

    @override
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        return np.asarray(np.floor(distances))
