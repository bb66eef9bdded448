"""The kernels that build one tree by a split rule, and compute the bounding boxes of its nodes.

While a node is split, each of its rows is packed into one float64: its float32 key, with its row index in the 29 unused
mantissa bits. So no two packed keys are equal, and partitioning moves one word per row.
"""

from typing import Any

import numpy as np

from netjoin_workers.jit import Array, inline_jit, no_nrt_kernel
from netjoin_workers.jit.simd_float import LANES, load_element
from netjoin_workers.methods.trees import rules

# The columns of `nodes`.
START = 0  # the node's first slot
STOP = 1  # one past its last slot
CHILD = 2  # its left child, or 0 for a leaf
KEY_TYPE = 3
KEY_INDEX = 4  # an axis, or a row of `split_vectors`
MIN_CHILD_ROWS = 5  # the row count of its smaller child
NODE_COLUMN_COUNT = 6

_ROW_MASK = (1 << 29) - 1
_MAX_IMBALANCE = 32  # if a child would get at most 1 / 32 of the rows, split at the median instead, to bound the depth
_MIN_SAMPLE_ROWS = 12  # a node samples this many rows, plus one in _SAMPLE_STRIDE
_SAMPLE_STRIDE = 8
_JITTER_STEPS = 128  # the number of ranks between the quartiles at which JITTERED can split
_U = np.uint64  # unsigned indices spare Numba's test for negative ones


@inline_jit
def _partition_keys(packed_keys: Array, start: int, stop: int, pivot: float) -> int:
    """Move the values of packed_keys[start:stop] that are below `pivot` to the front. Return where they end."""
    boundary = _U(start)
    for i in range(_U(start), _U(stop)):
        value = packed_keys[i]
        packed_keys[i] = packed_keys[boundary]
        packed_keys[boundary] = value
        boundary += _U(value < pivot)
    return np.int64(boundary)  # type: ignore[return-value]


