"""The shuffle that forwards queries to the other shard groups that they must search."""

from netjoin.execution import Executor
from netjoin.job.context import JobContext
from netjoin.storage import MapOutput, Shuffle, ShufflePartition

_ROW_BYTES_PER_CELL = 96  # a forwarded query counts as one row if it has one cell for each 96 of `task_row_bytes`


def create_forward_shuffle(job: JobContext, name: str = "forwarded") -> Shuffle:
    """Return a shuffle keyed by shard group. A query with many cells, or a long ragged row, counts as several rows."""
    group_count = int(job.cache.shard_bounds.shard_groups.max()) + 1
    cells_per_row = job.resources.task_row_bytes // _ROW_BYTES_PER_CELL
    return Shuffle(job.store, job.keys.get_attempt_key(name), group_count, job.layout.shard_rows, cells_per_row)


def collect_forwarded_queries(
    executor: Executor, shuffle: Shuffle, map_outputs: list[MapOutput]
) -> list[tuple[int, ShufflePartition]]:
    """Return (shard group, partition) pairs, each partition small enough for one task."""
    return [
        (shard_group, part)
        for shard_group, partition in enumerate(shuffle.collect_partitions(executor, map_outputs))
        for part in partition.split(shuffle.rows_per_hop, shuffle.typical_row_length)
    ]
