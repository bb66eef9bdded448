"""Join predicates on the keys of a pair. Keys are int64 columns with the same order as the user's values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from netjoin_workers.core.ragged import HASH_MULTIPLIER
from netjoin_workers.jit import Array, ir_inline_jit, kernel, make_read_only

# A comparison mask has one bit for each result of comparing the left key with the right key.
LESS = 1
EQUAL = 2
GREATER = 4
_OPERATOR_MASKS = {
    "==": EQUAL,
    "!=": LESS | GREATER,
    "<": LESS,
    "<=": LESS | EQUAL,
    ">": GREATER,
    ">=": GREATER | EQUAL,
}


@ir_inline_jit
def is_eligible(comparison_masks: Array, left_keys: Array, left: Any, right_keys: Array, right: Any) -> bool:
    """Return whether rows `left` and `right` of the int64 (row_count, column_count) keys satisfy every mask."""
    is_satisfied = True
    for column in range(len(comparison_masks)):
        left_key, right_key = left_keys[left, column], right_keys[right, column]
        bit = np.int64(left_key >= right_key) + np.int64(left_key > right_key)
        is_satisfied &= (comparison_masks[column] >> bit) & 1 != 0
    return is_satisfied


@kernel
def _compute_eligible_mask(
    comparison_masks: Array, left_keys: Array, left_indices: Array, right_keys: Array, right_indices: Array
) -> Array:
    """Return `is_eligible` for each pair of the (pair_count,) indices."""
    mask = np.empty(len(left_indices), np.bool_)
    for pair in range(len(left_indices)):
        mask[pair] = is_eligible(comparison_masks, left_keys, left_indices[pair], right_keys, right_indices[pair])
    return mask


@dataclass(frozen=True)
class Predicates:
    """A pair is eligible if left_keys[i] operators[i] right_keys[i] for every i. The `by` columns come first."""

    operators: tuple[str, ...] = ()
    group_key_count: int = 0

    @property
    def comparison_masks(self) -> Array:
        return np.array([_OPERATOR_MASKS[operator] for operator in self.operators], np.int64)

    def select_eligible(
        self, left_keys: Array, left_indices: Array, right_keys: Array, right_indices: Array
    ) -> Array | slice:
        """Return an index that selects the eligible pairs."""
        if not self.operators:
            return slice(None)
        return _compute_eligible_mask(
            self.comparison_masks, make_read_only(left_keys), left_indices, make_read_only(right_keys), right_indices
        )

    def hash_groups(self, keys: Array) -> Array:
        """Return a hash of each row's `by` keys. It is used only to partition rows, so a collision costs only time."""
        hashes = np.zeros(len(keys), np.uint64)
        for column in keys.T[: self.group_key_count]:
            hashes = (hashes + column.astype(np.uint64)) * HASH_MULTIPLIER
            hashes ^= hashes >> np.uint64(29)
        return hashes
