"""The Euclidean distance between a point and a line, segment, flat or ball, with the shapes on either side."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from netjoin_workers.jit import Array, make_read_only
from netjoin_workers.spaces.base import EmbeddedRows, Side, Space, Vectors, compute_row_norms, narrow_dtype
from netjoin_workers.spaces.shapes.byte_matrix import ByteMatrix
from netjoin_workers.spaces.shapes.distances import (
    BALL,
    FLAT,
    SEGMENT,
    Workspace,
    compute_amplifications,
    compute_pair_distances,
    compute_part_norms,
)

_FORMS = {"lines": FLAT, "flats": FLAT, "segments": SEGMENT, "balls": BALL}
_MIN_DIRECTION_NORM = 1e-100
_EMBEDDED_DIMENSIONS = 16  # more would cost time in every stage, and hardly improve the partition
_VARIANCE_SAMPLE_ROWS = 256  # enough to rank the columns by variance
_RADIUS_MARGIN = 1 + 1e-10  # covers the rounding error of a search radius


@dataclass(frozen=True)
class Shapes(Space):
    """The space of point-to-shape distances. Rows wider than `dimensions` are shapes, so either side can hold them.

    A row's norm is its extent from its first point. For lines and flats, which are unbounded, it is that point's norm.
    """

    kind: str
    dimensions: int
    rank: int = 1  # the number of basis vectors
    precision: float = 1e-12  # a basis is dependent if a relative perturbation of this size would make it so
    text: str = ""  # the side and columns of the shapes
    widest_right_row: float = 0.0  # the maximum norm of a right row
    lifted: tuple[int, ...] = ()  # the columns of the embedding
    radial: bool = False  # the right rows are lines through the origin, and are embedded as points on the unit sphere

    name = "shapes"
    methods = ("cones", "scan")
    is_symmetric = False
    norm_range = (0.0, 1e150)  # with _MIN_DIRECTION_NORM, this keeps positions finite

    @property
    def spec(self) -> str:
        return self.text

    @property
    def form(self) -> int:
        return _FORMS[self.kind]

    @property
    def width(self) -> int:
        """The number of values in a shape's row."""
        return self.dimensions + (1 if self.form == BALL else self.rank * self.dimensions)

    @property
    def position(self) -> str | None:
        """The type of the output column `position`, or None if there is no such column."""
        return None if self.form == BALL else "list" if self.kind == "flats" else "number"

    def holds_shapes(self, rows: Array) -> bool:
        return bool(rows.shape[1] > self.dimensions)

    def create_workspace(self) -> Workspace:
        return Workspace.allocate(self.form, self.dimensions, self.rank)

    def check_dimensions(self, left: int | None, right: int | None) -> str | None:
        if not (left and right) or {left, right} == {self.dimensions, self.width}:
            return None
        return f"The {self.kind} lie in {self.dimensions} dimensions, so the other side must be points with as many."

    def _compute_part_norms(self, values: Array, part: int) -> Array:
        norms = np.empty(len(values))
        compute_part_norms(ByteMatrix.from_array(values), part, self.form == SEGMENT, self.create_workspace(), norms)
        return norms

    def prepare_rows(self, values: Array, side: Side) -> Vectors:
        # Directions are often differences of uint8 images. As int16 they take half the memory of float32.
        values = make_read_only(values if values.dtype == np.int16 else narrow_dtype(values))
        if self.form == FLAT:
            return Vectors(values, self._compute_part_norms(values, 0))
        if not self.holds_shapes(values):
            return Vectors(values, np.zeros(len(values)))
        return Vectors(
            values, self._compute_part_norms(values, 1) if self.form == SEGMENT else values[:, -1].astype(np.float64)
        )

    def find_invalid_rows(self, vectors: Vectors, side: Side) -> Iterator[tuple[int, str]]:
        values = vectors.values
        reasons = dict[int, str]()
        if self.holds_shapes(values) and self.form == BALL:
            reasons = dict.fromkeys(np.flatnonzero(vectors.norms < 0).tolist(), "a negative radius")
        elif self.holds_shapes(values) and self.form == FLAT:
            if self.rank > 1:
                amplifications = np.empty(len(values))
                compute_amplifications(ByteMatrix.from_array(values), self.create_workspace(), amplifications)
                dependent = np.flatnonzero(amplifications >= 1 / self.precision)
                reasons = dict.fromkeys(dependent.tolist(), "a basis whose vectors are dependent")
            min_norms = np.min([self._compute_part_norms(values, 1 + part) for part in range(self.rank)], axis=0)
            vector_name = "direction" if self.kind == "lines" else "basis vector"
            for row in np.flatnonzero(min_norms < _MIN_DIRECTION_NORM).tolist():
                too_short = f"a {vector_name} shorter than {_MIN_DIRECTION_NORM:g}; rescale it"
                reasons[row] = too_short if min_norms[row] else f"a zero {vector_name}"
        if values.dtype.kind == "f":
            reasons |= dict(super().find_invalid_rows(Vectors(values, compute_row_norms(values)), side))
        return iter(sorted(reasons.items()))

    def fit(self, sample: Vectors, largest_norm: float, rng: np.random.Generator) -> Shapes:
        """Return a copy that embeds the highest-variance columns, or, for lines through the origin, their
        directions.
        """
        deviations = self._select_coordinates(sample.values[:_VARIANCE_SAMPLE_ROWS], np.arange(self.dimensions)).std(
            axis=0
        )
        embedded_columns = np.sort(np.argsort(-deviations, kind="stable")[:_EMBEDDED_DIMENSIONS])
        radial = self.kind == "lines" and self.holds_shapes(sample.values) and not largest_norm
        radial = radial and self.dimensions > 2 * _EMBEDDED_DIMENSIONS and bool(sample.values.min() >= 0)
        return replace(self, widest_right_row=largest_norm, lifted=tuple(embedded_columns.tolist()), radial=radial)

    def _compute_pair_distances(
        self, left: Array, right: Array, left_indices: Array, right_indices: Array, positions: Array
    ) -> Array:
        """Return each pair's distance, whichever side holds the shapes. Writes `positions` unless it is empty."""
        if self.holds_shapes(left):
            left, right, left_indices, right_indices = right, left, right_indices, left_indices
        distances = np.empty(len(left_indices))
        compute_pair_distances(
            ByteMatrix.from_array(left),
            ByteMatrix.from_array(right),
            make_read_only(left_indices),
            make_read_only(right_indices),
            self.create_workspace(),
            distances,
            positions,
        )
        return distances

    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        return self._compute_pair_distances(left.values, right.values, left_indices, right_indices, np.empty((0, 0)))

    def compute_positions(self, left: Array, right: Array, left_indices: Array, right_indices: Array) -> Array:
        """Return each pair's nearest point on the shape in multiples of its basis, float64 (pair_count, rank)."""
        positions = np.empty((len(left_indices), self.rank))
        self._compute_pair_distances(left, right, left_indices, right_indices, positions)
        return positions

    def _select_coordinates(self, values: Array, columns: Array) -> Array:
        """Return the float64 coordinates, in `columns`, by which rows are partitioned."""
        coordinates = values.take(columns, axis=1).astype(np.float64)
        # Flats often share their anchor, and then only their directions distinguish them.
        return (
            coordinates + values.take(columns + self.dimensions, axis=1) if self._holds_flats(values) else coordinates
        )

    def _holds_flats(self, values: Array) -> bool:
        return self.form == FLAT and self.holds_shapes(values)

    def embed(self, vectors: Vectors, side: Side) -> EmbeddedRows:
        if self.radial:  # absolute values are no farther apart than the vectors, for either sign of the direction
            values = vectors.values[:, -self.dimensions :]
            values = make_read_only(
                values if values.dtype == np.uint8 else np.abs(values, dtype=np.result_type(values, "f"))
            )
            return EmbeddedRows(1 / np.maximum(compute_row_norms(values), _MIN_DIRECTION_NORM), values=values)
        return EmbeddedRows(
            np.ones(len(vectors.norms)), values=self._select_coordinates(vectors.values, np.array(self.lifted))
        )

    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        if self.radial:
            with np.errstate(all="ignore"):
                chords = 2 * np.sin(np.arcsin(np.minimum(distances / norms * _RADIUS_MARGIN, 1)) / 2) + 1e-14
            return np.where(norms >= _MIN_DIRECTION_NORM, chords, np.inf)
        extents = np.inf if self.form == FLAT else norms + self.widest_right_row
        return np.asarray((distances + extents) * _RADIUS_MARGIN + 1e-322)
