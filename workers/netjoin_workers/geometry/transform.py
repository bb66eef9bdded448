"""From rows to coordinates: embed, subtract a leaf's centre in float64, and rotate onto the job's axes in float32."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from netjoin_workers.core.predicates import Predicates
from netjoin_workers.geometry.bounds import compute_half_norms
from netjoin_workers.jit import Array, kernel, make_read_only
from netjoin_workers.spaces.base import Side, Space, Vectors

WIDTH_MULTIPLE = 8  # divides every dimension checkpoint, so that a back end can unroll its inner loop by it
_MAX_COORDINATE = 2.0**50  # all rows are clipped to one box, so distances only shrink, and squares fit in float32
_MAX_SEARCH_RADIUS = 2.0**62  # larger than any distance in that box
_MAX_PRESCALE_EXPONENT = 1000  # the prescale must be a finite, normal float64
_PRESCALE_SAMPLE_ROWS = 128
_UNDERFLOW_ERROR = 1e-15
_EFFECTIVE_VARIANCE = 0.998  # the remainder is about what 8-bit codes lose to rounding
_VALUES_PER_BATCH = 1 << 17  # a batch stays in the cache between centring and rotation
_MIN_BATCH_ROWS = 128


def pad_width(width: int) -> int:
    return -(-width // WIDTH_MULTIPLE) * WIDTH_MULTIPLE


@kernel
def _centre_rows(values: Array, factors: Array, extra: Array, prescale: float, centre: Array, out: Array) -> None:
    """Write clip(values * factors * prescale) - centre to the float32 (row_count, width) `out`, padded with zeros.

    `values` is (row_count, dimensions), `factors` is (row_count,), and `centre` is float64. `extra` is empty, or holds
    one more coordinate for each row.
    """
    limit = _MAX_COORDINATE
    for i in range(len(values)):
        factor = factors[i]
        for j in range(values.shape[1]):
            value = values[i, j] * factor * prescale
            out[i, j] = (limit if value > limit else -limit if value < -limit else value) - centre[j]
        if len(extra):
            out[i, len(centre) - 1] = max(min(extra[i] * prescale, limit), -limit) - centre[-1]
        for j in range(len(centre), out.shape[1]):
            out[i, j] = 0


def embed_rows(space: Space, vectors: Vectors, side: Side) -> Array:
    factors, extra, values = space.embed(vectors, side)
    rows: Array = (vectors.values if values is None else values) * factors[:, None]
    return rows if extra is None else np.column_stack([rows, extra])


@dataclass(frozen=True)
class Embedding:
    """A space's map into Euclidean space, scaled to suit float32."""

    space: Space
    prescale: float  # a power of two that brings typical distances near 1

    @classmethod
    def fit(cls, space: Space, sample: Vectors) -> Embedding:
        rows = embed_rows(space, sample.take(slice(_PRESCALE_SAMPLE_ROWS)), "right")
        distances = np.abs(rows - rows[::-1]).max(axis=1)
        typical_distance = np.median(distances[distances > 0]) if distances.any() else np.abs(rows).max() or 1.0
        exponent = min(max(-math.frexp(typical_distance)[1], -_MAX_PRESCALE_EXPONENT), _MAX_PRESCALE_EXPONENT)
        return cls(space, math.ldexp(1.0, exponent))

    def embed_centred(self, vectors: Vectors, side: Side, centre: Array, out: Array | None = None) -> Array:
        """Return the embedded rows minus `centre`, in float32. Any further columns of `out` are zeroed."""
        out = np.empty((len(vectors.norms), len(centre)), np.float32) if out is None else out
        factors, extra, values = self.space.embed(vectors, side)
        values = vectors.values if values is None else values
        extra = factors[:0] if extra is None else extra
        _centre_rows(make_read_only(values), factors, extra, self.prescale, make_read_only(centre), out)
        return out

    def embed_absolute(self, vectors: Vectors, side: Side) -> Array:
        """Return the embedded rows in float64. For samples only."""
        rows = embed_rows(self.space, vectors, side)
        with np.errstate(over="ignore"):
            rows *= self.prescale
        clipped: Array = np.clip(rows, -_MAX_COORDINATE, _MAX_COORDINATE, out=rows)
        return clipped


