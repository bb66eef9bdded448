"""A compressed quadtree in flat arrays: a cell that contains all of its parent's points replaces the parent."""

import math
from typing import NamedTuple

import numpy as np

from netjoin_workers.jit import Array, ir_inline_jit, kernel

MAX_GRID_AXES = 6  # the axes that the grid divides, so a cell has at most 64 children. Distances use all dimensions
# A computed distance is in error by at most RELATIVE_ERROR of itself, plus ABSOLUTE_ERROR for underflow.
RELATIVE_ERROR = 1e-11
ABSOLUTE_ERROR = 1e-150
_QUANTILE_SAMPLE_ROWS = 256  # enough to rank the axes by spread

# The columns of `nodes`.
START = 0  # the node's first row
STOP = 1  # one past its last row
FIRST_CHILD = 2
CHILD_COUNT = 3
REPRESENTATIVE = 4  # the row nearest to the node's mean
PARENT = 5
JUMP = 6  # a skew-binary jump pointer: any ancestor is a logarithmic number of jumps and parent steps away
HEAVY_LEAF = 7  # the leaf reached by always taking the largest child
DEPTH = 8
_NODE_COLUMN_COUNT = 9


class CompressedQuadtree(NamedTuple):
    """Node 0 is the root. A node's box contains its own points, rows[START:STOP], and no others."""

    rows: Array  # float64 (row_count, width), in leaf order
    point_indices: Array  # int32 (row_count,): each row's index in the input
    grid_axes: Array  # int64 (axis_count,)
    nodes: Array  # int32 (node_count, _NODE_COLUMN_COUNT)
    boxes: Array  # float64 (node_count, 2, axis_count): a cell is the half-open box [boxes[node, 0], boxes[node, 1])
    radii: Array  # float64 (node_count,): around the representatives, rounded up


@ir_inline_jit
def compute_distance(left_rows: Array, i: int, right_rows: Array, j: int) -> float:
    """Return the Euclidean distance between left_rows[i] and right_rows[j]. Both are float64 (count, width)."""
    total = 0.0
    for axis in range(left_rows.shape[1]):
        total += (left_rows[i, axis] - right_rows[j, axis]) ** 2
    return math.sqrt(total)


@kernel
def _build_nodes(
    grid_rows: Array,
    order: Array,
    nodes: Array,
    boxes: Array,
    leaf_rows: int,
    orthants: Array,
    next_order: Array,
    histogram: Array,
) -> int:
    """Build the tree under node 0, breadth first, and return its node count.

    grid_rows: float64 (row_count, axis_count), the coordinates on the grid's axes.
    order: int32 (row_count,), permuted into leaf order.
    nodes, boxes: as in `CompressedQuadtree`, with 2 * row_count entries. Written; node 0 must be initialised.
    orthants, next_order: int32 (row_count,) workspace.
    histogram: int64 (2 ** axis_count,) workspace.
    """
    axis_count = grid_rows.shape[1]
    node_count = 1
    node = -1
    while node + 1 < node_count:
        node += 1
        start, stop = nodes[node, START], nodes[node, STOP]
        box = boxes[node]

        # Compress: shrink the box for as long as one orthant holds all its rows.
        is_split = False
        is_shrinking = stop - start > leaf_rows
        while is_shrinking:
            for orthant in range(len(histogram)):
                histogram[orthant] = 0
            has_distinct_rows = False
            for i in range(start, stop):
                orthant = 0
                for axis in range(axis_count):
                    orthant |= int(grid_rows[order[i], axis] >= (box[0, axis] + box[1, axis]) / 2) << axis
                    has_distinct_rows |= grid_rows[order[i], axis] != grid_rows[order[start], axis]
                orthants[i] = orthant
                histogram[orthant] += 1
            is_split = histogram[orthants[start]] < stop - start
            is_shrinking = False
            if has_distinct_rows and not is_split:
                for axis in range(axis_count):
                    midpoint = (box[0, axis] + box[1, axis]) / 2
                    if box[0, axis] < midpoint < box[1, axis]:
                        box[1 - (orthants[start] >> axis & 1), axis] = midpoint
                        is_shrinking = True
        if not is_split:
            continue

        # Create a child for each non-empty orthant, and turn the histogram into offsets for a counting sort.
        depth, jump = nodes[node, DEPTH], nodes[node, JUMP]
        has_equal_jumps = depth - nodes[jump, DEPTH] == nodes[jump, DEPTH] - nodes[nodes[jump, JUMP], DEPTH]
        nodes[node, FIRST_CHILD] = node_count
        offset = start
        for orthant in range(len(histogram)):
            size = histogram[orthant]
            histogram[orthant] = offset
            if size:
                child = node_count
                nodes[child, START], nodes[child, STOP] = offset, offset + size
                nodes[child, PARENT] = node
                nodes[child, JUMP] = nodes[jump, JUMP] if has_equal_jumps else node
                nodes[child, DEPTH] = depth + 1
                for axis in range(axis_count):
                    side = orthant >> axis & 1
                    boxes[child, side, axis] = box[side, axis]
                    boxes[child, 1 - side, axis] = (box[0, axis] + box[1, axis]) / 2
                node_count += 1
                offset += size
        nodes[node, CHILD_COUNT] = node_count - nodes[node, FIRST_CHILD]
        for i in range(start, stop):
            next_order[histogram[orthants[i]]] = order[i]
            histogram[orthants[i]] += 1
        for i in range(start, stop):
            order[i] = next_order[i]
    return node_count


