"""Spaces of weighted terms, which an inverted index can search: their base class, sparse cosine and sparse dot.

Terms are hashed to a few buckets, and a row is embedded as its norm within each. This expands no distance between
unit vectors.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np

from netjoin_workers.jit import Array, ir_inline_jit, kernel, make_read_only
from netjoin_workers.jit.intrinsics import prefetch_row
from netjoin_workers.spaces.base import EmbeddedRows, Side, Space, Values, Vectors

TERM_DTYPE = np.dtype([("index", "<i8"), ("value", "<f8")])
"""The dtype of a sparse row's items, which are sorted by index."""

_BUCKET_COUNT = 16  # the embedding's dimensions; more give tighter bounds, at more cost in every stage
_SQUARED_RADIUS_MARGIN = 1e-9  # absolute; covers the rounding of a score
_MIN_SCALE = 1e-140  # under dot, a smaller norm is replaced with this, since its products underflow


@ir_inline_jit
def hash_uint64(word: np.uint64) -> np.uint64:
    """Return a hash of `word`, by xor-shifts and multiplications."""
    word = (word ^ (word >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(29))) * np.uint64(0xD6E8FEB86659FD93)
    return word ^ (word >> np.uint64(32))


@kernel
def _sum_squares_by_bucket(term_ids: Array, weights: Array, starts: Array) -> Array:
    """Return float64 `(row_count, 16)`, from int64 and float64 `(item_count,)` and `(row_count + 1,)` starts."""
    squares = np.zeros((len(starts) - 1, _BUCKET_COUNT))
    for row in range(len(squares)):
        for item in range(starts[row], starts[row + 1]):
            squares[row, hash_uint64(np.uint64(term_ids[item])) % np.uint64(_BUCKET_COUNT)] += weights[item] ** 2
    return squares


@kernel
def _compute_norms(terms: Array, starts: Array) -> Array:
    """Return float64 `(row_count,)`, NaN for a non-finite row, from `(item_count,)` terms and their row starts."""
    norms = np.empty(len(starts) - 1)
    for row in range(len(norms)):
        max_magnitude, total = 0.0, 0.0
        for item in range(starts[row], starts[row + 1]):
            max_magnitude = max(max_magnitude, abs(terms[item]["value"]))
        for item in range(starts[row], starts[row + 1]):
            total += (terms[item]["value"] / max_magnitude) ** 2
        norms[row] = max_magnitude * np.sqrt(total)
    return norms


@kernel
def _compute_distances(
    left: Array,
    left_starts: Array,
    left_norms: Array,
    right: Array,
    right_starts: Array,
    right_norms: Array,
    left_indices: Array,
    right_indices: Array,
    is_cosine: bool,
) -> Array:
    """Return cosine distances or negated inner products, as float64 `(pair_count,)`, by a branch-free merge.

    Each side has `(item_count,)` terms, `(row_count + 1,)` starts and float64 `(row_count,)` norms.
    """
    distances = np.empty(len(left_indices))
    for pair in range(len(left_indices)):
        i, j = left_indices[pair], right_indices[pair]
        left_norm, right_norm = (left_norms[i], right_norms[j]) if is_cosine else (1.0, 1.0)
        prefetch_row(right, right_starts[right_indices[min(pair + 2, len(left_indices) - 1)]], 16)
        left_cursor, left_stop = np.uint64(left_starts[i]), np.uint64(left_starts[i + 1])
        right_cursor, right_stop = np.uint64(right_starts[j]), np.uint64(right_starts[j + 1])
        product = squared_distance = 0.0
        while (left_cursor < left_stop) & (right_cursor < right_stop):
            advances_left = left[left_cursor]["index"] <= right[right_cursor]["index"]
            advances_right = right[right_cursor]["index"] <= left[left_cursor]["index"]
            x = left[left_cursor]["value"] / left_norm * advances_left
            y = right[right_cursor]["value"] / right_norm * advances_right
            product += x * y
            squared_distance += (x - y) ** 2
            left_cursor += np.uint64(advances_left)
            right_cursor += np.uint64(advances_right)
        for item in range(left_cursor, left_stop):
            squared_distance += (left[item]["value"] / left_norm) ** 2
        for item in range(right_cursor, right_stop):
            squared_distance += (right[item]["value"] / right_norm) ** 2
        if not is_cosine:
            distances[pair] = 0.0 - product
        elif product > 0.5:
            distances[pair] = squared_distance / 2  # exactly 0 for copies
        else:
            distances[pair] = min(1 - product, 2.0)  # exactly 1 for rows that share no term
    return distances


