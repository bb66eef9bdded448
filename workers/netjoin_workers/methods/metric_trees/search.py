"""The search of every metric tree. Its kernel computes no distances, so it is compiled once for all spaces.

Many queries advance together, in rounds. The kernel takes the distances that it last requested, prunes by the triangle
inequality, and requests the next pairs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from netjoin_workers.core.batching import split_array
from netjoin_workers.jit import Array, ir_inline_jit, no_nrt_kernel
from netjoin_workers.methods.metric_trees.graph import NO_INDEX, SearchGraph
from netjoin_workers.methods.metric_trees.pivot_table import PivotTable, compute_pivot_bound
from netjoin_workers.spaces.pivots import TRIANGLE_MARGIN

DEFEATIST = 0  # follow one path, without backtracking
DESCENDING = 1  # depth first, nearest child first
PRIORITY = 2  # best first

_MAX_PAIRS_PER_ROUND = 1 << 18  # the worst case that buffers are sized for; a typical round has far fewer
_EDGES_PER_ROUND = 128  # that one query may examine, unless a single point has more
# A query expands one more point per round for every 2 ** _BEAM_GROWTH_SHIFT distances so far. That costs a long search
# a few needless distances, and saves it many rounds.
_BEAM_GROWTH_SHIFT = 6
_MAX_BEAM_WIDTH = 32
_MAX_SORTED_EDGES = 256  # of a query's frontier, which bounds the cost of an insertion
_FRONTIER_HEADROOM = 25  # a frontier's initial capacity beyond one round's edges; it grows on demand
_UNDERFLOW_ERROR = 1e-40  # of a float32 pivot distance


class GraphQueries(NamedTuple):
    """Query i searches groups[i] for the points within bounds[query_indices[i]], which may shrink meanwhile."""

    query_indices: Array  # (query_count,)
    pivot_distances: Array  # float32 (query_count, PIVOT_COUNT)
    groups: Array  # int64 (query_count,)
    bounds: Array  # float64


class _Requests(NamedTuple):
    """The pairs whose distances one round needs, grouped by query. Every array has the shape (capacity,)."""

    positions: Array  # uint32: indices into the arrays of `GraphQueries`
    edges: Array  # uint32
    lower_bounds: Array  # float64: on the distance to the edge's target and its subtree
    query_indices: Array  # int32
    point_indices: Array  # int32

    @classmethod
    def allocate(cls, capacity: int) -> Self:
        return cls(*(np.empty(capacity, dtype) for dtype in (np.uint32, np.uint32, np.float64, np.int32, np.int32)))


class _Frontiers(NamedTuple):
    """Each query's stack of edges to follow, with the next one last, and its other search state."""

    edges: Array  # uint32 (query_count, capacity)
    lower_bounds: Array  # float64 (query_count, capacity)
    sizes: Array  # uint64 (query_count,)
    distance_counts: Array  # int64 (query_count,): distances requested so far
    pivot_errors: Array  # float64 (query_count,): the rounding error of a pivot bound


@ir_inline_jit
def _write_request(
    requests: _Requests, index: np.uint64, position: int, edge: Any, lower_bound: float, query_index: int, point: int
) -> None:
    requests.positions[index] = position
    requests.edges[index] = edge
    requests.lower_bounds[index] = lower_bound
    requests.query_indices[index] = query_index
    requests.point_indices[index] = point