@inline_jit
def _select_rank(packed_keys: Array, start: int, stop: int, rank: int) -> float:
    """Partition packed_keys[start:stop] at position `rank` by quickselect. Return the minimum of the upper part."""
    pivot = 0.0
    while start < rank < stop:
        size = stop - start
        a = packed_keys[_U(start + size // 4)]
        b = packed_keys[_U(start + size // 2)]
        c = packed_keys[_U(start + 3 * size // 4)]
        pivot = max(min(a, b), min(max(a, b), c)) if size > 2 else max(a, b)
        boundary = _partition_keys(packed_keys, start, stop, pivot)
        start, stop = (boundary, stop) if boundary <= rank else (start, boundary)
    return pivot


@inline_jit
def _split_keys(
    threshold_rule: int, threshold: float, packed_keys: Array, start: int, stop: int, jitter: int
) -> tuple[int, float]:
    """Partition packed_keys[start:stop] between two children. Return the right child's start, and the threshold."""
    size = stop - start
    if threshold_rule == rules.MEAN or threshold_rule == rules.MIDPOINT:
        total = 0.0
        min_key, max_key = np.inf, -np.inf
        for i in range(_U(start), _U(stop)):
            total += packed_keys[i]
            min_key, max_key = min(min_key, packed_keys[i]), max(max_key, packed_keys[i])
        threshold = total / size if threshold_rule == rules.MEAN else (min_key + max_key) / 2
    if threshold_rule != rules.MEDIAN and threshold_rule != rules.JITTERED:
        threshold = np.float64(np.float32(threshold))
        middle = _partition_keys(packed_keys, start, stop, threshold)
        if min(middle - start, stop - middle) > size // _MAX_IMBALANCE:
            return middle, threshold
    if threshold_rule == rules.JITTERED:
        left_size = max(size * (_JITTER_STEPS // 2 + jitter) // (2 * _JITTER_STEPS), 1)
    else:  # rounded to a multiple of LANES, so that a leaf's rows fill a packet
        left_size = (size + LANES) // (2 * LANES) * LANES if size > LANES else size // 2
    middle = start + left_size
    return middle, _select_rank(packed_keys, start, stop, middle)


@no_nrt_kernel
def build_nodes(
    rows: Array,
    rule: rules.SplitRule,
    leaf_rows: int,
    dual_p: float,
    noise: Array,
    leading_axes: Array,
    split_vectors: Any,
    packed_keys: Array,
    packed_bits: Array,
    sample: Array,
    scratch: Array,
    stack: Array,
    nodes: Array,
    thresholds: Array,
    slots: Array,
) -> tuple[int, int, int]:
    """Build a tree depth first, right children first. Return the counts of nodes, slots and split vectors written.

    Inputs:
        rows: float32 (row_count, width).
        noise: float64 (noise_count,), standard normal.
        leading_axes: int64 (axis_count,), for RANDOM_LEADING.
    Workspace:
        packed_keys, packed_bits: float64 and int64 views of one (max_slot_count,) array. It is a stack of the rows of
            unfinished nodes, and starts as range(row_count).
        sample: float64 (capacity, width).
        scratch: float64 (2, width + capacity).
        stack: int64 (max_depth, 4). The node, start, stop and depth of each unfinished node.
    Outputs:
        split_vectors: float32 (max_vector_count, width), or None if every key is a coordinate.
        nodes: uint32 (2 * max_slot_count, NODE_COLUMN_COUNT).
        thresholds: float32 (2 * max_slot_count,).
        slots: uint32 (max_slot_count,).
    """
    node_count = stack_size = 1
    slot_count = vector_count = 0
    axis_scratch = scratch[0, : rows.shape[1]]
    sample_keys = scratch[1]
    spare_slot_count = len(slots) - len(rows)
    stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3] = 0, 0, len(rows), 0
    while stack_size:
        stack_size -= 1
        node, depth = stack[stack_size, 0], stack[stack_size, 3]
        start, stop = stack[stack_size, 1], stack[stack_size, 2]
        size = stop - start
        nodes[node, START] = slot_count
        nodes[node, CHILD] = 0
        if size <= leaf_rows:
            for i in range(size):
                slots[_U(slot_count + i)] = packed_bits[_U(start + i)] & _ROW_MASK
            slot_count += size
            nodes[node, STOP] = slot_count
            continue

        sample_size = min(len(sample), size, _MIN_SAMPLE_ROWS + size // _SAMPLE_STRIDE)
        for i in range(sample_size):
            row = packed_bits[_U(start + i * (size // sample_size))] & _ROW_MASK
            for j in range(rows.shape[1]):
                sample[i, j] = load_element(rows, row, j)

        # Select the key, and pack it into each row's word.
        key_type, key_index = rules.COORDINATE, vector_count
        threshold_rule, threshold = rule.threshold_rule, 0.0
        if split_vectors is not None:
            if rule.key_rule != rules.SHRINK:
                key_type = rules.DIRECTION
                vector_count += 1
                threshold = rules.select_direction(
                    rule.key_rule,
                    sample,
                    sample_size,
                    noise,
                    dual_p,
                    axis_scratch,
                    sample_keys,
                    split_vectors,
                    key_index,
                )
            elif rules.select_box(sample, sample_size, noise, axis_scratch, split_vectors, key_index):
                key_type = rules.BOX
                vector_count += 2
                threshold_rule = rules.FROM_KEY_RULE
            for i in range(start, stop if key_type != rules.COORDINATE else start):
                row = packed_bits[i] & _ROW_MASK
                packed_keys[i] = rules.compute_key(key_type, key_index, split_vectors, rows, _U(row))
                packed_bits[i] |= row
        if key_type == rules.COORDINATE:
            if rule.key_rule == rules.RANDOM_LEADING:
                key_index = leading_axes[rules.draw_integer(noise, node, len(leading_axes))]
            else:
                key_index = rules.select_axis(rule.key_rule, sample, sample_size, depth, noise, node, axis_scratch)
            for position in range(_U(start), _U(stop)):
                row = packed_bits[position] & _ROW_MASK
                packed_bits[position] = np.float64(load_element(rows, row, key_index)).view(np.int64) | row

        jitter = rules.draw_integer(noise, node + 1, _JITTER_STEPS)
        middle, thresholds[node] = _split_keys(threshold_rule, threshold, packed_keys, start, stop, jitter)
        min_child_rows = min(middle - start, stop - middle)
        spill_count = min(int(rule.overlap * size), (min_child_rows - 1) // 2, spare_slot_count // 2)
        if spill_count:  # duplicate the rows within spill_count ranks of the threshold
            spare_slot_count -= 2 * spill_count
            _select_rank(packed_keys, start, middle, middle - spill_count)
            _select_rank(packed_keys, middle, stop, middle + spill_count)
            for i in range(stop - 1, middle - spill_count - 1, -1):
                packed_bits[i + 2 * spill_count] = packed_bits[i]

        nodes[node, CHILD] = node_count
        nodes[node, KEY_TYPE], nodes[node, KEY_INDEX] = key_type, key_index
        nodes[node, MIN_CHILD_ROWS] = min_child_rows
        for child_start, child_stop in ((start, middle + spill_count), (middle + spill_count, stop + 2 * spill_count)):
            stack[stack_size, 0], stack[stack_size, 3] = node_count, depth + 1
            stack[stack_size, 1], stack[stack_size, 2] = child_start, child_stop
            stack_size += 1
            node_count += 1

    for node in range(node_count - 1, -1, -1):
        if nodes[node, CHILD]:  # the left child's slots come last
            nodes[node, STOP] = nodes[nodes[node, CHILD], STOP]
    return node_count, slot_count, vector_count


@no_nrt_kernel
def compute_boxes(rows: Array, slots: Array, nodes: Array, boxes: Array) -> None:
    """Write each node's minimum and maximum corner to boxes[2 * node] and boxes[2 * node + 1].

    rows: float32 or int64 (row_count, width).
    slots: uint32 (slot_count,).
    nodes: uint32 (node_count, NODE_COLUMN_COUNT).
    boxes: (2 * node_count, width), with the dtype of `rows`.
    """
    for node in range(len(nodes) - 1, -1, -1):
        child = nodes[node, CHILD]
        for j in range(rows.shape[1]):
            if child:
                low = min(load_element(boxes, 2 * child, j), load_element(boxes, 2 * child + 2, j))
                high = max(load_element(boxes, 2 * child + 1, j), load_element(boxes, 2 * child + 3, j))
            else:
                low = high = load_element(rows, slots[nodes[node, START]], j)
                for slot in range(_U(nodes[node, START]), _U(nodes[node, STOP])):
                    value = load_element(rows, slots[slot], j)
                    low, high = min(low, value), max(high, value)
            boxes[2 * node, j], boxes[2 * node + 1, j] = low, high
