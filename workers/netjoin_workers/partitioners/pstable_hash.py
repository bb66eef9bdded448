"""p-stable LSH for Euclidean distance: each digit of a key is floor((row @ direction - origin) / bucket_width)."""

from dataclasses import dataclass, replace

import numpy as np

from netjoin_workers.jit import Array

_SAMPLE_ROWS_PER_BUCKET = 8
_MIN_SAMPLE_BUCKETS = 32
_MAX_DIGIT = 2.0**40  # so that a digit fits in an integer
_WIDTH_SEARCH_STEPS = 16, 4, 2, 2**0.5, 2**0.25, 2**0.125  # a binary search on a logarithmic scale


@dataclass(frozen=True)
class PStableHash:
    """A key concatenates the digits, each modulo 2 ** digit_bits. With one bit each, it is a hypercube's vertex."""

    directions: Array  # (dimensions, digit_count)
    origins: Array  # (digit_count,)
    digit_bits: int
    width: float

    @classmethod
    def fit(
        cls, rows: Array, digit_count: int, digit_bits: int, bucket_rows: float, rng: np.random.Generator
    ) -> PStableHash:
        """Choose the width at which a typical row's bucket has about `bucket_rows`, if `digit_count` permits that."""
        # Orthogonal directions are the least redundant, and a boundary at the median is the most informative.
        dimensions = rows.shape[1]
        basis_count = -(-digit_count // dimensions)
        gaussian = rng.standard_normal((basis_count, dimensions, min(digit_count, dimensions)), np.float32)
        directions = np.hstack(list(np.linalg.qr(gaussian).Q))[:, :digit_count]
        stride = max(min(int(bucket_rows), len(rows) // _MIN_SAMPLE_BUCKETS) // _SAMPLE_ROWS_PER_BUCKET, 1)
        projections = rows[::stride] @ directions
        origins = np.median(projections, axis=0)
        initial_width = float(np.median(np.abs(projections - origins))) / 8 or 1.0
        result = cls(directions, origins, digit_bits, initial_width)
        for step in _WIDTH_SEARCH_STEPS:
            keys = result._hash_projections(projections)
            _, buckets, sizes = np.unique(keys, return_inverse=True, return_counts=True)
            is_too_wide = np.median(sizes[buckets]) * stride > bucket_rows
            result = replace(result, width=result.width / step if is_too_wide else result.width * step)
        return result

    def _scale_projections(self, projections: Array) -> Array:
        return np.asarray(np.clip((projections - self.origins) / np.float64(self.width), -_MAX_DIGIT, _MAX_DIGIT))

    def _shift_digits(self, digits: Array) -> Array:
        """Return each digit's contribution to the key."""
        return np.asarray((digits & (2**self.digit_bits - 1)) << (np.arange(len(self.origins)) * self.digit_bits))

    def _hash_projections(self, projections: Array) -> Array:
        digits = np.floor(self._scale_projections(projections)).astype(np.int64)
        return np.asarray(self._shift_digits(digits).sum(axis=1))

    def compute_keys(self, rows: Array) -> Array:
        return self._hash_projections(rows @ self.directions)

    def compute_keys_and_perturbations(self, rows: Array) -> tuple[Array, Array]:
        """Return each row's key, and what crossing each boundary of its bucket adds to it, nearest boundary first."""
        scaled = self._scale_projections(rows @ self.directions)
        digits = np.floor(scaled).astype(np.int64)
        contributions = self._shift_digits(digits)
        fractions = scaled - digits
        nearer_steps = np.where(fractions < 0.5, -1, 1)
        order = np.argsort(-np.abs(fractions - 0.5), axis=1)
        nearer, farther = (
            np.take_along_axis(self._shift_digits(digits + steps) - contributions, order, axis=1)
            for steps in (nearer_steps, -nearer_steps)
        )
        return contributions.sum(axis=1), np.hstack([nearer, farther[:, ::-1]])
