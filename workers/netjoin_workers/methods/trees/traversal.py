"""The traversal kernel: a packet of up to 16 nearby queries traverses the tree together, one per SIMD lane.

A node is visited if any query in the packet needs it, and each of its rows is scored against all lanes at once.
Numba prunes the branches under `general is not None`, so the Euclidean kd-tree neither compiles nor runs them.
Distances and radii are in the p-norm, or squared if p is 2. `Tree` and the records below describe the arrays.
"""

from typing import NamedTuple, Self

import numpy as np

from netjoin_workers.core.batching import PAIRS_PER_BATCH
from netjoin_workers.core.predicates import EQUAL, GREATER, LESS, is_eligible
from netjoin_workers.jit import Array, inline_jit, no_nrt_kernel
from netjoin_workers.jit.intrinsics import count_trailing_zeros, prefetch_row
from netjoin_workers.jit.simd_float import (
    LANES,
    Lanes,
    abs_lanes,
    allocate_lane_rows,
    broadcast_scalar,
    broadcast_uint32,
    compare_less_equal,
    load_element,
    load_lanes,
    max_lanes,
    min_lanes,
    select_if_less,
    store_lanes,
)
from netjoin_workers.methods.trees.construction import CHILD, KEY_INDEX, KEY_TYPE, START, STOP
from netjoin_workers.methods.trees.distances import (
    compute_child_distances,
    compute_minkowski_distances,
    compute_row_distances,
    compute_split_distances,
)
from netjoin_workers.methods.trees.frontier import dequeue_node, enqueue_node, push_children
from netjoin_workers.methods.trees.rules import COORDINATE

SPECIALISED_WIDTH = 3  # the kernel is also compiled with this constant width, which unrolls its loops
_SLOTS_PER_BATCH = 16  # rows scored between updates of the radii
_PREFETCH_BYTES = 64
# A k-NN search looks slightly past the k-th distance. That nearly always proves that no error in the coordinates hid a
# nearer row, and so spares a second traversal.
_KTH_DISTANCE_FACTOR = 1.01
_RELATIVE_MARGIN = 3e-5  # of a query's norm
_ABSOLUTE_MARGIN = 1e-13
_U = np.uint64


class Traversal(NamedTuple):
    """The queries and parameters of one search."""

    queries: Array  # float32 (query_count, width)
    query_indices: Array  # int32 (query_count,): each query's index in the output pairs and in `query_keys`
    order: Array  # uint32 (query_count,): the order in which queries are grouped into packets
    start_nodes: Array  # uint32 (tree_count, query_count): the nodes that each query searches first
    max_radii: Array  # float32 (query_count,). If k > 0, overwritten with a lower bound on any omitted row's distance
    k: int  # 0 for a range search within `max_radii`
    neighbours: Array  # int32 (query_count, k), written: each query's nearest points, padded with -1
    roots: Array  # uint32 (root_count,): the trees to search after the start nodes
    radius_scale: float  # a node is visited only if it is within this fraction of a query's radius
    packet_size: int  # the queries per packet, at most LANES


class GeneralCase(NamedTuple):
    """The extra inputs of every search but a descending one of a Euclidean kd-tree without predicates."""

    p: float
    needs_powers: bool  # p is not 1, 2 or infinity
    is_priority: bool
    slots: Array
    thresholds: Array
    split_vectors: Array
    row_stamps: Array  # uint32 (row_count,), written: the last packet to accept each row, as it may be in many leaves
    comparison_masks: Array  # int64 (key_count,)
    query_keys: Array  # int64 (block_query_count, key_count)
    point_keys: Array  # int64 (row_count, key_count)
    predicate_boxes: Array
    packet_key_range: Array  # int64 (2, key_count), written: the minimum and maximum of the packet's keys


class Workspace(NamedTuple):
    """The buffers that a traversal writes."""

    packet: Array  # float32 (width + 1, LANES): the queries' coordinates, then their maximum radii
    hit_distances: Array  # float32 (_SLOTS_PER_BATCH + 1, LANES): of the rows within some query's radius
    hit_slots: Array  # uint32 (_SLOTS_PER_BATCH + 1,)
    top_k: Array  # float32 (2 k + 2, LANES): the k + 1 smallest distances, ascending, each followed by its points
    top_k_bits: Array  # a uint32 view of `top_k`
    lower_bounds: Array  # float32 (node_count + 2, LANES): of the nodes in `frontier`
    frontier: Array  # int64 (node_count + 2,)
    node_stamps: Array  # uint32 (node_count,): the last packet to search each node as a start node
    pairs: Array  # int32 (2, capacity): the query and point indices that a range search finds

    @classmethod
    def allocate(cls, node_count: int, row_count: int, width: int, k: int) -> Self:
        top_k = allocate_lane_rows(2 * k + 2)
        pair_capacity = 0 if k else PAIRS_PER_BATCH + LANES * row_count  # a full batch, plus one packet's worst case
        return cls(
            packet=allocate_lane_rows(width + 1),
            hit_distances=allocate_lane_rows(_SLOTS_PER_BATCH + 1),
            hit_slots=np.empty(_SLOTS_PER_BATCH + 1, np.uint32),
            top_k=top_k,
            top_k_bits=top_k.view(np.uint32),
            lower_bounds=allocate_lane_rows(node_count + 2),
            frontier=np.empty(node_count + 2, np.int64),
            node_stamps=np.zeros(node_count, np.uint32),
            pairs=np.empty((2, pair_capacity), np.int32),
        )


