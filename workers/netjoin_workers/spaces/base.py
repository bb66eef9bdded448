"""The `Space` interface: exact distances, and a Euclidean embedding that gives lower bounds on them.

The distance kernels of this package share one calling convention. `left` and `right` are `(row_count, dimensions)`
matrices of one dtype: uint8, float32 or float64. `left_indices` and `right_indices` are integer `(pair_count,)`, and
pair i is `left[left_indices[i]]` with `right[right_indices[i]]`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from netjoin_workers.core.registry import Plugin
from netjoin_workers.jit import Array, internal_jit, ir_inline_jit, kernel, make_read_only
from netjoin_workers.jit.intrinsics import prefetch_row
from netjoin_workers.spaces.split_floats import SPLIT
from netjoin_workers.spaces.sums import compute_inner_product

type Side = Literal["left", "right"]
type Values = Any  # a `(row_count, dimensions)` matrix, or `Ragged` for rows of varying length

SAFE_SQUARED_NORM_RANGE = (
    1e-270,
    1e300,
)  # outside this range, a sum of squares may have overflowed or lost terms to underflow
RADIUS_MARGIN = 1e-10  # relative; covers the float64 rounding in a distance and in its search radius
SUBNORMAL_MARGIN = 1e-322  # absolute; a relative margin has no effect on the smallest subnormal numbers

_PREFETCH_PAIR_COUNT = 4  # far enough ahead to hide memory latency, and near enough for the rows to stay in cache
_PREFETCH_BYTES = 1024  # of each row; the hardware prefetcher continues from there
_DTYPE_PROBE_ROW_COUNT = 4  # these rows usually exclude a dtype without a cast of the whole matrix


class Vectors(NamedTuple):
    """Rows in the form that `Space.compute_distances` takes."""

    values: Values
    norms: Array  # float64 `(row_count,)`; each space defines the norm, in `compute_norms` or `prepare_rows`

    def take(self, selection: Array | slice) -> Vectors:
        """Return the rows at `selection`: indices, a mask or a slice."""
        if isinstance(self.values, np.ndarray) and isinstance(selection, np.ndarray) and selection.dtype != bool:
            # For short rows, `take` is much faster than indexing.
            return Vectors(self.values.take(selection, axis=0), self.norms[selection])
        return Vectors(self.values[selection], self.norms[selection])

    def to_read_only(self) -> Vectors:
        values = make_read_only(self.values) if isinstance(self.values, np.ndarray) else self.values
        return Vectors(values, make_read_only(self.norms))


class EmbeddedRows(NamedTuple):
    """Embedded coordinates in factored form: row i is `values[i] * factors[i]`, then `extra_coordinates[i]`."""

    factors: Array  # float64 `(row_count,)`
    extra_coordinates: Array | None = None  # float64 `(row_count,)`, if the space adds a dimension
    values: Array | None = None  # a matrix that replaces `Vectors.values`


@dataclass(frozen=True)
class Space(Plugin, ABC):
    """A metric, with the embedding by which its rows are partitioned and pruned.

    The class variables describe the metric to the pipeline. The fields are its options and its fitted state.
    """

    input_type: ClassVar[str] = "vectors"  # how the input columns are decoded
    methods: ClassVar[tuple[str, ...]] = ("scan", "direct", "kdtree")  # the candidates for method="auto"
    norm_range: ClassVar[tuple[float, float]] = (0.0, 1e300)  # a row whose norm is outside it is invalid
    is_symmetric: ClassVar[bool] = True  # both sides have one embedding, so a self-join can score each pair once
    is_signed: ClassVar[bool] = False  # distances may be negative, so their ratios have no meaning
    is_squared: ClassVar[bool] = False  # the triangle inequality holds only for the square roots of the distances
    is_normalized: ClassVar[bool] = False  # the distance is 1 - similarity
    is_user_defined: ClassVar[bool] = False  # the distance is the user's code, which may be inconsistent
    supports_split: ClassVar[bool] = False  # `prepare_rows`, `compute_distances` and `embed` accept SPLIT matrices

    units: ClassVar[dict[str, float]] = {}  # the suffixes that a radius may have, with their scale factors
    accepts_duration_radius: ClassVar[bool] = False  # a radius may be a duration, such as "3d"
    latitude_axis: ClassVar[int | None] = None  # the index of the latitude in a row, for a metric on a sphere
    returns_angles: ClassVar[bool] = False  # distances are degrees of arc, so they hold on a sphere of any size
    sparse_space_name: ClassVar[str | None] = None  # the implied space that replaces this one for sparse rows
    empty_set_distance: ClassVar[int | None] = None  # from an empty set to any other row, for a metric on sets
    # For a metric that can also compare packed bits: the `encoding` that does not, and its effect, for messages.
    literal_encoding: ClassVar[tuple[str, str] | None] = None

    # Rows may be SPLIT. The embedding has only their nearest float64, so the search radius must cover the remainder.
    may_be_split: bool = field(default=False, repr=False, compare=False, kw_only=True)

    @property
    def has_triangle_inequality(self) -> bool:
        """Whether pruning may rely on the triangle inequality."""
        return self.is_symmetric and not self.is_signed

    @property
    def is_spherical(self) -> bool:
        """Whether a row is a latitude and a longitude in degrees, in the order that `latitude_axis` gives."""
        return self.latitude_axis is not None

    @property
    def absolute_error(self) -> float:
        """The absolute amount by which rounding can violate the triangle inequality, beyond a relative 1e-6."""
        return 1e-7 if self.is_squared else 0.0

    def check_dimensions(self, left: int | None, right: int | None) -> str | None:
        """Return advice if rows with `left` and `right` dimensions cannot be compared. None is an unknown length."""
        if left and right and left != right:
            return "Choose columns of the same length with `on` and `right_on`."
        return None

    def get_max_distance(self, dimensions: int) -> float:
        """Return the greatest distance that two rows of these `dimensions` can have."""
        return np.inf

    def fill_empty_rows(self, rows: Values, side: Side, first_row: int) -> Values:
        """Return ragged `rows`, numbered from `first_row`, with a placeholder in each empty one that needs it."""
        return rows

    def prepare_rows(self, values: Values, side: Side) -> Vectors:
        """Convert decoded input rows to the form that `compute_distances` takes."""
        values = make_read_only(narrow_dtype(values))
        return Vectors(values, self.compute_norms(get_nearest_floats(values)))

    def compute_norms(self, values: Array) -> Array:
        """Return float64 `(row_count,)`. The norm of an invalid row is NaN or outside `norm_range`."""
        return compute_row_norms(values)

    def _find_invalid_norms(self, norms: Array) -> list[int]:
        """Return the indices of the `norms` that are NaN or outside `norm_range`."""
        min_norm, max_norm = self.norm_range
        return np.flatnonzero(~((norms >= min_norm) & (norms <= max_norm))).tolist()

    def find_invalid_rows(self, vectors: Vectors, side: Side) -> Iterator[tuple[int, str]]:
        """Yield the index of each row whose distances are undefined, in ascending order, with the reason."""
        min_norm, max_norm = self.norm_range
        for index in self._find_invalid_norms(vectors.norms):
            row = vectors.values[index].real
            non_finite_columns = np.flatnonzero(~np.isfinite(row))
            if len(non_finite_columns):
                column = non_finite_columns[0]
                yield index, f"{'NaN' if np.isnan(row[column]) else 'an infinite value'} at position {column}"
            elif not row.any():
                yield index, f"all zeros, which have no {self.name} distance"
            else:
                valid_range = f"{self.name} takes {min_norm:g} to {max_norm:g}"
                yield index, f"a length of {vectors.norms[index]:g}, where {valid_range}; rescale the data"

    def fit(self, sample: Vectors, largest_norm: float, rng: np.random.Generator) -> Space:
        """Return this space with the state that `embed` and `compute_search_radius` need from the right rows.

        `sample` is drawn from the right rows, and `largest_norm` is over all of them. `compute_distances` must not
        depend on the fitted state.
        """
        return self

    @abstractmethod
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        """Return the exact distance of each pair, as float64 `(pair_count,)`. Every reported distance comes from it."""

    @abstractmethod
    def embed(self, vectors: Vectors, side: Side) -> EmbeddedRows:
        """Map rows to the Euclidean space in which they are partitioned and bounded."""

    @abstractmethod
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        """Return an upper bound on the embedded distance from left row i to any right row within `distances[i]`.

        `norms` are those of the left rows. The bound is rounded up, and is infinite where there is none.
        """


def get_nearest_floats(values: Array) -> Array:
    """Return the nearest float64 of each SPLIT value, and any other matrix unchanged."""
    return make_read_only(values.real) if values.dtype == SPLIT else values


def narrow_dtype(values: Array) -> Array:
    """Cast to the first of uint8, float32 and float64 that is lossless. This saves I/O and changes no distance."""
    if values.dtype == SPLIT:
        return values
    first_rows = values[:_DTYPE_PROBE_ROW_COUNT]
    with np.errstate(all="ignore"):
        for dtype in (np.uint8, np.float32):
            if values.dtype == dtype:
                return values
            if (first_rows.astype(dtype) == first_rows).all():
                narrowed = values.astype(dtype)
                if (narrowed == values).all():
                    return narrowed
    return values.astype(np.float64, copy=False)


@ir_inline_jit
def prefetch_later_pair(left: Array, right: Array, left_indices: Array, right_indices: Array, pair: int) -> None:
    """Prefetch both rows of a pair that follows shortly after `pair`."""
    later_pair = min(pair + _PREFETCH_PAIR_COUNT, len(left_indices) - 1)
    prefetch_row(left, left_indices[later_pair], _PREFETCH_BYTES)
    prefetch_row(right, right_indices[later_pair], _PREFETCH_BYTES)


@internal_jit
def compute_rescaled_norm(left: Array, i: int, right: Array, j: int, right_weight: float) -> float:
    """Return the norm of `left[i] - right_weight * right[j]`, for values whose squares do not fit in float64."""
    max_magnitude = 0.0
    for column in range(left.shape[1]):
        max_magnitude = max(max_magnitude, abs(left[i, column] - right_weight * right[j, column]))
    if max_magnitude == 0:
        return 0.0
    total = 0.0
    for column in range(left.shape[1]):
        term = (left[i, column] - right_weight * right[j, column]) / max_magnitude
        total += term * term
    return max_magnitude * float(np.sqrt(total))


@kernel
def compute_row_norms(values: Array) -> Array:
    """Return the Euclidean norms of a matrix's rows, as float64 `(row_count,)`; not finite where a row is not."""
    norms = np.empty(len(values), np.float64)
    for i in range(len(values)):
        total = compute_inner_product(values, i, values, i)
        needs_rescaling = values.itemsize == 8 and (
            total < SAFE_SQUARED_NORM_RANGE[0] or total > SAFE_SQUARED_NORM_RANGE[1]
        )
        norms[i] = compute_rescaled_norm(values, i, values, i, 0.0) if needs_rescaling else np.sqrt(total)
    return norms
