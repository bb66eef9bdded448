"""The memory limits of the optional steps of an approximate join. A join skips a step that does not fit."""

from netjoin.job.context import JobContext
from netjoin.planning.resources import LOADED_BYTES_PER_DIMENSION

_VALUE_COPIES = 3  # of a sample's rows while they are drawn
_SAMPLE_ROW_BYTES = 200  # scalars
_CHECKED_PAIR_BYTES = 64  # a match that was found, a true match and their candidates
_TRIAL_PAIR_BYTES = 7 * 32  # two copies of a candidate for each of up to 7 probe factors
_SHARD_ROW_BYTES = 80  # scalars
# A point has k neighbours and up to 3k + 12 reverse neighbours, as int32.
_GRAPH_BYTES_PER_NEIGHBOUR = 16
_GRAPH_ROW_BYTES = 60


def _compute_value_bytes(job: JobContext) -> int:
    return job.plan.dimensions * max(job.dtype.itemsize, 4)


def _compute_max_sample_rows(job: JobContext, pair_bytes: int) -> int:
    row_bytes = _VALUE_COPIES * _compute_value_bytes(job) + pair_bytes * job.layout.matches_per_row + _SAMPLE_ROW_BYTES
    return int(job.resources.sample_bytes / row_bytes)


def get_max_checked_rows(job: JobContext) -> int:
    """Return the limit on the rows of all the draws of one recall check together."""
    return _compute_max_sample_rows(job, _CHECKED_PAIR_BYTES)


def get_max_tuning_rows(job: JobContext) -> int:
    return _compute_max_sample_rows(job, _TRIAL_PAIR_BYTES if job.is_knn else _CHECKED_PAIR_BYTES)


def is_graph_cacheable(job: JobContext) -> bool:
    """Return whether the cache holds the k-NN graph and every shard with its coordinates, as NN-descent requires."""
    shard_row_bytes = _compute_value_bytes(job) + LOADED_BYTES_PER_DIMENSION * job.layout.code_width + _SHARD_ROW_BYTES
    graph_row_bytes = _GRAPH_BYTES_PER_NEIGHBOUR * job.search_k + _GRAPH_ROW_BYTES
    row_bytes = shard_row_bytes + job.resources.index_row_bytes + graph_row_bytes
    return job.resources.in_memory or job.plan.right_rows * row_bytes <= job.resources.cache_bytes
