"""The registry of partitioners, which select the initial centres for k-means."""

from collections.abc import Callable

import numpy as np

from netjoin_workers.jit import Array
from netjoin_workers.partitioners import dolphinn, lsh, rnet

# From (rows, count, rng) to about `count` centres.
type Partitioner = Callable[[Array, int, np.random.Generator], Array]

PARTITIONERS: dict[str, Partitioner] = {
    "rnet": rnet.select_seeds,
    "lsh": lsh.select_seeds,
    "dolphinn": dolphinn.select_seeds,
}
