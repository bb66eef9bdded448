"""Select each query's lowest scores from a dense matrix, by an insertion sort that is vectorised across queries."""

import numpy as np

from netjoin_workers.jit import Array, kernel

_QUERIES_PER_BLOCK = 256  # so that a block's sorted entries stay in the cache
_EMPTY_ENTRY = np.iinfo(np.int32).max


@kernel
def _sort_lowest(score_bits: Array, point_mask: np.int32, entries: Array) -> None:
    """Write each query's lowest scores, ascending, with the point index in the bits of `point_mask`.

    `score_bits` is int32 (point_count, query_count), and `entries` is int32 (count, query_count).
    """
    entries[:] = _EMPTY_ENTRY
    carried = np.empty(_QUERIES_PER_BLOCK, np.int32)
    for first_query in range(0, score_bits.shape[1], _QUERIES_PER_BLOCK):
        for point in range(len(score_bits)):
            block = score_bits[point, first_query : first_query + _QUERIES_PER_BLOCK]
            for query in range(len(block)):
                carried[query] = max(block[query], np.int32(0)) & ~point_mask | point
            for rank in range(min(point + 1, len(entries))):
                stored = entries[rank, first_query:]
                for query in range(len(block)):
                    stored[query], carried[query] = (
                        min(stored[query], carried[query]),
                        max(stored[query], carried[query]),
                    )


def rank_scores(scores: Array, count: int) -> tuple[Array, Array]:
    """Return each query's `count` best points, and a lower bound on the score of every other point.

    `scores` is float32 (point_count, query_count). The results have shapes (query_count, count) and (query_count,).
    """
    point_mask = np.int32((1 << (len(scores) - 1).bit_length()) - 1)
    entries = np.empty((count, scores.shape[1]), np.int32)
    _sort_lowest(scores.view(np.int32), point_mask, entries)  # positive floats have the order of their bits
    return entries.T & point_mask, (entries[-1] & ~point_mask).view(np.float32)
