"""Jaccard distance between sets: the fraction of their union that is not in their intersection."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, override

import numpy as np

from netjoin_workers.core.ragged import Ragged, compute_offsets
from netjoin_workers.core.registry import declare_choice
from netjoin_workers.jit import Array, kernel
from netjoin_workers.spaces.base import Side, Values, Vectors
from netjoin_workers.spaces.sparse import TermSpace

# Indexes of format 1 may hold this as the only member of an empty set. Left placeholders count up from it, and right
# placeholders down.
_PLACEHOLDER_BASE = -0x3A94_C1D7_6E0B_52F9


@kernel
def _compute_distances(
    left: Array, left_starts: Array, right: Array, right_starts: Array, left_indices: Array, right_indices: Array
) -> Array:
    """Return float64 `(pair_count,)`, by a branch-free merge.

    Each side is in CSR form: int64 `(item_count,)` members, sorted within a row, and `(row_count + 1,)` starts.
    """
    distances = np.empty(len(left_indices))
    for pair in range(len(left_indices)):
        i, j = left_indices[pair], right_indices[pair]
        left_cursor, left_stop = left_starts[i], left_starts[i + 1]
        right_cursor, right_stop = right_starts[j], right_starts[j + 1]
        total_size = left_stop - left_cursor + right_stop - right_cursor
        shared_count = 0
        while (left_cursor < left_stop) & (right_cursor < right_stop):
            left_member, right_member = left[np.uint64(left_cursor)], right[np.uint64(right_cursor)]
            shared_count += left_member == right_member
            left_cursor += left_member <= right_member
            right_cursor += right_member <= left_member
        distances[pair] = (total_size - 2 * shared_count) / (total_size - shared_count)
    return distances


@dataclass(frozen=True)
class Jaccard(TermSpace):
    """One minus the size of two sets' intersection over the size of their union.

    Args:
        encoding: "hex" reads text as hexadecimal bits, "bits" reads integers as packed bits, and "members" reads
            integer lists as sets. None reads them as sets unless they may be bits, which is an error.
    """

    encoding: Literal["hex", "bits", "members"] | None = declare_choice(None, ("hex", "bits", "members"))
    empty_sets_match: bool = field(default=False, repr=False, kw_only=True)  # to audit a result of version 0.3.0

    name = "jaccard"
    is_normalized = True
    empty_set_distance = 1
    literal_encoding = ("members", "read each row as a set of its values")
    has_dice_factor = True  # Dice's coefficient ranks pairs as Jaccard's does, and never exceeds their cosine

    @property
    @override
    def input_type(self) -> str:  # type: ignore[override]
        return f"{self.encoding} as sets" if self.encoding in ("hex", "bits") else "sets"

    @override
    def get_max_distance(self, dimensions: int) -> float:
        return 1.0

    @override
    def fill_empty_rows(self, rows: Values, side: Side, first_row: int) -> Values:
        """Give each empty set a unique member, which puts it at distance 1 from every other row, empty or not."""
        empty_indices = np.flatnonzero(rows.lengths == 0)
        if not len(empty_indices):
            return rows
        side_sign = 1 if side == "left" else -1
        stride = 0 if self.empty_sets_match else side_sign
        placeholders = _PLACEHOLDER_BASE + (first_row + empty_indices + 1) * stride
        items = np.insert(rows.items, rows.starts[empty_indices], placeholders)
        return Ragged(items, compute_offsets(rows.lengths.clip(1)))

    @override
    def prepare_rows(self, values: Values, side: Side) -> Vectors:
        return Vectors(values, np.sqrt(values.lengths))

    @override
    def find_invalid_rows(self, vectors: Vectors, side: Side) -> Iterator[tuple[int, str]]:
        return iter(())

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        return _compute_distances(
            left.values.items, left.values.starts, right.values.items, right.values.starts, left_indices, right_indices
        )

    @override
    def compute_term_weights(self, vectors: Vectors, scales: Array) -> tuple[Array, Array]:
        return vectors.values.items, np.repeat(1 / scales, vectors.values.lengths)

    @override
    def compute_min_scores(self, distances: Array, norms: Array, max_right_norm: float) -> Array:
        distances = np.minimum(distances, 1)
        return np.asarray(1 - distances / (2 - distances))
