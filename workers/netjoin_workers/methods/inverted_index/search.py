"""Term-at-a-time search: accumulate a query's scores along its posting lists, with early termination.

From a shared term onwards, a pair can gain at most the product of its two suffix norms. Entries for which that is below
a fraction of the minimum score are skipped. Frequent terms come last in most rows, so this skips most of the longest
lists. Only a point whose partial score reaches the remaining fraction is scored in full.
"""

from typing import NamedTuple

import numpy as np

from netjoin_workers.core.batching import PAIRS_PER_BATCH
from netjoin_workers.core.heaps import heap_replace_min
from netjoin_workers.core.predicates import is_eligible
from netjoin_workers.jit import Array, inline_jit, no_nrt_kernel
from netjoin_workers.jit.intrinsics import count_trailing_zeros, prefetch_row
from netjoin_workers.jit.simd_float import LANES, broadcast_scalar, compare_less_equal, load_lanes, store_lanes
from netjoin_workers.methods.inverted_index.index import ForwardIndex, InvertedIndex, PostingLists

_SKIPPED_SCORE_FRACTION = (
    0.35  # of the minimum score: a higher fraction reads fewer entries, but scores more points in full
)
_MAX_UNPRUNED_ENTRIES = 1000  # reading this many entries costs less than scoring points in full
_ENTRIES_PER_VECTOR = 1  # entries that can be filtered in the time of one SIMD vector of accumulators
_VECTORS_PER_STEP = 128  # filtered between updates of the threshold
_MIN_POSITIVE_SCORE = 1e-30
_UINT64 = np.uint64  # unsigned indices skip Numba's negative-index check


class SearchState(NamedTuple):
    """A batch of queries, and the scores that their matches must reach."""

    queries: ForwardIndex
    sorted_terms: Array  # int64 (item_count,): each query's term ids, ascending
    min_scores: Array  # float64 (query_count,): the score that a match must reach
    group_ranges: Array  # int64 (query_count, 2): the range of the query's group in `InvertedIndex.point_order`
    comparison_masks: Array
    k: int  # 0 in a range search
    by_dice: bool  # whether the score is the Dice coefficient
    has_negative_weights: bool  # on either side, so that sums may cancel


