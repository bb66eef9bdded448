"""A user-defined distance, called from Python for each pair."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, override

import numpy as np

from netjoin_workers.core.batching import split_array
from netjoin_workers.spaces.references.base import Array, Reference, Rows

_BATCH_ROWS = 256  # bounds the float64 copies


def _iterate_arguments(rows: Rows, indices: Array) -> Iterator[Any]:
    """Return the rows at `indices` as the function takes them: float64 vectors, or strings."""
    if not isinstance(rows, np.ndarray):
        return ("".join(map(chr, rows.get_row(index).tolist())) for index in indices.tolist())
    return chain.from_iterable(rows[batch].astype(np.float64) for batch in split_array(indices, _BATCH_ROWS))


class Function(Reference):
    relative_tolerance = 1e-7  # under fastmath, a function may round differently where it is inlined

    @override
    def compute_distances(self, left: Rows, left_indices: Array, right: Rows, right_indices: Array) -> Array:
        arguments = _iterate_arguments(left, left_indices), _iterate_arguments(right, right_indices)
        return np.fromiter(map(self.space.function, *arguments, strict=True), np.float64)

    @override
    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        return 0.0, 2e-6 + dimensions * 1e-8