@kernel
def _select_representatives(rows: Array, nodes: Array, radii: Array, mean: Array) -> None:
    """Write each node's REPRESENTATIVE and radius. It is the row nearest to the mean, which keeps the radius small.

    rows, nodes, radii: as in `CompressedQuadtree`.
    mean: float64 (1, width) workspace.
    """
    for node in range(len(nodes) - 1, -1, -1):
        start, stop = nodes[node, START], nodes[node, STOP]
        for axis in range(rows.shape[1]):
            mean[0, axis] = 0
        for i in range(start, stop):
            for axis in range(rows.shape[1]):
                mean[0, axis] += rows[i, axis] / (stop - start)
        min_distance = np.inf
        for i in range(start, stop):
            distance = compute_distance(rows, i, mean, 0)
            if distance < min_distance:
                min_distance = distance
                nodes[node, REPRESENTATIVE] = i
        radius = 0.0
        for i in range(start, stop):
            radius = max(radius, compute_distance(rows, i, rows, nodes[node, REPRESENTATIVE]))
        radii[node] = radius * (1 + RELATIVE_ERROR) + ABSOLUTE_ERROR


@kernel
def _find_heavy_leaves(nodes: Array) -> None:
    """Write the HEAVY_LEAF column of `nodes`, int32 (node_count, _NODE_COLUMN_COUNT)."""
    for node in range(len(nodes) - 1, -1, -1):
        heavy_leaf, max_size = node, 0
        for child in range(nodes[node, FIRST_CHILD], nodes[node, FIRST_CHILD] + nodes[node, CHILD_COUNT]):
            size = nodes[child, STOP] - nodes[child, START]
            if size > max_size:
                heavy_leaf, max_size = nodes[child, HEAVY_LEAF], size
        nodes[node, HEAVY_LEAF] = heavy_leaf