@dataclass(frozen=True)
class TermSpace(Space):
    """A pair's score is the inner product of its term weights. It is at most 1, and decreases with the distance."""

    methods = ("postings",)
    has_dice_factor: ClassVar[bool] = False  # the score is also multiplied by 2 |a| |b| / (|a|^2 + |b|^2)

    @abstractmethod
    def compute_term_weights(self, vectors: Vectors, scales: Array) -> tuple[Array, Array]:
        """Return the term ids of all rows, concatenated, and the weights: their values divided by their row's scale."""

    def compute_scales(self, norms: Array, max_right_norm: float = 0.0) -> Array:
        """Return the divisor of each row's values. Pass `max_right_norm` only for right rows."""
        return norms

    @abstractmethod
    def compute_min_scores(self, distances: Array, norms: Array, max_right_norm: float) -> Array:
        """Return a lower bound on the score of any right row within `distances[i]` of a left row with `norms[i]`."""

    @override
    def embed(self, vectors: Vectors, side: Side) -> EmbeddedRows:
        term_ids, weights = self.compute_term_weights(vectors, self.compute_scales(vectors.norms))
        squares = _sum_squares_by_bucket(term_ids, weights, vectors.values.starts)
        return EmbeddedRows(np.ones(len(squares)), values=np.sqrt(squares, out=squares))

    @override
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        return np.asarray(np.sqrt(2 * (1 - self.compute_min_scores(distances, norms, 1.0)) + _SQUARED_RADIUS_MARGIN))


class _SparseVectorSpace(TermSpace):
    input_type = "sparse"

    @property
    @override
    def spec(self) -> str:
        """The name of the dense metric, which is what the user passes for sparse rows too."""
        return self.name.removeprefix("sparse ")

    @override
    def prepare_rows(self, values: Values, side: Side) -> Vectors:
        return Vectors(values, _compute_norms(values.items, values.starts))

    @override
    def find_invalid_rows(self, vectors: Vectors, side: Side) -> Iterator[tuple[int, str]]:
        rows, norms = vectors
        min_norm, max_norm = self.norm_range
        for index in self._find_invalid_norms(norms):
            row = rows.get_row(index)
            non_finite_terms = row[~np.isfinite(row["value"])]
            if not len(row):
                yield index, f"all zeros, which have no {self.spec} distance"
            elif len(non_finite_terms):
                yield index, f"NaN or an infinite value at index {non_finite_terms['index'][0]}"
            else:
                yield index, f"a length of {norms[index]:g}, outside {min_norm:g} to {max_norm:g}; rescale the data"

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        left_arrays = left.values.items, left.values.starts, left.norms
        right_arrays = right.values.items, right.values.starts, right.norms
        return _compute_distances(*left_arrays, *right_arrays, left_indices, right_indices, not self.is_signed)

    @override
    def compute_term_weights(self, vectors: Vectors, scales: Array) -> tuple[Array, Array]:
        items = vectors.values.items
        return make_read_only(items["index"]), items["value"] / np.repeat(scales, vectors.values.lengths)


class SparseCosine(_SparseVectorSpace):
    """Cosine distance between sparse vectors."""

    name = "sparse cosine"
    is_squared = True
    is_normalized = True
    norm_range = (1e-300, 1e300)

    @override
    def get_max_distance(self, dimensions: int) -> float:
        return 2.0

    @override
    def compute_min_scores(self, distances: Array, norms: Array, max_right_norm: float) -> Array:
        return 1 - distances


class SparseDot(_SparseVectorSpace):
    """The negated inner product of sparse vectors. Its embedding partitions rows, but gives no bound."""

    name = "sparse dot"
    is_signed = True
    norm_range = (0.0, 1e150)

    @override
    def compute_scales(self, norms: Array, max_right_norm: float = 0.0) -> Array:
        return np.asarray(np.maximum(norms, max(max_right_norm, _MIN_SCALE)))

    @override
    def compute_min_scores(self, distances: Array, norms: Array, max_right_norm: float) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(-distances / (self.compute_scales(norms) * max(max_right_norm, _MIN_SCALE)))

    @override
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        return np.full(len(distances), np.inf)
