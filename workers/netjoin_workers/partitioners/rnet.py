"""r-nets: centres that are at least r apart (packing), with every row within r of one (covering)."""

from typing import NamedTuple

import numpy as np

from netjoin_workers.jit import Array, fastmath_kernel, make_read_only

_CANDIDATES_PER_CENTRE = 3  # with more, the net spends its centres on outliers


class Net(NamedTuple):
    centres: Array  # indices of rows
    radius: float


@fastmath_kernel
def _traverse_farthest_first(rows: Array, max_count: int, min_squared_radius: float) -> tuple[Array, float]:
    """Return the int64 indices of the centres among the (row_count, width) `rows`, and the squared covering radius."""
    centres, squared_distances = np.empty(max_count, np.int64), np.empty(len(rows), np.float32)
    farthest = 0
    for count in range(max_count):
        centre = centres[count] = farthest
        for i in range(len(rows)):
            square = np.float32(0)
            for j in range(rows.shape[1]):
                square += (rows[i, j] - rows[centre, j]) * (rows[i, j] - rows[centre, j])
            squared_distances[i] = min(squared_distances[i], square) if count else square
        for i in range(len(rows)):
            if squared_distances[i] > squared_distances[farthest]:
                farthest = i
        if squared_distances[farthest] <= min_squared_radius:
            return centres[: count + 1], squared_distances[farthest]
    return centres[:max_count], squared_distances[farthest]


def build_net(rows: Array, max_count: int, min_radius: float = 0.0) -> Net:
    """Return a net of at most `max_count` centres. Farthest-first traversal finds the r that goes with that count."""
    centres, squared_radius = _traverse_farthest_first(make_read_only(rows), max_count, float(min_radius) ** 2)
    return Net(centres, float(np.sqrt(squared_radius)))


def select_seeds(rows: Array, count: int, rng: np.random.Generator) -> Array:
    """Return the centres of a net over a random subset of the rows."""
    candidates = rows[rng.permutation(len(rows))[: _CANDIDATES_PER_CENTRE * count]]
    centres: Array = candidates[build_net(candidates, count).centres]
    return centres