@inline_jit
def _load_packet(traversal: Traversal, packet: Array, width: int, position: int, lane_count: int) -> Lanes:
    """Write `lane_count` queries, from order[position] on, to `packet`. Return their 1-norms.

    Unused lanes get a negative radius, so they need no node.
    """
    order = traversal.order
    for lane in range(LANES):
        query = order[_U(position + min(lane, lane_count - 1))]
        prefetch_row(traversal.queries, order[_U(min(position + LANES + lane, len(order) - 1))], _PREFETCH_BYTES)
        packet[width, lane] = traversal.max_radii[query] if lane < lane_count else -1
        for axis in range(width):
            packet[axis, lane] = load_element(traversal.queries, query, axis)
    norms = broadcast_scalar(0)
    for axis in range(width):
        norms = norms + abs_lanes(load_lanes(packet, axis))
    return norms


@inline_jit
def _compute_packet_key_range(traversal: Traversal, general: GeneralCase, position: int, lane_count: int) -> None:
    """Write `general.packet_key_range`."""
    for column in range(len(general.comparison_masks)):
        low = high = general.query_keys[traversal.query_indices[traversal.order[position]], column]
        for lane in range(lane_count):
            key = general.query_keys[traversal.query_indices[traversal.order[position + lane]], column]
            low, high = min(low, key), max(high, key)
        general.packet_key_range[0, column], general.packet_key_range[1, column] = low, high


@inline_jit
def _compute_predicate_penalty(general: GeneralCase, node: int) -> float:
    """Return infinity if the predicates exclude all of the node's rows for all of the packet's queries, else 0."""
    for column in range(len(general.comparison_masks)):
        query_min = load_element(general.packet_key_range, 0, column)
        query_max = load_element(general.packet_key_range, 1, column)
        node_min = load_element(general.predicate_boxes, 2 * node, column)
        node_max = load_element(general.predicate_boxes, 2 * node + 1, column)
        possible_comparisons = (
            LESS * (query_min < node_max)
            | GREATER * (query_max > node_min)
            | EQUAL * ((query_min <= node_max) & (query_max >= node_min))
        )
        if not possible_comparisons & general.comparison_masks[column]:
            return np.inf
    return 0.0


@inline_jit
def _compute_child_bounds(
    nodes: Array, boxes: Array, general: GeneralCase, packet: Array, node: int, node_bound: Lanes, query_norms: Lanes
) -> tuple[Lanes, Lanes]:
    """Return lower bounds for both children: the largest of those from their boxes, the split and `node_bound`."""
    child = load_element(nodes, node, CHILD)
    key_type = load_element(nodes, node, KEY_TYPE)
    left = right = node_bound
    if general.needs_powers:
        for box in range(child, child + 2):  # a loop, so that the callee is inlined once
            left, right = right, compute_minkowski_distances(packet, boxes, 2 * box, 2 * box + 1, general.p)
    else:
        left, right = compute_child_distances(packet, len(packet), general.p, boxes, child)
    if key_type != COORDINATE:
        to_left_side, to_right_side = compute_split_distances(
            packet,
            key_type,
            general.split_vectors,
            load_element(nodes, node, KEY_INDEX),
            general.thresholds[node],
            query_norms,
        )
        if general.p == 2:
            to_left_side, to_right_side = to_left_side * to_left_side, to_right_side * to_right_side
        left, right = max_lanes(left, to_left_side), max_lanes(right, to_right_side)
    return (
        max_lanes(left, node_bound) + _compute_predicate_penalty(general, child),
        max_lanes(right, node_bound) + _compute_predicate_penalty(general, child + 1),
    )


