"""Packet traversal of the cell tree. Points traverse the shapes' tree, whichever side holds the queries.

Every row has a radius: its error, plus its search radius if it is a query. A pair is a candidate if its transformed
distance is within the sum of the two. `+ 0` widens an index to int64, so that callees are compiled once.
"""

from typing import Any, NamedTuple

import numpy as np

from netjoin_workers.core.batching import PAIRS_PER_BATCH
from netjoin_workers.core.heaps import heap_replace_min
from netjoin_workers.core.predicates import is_eligible
from netjoin_workers.jit import Array, inline_jit, no_nrt_kernel
from netjoin_workers.jit.intrinsics import count_trailing_zeros, prefetch_row
from netjoin_workers.jit.simd_bits import count_set_bits
from netjoin_workers.jit.simd_float import (
    LANES,
    Lanes,
    abs_lanes,
    allocate_lane_rows,
    broadcast_scalar,
    compare_less_equal,
    load_element,
    load_lanes,
    max_lanes,
    reduce_min,
    sqrt_lanes,
    store_lanes,
)
from netjoin_workers.methods.cones.cells import (
    MAX_GROUP,
    MAX_LEAF_ROWS,
    MIN_GROUP,
    SECANT,
    TANGENT,
    THICKNESS,
    CellTree,
    Packets,
    compute_cell_maxima,
)
from netjoin_workers.methods.cones.microkernel import (
    PacketBuffers,
    bound_distance,
    compute_lane_distance,
    compute_packet_distances,
    prefetch_record,
)
from netjoin_workers.methods.cones.transform import UNBOUNDED
from netjoin_workers.methods.trees.construction import CHILD, START, STOP
from netjoin_workers.spaces.shapes.byte_matrix import ByteMatrix, load_row
from netjoin_workers.spaces.shapes.distances import Workspace, compute_distance

_MAX_QUEUED_SLOTS = 96  # a longer queue prefetches better, but delays the tightening of bounds
_MAX_PACKET_WIDTH = 48  # in more dimensions, scoring a few lanes one by one is cheaper than scoring the packet
_MAX_SPARSE_LANES = 8  # the number of active lanes, over two slots, that counts as few
_STACK_SIZE = 128  # exceeds the depth of a tree with median splits
_INACTIVE_RADIUS = -1e30  # negative even after adding UNBOUNDED
_LOWER_BOUND_WEIGHT = 8  # in a cell's priority, relative to the distance to its axis
_PREFETCH_BYTES = 4096  # per shape
_ERROR, _RADIUS = range(2)
_UINT64 = np.uint64  # unsigned indices skip Numba's negative-index check


class SearchState(NamedTuple):
    """The inputs of a traversal, and the queries' current bounds."""

    points: ByteMatrix
    shapes: ByteMatrix
    shapes_are_queries: bool
    packet_offsets: Array  # int64 (packet_count,), in traversal order
    bounds: Array  # float64 (query_count,), lowered during the traversal; negative for an inactive query
    radius_scales: Array  # float64 (query_count,): the fraction of its bound within which a query searches
    scale: float  # converts a distance to a transformed radius
    heaps: Array  # float64 (query_count, k): min-heaps of negated upper bounds on distances; k is 0 in a range search
    comparison_masks: Array  # this and the keys are the arguments of `is_eligible`
    left_keys: Array
    right_keys: Array


class TraversalWorkspace(NamedTuple):
    """The scratch and output arrays of a traversal."""

    lane_values: Array  # float32 (2, LANES): each lane's _ERROR and _RADIUS
    slot_radii: Array  # float32 (slot_count,): search radii, if the shapes are the queries
    cell_radii: Array  # float32 (node_count,): each cell's maximum of those
    node_stack: Array  # int64 (_STACK_SIZE,)
    queued_slots: Array  # int64 (queue_size,): the slots that have passed every level so far
    lane_masks: Array  # uint64 (queue_size,): a bit for each lane that is within range of the slot
    squared_distances: Array  # float32 (queue_size, LANES)
    query_indices: Array  # int32 (max_pairs,): the output pairs
    match_indices: Array  # int32 (max_pairs,)
    distances: Array  # float64 (max_pairs,): lower bounds

    @classmethod
    def allocate(cls, cells: CellTree) -> TraversalWorkspace:
        queue_size = _MAX_QUEUED_SLOTS + MAX_LEAF_ROWS + 1
        max_pairs = PAIRS_PER_BATCH + LANES * queue_size
        return cls(
            lane_values=allocate_lane_rows(2),
            slot_radii=np.zeros(len(cells.row_indices), np.float32),
            cell_radii=np.zeros(len(cells.nodes), np.float32),
            node_stack=np.empty(_STACK_SIZE, np.int64),
            queued_slots=np.empty(queue_size, np.int64),
            lane_masks=np.empty(queue_size, np.uint64),
            squared_distances=allocate_lane_rows(queue_size),
            query_indices=np.empty(max_pairs, np.int32),
            match_indices=np.empty(max_pairs, np.int32),
            distances=np.empty(max_pairs),
        )


