"""The small records that tasks return to the driver, and that the driver passes to a later stage."""

from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.job.store_keys import ShardKey
from netjoin.storage import MapOutput
from netjoin_workers.methods.local_join import WorkCounters
from netjoin_workers.shards.shard_bounds import BoundingRegion

MIN_TASK_ROWS = 4096
"""Shards with fewer rows share a task."""

_MAX_SHARD_RANGES = 64  # bounds the size of each SearchOutput


class ShardInfo(NamedTuple):
    """Describes a stored shard."""

    key: ShardKey
    leaf: int
    row_count: int
    point_count: int  # identical rows are one point
    cell_count: int
    region: BoundingRegion | None  # None for a shard that holds only queries


class PartitionOutput(NamedTuple):
    """The shards of both sides, in order of their IDs. In a symmetric join, the two lists are the same."""

    query_shards: list[ShardInfo]
    data_shards: list[ShardInfo]


class SearchOutput(NamedTuple):
    """What the first pass produced for one query shard."""

    shard_key: ShardKey
    candidates: list[MapOutput]
    forwarded_queries: list[MapOutput]
    pair_counts: Array  # that certify may have to score, in each range of `compute_shard_range_edges`
    shard_pair_count: int  # the data shards that were searched, or that certify is to search
    counters: WorkCounters


def compute_shard_range_edges(shard_count: int) -> Array:
    """Return the edges of a few even ranges of data shard IDs."""
    return np.linspace(0, shard_count, min(shard_count, _MAX_SHARD_RANGES) + 1).astype(np.int64)
