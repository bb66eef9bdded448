"""Split rules. From a sample of a node's rows, a rule selects a split key: a coordinate, a direction or a box.

The functions share these arrays:
    sample: float64 (capacity, width). Its first `sample_size` rows are the node's sample.
    noise: float64 (noise_count,). Standard normal values, the only source of randomness.
    split_vectors: float32 (vector_count, width). The tree's directions and box corners.
"""

from typing import Any, NamedTuple

import numpy as np

from netjoin_workers.jit import Array, inline_jit
from netjoin_workers.jit.simd_float import load_element

# Key types. A row's key is:
COORDINATE = 0  # one of its coordinates
DIRECTION = 1  # its projection on a direction
BOX = 2  # how far outside a box it lies

# Key rules. Those below SHRINK always select a coordinate.
WIDEST = 0  # the axis with the largest range
VARIANCE = 1  # the axis with the largest variance
RANDOM_TOP_VARIANCE = 2  # one of the node's _TOP_AXIS_COUNT axes with the largest variance
ROUND_ROBIN = 3  # the axis given by the node's depth
RANDOM_LEADING = 4  # one of the whole shard's axes with the largest variance
SHRINK = 5  # an inner box where the sample is clustered, else the widest axis
GAUSSIAN = 6  # a random direction
PRINCIPAL = 7  # the principal axis
TWO_MEANS = 8  # the direction between two means

# Threshold rules.
MEDIAN = 0
JITTERED = 1  # a random rank between the quartiles
MEAN = 2
MIDPOINT = 3
FROM_KEY_RULE = 4  # the threshold that the key rule returned

_UNBOUNDED = 1e30  # the coordinate of a box side that was never cut
_TOP_AXIS_COUNT = 5  # more axes decorrelate a forest's trees, but give each tree worse splits
_MAX_BOX_CUTS = 200  # bounds the time spent on one node
_MIN_SHRINK_CUTS = 3  # with fewer, ordinary splits separate the rows as well
_DIRECTION_ITERATIONS = 4  # of power iteration or 2-means: trades construction time for split quality
_THRESHOLD_ITERATIONS = 3  # of one-dimensional 2-means along a direction
_NOISE_STRIDE = 7919  # a prime, so that consecutive nodes read unrelated noise


class SplitRule(NamedTuple):
    """How a tree splits a node."""

    key_rule: int
    threshold_rule: int
    overlap: float = 0.0  # the fraction of a node's rows that each child takes from beyond the threshold


@inline_jit
def draw_integer(noise: Array, node: int, stop: int) -> int:
    """Return a pseudo-random integer in range(stop), determined by `node`."""
    return int(abs(noise[node * _NOISE_STRIDE % len(noise)]) * 2.0**30) % stop


@inline_jit
def select_axis(
    key_rule: int, sample: Array, sample_size: int, depth: int, noise: Array, node: int, scores: Array
) -> int:
    """Return the axis to split on. Overwrites `scores`, float64 (width,)."""
    if key_rule == ROUND_ROBIN:
        return depth % len(scores)
    for axis in range(sample.shape[1]):
        origin = low = high = load_element(sample, 0, axis)
        total = square_total = 0.0
        for i in range(sample_size):
            value = load_element(sample, i, axis)
            low, high = min(low, value), max(high, value)
            total += value - origin
            square_total += (value - origin) * (value - origin)
        if VARIANCE <= key_rule <= RANDOM_TOP_VARIANCE:
            scores[axis] = square_total - total * total / sample_size
        else:
            scores[axis] = high - low
    rank = draw_integer(noise, node, min(_TOP_AXIS_COUNT, sample.shape[1])) if key_rule == RANDOM_TOP_VARIANCE else 0
    best_axis = 0
    for _ in range(1 + rank):
        for axis in range(sample.shape[1]):
            best_axis = axis if scores[axis] > scores[best_axis] else best_axis
        scores[best_axis] = -1
    return best_axis