@dataclass(frozen=True)
class VectorTransform:
    """All shards share the axes, and each has its leaf's centre, so a row is rotated once and then only translated."""

    embedding: Embedding
    predicates: Predicates
    centres: Array  # float64 (leaf_count, dimensions)
    group_labels: (
        Array  # leaves with different labels hold different `by` groups. Negative: the leaf mixes small groups
    )
    axes: Array  # float32 (dimensions, width), with orthonormal columns. No columns: the identity
    dimension_checkpoints: Array  # the dimension counts at which a scan may exit early. The last is the width
    coarse_dimensions: int  # the number of leading dimensions that are used to build and select cells
    retained_variance: float  # the fraction of a near pair's squared distance that lies along the axes
    max_stretch: float  # the most that the axes lengthen a vector, because they are orthonormal only in float32

    @property
    def width(self) -> int:
        return int(self.dimension_checkpoints[-1])

    @cached_property
    def roundoff(self) -> float:
        """The maximum error of a row's translated and scaled coordinates, relative to its distance from the centres."""
        rotation_ulps = (len(self.axes) + 2) * np.sqrt(self.width) if self.axes.size else 0
        return float((rotation_ulps + 16) * 2.0**-24 * 1.02)

    @cached_property
    def _median_centred_centres(self) -> Array:
        centres: Array = self.centres - np.median(self.centres, axis=0)
        return centres

    @cached_property
    def leaf_coordinates(self) -> Array:
        """The leaves' centres on the axes, as float64 (leaf_count, width)."""
        if self.axes.size:
            rotated: Array = self._median_centred_centres @ self.axes.astype(np.float64)
            return rotated
        return np.pad(self._median_centred_centres, [(0, 0), (0, self.width - self.centres.shape[1])])

    def compute_coordinates(
        self, vectors: Vectors, side: Side, leaf: int, row_indices: Array | None = None
    ) -> tuple[Array, Array]:
        """Return float32 coordinates relative to the leaf's centre, and each row's part of any distance's error."""
        row_count = len(vectors.norms if row_indices is None else row_indices)
        centre = self.centres[leaf]
        coordinates = np.empty((row_count, self.width), np.float32)
        squared_norms = np.empty(row_count)
        batch_size = max(_MIN_BATCH_ROWS, _VALUES_PER_BATCH // len(centre))
        workspace = np.empty((min(batch_size, row_count), len(centre)), np.float32)
        for start in range(0, row_count, batch_size):
            batch = slice(start, start + batch_size)
            rows = vectors.take(batch if row_indices is None else row_indices[batch])
            out = workspace[: row_count - start] if self.axes.size else coordinates[batch]
            centred = self.embedding.embed_centred(rows, side, centre, out)
            squared_norms[batch] = 2 * compute_half_norms(centred)
            if self.axes.size:
                np.matmul(centred, self.axes, out=coordinates[batch])
        # The other row of a pair is no farther from its centre than this row is, plus their distance, plus the
        # distance between the centres. `compute_search_radius` and `compute_shift_errors` add those two terms.
        error_per_length, min_error = self._get_error_terms(leaf)
        return coordinates, error_per_length * np.sqrt(squared_norms) + min_error

    def _get_error_terms(self, leaf: int) -> tuple[float, float]:
        centre_error = 2.0**-27 * self.roundoff * np.linalg.norm(self._median_centred_centres[leaf])
        return 2.02 * self.roundoff, float(centre_error + _UNDERFLOW_ERROR)

    def get_lengths(self, errors: Array, leaf: int) -> Array:
        """Return each row's distance from the leaf's centre in all dimensions, from `compute_coordinates`' errors."""
        error_per_length, min_error = self._get_error_terms(leaf)
        return (errors - min_error) / error_per_length

    def find_effective_width(self, coordinates: Array) -> int:
        """Return the first checkpoint that covers nearly all of these rows' squared norms."""
        cumulative = np.cumsum(np.einsum("ij,ij->j", coordinates, coordinates), dtype=np.float64)
        threshold = _EFFECTIVE_VARIANCE * cumulative[-1]
        return int(next((end for end in self.dimension_checkpoints if cumulative[end - 1] > threshold), self.width))

    def mixes_groups(self, leaf: int) -> bool:
        return bool(self.group_labels[leaf] < 0)

    def get_relative_centres(self, leaf: int, leaves: Array) -> Array:
        """Return the centres of `leaves` relative to that of `leaf`, in float32."""
        return np.asarray(self.leaf_coordinates[leaves] - self.leaf_coordinates[leaf], np.float32)

    def compute_shift_errors(self, leaves: Array, leaf: int) -> Array:
        """Return the part of a distance's error that is due to translating between `leaf` and each of `leaves`."""
        return np.asarray(2 * self.roundoff * np.linalg.norm(self.centres[leaves] - self.centres[leaf], axis=1))

    def compute_search_radius(self, distances: Array, norms: Array, eps: float = 0.0) -> Array:
        """Return the maximum coordinate distance of a row at distances / (1 + eps), without row and shift errors."""
        with np.errstate(over="ignore"):
            radii = self.embedding.space.compute_search_radius(distances / (1 + eps), norms) * self.embedding.prescale
        return np.minimum(radii * (self.max_stretch + 2 * self.roundoff), _MAX_SEARCH_RADIUS)
