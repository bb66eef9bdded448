"""The initial k-NN graph of an approximate self-join. Search stores it, and refine runs NN-descent on it."""

from netjoin.job.context import JobContext
from netjoin.job.memory_limits import is_graph_cacheable
from netjoin.job.shard_io import DataShards
from netjoin_workers.refine import nn_descent
from netjoin_workers.shards.query_block import QueryBlock
from netjoin_workers.topk.topk import TopK

_MIN_GRAPH_DEGREE = 5  # a sparser graph proposes too few pairs
_MAX_GRAPH_ROWS = 2**31  # its indices are int32
# The axes omit part of a near pair's distance, but less of some pairs' than of others'.
_OMITTED_VARIANCE_FRACTION = 0.7


def can_refine(job: JobContext) -> bool:
    """Return whether NN-descent applies: a worker can hold every shard, and neighbours' neighbours are eligible."""
    return (
        job.is_knn
        and _MIN_GRAPH_DEGREE <= job.search_k <= nn_descent.MAX_GRAPH_DEGREE
        and job.left_row_count < _MAX_GRAPH_ROWS
        and job.is_symmetric
        and not job.has_where_predicates
        and job.method.traits.needs_axes
        and DataShards(job).fits_in_cache
        and is_graph_cacheable(job)
    )


def save_neighbours(job: JobContext, shard_id: int, queries: QueryBlock, top_k: TopK) -> None:
    """Store a shard's neighbours, with `limits`: the squared distance in codes below which a pair is proposed."""
    # The axes omit nothing where a shard's rows lie along the leading ones.
    is_low_rank = DataShards(job).load_shard(shard_id).effective_width < queries.transform.width
    retained_variance = 1.0 if is_low_rank else queries.transform.retained_variance
    scale = 1 - _OMITTED_VARIANCE_FRACTION * (1 - retained_variance)
    limits = queries.compute_search_radius(top_k.bounds) ** 2 * scale
    columns = {"rows": top_k.right_rows, "distances": top_k.distances, "bounds": top_k.bounds, "limits": limits}
    job.store.write(job.keys.get_knn_graph_key(shard_id), columns)
