"""Multi-probe sequences. A probe is a set of bucket boundaries to cross, each identified by its distance rank."""

import functools
import heapq
from collections.abc import Iterator

import numpy as np

from netjoin_workers.jit import Array


def _generate_subsets_by_cost(costs: list[float]) -> Iterator[tuple[int, ...]]:
    """Yield every subset of range(len(costs)), in order of total cost.

    `costs` must ascend, so that neither advancing the last member nor appending its successor lowers a total.
    """
    yield ()
    heap: list[tuple[float, tuple[int, ...]]] = [(costs[0], (0,))]
    while heap:
        _, subset = heapq.heappop(heap)
        yield subset
        if (successor := subset[-1] + 1) < len(costs):
            for next_subset in ((*subset[:-1], successor), (*subset, successor)):
                heapq.heappush(heap, (sum(costs[member] for member in next_subset), next_subset))


@functools.lru_cache(maxsize=64)
def compute_probe_sequence(hash_count: int, is_hamming: bool, max_probe_count: int) -> Array:
    """Return an int64 array (2 * hash_count, probe_count) that is 1 where a probe crosses a boundary.

    Ranks i and 2 * hash_count - 1 - i are the two boundaries of one hash, so no probe crosses both. Probes are ordered
    by the expected squared distance to their bucket or, with `is_hamming`, first by the number of flipped bits.
    """
    boundary_count = 2 * hash_count
    costs = [((rank + 1) / boundary_count) ** 2 for rank in range(boundary_count)]
    if is_hamming:
        costs = [hash_count + cost for cost in costs[:hash_count]]
    probes = []
    for crossed_ranks in _generate_subsets_by_cost(costs):
        if not any(boundary_count - 1 - rank in crossed_ranks for rank in crossed_ranks):
            probes.append([rank in crossed_ranks for rank in range(boundary_count)])
        if len(probes) == max_probe_count:
            break
    return np.array(probes, np.int64).T