@inline_jit
def _score_slots(
    rows: Array, general: GeneralCase | None, workspace: Workspace, width: int, start: int, stop: int, radii: Lanes
) -> int:
    """Write the slots in range(start, stop) within some query's radius to the hit buffers. Return their count."""
    hit_count = 0
    if general is not None and general.needs_powers:
        for slot in range(start, stop):
            row = general.slots[slot] + 0  # widened to int64
            distances = compute_minkowski_distances(workspace.packet[:width], rows, row, row, general.p)
            store_lanes(workspace.hit_distances, hit_count, distances)
            workspace.hit_slots[hit_count] = slot
            hit_count += compare_less_equal(distances, radii) != 0
        return hit_count
    for slot in range(start, stop, 4):
        a, b, c, d = slot, min(slot + 1, stop - 1), min(slot + 2, stop - 1), min(slot + 3, stop - 1)
        if general is not None:
            a, b, c, d = general.slots[_U(a)], general.slots[_U(b)], general.slots[_U(c)], general.slots[_U(d)]
        scores = compute_row_distances(workspace.packet, width, 2.0 if general is None else general.p, rows, a, b, c, d)
        if compare_less_equal(min_lanes(min_lanes(scores[0], scores[1]), min_lanes(scores[2], scores[3])), radii):
            for i in range(4):
                store_lanes(workspace.hit_distances, hit_count, scores[i])
                workspace.hit_slots[_U(hit_count)] = slot + i
                hit_count += (compare_less_equal(scores[i], radii) != 0) & (slot + i < stop)
    return hit_count


@inline_jit
def _insert_candidate(top_k: Array, top_k_bits: Array, distances: Lanes, point: int) -> None:
    """Insert `point` into every lane's sorted top-k list, in place.

    Loads and stores use different views: with one, LLVM would emit masked stores, which are slow on some processors.
    """
    carried_distances, carried_points = distances, broadcast_uint32(point)  # what moves to the next rank
    for row in range(0, len(top_k), 2):
        rank_distances, rank_points = load_lanes(top_k, row), load_lanes(top_k, row + 1)
        store_lanes(top_k_bits, row, min_lanes(carried_distances, rank_distances))
        store_lanes(top_k_bits, row + 1, select_if_less(distances, rank_distances, carried_points, rank_points))
        carried_distances = max_lanes(distances, rank_distances)
        carried_points = select_if_less(distances, rank_distances, rank_points, broadcast_uint32(point))


@inline_jit
def _mask_ineligible_lanes(
    traversal: Traversal, general: GeneralCase, hit_distances: Array, hit: int, position: int, point: int, radii: Lanes
) -> Lanes:
    """Return hit_distances[hit], with infinity where `point` is out of range or ineligible. Modifies that row."""
    lane_mask = compare_less_equal(load_lanes(hit_distances, hit), radii)
    while lane_mask:
        lane = count_trailing_zeros(lane_mask)
        lane_mask &= lane_mask - _U(1)
        query_index = traversal.query_indices[traversal.order[position + lane]]
        if not is_eligible(general.comparison_masks, general.query_keys, query_index, general.point_keys, point):
            hit_distances[hit, lane] = np.inf
    return select_if_less(radii, load_lanes(hit_distances, hit), np.inf, load_lanes(hit_distances, hit))


@inline_jit
def _write_neighbours(
    traversal: Traversal, workspace: Workspace, position: int, lane_count: int, unvisited_bound: Lanes
) -> None:
    """Write a finished packet's rows of `traversal.neighbours` and `traversal.max_radii`."""
    store_lanes(workspace.hit_distances, 0, min_lanes(unvisited_bound, load_lanes(workspace.top_k, 2 * traversal.k)))
    for lane in range(lane_count):
        query = traversal.order[_U(position + lane)]
        max_radius = traversal.max_radii[query]
        traversal.max_radii[query] = workspace.hit_distances[0, lane]
        for rank in range(traversal.k):
            is_in_range = load_element(workspace.top_k, 2 * rank, lane) <= max_radius
            traversal.neighbours[query, rank] = (
                np.int32(load_element(workspace.top_k_bits, 2 * rank + 1, lane)) if is_in_range else np.int32(-1)
            )


