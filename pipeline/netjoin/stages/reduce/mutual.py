"""Keeping only the pairs that the join in the other direction found too."""

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.execution import Executor
from netjoin.job.results import ResultPartition
from netjoin.storage import MapOutput, Shuffle, ShufflePartition, Store
from netjoin.storage.row_lookup import find_chunk_indices


def _send_reversed_pairs(task: tuple[Shuffle, Array, ResultPartition]) -> MapOutput:
    shuffle, starts, backward = task
    right_rows, left_rows, _ = backward.load(shuffle.store)
    return shuffle.send_rows(
        backward.name, find_chunk_indices(starts, left_rows), {"left": left_rows, "right": right_rows}
    )


def _intersect_partition(task: tuple[Store, ResultPartition, ShufflePartition]) -> ResultPartition:
    store, forward, reversed_pairs = task
    matches, is_mutual = forward.load(store), np.zeros(forward.pair_count, bool)
    for block in reversed_pairs:  # one at a time, since a hub is the neighbour of very many rows
        pairs = block.gather_columns()
        is_mutual[matches.find_pair_indices(pairs["left"], pairs["right"], forward.start, forward.stop)] = True
    return ResultPartition.save(store, f"mutual-{forward.name}", forward.start, forward.stop, matches.take(is_mutual))


def keep_mutual_pairs(
    executor: Executor, store: Store, forward: list[ResultPartition], backward: list[ResultPartition], max_pairs: int
) -> list[ResultPartition]:
    """Return the pairs (a, b) of `forward` for which `backward` has (b, a)."""
    shuffle = Shuffle(store, "mirror", len(forward), max_pairs)
    starts = np.array([partition.start for partition in forward])
    map_outputs = executor.map("mirror", _send_reversed_pairs, [(shuffle, starts, partition) for partition in backward])
    tasks = [(store, *pair) for pair in zip(forward, shuffle.collect_partitions(executor, map_outputs), strict=True)]
    return executor.map("mutual", _intersect_partition, tasks)