@inline_jit
def select_box(sample: Array, sample_size: int, noise: Array, scores: Array, split_vectors: Array, index: int) -> bool:
    """Halve the sample's bounding box towards its fuller side until a third of the sample is outside.

    Return whether that took enough cuts to justify a box split. Writes the box's corners to split_vectors[index] and
    split_vectors[index + 1], permutes `sample`, and overwrites `scores`, float64 (width,).
    """
    for axis in range(sample.shape[1]):
        split_vectors[index, axis], split_vectors[index + 1, axis] = -_UNBOUNDED, _UNBOUNDED
    inside_count = sample_size
    for cut_count in range(_MAX_BOX_CUTS):
        axis = select_axis(WIDEST, sample, inside_count, cut_count, noise, index, scores)
        low, high = np.inf, -np.inf
        for i in range(inside_count):
            low, high = min(low, sample[i, axis]), max(high, sample[i, axis])
        if 3 * inside_count <= 2 * sample_size or low == high:
            return cut_count >= _MIN_SHRINK_CUTS
        midpoint = (low + high) / 2
        below_count = 0
        for i in range(inside_count):
            below_count += sample[i, axis] < midpoint
        keeps_low_side = 2 * below_count >= inside_count
        split_vectors[index + keeps_low_side, axis] = midpoint
        kept_count = 0
        for i in range(inside_count):
            if (sample[i, axis] < midpoint) == keeps_low_side:
                for j in range(sample.shape[1]):
                    sample[i, j], sample[kept_count, j] = sample[kept_count, j], sample[i, j]
                kept_count += 1
        inside_count = kept_count
    return True


@inline_jit
def _store_direction(direction: Array, dual_p: float, split_vectors: Array, index: int) -> None:
    """Write `direction`, float64 (width,), to split_vectors[index], unless it is zero.

    It is scaled to length 1 in the dual norm, so that a difference of keys is a lower bound on a distance.
    """
    max_magnitude = total = 0.0
    for value in direction:
        max_magnitude = max(max_magnitude, abs(value))
    if max_magnitude > 0:
        for value in direction:
            total += (value / max_magnitude) ** 2 if dual_p == 2 else abs(value / max_magnitude) ** dual_p
        length = max_magnitude * total ** (1 / dual_p)
        for j in range(len(direction)):
            split_vectors[index, j] = direction[j] / length


@inline_jit
def select_direction(
    key_rule: int,
    sample: Array,
    sample_size: int,
    noise: Array,
    dual_p: float,
    direction: Array,
    keys: Array,
    split_vectors: Array,
    index: int,
) -> float:
    """Write a random direction to split_vectors[index], refined by power iteration or 2-means as `key_rule` says.

    Return the 2-means threshold along it. Overwrites `direction`, float64 (width,), and `keys`, float64 (capacity,).
    """
    noise_offset = draw_integer(noise, index, len(noise) - len(direction))
    for j in range(len(direction)):
        direction[j] = noise[noise_offset + j]
    threshold = 0.0
    iteration_count = 0 if key_rule == GAUSSIAN else _DIRECTION_ITERATIONS
    for iteration in range(iteration_count + 1):
        _store_direction(direction, dual_p, split_vectors, index)
        total = 0.0
        for i in range(sample_size):
            key = 0.0
            for j in range(len(direction)):
                key += load_element(sample, i, j) * load_element(split_vectors, index, j)
            keys[i] = key
            total += key
        threshold = total / sample_size
        above_count = 0
        for _ in range(_THRESHOLD_ITERATIONS):
            above_total = 0.0
            above_count = 0
            for i in range(sample_size):
                above_total += keys[i] * (keys[i] > threshold)
                above_count += keys[i] > threshold
            if 0 < above_count < sample_size:
                threshold = (above_total / above_count + (total - above_total) / (sample_size - above_count)) / 2
        for j in range(len(direction)):
            direction[j] = 0
        for i in range(sample_size if iteration < iteration_count else 0):
            if key_rule == PRINCIPAL:
                weight = keys[i] - total / sample_size
            else:
                weight = (keys[i] > threshold) - above_count / sample_size
            for j in range(len(direction)):
                direction[j] += weight * (load_element(sample, i, j) - load_element(sample, 0, j))
    return threshold


@inline_jit
def compute_key(key_type: int, key_index: int, split_vectors: Array, rows: Array, row: Any) -> np.float32:
    """Return the split key of rows[row]. `rows` is float32 (row_count, width).

    `key_index` is an axis for a COORDINATE key, and otherwise a row of `split_vectors`.
    """
    if key_type == COORDINATE:
        return load_element(rows, row, key_index)  # type: ignore[no-any-return]
    key = np.float32(0 if key_type == DIRECTION else -_UNBOUNDED)
    if key_type == DIRECTION:
        for j in range(rows.shape[1]):
            key += load_element(rows, row, j) * load_element(split_vectors, key_index, j)
    else:
        for j in range(rows.shape[1]):
            value = load_element(rows, row, j)
            key = max(
                key,
                load_element(split_vectors, key_index, j) - value,
                value - load_element(split_vectors, key_index + 1, j),
            )
    return key
