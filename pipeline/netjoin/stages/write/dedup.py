"""Writing a deduplication: one pass over the links, in the order of `keep`, assigns every row to a group."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array, to_arrow
from netjoin.common.row_bytes import split_by_bytes
from netjoin.execution import Executor, raise_if_cancelled
from netjoin.job.results import ResultPartition
from netjoin.job.store_keys import DEDUP_ORDER
from netjoin.request.options import Deduplication
from netjoin.stages.write.carried_columns import CarriedColumns
from netjoin.stages.write.destination import Part, PartLimits, PartWriter
from netjoin.storage import MapOutput, Shuffle, ShufflePartition
from netjoin.storage.chunks import Chunk
from netjoin.storage.row_lookup import find_chunk_indices, read_vectors
from netjoin_workers.core.batching import split_array
from netjoin_workers.topk.duplicate_groups import assign_groups, find_dropped_rows
from netjoin_workers.topk.matches import Matches


def _send_dropped_rows(task: tuple[Shuffle, Deduplication, list[ResultPartition], int, Array]) -> list[MapOutput]:
    """Assign the groups, and send each dropped row to its output part."""
    shuffle, dedup, partitions, row_count, part_starts = task

    def load_links() -> Iterator[Matches]:
        for partition in partitions:
            raise_if_cancelled()
            yield partition.load(shuffle.store)

    groups = assign_groups(row_count, load_links(), use_components=dedup.groups == "connected")
    order = None if dedup.column is None else shuffle.store.read(DEDUP_ORDER)["rows"]
    map_outputs = []
    for index, (partition, links) in enumerate(zip(partitions, load_links(), strict=True)):
        if partition.rank_offset:  # more links of one row, which has been sent
            continue
        dropped_rows, kept_rows, distances = find_dropped_rows(groups, links, partition.start, partition.stop)
        if order is not None:
            dropped_rows, kept_rows = order[dropped_rows], order[kept_rows]
        columns = {"row": dropped_rows, "group": kept_rows, "distance": distances}
        map_outputs.append(shuffle.send_rows(index, find_chunk_indices(part_starts, dropped_rows), columns))
    return map_outputs


def _write_rows(task: tuple[PartWriter, int, slice, ShufflePartition, CarriedColumns, int]) -> pa.Table | int:
    writer, part_index, rows, dropped, carried, max_batch_rows = task
    row_ids = np.arange(rows.start, rows.stop)
    groups, distances = row_ids.copy(), np.zeros(len(row_ids))
    for block in dropped:
        columns = block.gather_columns()
        indices = columns["row"] - rows.start
        groups[indices] = columns["group"]
        distances[indices] = columns["distance"]
    # A row that has no link to its group's kept row has no distance yet.
    for batch in split_array(np.flatnonzero(np.isnan(distances)), max_batch_rows):
        distinct_rows, indices = np.unique([row_ids[batch], groups[batch]], return_inverse=True)
        vectors = read_vectors(writer.store, carried.chunks, distinct_rows)
        distances[batch] = writer.space.compute_distances(vectors, vectors, *indices.reshape(2, -1).astype(np.int32))
    is_kept = to_arrow((groups == row_ids).view(np.uint8)).cast(pa.bool_())
    carried_columns = carried.select_range(rows.start, rows.stop).read_rows(writer.store, row_ids)
    return writer.write_columns(
        part_index, [to_arrow(row_ids), to_arrow(groups), is_kept, to_arrow(distances), *carried_columns]
    )


def _split_rows(chunks: list[Chunk], limits: PartLimits) -> list[slice]:
    """Return the rows of each part. No chunk carries more than a part may, unless it has a single row."""
    starts: list[int] = []
    for batch in split_by_bytes(np.array([chunk.carried_bytes for chunk in chunks]), limits.max_bytes):
        first, last = chunks[batch.start], chunks[batch.stop - 1]
        starts += range(first.first_row, last.first_row + last.input_row_count, limits.max_pairs)
    stop = chunks[-1].first_row + chunks[-1].input_row_count
    return [slice(*bounds) for bounds in pairwise([*starts, stop])]


def write_groups(
    executor: Executor,
    writer: PartWriter,
    dedup: Deduplication,
    links: list[ResultPartition],
    carried: CarriedColumns,
    limits: PartLimits,
    max_batch_rows: int,
) -> tuple[list[Part], int]:
    """Write every input row with its group. Return the parts, and the number of dropped rows."""
    if not (row_count := sum(chunk.input_row_count for chunk in carried.chunks)):
        return [], 0
    part_rows = _split_rows(carried.chunks, limits)
    shuffle = Shuffle(writer.store, "dedup-dropped", len(part_rows), limits.max_pairs)
    part_starts = np.array([rows.start for rows in part_rows])
    (map_outputs,) = executor.map("group", _send_dropped_rows, [(shuffle, dedup, links, row_count, part_starts)])
    dropped = shuffle.collect_partitions(executor, map_outputs)
    tasks = [(writer, index, rows, dropped[index], carried, max_batch_rows) for index, rows in enumerate(part_rows)]
    parts = writer.resolve_parts(executor.map("publish", _write_rows, tasks))
    return parts, sum(partition.row_count for partition in dropped)
