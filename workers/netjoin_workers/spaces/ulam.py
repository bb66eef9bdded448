"""Ulam's distance: the minimum number of single-item moves that turn one permutation into another.

The unmoved items are a common subsequence, so the distance is the item count minus the length of the longest one.
Patience sorting finds that length as its number of piles.
"""

from collections.abc import Iterator
from typing import override

import numpy as np

from netjoin_workers.jit import Array, ir_inline_jit, kernel
from netjoin_workers.spaces.base import Side, Vectors
from netjoin_workers.spaces.pivots import PivotSpace


@ir_inline_jit
def _clear_successor(word: np.uint64, bit: np.uint64) -> tuple[np.uint64, bool]:
    """Return `word` without its lowest set bit at or above `bit`, and whether it had none."""
    higher_bits = word & ~(bit - np.uint64(1))
    return word ^ (higher_bits & (~higher_bits + np.uint64(1))), higher_bits == 0


@kernel
def _compute_distances(
    left: Array, left_bases: Array, right: Array, right_bases: Array, left_indices: Array, right_indices: Array
) -> Array:
    """Return float64 `(pair_count,)`. The bases, float64 `(row_count,)`, are each row's smallest item: 0 or 1."""
    item_count = left.shape[1]
    one = np.uint64(1)
    distances = np.empty(len(left_indices))
    left_positions = np.empty(item_count, np.uint64)  # the inverse of the left permutation
    pile_tops = np.empty(item_count // 64 + 1, np.uint64)  # a bit set; a new item replaces its successor
    for pair in range(len(left_indices)):
        i, j = left_indices[pair], right_indices[pair]
        for column in range(item_count if pair == 0 or i != left_indices[pair - 1] else 0):
            left_positions[np.uint64(np.int64(left[i, column]) - np.int64(left_bases[i]))] = column
        right_base = np.int64(right_bases[j])
        word = np.uint64(0)
        last_word_index = np.int64(0)
        pile_count = 0
        for index in range(len(pile_tops)):
            pile_tops[index] = 0
        for column in range(item_count):
            position = left_positions[np.uint64(np.int64(right[j, column]) - right_base)]
            bit = one << (position & np.uint64(63))
            if item_count <= 64:  # the bit set stays in a register
                word, is_new_pile = _clear_successor(word, bit)
                word |= bit
            else:
                word_index = np.int64(position >> np.uint64(6))
                word, is_new_pile = _clear_successor(pile_tops[word_index], bit)
                pile_tops[word_index] = word | bit
                last_word_index = max(last_word_index, word_index)
                while is_new_pile and word_index < last_word_index:
                    word_index += 1
                    pile_tops[word_index], is_new_pile = _clear_successor(pile_tops[word_index], one)
            pile_count += is_new_pile
        distances[pair] = item_count - pile_count
    return distances


class Ulam(PivotSpace):
    """Ulam's distance between permutations of 0 to n - 1, or of 1 to n."""

    name = "ulam"
    max_kdtree_dimensions = 0

    @override
    def get_max_distance(self, dimensions: int) -> float:
        return dimensions - 1

    @override
    def compute_norms(self, values: Array) -> Array:
        """Return each row's smallest item, 0 or 1, or NaN if the row is not a permutation."""
        sorted_values = np.sort(values, axis=1)
        bases = np.where(sorted_values[:, :1] == 1, 1.0, 0.0)
        is_permutation = (sorted_values == bases + np.arange(values.shape[1])).all(axis=1)
        return np.where(is_permutation, bases.ravel(), np.nan)

    @override
    def find_invalid_rows(self, vectors: Vectors, side: Side) -> Iterator[tuple[int, str]]:
        size = vectors.values.shape[1]
        for index in self._find_invalid_norms(vectors.norms):
            yield index, f"not a permutation: ulam takes each of 0 to {size - 1} once, or each of 1 to {size}"

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        return _compute_distances(*left, *right, left_indices, right_indices)