@no_nrt_kernel
def _advance_search(
    graph: SearchGraph,
    queries: GraphQueries,
    frontiers: _Frontiers,
    requests: _Requests,
    distances: Array,
    next_requests: _Requests,
    bound_scale: float,
    is_squared: bool,
    strategy: int,
) -> tuple[Any, Any, int]:
    """Run one round, given the float64 (request_count,) `distances` of `requests`.

    Writes `frontiers` and `next_requests`. Return the number of next requests, the largest frontier size, and the
    number of distances that were below their lower bounds.
    """
    targets, child_offsets, shells, radii, pivot_distances, _, max_degree = graph
    frontier_edges, frontier_bounds, frontier_sizes, distance_counts, pivot_errors = frontiers
    one = np.uint64(1)
    max_edges = max(max_degree, _EDGES_PER_ROUND)
    request = next_count = max_frontier_size = np.uint64(0)
    violation_count = 0
    while request < len(distances):
        position = requests.positions[request]
        query_index = requests.query_indices[request]
        size = frontier_sizes[position]
        pivot_error = pivot_errors[position]
        first_request = next_count
        radius = queries.bounds[np.uint32(query_index)] * bound_scale
        radius = (np.sqrt(radius) if is_squared and radius > 0 else radius) * (1 + TRIANGLE_MARGIN)
        # New edges are sorted into the whole frontier for best first, or only among themselves for depth first.
        sort_start = np.uint64(0) if strategy == PRIORITY and size < _MAX_SORTED_EDGES else size

        # Examine the out-edges of each point whose distance has arrived.
        while request < len(distances) and requests.positions[request] == position:
            parent_edge = requests.edges[request]
            parent_bound = requests.lower_bounds[request]
            distance = distances[request]
            request += one
            violation_count += distance < parent_bound
            low, high = distance * (1 - TRIANGLE_MARGIN), distance * (1 + TRIANGLE_MARGIN)
            edge = np.uint64(child_offsets[parent_edge, 0])
            leaf_stop, stop = child_offsets[parent_edge, 1], child_offsets[parent_edge, 2]
            while edge < stop:
                lower_bound = (
                    compute_pivot_bound(queries.pivot_distances, position, pivot_distances, edge) - pivot_error
                )
                if edge < leaf_stop:
                    lower_bound = max(lower_bound, shells[edge, 0] - high, low - shells[edge, 1])
                    _write_request(next_requests, next_count, position, edge, lower_bound, query_index, targets[edge])
                    next_count += np.uint64(lower_bound <= radius)
                else:
                    lower_bound = max(lower_bound - radii[edge], shells[edge, 0] - high, low - shells[edge, 1])
                    # Nearly max(lower_bound, parent_bound), but without ties between siblings.
                    lower_bound = max(lower_bound, 0.99 * parent_bound + 0.01 * lower_bound)
                    if lower_bound <= radius:
                        slot = size
                        while (
                            slot > sort_start
                            and size - slot < _MAX_SORTED_EDGES
                            and frontier_bounds[position, slot - one] < lower_bound
                        ):
                            frontier_bounds[position, slot] = frontier_bounds[position, slot - one]
                            frontier_edges[position, slot] = frontier_edges[position, slot - one]
                            slot -= one
                        frontier_bounds[position, slot] = lower_bound
                        frontier_edges[position, slot] = edge
                        size += one
                edge += one

        # Request the distances of the next points to expand.
        beam_width = (
            1 if strategy == DEFEATIST else min(1 + (distance_counts[position] >> _BEAM_GROWTH_SHIFT), _MAX_BEAM_WIDTH)
        )
        edge_budget = np.int64(max_edges)
        while size and beam_width:
            next_edge, lower_bound = frontier_edges[position, size - one], frontier_bounds[position, size - one]
            if lower_bound <= radius:
                edge_budget -= np.int64(child_offsets[next_edge, 2] - child_offsets[next_edge, 0])
                if edge_budget < 0:
                    break
                point = targets[next_edge]
                _write_request(next_requests, next_count, position, next_edge, lower_bound, query_index, point)
                next_count += one
                beam_width -= 1
            size -= one
        frontier_sizes[position] = 0 if strategy == DEFEATIST else size
        max_frontier_size = max(max_frontier_size, size)
        distance_counts[position] += np.int64(next_count - first_request)
    return np.int64(next_count), np.int64(max_frontier_size), violation_count


def search_graph(
    pivot_table: PivotTable,
    graph: SearchGraph,
    queries: GraphQueries,
    evaluate_pairs: Callable[[Array, Array], Array],
    strategy: int = DESCENDING,
    bound_scale: float = 1.0,
    is_squared: bool = False,
) -> int:
    """Pass to evaluate_pairs(query_indices, point_indices) every pair within `bound_scale` times its query's bound.

    The callback returns metric distances; with `is_squared`, the bounds are squares of those. A tree's pairs are passed
    at most once each. A DEFEATIST search follows one path only, and so misses pairs.
    Return the number of distances that violated the triangle inequality.
    """
    max_edges = max(graph.max_degree, _EDGES_PER_ROUND)
    max_requests_per_query = max_edges + _MAX_BEAM_WIDTH
    rooted_positions = np.flatnonzero(graph.root_edges[queries.groups] != NO_INDEX)
    batch_size = max(min(_MAX_PAIRS_PER_ROUND // max_requests_per_query, len(rooted_positions)), 1)
    requests, next_requests = (_Requests.allocate(batch_size * max_requests_per_query + 1) for _ in range(2))
    frontier_edges: Array = np.empty((batch_size, max_edges + _FRONTIER_HEADROOM), np.uint32)
    frontier_bounds: Array = np.empty(frontier_edges.shape)
    absolute_error = 2 * pivot_table.space.absolute_error + _UNDERFLOW_ERROR
    violation_count = 0
    for positions in split_array(rooted_positions, batch_size):
        pivot_distances = queries.pivot_distances.take(positions, axis=0)
        batch = GraphQueries(
            queries.query_indices[positions], pivot_distances, queries.groups[positions], queries.bounds
        )
        frontier_sizes = np.zeros(batch_size, np.uint64)
        distance_counts = np.zeros(batch_size, np.int64)
        pivot_errors = pivot_distances.sum(axis=1, dtype=np.float64) * TRIANGLE_MARGIN + absolute_error

        request_count = len(positions)
        root_edges = graph.root_edges[batch.groups]
        root_requests = np.arange(request_count), root_edges, 0, batch.query_indices, graph.targets[root_edges]
        for column, values in zip(requests, root_requests, strict=True):
            column[:request_count] = values
        while request_count:
            distances = evaluate_pairs(requests.query_indices[:request_count], requests.point_indices[:request_count])
            frontiers = _Frontiers(frontier_edges, frontier_bounds, frontier_sizes, distance_counts, pivot_errors)
            request_count, max_frontier_size, round_violations = _advance_search(
                graph, batch, frontiers, requests, distances, next_requests, bound_scale, is_squared, strategy
            )
            requests, next_requests = next_requests, requests
            violation_count += round_violations
            if max_frontier_size + max_edges > frontier_edges.shape[1]:
                padding = [(0, 0), (0, 2 * max_frontier_size)]
                frontier_edges, frontier_bounds = np.pad(frontier_edges, padding), np.pad(frontier_bounds, padding)
    return violation_count
