"""The flat-array representation of every tree. A forest is the same arrays with several roots."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netjoin_workers.jit import Array, make_read_only
from netjoin_workers.methods.trees import rules
from netjoin_workers.methods.trees.construction import (
    CHILD,
    KEY_INDEX,
    KEY_TYPE,
    NODE_COLUMN_COUNT,
    START,
    STOP,
    build_nodes,
    compute_boxes,
)

_MAX_DEPTH = 1024  # sufficient, because each child has at most 31 / 32 of its parent's rows
_LEADING_AXIS_COUNT = 32  # the axes of largest variance in a shard, from which RANDOM_LEADING draws
_MAX_ROTATION_AXES = 128  # no root-to-leaf path is long enough to use more
# Sample sizes trade construction time for split quality. A direction has more parameters to estimate than an axis.
_VARIANCE_SAMPLE_ROWS = 256
_AXIS_SAMPLE_ROWS = 32
_DIRECTION_SAMPLE_ROWS = 128
_NOISE_COUNT = 4099  # the number of distinct random directions; each is a window into one array of noise


class Tree(NamedTuple):
    """A tree or forest. Node n holds rows[slots[nodes[n, START] : nodes[n, STOP]]].

    Its left child is nodes[n, CHILD], which is 0 for a leaf, and its right child is the next node. Rows whose key is
    below thresholds[n] are in the left child, and those above are in the right. In a spill tree some are in both.
    """

    rows: Array  # float32 (row_count, width), in leaf order
    point_indices: Array  # uint32 (row_count,): each row's index in the input
    slots: Array  # uint32 (slot_count,): indices into `rows`, leaf by leaf
    roots: Array  # uint32 (tree_count,)
    nodes: Array  # uint32 (node_count, NODE_COLUMN_COUNT)
    thresholds: Array  # float32 (node_count,)
    split_vectors: Array  # float32 (vector_count, width): directions and box corners
    boxes: Array  # float32 (2 * node_count, width): node n's rows lie between boxes[2 n] and boxes[2 n + 1]
    predicate_boxes: Array  # int64 (2 * node_count, key_count): the same for the keys of `by` and `where`

    @property
    def is_plain_kdtree(self) -> bool:
        """Whether every split key is a coordinate, and slot i is row i."""
        return not len(self.split_vectors) and len(self.slots) == len(self.rows)


class Splits(NamedTuple):
    """The structure of one tree. The fields are as in `Tree`, except that `slots` indexes the input rows."""

    nodes: Array
    thresholds: Array
    slots: Array
    split_vectors: Array


def _compute_dual_order(p: float) -> float:
    return np.inf if p == 1 else 1 / (1 - 1 / p)


def compute_max_slot_count(row_count: int, leaf_rows: int, overlap: float) -> int:
    """Return the slots to allocate for one tree. Each level of a spill tree has 1 + 2 * overlap times as many."""
    level_count = max(math.log(leaf_rows / row_count, 0.5 + overlap), 0) + 1
    return int(row_count * (1 + 2 * overlap) ** level_count)


def build_splits(rows: Array, rule: rules.SplitRule, leaf_rows: int, p: float, rng: np.random.Generator) -> Splits:
    """Build one tree's splits over float32 `rows`, for distances in the p-norm.

    The arrays are allocated for the worst case, but only the pages that are filled become resident.
    """
    row_count, width = rows.shape
    is_axis_aligned = rule.key_rule < rules.SHRINK
    max_slot_count = compute_max_slot_count(row_count, leaf_rows, rule.overlap)
    max_vector_count = 0 if is_axis_aligned else 2 * max_slot_count // max(leaf_rows // 32, 1) + 2
    split_vectors = np.empty((max_vector_count, width), np.float32)
    nodes = np.empty((2 * max_slot_count, NODE_COLUMN_COUNT), np.uint32)
    thresholds = np.empty(2 * max_slot_count, np.float32)
    slots = np.empty(max_slot_count, np.uint32)

    leading_axes = np.empty(0, np.int64)
    if rule.key_rule == rules.RANDOM_LEADING:
        variances = rows[:: row_count // _VARIANCE_SAMPLE_ROWS + 1].var(axis=0, dtype=float)
        leading_axes = np.argsort(-variances)[:_LEADING_AXIS_COUNT]
    packed_bits = np.empty(max_slot_count, np.int64)
    packed_bits[:row_count] = np.arange(row_count)
    sample = np.empty((_AXIS_SAMPLE_ROWS if is_axis_aligned else _DIRECTION_SAMPLE_ROWS, width))

    node_count, slot_count, vector_count = build_nodes(
        make_read_only(rows),
        rule,
        leaf_rows,
        _compute_dual_order(p),
        noise=rng.standard_normal(width + _NOISE_COUNT),
        leading_axes=leading_axes,
        split_vectors=None if is_axis_aligned else split_vectors,
        packed_keys=packed_bits.view(np.float64),
        packed_bits=packed_bits,
        sample=sample,
        scratch=np.empty((2, width + len(sample))),
        stack=np.empty((_MAX_DEPTH, 4), np.int64),
        nodes=nodes,
        thresholds=thresholds,
        slots=slots,
    )
    return Splits(nodes[:node_count], thresholds[:node_count], slots[:slot_count], split_vectors[:vector_count])


def build_rotated_splits(
    rows: Array, rule: rules.SplitRule, leaf_rows: int, p: float, rng: np.random.Generator
) -> Splits:
    """Build splits along the axes of a random rotation. They are stored as directions, so queries need no rotation."""
    width = rows.shape[1]
    axes = np.linalg.qr(rng.standard_normal((width, min(width, _MAX_ROTATION_AXES))))[0].T
    axes /= np.abs(axes).max(axis=1, keepdims=True)
    axes = np.ascontiguousarray(axes / np.linalg.norm(axes, _compute_dual_order(p), axis=1, keepdims=True), np.float32)
    splits = build_splits(rows @ axes.T, rule, leaf_rows, p, rng)
    splits.nodes[:, KEY_TYPE] = rules.DIRECTION
    return splits._replace(split_vectors=axes)


def _create_boxes(rows: Array, slots: Array, nodes: Array) -> Array:
    boxes = np.empty((2 * len(nodes), rows.shape[1]), rows.dtype)
    if boxes.size:
        compute_boxes(rows, slots, nodes, boxes)
    return boxes


def assemble_tree(rows: Array, predicate_keys: Array, forest: Sequence[Splits]) -> Tree:
    """Concatenate the trees in `forest`, put the rows in the first tree's leaf order, and compute bounding boxes."""
    sizes = np.array([(len(tree.nodes), len(tree.slots), len(tree.split_vectors)) for tree in forest], np.uint32)
    offsets = np.cumsum(sizes, axis=0, dtype=np.uint32) - sizes
    for (nodes, *_), (node_offset, slot_offset, vector_offset) in zip(forest[1:], offsets[1:], strict=True):
        nodes[:, [START, STOP]] += slot_offset
        nodes[nodes[:, CHILD] > 0, CHILD] += node_offset
        nodes[nodes[:, KEY_TYPE] != rules.COORDINATE, KEY_INDEX] += vector_offset
    nodes, thresholds, slots, split_vectors = map(np.concatenate, zip(*forest, strict=True))

    positions = np.arange(len(rows), dtype=np.uint32)
    if len(slots) == len(rows):
        point_indices, slots = slots, positions
    else:  # a row that is in several leaves is stored at its first occurrence
        point_indices = slots[np.sort(np.unique(slots, return_index=True)[1])]
        positions[point_indices] = positions.copy()
        slots = positions[slots]
    rows = rows.take(point_indices, axis=0)
    return Tree(
        rows=rows,
        point_indices=point_indices,
        slots=slots,
        roots=offsets[:, 0].copy(),
        nodes=nodes,
        thresholds=thresholds,
        split_vectors=split_vectors,
        boxes=_create_boxes(rows, slots, nodes),
        predicate_boxes=_create_boxes(predicate_keys.take(point_indices, axis=0), slots, nodes),
    )