class SearchWorkspace(NamedTuple):
    """The scratch and output arrays of `search_postings`."""

    accumulators: Array  # float32 (vector_count, LANES): a partial score per point, all zero between queries
    flat_accumulators: Array  # a one-dimensional view of `accumulators`
    query_weights: Array  # float32 (term_count + 1,): the current query; unknown terms write to the last element
    stops: Array  # int64 (max_terms,): where reading stopped in each of the query's lists
    heap: Array  # float64 (k or 1,): a min-heap of the best scores, initialised to the query's minimum score
    candidates: Array  # uint32 (point_count + 1,): the points whose partial scores reach the threshold
    candidate_sums: Array  # float32 (point_count + 1,)
    last_query: Array  # int32 (point_count + 1,): 1 + the last query for which `_collect_all_scores` saw the point
    query_indices: Array  # int32 (max_pairs,): the output pairs
    points: Array  # int32 (max_pairs,)
    scores: Array  # float64 (max_pairs,)

    @classmethod
    def allocate(cls, index: InvertedIndex, k: int, max_terms: int) -> SearchWorkspace:
        size = len(index.point_order) + 1
        accumulators = np.zeros((size // LANES + 1, LANES), np.float32)
        return cls(
            accumulators=accumulators,
            flat_accumulators=accumulators.ravel(),
            query_weights=np.zeros(len(index.lists.starts), np.float32),
            stops=np.empty(max_terms, np.int64),
            heap=np.empty(k or 1),
            candidates=np.empty(size, np.uint32),
            candidate_sums=np.empty(size, np.float32),
            last_query=np.zeros(size, np.int32),
            query_indices=np.empty(PAIRS_PER_BATCH + size, np.int32),
            points=np.empty(PAIRS_PER_BATCH + size, np.int32),
            scores=np.empty(PAIRS_PER_BATCH + size),
        )


@inline_jit
def _get_min_score(search: SearchState, workspace: SearchWorkspace, query: int) -> float:
    """Return the query's current minimum score, lowered by twice the rounding error of a sum."""
    score = workspace.heap[0]
    term_count = search.queries.starts[query + 1] - search.queries.starts[query]
    return score - (term_count + 8) * 2.0**-23 * (1 if search.has_negative_weights else abs(score)) - 1e-9  # type: ignore[no-any-return]


@inline_jit
def _accumulate_scores(lists: PostingLists, terms: Array, skipped_score: float, workspace: SearchWorkspace) -> int:
    """Add the lists of `terms` to `workspace.accumulators`, write `workspace.stops`, and return the entries read."""
    starts, points, weights, suffix_norms = lists
    accumulators = workspace.flat_accumulators
    squares = 1e-300
    read_count = 0
    for term_index in range(len(terms) - 1, -1, -1):
        term = terms[term_index]
        first = starts[term]
        stop = starts[term + 1]
        weight = workspace.query_weights[term]
        squares += np.float64(weight) ** 2
        min_suffix_norm = skipped_score / np.sqrt(squares)
        size = stop - first
        if skipped_score and suffix_norms[_UINT64(stop - 1)] < min_suffix_norm:
            stop = first
            while size > 1:  # branchless binary search
                stop = stop + (size >> 1) * (suffix_norms[_UINT64(stop + (size >> 1) - 1)] >= min_suffix_norm)
                size = size - (size >> 1)
        for offset in range(_UINT64(first), _UINT64(stop)):
            accumulators[points[offset]] += weight * weights[offset]
        workspace.stops[term_index] = stop
        read_count = read_count + stop - first
    return read_count


@inline_jit
def _select_from_entries(
    points: Array, start: int, stop: int, threshold: np.float32, workspace: SearchWorkspace
) -> int:
    """Reset the accumulators of `points[start:stop]`, and return the number that reached `threshold`.

    Writes those points to `workspace.candidates`, and their partial scores to `workspace.candidate_sums`.
    """
    candidate_count = _UINT64(0)
    for offset in range(_UINT64(start), _UINT64(stop)):
        point = points[offset]
        total = workspace.flat_accumulators[point]
        workspace.flat_accumulators[point] = 0
        workspace.candidates[candidate_count] = point
        workspace.candidate_sums[candidate_count] = total
        candidate_count += _UINT64(total >= threshold)
    return np.int64(candidate_count)  # type: ignore[return-value]


@inline_jit
def _select_from_vectors(start: int, stop: int, threshold: np.float32, workspace: SearchWorkspace) -> int:
    """Do as `_select_from_entries` for all the points of `workspace.accumulators[start:stop]`."""
    candidate_count = 0
    for vector in range(start, stop):
        lane_mask = compare_less_equal(threshold, load_lanes(workspace.accumulators, vector))
        while lane_mask:
            point = _UINT64(vector * LANES + count_trailing_zeros(lane_mask))
            lane_mask &= lane_mask - _UINT64(1)
            workspace.candidates[_UINT64(candidate_count)] = point
            workspace.candidate_sums[_UINT64(candidate_count)] = workspace.flat_accumulators[point]
            candidate_count += 1
        store_lanes(workspace.accumulators, vector, broadcast_scalar(0))
    return candidate_count


@inline_jit
def _score_candidates(
    rows: ForwardIndex,
    search: SearchState,
    workspace: SearchWorkspace,
    query: int,
    skipped_score: float,
    candidate_count: int,
    pair_count: int,
) -> int:
    """Append the candidates that may be among the best to the output, and return the new `pair_count`."""
    queries = search.queries
    heap = workspace.heap
    norm = search.queries.norms[query]
    min_score = _get_min_score(search, workspace, query)
    for point in workspace.candidates[: candidate_count if skipped_score else 0]:
        prefetch_row(rows.terms, rows.starts[point], 4)
        prefetch_row(rows.weights, rows.starts[point], 4)
    for candidate in range(candidate_count):
        point = workspace.candidates[candidate]
        factor = 2 * norm * rows.norms[point] / (norm**2 + rows.norms[point] ** 2) if search.by_dice else 1.0
        score = (workspace.candidate_sums[candidate] + skipped_score) * factor
        if score < min_score or not is_eligible(search.comparison_masks, queries.keys, query, rows.keys, point):
            continue
        if skipped_score:
            total = np.float32(0)
            for offset in range(_UINT64(rows.starts[point]), _UINT64(rows.starts[point + _UINT64(1)])):
                total += workspace.query_weights[np.uint32(rows.terms[offset])] * rows.weights[offset]
            score = total * factor
        workspace.points[pair_count] = point
        workspace.scores[pair_count] = score
        pair_count += 1
        if search.k and score > heap[0]:
            heap_replace_min(heap, len(heap), score)
            min_score = _get_min_score(search, workspace, query)
    return pair_count


@inline_jit
def _collect_positive_scores(
    lists: PostingLists,
    rows: ForwardIndex,
    search: SearchState,
    workspace: SearchWorkspace,
    query: int,
    terms: Array,
    first_pair: int,
) -> tuple[int, int]:
    """Append the points with a positive score that may be among the best, from `first_pair` on.

    Returns the new pair count, and the number of entries read.
    """
    entry_count = 0
    term_index = 0
    vector = 0
    pair_count = first_pair
    for term in terms:
        entry_count += lists.starts[term + 1] - lists.starts[term]
    skipped_score = (
        _SKIPPED_SCORE_FRACTION * max(_get_min_score(search, workspace, query), 0.0)
        if entry_count > _MAX_UNPRUNED_ENTRIES
        else 0.0
    )
    read_count = _accumulate_scores(lists, terms, skipped_score, workspace)
    # Rare terms come first, as they raise the minimum score soonest. Scanning all accumulators may then be cheaper.
    scans_accumulators = read_count > _ENTRIES_PER_VECTOR * len(workspace.accumulators)
    while vector < len(workspace.accumulators) if scans_accumulators else term_index < len(terms):
        threshold = np.float32(max(_get_min_score(search, workspace, query) - skipped_score, _MIN_POSITIVE_SCORE))
        if term_index < len(terms) and (not scans_accumulators or pair_count - first_pair < search.k):
            candidate_count = _select_from_entries(
                lists.points, lists.starts[terms[term_index]], workspace.stops[term_index], threshold, workspace
            )
            term_index += 1
        else:
            candidate_count = _select_from_vectors(
                vector, min(vector + _VECTORS_PER_STEP, len(workspace.accumulators)), threshold, workspace
            )
            vector += _VECTORS_PER_STEP
        pair_count = _score_candidates(rows, search, workspace, query, skipped_score, candidate_count, pair_count)
    unfiltered_count = pair_count
    pair_count = first_pair
    min_score = _get_min_score(search, workspace, query)
    for offset in range(first_pair, unfiltered_count):
        workspace.points[pair_count] = workspace.points[offset]
        pair_count += workspace.scores[offset] >= min_score
    return pair_count, read_count


@inline_jit
def _collect_all_scores(
    lists: PostingLists,
    rows: ForwardIndex,
    point_order: Array,
    search: SearchState,
    workspace: SearchWorkspace,
    query: int,
    terms: Array,
    pair_count: int,
) -> int:
    """Append the candidates of a query for which a score of 0 may suffice, and return the new `pair_count`.

    These are all points that share a term, and the first k of the others, which win the tie by row id.
    """
    queries = search.queries
    for term in terms:
        for offset in range(lists.starts[term], lists.starts[term + 1]):
            point = lists.points[offset]
            if workspace.last_query[point] <= query:
                workspace.points[pair_count] = point
                workspace.last_query[point] = query + 1
                pair_count += is_eligible(search.comparison_masks, queries.keys, query, rows.keys, point)
    max_pairs = pair_count + (search.k or len(point_order))
    for point in point_order[search.group_ranges[query, 0] : search.group_ranges[query, 1]]:
        if workspace.last_query[point] <= query and is_eligible(
            search.comparison_masks, queries.keys, query, rows.keys, point
        ):
            workspace.points[pair_count] = point
            pair_count += 1
            if pair_count == max_pairs:
                break
    return pair_count


@no_nrt_kernel
def search_postings(
    lists: PostingLists,
    rows: ForwardIndex,
    point_order: Array,
    search: SearchState,
    workspace: SearchWorkspace,
    query: int,
) -> tuple[int, int, int]:
    """Search from `query` onwards, until PAIRS_PER_BATCH pairs are found.

    `lists`, `rows` and `point_order` are fields of `InvertedIndex`. Writes `workspace.query_indices` and
    `workspace.points`. Returns the next query, the number of pairs, and the number of entries read.
    """
    queries = search.queries
    pair_count = 0
    total_read_count = 0
    while query < len(search.min_scores) and pair_count < PAIRS_PER_BATCH:
        start = queries.starts[query]
        stop = queries.starts[query + 1]
        first_pair = pair_count
        for offset in range(start, stop):
            workspace.query_weights[queries.terms[offset]] = queries.weights[offset]
        for slot in range(len(workspace.heap)):
            workspace.heap[slot] = search.min_scores[query]
        first_known = start
        while first_known < stop and search.sorted_terms[first_known] < 0:
            first_known += 1
        terms = search.sorted_terms[first_known:stop]
        pair_count, read_count = _collect_positive_scores(lists, rows, search, workspace, query, terms, first_pair)
        if _get_min_score(search, workspace, query) <= _MIN_POSITIVE_SCORE:
            pair_count = _collect_all_scores(lists, rows, point_order, search, workspace, query, terms, first_pair)
        for offset in range(first_pair, pair_count):
            workspace.query_indices[offset] = query
        for offset in range(start, stop):
            workspace.query_weights[queries.terms[offset]] = 0
        query += 1
        total_read_count += read_count
    return query, pair_count, total_read_count