def _select_grid_axes(rows: Array) -> Array:
    """Return the axes with the largest interquartile range. Ties go to the larger total range."""
    sample = rows[:: len(rows) // _QUANTILE_SAMPLE_ROWS + 1]
    minimum, lower_quartile, upper_quartile, maximum = np.quantile(sample, [0, 0.25, 0.75, 1], axis=0)
    return np.lexsort((minimum - maximum, lower_quartile - upper_quartile))[:MAX_GRID_AXES].copy()


def build_quadtree(rows: Array, leaf_rows: int, rng: np.random.Generator | None = None) -> CompressedQuadtree:
    """Build a tree over float64 `rows`. With `rng`, the grid is shifted at random.

    Without it, the origin lies a third of the way across every cell that contains it. Floats span many scales only
    around the origin, and this way no boundary cuts through those scales.
    """
    row_count, width = rows.shape
    grid_axes = _select_grid_axes(rows)
    axis_count = len(grid_axes)
    grid_rows = np.ascontiguousarray(rows[:, grid_axes])

    nodes = np.zeros((2 * row_count, _NODE_COLUMN_COUNT), np.int32)
    nodes[0, STOP] = row_count
    boxes = np.empty((2 * row_count, 2, axis_count))
    origin_offsets = 1 + (rng.random(axis_count) if rng else np.zeros(axis_count))
    boxes[0] = np.array([-origin_offsets, 3 - origin_offsets]) * (1.1 * np.abs(grid_rows).max() + ABSOLUTE_ERROR)

    order = np.arange(row_count, dtype=np.int32)
    orthants, next_order = np.empty((2, row_count), np.int32)
    histogram = np.empty(1 << axis_count, np.int64)
    node_count = _build_nodes(grid_rows, order, nodes, boxes, leaf_rows, orthants, next_order, histogram)
    tree = CompressedQuadtree(
        rows=rows.take(order, axis=0),
        point_indices=order,
        grid_axes=grid_axes,
        nodes=nodes[:node_count].copy(),
        boxes=boxes[:node_count].copy(),
        radii=np.empty(node_count),
    )
    _select_representatives(tree.rows, tree.nodes, tree.radii, np.empty((1, width)))
    _find_heavy_leaves(tree.nodes)
    return tree


@ir_inline_jit
def _contains_ball(boxes: Array, node: int, grid_queries: Array, query: int, radius: float) -> bool:
    is_inside = True
    for axis in range(grid_queries.shape[1]):
        value = grid_queries[query, axis]
        is_inside &= (value - boxes[node, 0, axis] >= radius) & (boxes[node, 1, axis] - value > radius)
    return is_inside


@kernel
def _locate_balls(nodes: Array, boxes: Array, grid_queries: Array, radii: Array, enclosing_nodes: Array) -> None:
    """Write the deepest node that contains each query's ball to `enclosing_nodes`, int32 (query_count,).

    nodes, boxes: as in `CompressedQuadtree`.
    grid_queries: float64 (query_count, axis_count).
    radii: float64 (query_count,).
    """
    for query in range(len(enclosing_nodes)):
        radius = radii[query]
        node, path_top = -1, 0
        while path_top >= 0:
            # Cells nest, so a search up the heavy path finds its deepest node that contains the ball. Each step off a
            # heavy path halves the row count.
            node = nodes[path_top, HEAVY_LEAF]
            while node != path_top and not _contains_ball(boxes, node, grid_queries, query, radius):
                jump = nodes[node, JUMP]
                if jump <= path_top or _contains_ball(boxes, jump, grid_queries, query, radius):
                    node = nodes[node, PARENT]  # the jump could overshoot
                else:
                    node = jump
            path_top = -1
            for child in range(nodes[node, FIRST_CHILD], nodes[node, FIRST_CHILD] + nodes[node, CHILD_COUNT]):
                if _contains_ball(boxes, child, grid_queries, query, radius):
                    path_top = child
        enclosing_nodes[query] = node


def find_enclosing_nodes(tree: CompressedQuadtree, queries: Array, radii: Array) -> Array:
    """Return the deepest node that contains each query's ball, or else the root, in O(log^2 n) at any tree depth."""
    enclosing_nodes = np.empty(len(queries), np.int32)
    _locate_balls(tree.nodes, tree.boxes, np.ascontiguousarray(queries[:, tree.grid_axes]), radii, enclosing_nodes)
    return enclosing_nodes
