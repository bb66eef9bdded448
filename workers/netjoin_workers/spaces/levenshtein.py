"""Edit distance: the minimum number of insertions, deletions and substitutions of code points."""

from typing import Any, override

import numpy as np

from netjoin_workers.jit import Array, internal_jit, ir_inline_jit, no_nrt_kernel
from netjoin_workers.jit.intrinsics import prefetch_row
from netjoin_workers.spaces.base import Side, Values, Vectors
from netjoin_workers.spaces.edit_space import EditSpace

_SLOT_COUNT = 256  # so that a uint8 slot wraps around; a strip fills at most a quarter of the slots
_STRIP_ROWS = 64  # the bits in a word
_BAND_GROWTH = 8  # a greater factor repeats fewer passes, but may compute a wider band than the distance needs


@ir_inline_jit
def _find_slot(slot_keys: Array, match_masks: Array, code_point: int) -> np.uint8:
    """Return the slot that holds `code_point`, or else a free one, by linear probing."""
    slot = np.uint8(code_point)
    while (match_masks[slot] != 0) & (slot_keys[slot] != code_point):  # one branch, which is rarely taken
        slot = np.uint8(slot + 1)
    return slot


@internal_jit
def _compute_banded_distance(
    left: Array, right: Array, band: int, slot_keys: Array, match_masks: Array, used_slots: Array, carries: Array
) -> int:
    """Return an upper bound on the distance, which is exact if an optimal path stays within `band` of the diagonal.

    This is Myers's bit-parallel algorithm, in strips of 64 rows. `left` and `right` are uint32 code points. The other
    arrays are scratch:

    - `slot_keys`, uint32 `(256,)`, and `match_masks`, uint64 `(256,)`, are a hash table from a code point to its rows
      in the strip. The masks are zero on entry and on return.
    - `used_slots`, uint8 `(64,)`, has the slot of each row.
    - `carries`, uint8 `(len(right),)`, has the horizontal deltas below the previous strip: 1 for +1, and 2 for -1.
    """
    distance = np.int64(len(right))
    previous_stop = np.uint64(0)
    one, top_bit = np.uint64(1), np.uint64(63)
    for first_row in range(0, len(left), _STRIP_ROWS):
        row_count = np.uint64(min(len(left) - first_row, _STRIP_ROWS))
        stop = np.uint64(min(first_row + _STRIP_ROWS + band, len(right)))
        for row in range(row_count):
            code_point = left[np.uint64(first_row) + row]
            used_slots[row] = slot = _find_slot(slot_keys, match_masks, code_point)
            slot_keys[slot], match_masks[slot] = code_point, match_masks[slot] | one << row
        vertical_plus, vertical_minus = ~np.uint64(0), np.uint64(0)
        for column in range(np.uint64(max(first_row - band, 0)), stop):
            carry = np.uint64(carries[column]) if column < previous_stop else one
            matches = match_masks[_find_slot(slot_keys, match_masks, right[column])] | carry >> one
            diagonal_zero = (((matches & vertical_plus) + vertical_plus) ^ vertical_plus) | matches | vertical_minus
            horizontal_plus = vertical_minus | ~(diagonal_zero | vertical_plus)
            horizontal_minus = vertical_plus & diagonal_zero
            carries[column] = horizontal_plus >> top_bit | horizontal_minus >> top_bit << one
            horizontal_plus = horizontal_plus << one | carry & one
            horizontal_minus = horizontal_minus << one | carry >> one
            vertical_plus = horizontal_minus | ~(diagonal_zero | horizontal_plus)
            vertical_minus = horizontal_plus & diagonal_zero
        for row in range(row_count):
            distance += np.int64(vertical_plus >> row & one) - np.int64(vertical_minus >> row & one)
            match_masks[used_slots[row]] = 0
        previous_stop = stop
    return int(distance)


@no_nrt_kernel
def _compute_distances(
    left_rows: tuple[Array, Array],
    right_rows: tuple[Array, Array],
    left_indices: Array,
    right_indices: Array,
    workspace: Any,
    distances: Array,
) -> None:
    """Write float64 `(pair_count,)` `distances`.

    Each side is in CSR form: uint32 `(item_count,)` code points and `(row_count + 1,)` starts. `workspace` is the four
    scratch arrays of `_compute_banded_distance`.
    """
    left, left_starts = left_rows
    right, right_starts = right_rows
    for pair in range(len(left_indices)):
        prefetch_row(right, right_starts[right_indices[min(pair + 2, len(left_indices) - 1)]], 4)
        left_start, left_stop = left_starts[left_indices[pair]], left_starts[left_indices[pair] + 1]
        right_start, right_stop = right_starts[right_indices[pair]], right_starts[right_indices[pair] + 1]
        # A common prefix and a common suffix need no edit.
        while left_start < left_stop and right_start < right_stop and left[left_start] == right[right_start]:
            left_start, right_start = left_start + 1, right_start + 1
        while left_start < left_stop and right_start < right_stop and left[left_stop - 1] == right[right_stop - 1]:
            left_stop, right_stop = left_stop - 1, right_stop - 1
        length_difference = abs((left_stop - left_start) - (right_stop - right_start))
        band, required_band = 0, _STRIP_ROWS + length_difference
        while band < required_band:  # a path that leaves the required band costs more than the one already found
            band = min(required_band, _BAND_GROWTH * band) if band else required_band
            distance = _compute_banded_distance(
                left[left_start:left_stop], right[right_start:right_stop], band, *workspace
            )
            distances[pair] = distance
            required_band = (distance + length_difference) // 2


class Levenshtein(EditSpace):
    """The edit distance between two strings. A row's norm is its length in code points."""

    name = "levenshtein"
    input_type = "text"
    methods = ("edits",)

    @override
    def prepare_rows(self, values: Values, side: Side) -> Vectors:
        return Vectors(values, values.lengths.astype(np.float64))

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        max_right_length = int(right.norms.take(right_indices).max(initial=0))
        workspace = (
            np.empty(_SLOT_COUNT, np.uint32),
            np.zeros(_SLOT_COUNT, np.uint64),
            np.empty(_STRIP_ROWS, np.uint8),
            np.empty(max_right_length, np.uint8),
        )
        left_rows = left.values.items, left.values.starts
        right_rows = right.values.items, right.values.starts
        distances = np.empty(len(left_indices))
        _compute_distances(left_rows, right_rows, left_indices, right_indices, workspace, distances)
        return distances