@inline_jit
def _get_search_radius(search: SearchState, query: int) -> float:
    bound = search.bounds[_UINT64(query)]
    return (
        min(bound * search.radius_scales[_UINT64(query)] * search.scale, UNBOUNDED) if bound >= 0 else _INACTIVE_RADIUS
    )


@inline_jit
def _load_packet(
    packets: Packets, search: SearchState, buffers: PacketBuffers, workspace: TraversalWorkspace, packet_offset: int
) -> tuple[int, float, float]:
    """Load the packet at `packet_offset` into `buffers` and `workspace.lane_values`.

    Returns the number of filled lanes, and their minimum and maximum group. Padding lanes repeat the last point.
    """
    coordinates = packets.coordinates
    lane_count = min(LANES, len(packets.row_indices) - packet_offset)
    min_group = np.inf
    max_group = -np.inf
    l1_norms = broadcast_scalar(0)
    width = len(buffers.packet)
    is_float64 = coordinates.itemsize == 8
    load_row(
        coordinates, packets.row_indices[packet_offset + lane_count // 2] + 0, 0, buffers.origin, 0, width * is_float64
    )
    for lane in range(LANES):
        point = packets.row_indices[packet_offset + min(lane, lane_count - 1)]
        load_row(coordinates, point + 0, 0, buffers.origin, 1, width)
        for dimension in range(width):
            buffers.packet[dimension, lane] = buffers.points[lane, dimension] = (
                buffers.origin[1, dimension] - buffers.origin[0, dimension]
            )
        workspace.lane_values[_ERROR, lane] = packets.errors[point]
        if lane >= lane_count:
            workspace.lane_values[_RADIUS, lane] = _INACTIVE_RADIUS
        elif search.shapes_are_queries:
            workspace.lane_values[_RADIUS, lane] = 0.0
        else:
            workspace.lane_values[_RADIUS, lane] = _get_search_radius(search, point + 0)
        min_group = min(min_group, packets.groups[point])
        max_group = max(max_group, packets.groups[point])
    for dimension in range(width * is_float64):
        l1_norms = l1_norms + abs_lanes(load_lanes(buffers.packet, dimension))
    store_lanes(workspace.lane_values, _ERROR, load_lanes(workspace.lane_values, _ERROR) + l1_norms * 2.0**-21)
    return lane_count, min_group, max_group


@inline_jit
def _select_lanes_within(squared_distances: Lanes, limit: Lanes) -> Any:
    """Return a bit for each lane whose distance is at most `limit`, with a margin for rounding."""
    limit = max_lanes(limit, 0) * (1 + 2.0**-20)
    return compare_less_equal(squared_distances, limit * limit)


@inline_jit
def _select_lanes_near_slot(
    cells: CellTree, workspace: TraversalWorkspace, slot: int, squared_distances: Lanes, radii: Lanes
) -> Any:
    """Return a bit for each lane that is within range of `slot`."""
    return _select_lanes_within(
        squared_distances, radii + (cells.errors[_UINT64(slot)] + workspace.slot_radii[_UINT64(slot)])
    )


@inline_jit
def _compute_cell_priority(
    cells: CellTree,
    workspace: TraversalWorkspace,
    node: int,
    squared_distances: Lanes,
    squared_positions: Lanes,
    radii: Lanes,
) -> float:
    """Return a cell's priority: lower if it is likelier to hold a neighbour, and infinite if it can hold none."""
    secant, thickness = load_element(cells.cones, node, SECANT), load_element(cells.cones, node, THICKNESS)
    cone_radii = sqrt_lanes(squared_positions) * load_element(cells.cones, node, TANGENT)
    if not _select_lanes_within(
        squared_distances, (radii + (thickness + workspace.cell_radii[_UINT64(node)])) * secant + cone_radii
    ):
        return np.inf
    distance = sqrt_lanes(max_lanes(squared_distances, 0))
    lower_bounds = max_lanes(distance - cone_radii - thickness * secant, 0)
    return reduce_min(lower_bounds * _LOWER_BOUND_WEIGHT + distance)  # type: ignore[no-any-return]


@inline_jit
def _filter_slots(
    cells: CellTree,
    buffers: PacketBuffers,
    workspace: TraversalWorkspace,
    level: int,
    start: int,
    stop: int,
    radii: Lanes,
) -> None:
    """Score `queued_slots[start:stop]` at `level`. Writes their `squared_distances` and `lane_masks`."""
    queued_slots = workspace.queued_slots
    lane_masks = workspace.lane_masks
    width = cells.widths[level]
    may_score_lanes = level > 0 and width > _MAX_PACKET_WIDTH and len(cells.records) > 0
    for index_a in range(start, stop, 2):
        for ahead in range(index_a + 2, min(index_a + 4, stop) if level else 0):
            prefetch_record(cells, level, width, queued_slots[_UINT64(ahead)])
        index_b = min(index_a + 1, stop - 1)
        slot_a, slot_b = queued_slots[_UINT64(index_a)], queued_slots[_UINT64(index_b)]
        if (
            may_score_lanes
            and count_set_bits(lane_masks[_UINT64(index_a)] << _UINT64(LANES) | lane_masks[_UINT64(index_b)])
            <= _MAX_SPARSE_LANES
        ):
            for queue_index in range(index_a, index_b + 1):
                lane_mask = lane_masks[_UINT64(queue_index)]
                store_lanes(workspace.squared_distances, queue_index, broadcast_scalar(np.inf))
                while lane_mask:
                    lane = count_trailing_zeros(lane_mask)
                    lane_mask &= lane_mask - _UINT64(1)
                    workspace.squared_distances[_UINT64(queue_index), _UINT64(lane)] = compute_lane_distance(
                        cells, buffers, level, width, queued_slots[_UINT64(queue_index)], lane
                    )
            distances_a = load_lanes(workspace.squared_distances, index_a)
            distances_b = load_lanes(workspace.squared_distances, index_b)
        else:
            distances_a, distances_b, _, _ = compute_packet_distances(cells, buffers, level, width, slot_a, slot_b)
            store_lanes(workspace.squared_distances, index_a, distances_a)
            store_lanes(workspace.squared_distances, index_b, distances_b)
        lane_masks[_UINT64(index_a)] = _select_lanes_near_slot(cells, workspace, slot_a, distances_a, radii)
        lane_masks[_UINT64(index_b)] = _select_lanes_near_slot(cells, workspace, slot_b, distances_b, radii)


@inline_jit
def _compact_queue(workspace: TraversalWorkspace, start: int, stop: int) -> int:
    """Remove the slots with an empty mask from `queued_slots[start:stop]`, and return the new end.

    This is separate from `_filter_slots`, whose loads would otherwise wait for each of these stores.
    """
    end = start
    for queue_index in range(start, stop):
        slot = workspace.queued_slots[_UINT64(queue_index)]
        lane_mask = workspace.lane_masks[_UINT64(queue_index)]
        workspace.queued_slots[_UINT64(end)], workspace.lane_masks[_UINT64(end)] = slot, lane_mask
        end += lane_mask != 0
    return end


@inline_jit
def _emit_pairs(
    cells: CellTree,
    packets: Packets,
    search: SearchState,
    distance_workspace: Workspace,
    workspace: TraversalWorkspace,
    packet_offset: int,
    queue_index: int,
    pair_count: int,
) -> tuple[int, int]:
    """Append the pairs of one queued slot to the output, and tighten their queries' bounds in a k-NN search.

    Returns the new `pair_count`, and the number of distances computed.
    """
    slot = workspace.queued_slots[queue_index]
    exact_count = 0
    shapes_are_queries = search.shapes_are_queries
    shape = cells.row_indices[slot] + 0
    radii = load_lanes(workspace.lane_values, _ERROR) + load_lanes(workspace.lane_values, _RADIUS)
    lane_mask = _select_lanes_near_slot(
        cells, workspace, slot, load_lanes(workspace.squared_distances, queue_index), radii
    )
    while lane_mask:
        lane = count_trailing_zeros(lane_mask)
        lane_mask &= lane_mask - _UINT64(1)
        point = packets.row_indices[min(packet_offset + lane, len(packets.row_indices) - 1)] + 0
        lower_bound = 0.0
        upper_bound = 0.0
        query, match = (shape, point) if shapes_are_queries else (point, shape)
        if packet_offset + lane >= len(packets.row_indices) or search.bounds[query] < 0:
            continue
        if not is_eligible(search.comparison_masks, search.left_keys, query, search.right_keys, match):
            continue
        if search.heaps.shape[1] or len(cells.widths) > 1:
            lower_bound, upper_bound = bound_distance(search.points, point, search.shapes, shape, distance_workspace)
            exact_count += 1
            if upper_bound == np.inf:
                lower_bound = upper_bound = compute_distance(
                    search.points, point, search.shapes, shape, distance_workspace
                )
            if lower_bound > search.bounds[query]:
                continue
        if search.heaps.shape[1] and -upper_bound > search.heaps[query, 0]:
            heap_replace_min(search.heaps[query], search.heaps.shape[1], -upper_bound)
            search.bounds[query] = min(search.bounds[query], -search.heaps[query, 0])
            if shapes_are_queries:
                workspace.slot_radii[slot] = _get_search_radius(search, query)
                lane_mask &= _select_lanes_near_slot(
                    cells, workspace, slot, load_lanes(workspace.squared_distances, queue_index), radii
                )
            else:
                workspace.lane_values[_RADIUS, lane] = _get_search_radius(search, query)
        workspace.query_indices[pair_count] = query
        workspace.match_indices[pair_count] = match
        workspace.distances[pair_count] = lower_bound
        pair_count += 1
    return pair_count, exact_count


@no_nrt_kernel
def traverse_cells(
    cells: CellTree,
    packets: Packets,
    search: SearchState,
    distance_workspace: Workspace,
    buffers: PacketBuffers,
    workspace: TraversalWorkspace,
    packet_index: int,
    stack_size: int,
) -> tuple[int, int, int, int, int]:
    """Traverse from `packet_index`, with `stack_size` nodes on its stack, until PAIRS_PER_BATCH pairs are found.

    Writes the pairs to `workspace`, and updates `search.bounds` and `search.heaps`. Returns the `packet_index` and
    `stack_size` to resume from, and the numbers of pairs found, pairs scored and distances computed.
    """
    pair_count = scored_count = exact_count = 0
    node_stack = workspace.node_stack
    nodes = cells.nodes
    cones = cells.cones
    level_count = len(cells.widths)
    while packet_index < len(search.packet_offsets):
        if search.shapes_are_queries and not packet_index & (packet_index - 1):
            # Bounds converge, so refresh the cells' radii only at powers of two.
            for slot in range(len(cells.row_indices)):
                workspace.slot_radii[slot] = _get_search_radius(search, cells.row_indices[slot] + 0)
            compute_cell_maxima(workspace.slot_radii, nodes, workspace.cell_radii)
        packet_offset = search.packet_offsets[packet_index]
        lane_count, min_group, max_group = _load_packet(packets, search, buffers, workspace, packet_offset)
        queued_count = leaf_count = 0
        if not stack_size:
            node_stack[0] = 0
            stack_size = 1
        while stack_size:
            if pair_count >= PAIRS_PER_BATCH and not queued_count:
                return packet_index, stack_size, pair_count, scored_count, exact_count
            stack_size -= 1
            new_count = 0
            node = node_stack[stack_size]
            radii = load_lanes(workspace.lane_values, _ERROR) + load_lanes(workspace.lane_values, _RADIUS)
            child = load_element(nodes, node, CHILD) + 0
            if child:
                distances_a, distances_b, positions_a, positions_b = compute_packet_distances(
                    cells, buffers, level_count, cells.widths[0], child, child + 1
                )
                priority_a = _compute_cell_priority(cells, workspace, child, distances_a, positions_a, radii)
                priority_b = _compute_cell_priority(cells, workspace, child + 1, distances_b, positions_b, radii)
                # Push the better child last, so that it is popped first.
                for child_offset in (priority_a <= priority_b, priority_a > priority_b):
                    node = node_stack[stack_size] = child + child_offset
                    shares_group = (
                        load_element(cones, node, MIN_GROUP) <= max_group
                        and load_element(cones, node, MAX_GROUP) >= min_group
                    )
                    stack_size += shares_group and (priority_b if child_offset else priority_a) < np.inf
            else:
                start, stop = load_element(nodes, node, START) + 0, load_element(nodes, node, STOP) + 0
                for slot in range(start, stop):
                    workspace.queued_slots[_UINT64(queued_count + slot - start)] = slot
                new_count = stop - start
                scored_count += lane_count * (stop - start)
                leaf_count += 1
            # Wide records miss the cache, so defer them until enough are queued to prefetch.
            for level in range(level_count):
                start, queued_count = (0, queued_count) if level else (queued_count, queued_count + new_count)
                _filter_slots(cells, buffers, workspace, level, start, queued_count, radii)
                if level < level_count - 1:
                    queued_count = _compact_queue(workspace, start, queued_count)
                    if stack_size and not level and queued_count < min(2 * leaf_count, _MAX_QUEUED_SLOTS):
                        break
            else:
                for queue_index in range(queued_count):
                    ahead = min(queue_index + 2, queued_count - 1)
                    if workspace.lane_masks[_UINT64(ahead)]:
                        shape = cells.row_indices[workspace.queued_slots[ahead]]
                        prefetch_row(search.shapes.raw_bytes, shape, _PREFETCH_BYTES)
                    if workspace.lane_masks[_UINT64(queue_index)]:
                        pair_count, slot_exact_count = _emit_pairs(
                            cells,
                            packets,
                            search,
                            distance_workspace,
                            workspace,
                            packet_offset,
                            queue_index,
                            pair_count,
                        )
                        exact_count += slot_exact_count
                queued_count = 0
        packet_index += 1
    return packet_index, stack_size, pair_count, scored_count, exact_count
