"""The nodes that a packet has yet to visit: a stack for a descending search, a min-heap for a priority search.

`frontier` is int64 (node_count + 2,), and `lower_bounds` is float32 (node_count + 2, LANES). The stack holds node
indices, and indexes `lower_bounds` by stack position. The heap holds a priority in the high 32 bits and an inverted
node index in the low 32, and indexes `lower_bounds` by node.
"""

import numpy as np

from netjoin_workers.core.heaps import heap_push, heap_replace_min
from netjoin_workers.jit import Array, inline_jit
from netjoin_workers.jit.simd_bits import count_set_bits
from netjoin_workers.jit.simd_float import LANES, Lanes, compare_less_equal, reduce_min, select_if_less, store_lanes

_NODE_MASK = 0xFFFFFFFF
_HALF_LANES = LANES // 2


@inline_jit
def push_children(
    frontier: Array, lower_bounds: Array, size: int, child: int, left_bound: Lanes, right_bound: Lanes, radii: Lanes
) -> int:
    """Push the children within some query's radius, the one nearer to most queries last. Return the stack's size."""
    needs_left = compare_less_equal(left_bound, radii) != 0
    needs_right = compare_less_equal(right_bound, radii) != 0
    is_right_first = (not needs_left) | needs_right & (
        count_set_bits(compare_less_equal(right_bound, left_bound)) > _HALF_LANES
    )
    left_offset = np.int64((needs_left & needs_right) ^ is_right_first)  # branchless: a branch would be unpredictable
    store_lanes(lower_bounds, size + left_offset, left_bound)
    store_lanes(lower_bounds, size + 1 - left_offset, right_bound)
    frontier[np.uint64(size + left_offset)] = child
    frontier[np.uint64(size + 1 - left_offset)] = child + 1
    return size + np.int64(needs_left) + np.int64(needs_right)  # type: ignore[return-value]


@inline_jit
def enqueue_node(frontier: Array, lower_bounds: Array, size: int, node: int, lower_bound: Lanes, radii: Lanes) -> int:
    """Add `node` to the heap if it is within some query's radius. Return the heap's size.

    Its priority is the smallest lower bound among those queries. Ties go to the deepest node.
    """
    if not compare_less_equal(lower_bound, radii):
        return size
    store_lanes(lower_bounds, node, lower_bound)
    priority = np.float32(reduce_min(select_if_less(radii, lower_bound, np.inf, lower_bound)))
    heap_push(frontier, size, np.int64(priority.view(np.int32)) << 32 | _NODE_MASK - node)
    return size + 1


@inline_jit
def dequeue_node(frontier: Array, new_size: int) -> int:
    """Remove and return the first node of a heap of `new_size` + 1 entries."""
    first_entry = frontier[0]
    heap_replace_min(frontier, new_size, frontier[new_size])
    return _NODE_MASK - (first_entry & _NODE_MASK)  # type: ignore[no-any-return]