@no_nrt_kernel
def traverse_packets(
    rows: Array,
    point_indices: Array,
    nodes: Array,
    boxes: Array,
    traversal: Traversal,
    general: GeneralCase | None,
    is_specialised: bool | None,
    workspace: Workspace,
    position: int,
) -> tuple[int, int, int]:
    """Search packets from traversal.order[position] on, until the queries end or a batch of pairs is full.

    Return the position at which to resume, the number of pairs in `workspace.pairs`, and the distance count. A k-NN
    search writes `traversal.neighbours` and `traversal.max_radii` instead of pairs. The first four arguments are as in
    `Tree`. `is_specialised` is True for SPECIALISED_WIDTH and otherwise None, so that Numba compiles each separately.
    """
    width = rows.shape[1] if is_specialised is None else SPECIALISED_WIDTH
    order, start_nodes = traversal.order, traversal.start_nodes
    frontier, lower_bounds = workspace.frontier, workspace.lower_bounds
    pair_count = scored_count = 0
    is_priority = False
    if general is not None:
        is_priority = general.is_priority
    while position < len(order) and pair_count < PAIRS_PER_BATCH:
        lane_count = min(traversal.packet_size, len(order) - position)
        stamp = position + 1
        query_norms = _load_packet(traversal, workspace.packet, width, position, lane_count)
        if general is not None:
            _compute_packet_key_range(traversal, general, position, lane_count)
        margins = query_norms * _RELATIVE_MARGIN + _ABSOLUTE_MARGIN
        margins = (margins if general is not None and general.p != 2 else margins * margins) / traversal.radius_scale
        radii = load_lanes(workspace.packet, width)
        kth_radii = broadcast_scalar(np.inf)
        for top_k_row in range(len(workspace.top_k)):
            store_lanes(workspace.top_k, top_k_row, kth_radii)
        frontier_size = 0
        for root in traversal.roots:
            if general is not None and is_priority:
                frontier_size = enqueue_node(
                    frontier, lower_bounds, frontier_size, root + 0, broadcast_scalar(0), kth_radii
                )
            else:
                store_lanes(lower_bounds, frontier_size, broadcast_scalar(0))
                frontier[frontier_size] = root
                frontier_size += 1
        node_radii = radii * traversal.radius_scale
        start_index = 0  # counts through the start nodes of every lane in every tree
        while frontier_size or start_index < LANES * len(start_nodes):
            # Take the next start node, or else the next node of the frontier.
            if start_index < LANES * len(start_nodes):
                query = order[_U(position + min(start_index % LANES, lane_count - 1))]
                node = load_element(start_nodes, start_index // LANES, query)
                start_index += 1
                if workspace.node_stamps[_U(node)] == stamp:
                    continue
                workspace.node_stamps[_U(node)] = stamp
            else:
                frontier_size -= 1
                node, bound_row = frontier[_U(frontier_size)], frontier_size
                if general is not None and is_priority:
                    node = bound_row = dequeue_node(frontier, frontier_size)
                node_bound = load_lanes(lower_bounds, bound_row)
                child = load_element(nodes, node, CHILD)
                if (compare_less_equal(node_bound, node_radii) == 0) | (workspace.node_stamps[_U(node)] == stamp):
                    continue
                if child:
                    if general is None:
                        left, right = compute_child_distances(workspace.packet, width, 2.0, boxes, child)
                    else:
                        left, right = _compute_child_bounds(
                            nodes, boxes, general, workspace.packet[:width], node, node_bound, query_norms
                        )
                    if general is not None and is_priority:
                        frontier_size = enqueue_node(frontier, lower_bounds, frontier_size, child, left, node_radii)
                        frontier_size = enqueue_node(
                            frontier, lower_bounds, frontier_size, child + 1, right, node_radii
                        )
                    else:
                        frontier_size = push_children(
                            frontier, lower_bounds, frontier_size, child, left, right, node_radii
                        )
                    continue

            # Score all of the node's rows.
            start, stop = load_element(nodes, node, START), load_element(nodes, node, STOP)
            scored_count += (stop - start) * lane_count
            while start < stop:
                batch_stop = min(start + _SLOTS_PER_BATCH, stop)
                for hit in range(_score_slots(rows, general, workspace, width, start, batch_stop, radii)):
                    row = workspace.hit_slots[hit]
                    distances = load_lanes(workspace.hit_distances, hit)
                    if general is not None:
                        row = general.slots[row]
                        if general.row_stamps[row] == stamp:
                            continue
                        general.row_stamps[row] = stamp
                        if len(general.comparison_masks):
                            distances = _mask_ineligible_lanes(
                                traversal, general, workspace.hit_distances, hit, position, point_indices[row], radii
                            )
                    lane_mask = _U(0) if traversal.k else compare_less_equal(distances, radii)
                    while lane_mask:
                        query_index = traversal.query_indices[order[_U(position + count_trailing_zeros(lane_mask))]]
                        lane_mask &= lane_mask - _U(1)
                        workspace.pairs[0, _U(pair_count)], workspace.pairs[1, _U(pair_count)] = (
                            query_index,
                            point_indices[row],
                        )
                        pair_count += 1
                    if traversal.k:
                        _insert_candidate(workspace.top_k, workspace.top_k_bits, distances, point_indices[row])
                if traversal.k:
                    kth_radii = load_lanes(workspace.top_k, 2 * traversal.k - 2) * _KTH_DISTANCE_FACTOR + margins
                    radii = min_lanes(radii, kth_radii)
                node_radii = radii * traversal.radius_scale
                start += _SLOTS_PER_BATCH
        if traversal.k:
            _write_neighbours(traversal, workspace, position, lane_count, kth_radii * traversal.radius_scale)
        position += lane_count
    return position, pair_count, scored_count
