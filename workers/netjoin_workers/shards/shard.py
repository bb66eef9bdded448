"""A shard in a worker's memory, and how its rows are grouped into cells (the inverted lists of an IVF index)."""

from dataclasses import dataclass, field

import numpy as np

from netjoin_workers.core.ragged import compute_offsets, expand_ranges
from netjoin_workers.geometry import bounds
from netjoin_workers.geometry.transform import VectorTransform
from netjoin_workers.jit import Array
from netjoin_workers.partitioners import Partitioner
from netjoin_workers.partitioners.kmeans import compute_cell_means, find_cells
from netjoin_workers.shards.cache import CellCentroids, ShardCache
from netjoin_workers.spaces.base import Side, Values, Vectors
from netjoin_workers.spaces.points import Points, find_copies, reorder_rows

_UNCLUSTERED_CELL_ROWS = 1024
_MIXED_GROUP_CELL_ROWS = 64  # short, so that a query scans few rows of other groups
_MAX_UNCLUSTERED_DEDUPLICATED_ROWS = 3 * _UNCLUSTERED_CELL_ROWS
_SAMPLE_ROWS = 96
_VARIANCE_COST = 0.2  # at equal distance from its centre, a wide cell holds fewer of a query's neighbours
_SCALAR_BYTES_PER_POINT = 50  # norms, errors, keys, offsets and cells


def _sample_evenly(rows: Array) -> Array:
    return rows[:: max(1, len(rows) // _SAMPLE_ROWS)]


def sort_by_cell_and_rank(cells: Array, ranks: Array) -> Array:
    """Return the indices that sort by ascending cell, then descending rank."""
    return np.lexsort((-ranks, cells))


@dataclass(frozen=True)
class Shard:
    """Points sorted by cell. The properties are computed on first use, and kept in `cache`."""

    transform: VectorTransform
    side: Side
    points: Points
    cells: Array  # int32 (point_count,)
    leaf: int
    is_clustered: bool  # whether the cells are clusters, which lower bounds can prune
    codes_only: bool = False  # whether to release the coordinates once they are encoded, so that more shards fit
    cache: ShardCache = field(default_factory=ShardCache, init=False, repr=False, compare=False)

    @property
    def coordinates_and_errors(self) -> tuple[Array, Array]:
        """The result of `VectorTransform.compute_coordinates`."""
        result = self.cache.coordinates_and_errors  # read once: another thread may release it
        if result is None:
            result = self.transform.compute_coordinates(self.points.vectors, self.side, self.leaf)
            self.cache.coordinates_and_errors = result
        return result

    @property
    def coordinates(self) -> Array:
        return self.coordinates_and_errors[0]

    def release_coordinates(self) -> None:
        if self.codes_only:
            self.cache.coordinates_and_errors = None

    @property
    def sample_coordinates(self) -> Array:
        """The coordinates of a few evenly spaced points."""
        if self.cache.sample_coordinates is None:
            self.cache.sample_coordinates = _sample_evenly(self.coordinates).copy()
        return self.cache.sample_coordinates

    @property
    def effective_width(self) -> int:
        if self.cache.effective_width is None:
            self.cache.effective_width = self.transform.find_effective_width(self.sample_coordinates)
        return self.cache.effective_width

    @property
    def coarse_dimensions(self) -> int:
        return min(self.effective_width, self.transform.coarse_dimensions)

    @property
    def cell_starts(self) -> Array:
        if self.cache.cell_starts is None:
            self.cache.cell_starts = compute_offsets(np.bincount(self.cells))
        return self.cache.cell_starts

    @property
    def cell_count(self) -> int:
        return len(self.cell_starts) - 1

    @property
    def cell_order(self) -> Array | slice:
        """The index that sorts the points by cell."""
        return slice(None)

    @property
    def centroids(self) -> CellCentroids:
        if self.cache.centroids is None:
            coordinates, width = self.coordinates, self.coarse_dimensions
            centres = compute_cell_means(coordinates, self.cells, self.cell_count, width)
            half_norms = bounds.compute_half_norms(centres)
            half_norm_sums = np.bincount(self.cells, bounds.compute_half_norms(coordinates[:, :width]))
            half_variances = half_norm_sums / np.diff(self.cell_starts) - half_norms
            costs = half_norms + _VARIANCE_COST * np.maximum(half_variances, 0)
            self.cache.centroids = CellCentroids(centres, costs.astype(np.float32))
        return self.cache.centroids

    @property
    def cell_regions(self) -> bounds.Regions:
        if self.cache.cell_regions is None:
            centres = self.centroids.centres
            cell_rows = np.split(self.coordinates[self.cell_order, : self.coarse_dimensions], self.cell_starts[1:-1])
            radii, offsets = zip(
                *(bounds.compute_region(rows, centres, cell) for cell, rows in enumerate(cell_rows)), strict=True
            )
            self.cache.cell_regions = bounds.create_regions(
                centres, centres, radii=np.array(radii), halfspace_offsets=np.array(offsets)
            )
        return self.cache.cell_regions

    def count_bytes(self) -> int:
        has_coordinates = not self.codes_only or self.cache.coordinates_and_errors is not None
        coordinate_bytes = 4 * self.transform.width if has_coordinates else 0
        return int(
            self.points.vectors.values.nbytes
            + (coordinate_bytes + _SCALAR_BYTES_PER_POINT) * len(self.points)
            + 8 * len(self.points.row_ids)
            + self.cache.count_bytes()
        )


def build_shard(
    transform: VectorTransform,
    rows: Points,
    scratch_values: Values,
    side: Side,
    leaf: int,
    cell_rows: int,
    partitioner: Partitioner,
    rng: np.random.Generator,
) -> Shard:
    """Merge identical rows into points, and sort the points into cells of about `cell_rows`.

    `rows` has one point for each row, in ascending row ID. With `cell_rows` 0, the cells are consecutive ranges.
    `scratch_values` equals the rows' values, and is reordered in place if it is writable.
    """
    mixes_groups = transform.mixes_groups(leaf)
    is_clustered = cell_rows > 0 and not mixes_groups
    is_unordered = not (is_clustered or mixes_groups)
    if is_unordered and len(transform.centres) == 1 and len(rows) > _MAX_UNCLUSTERED_DEDUPLICATED_ROWS:
        # Against a small other side, finding identical rows would cost more than it could save.
        cells = np.arange(len(rows), dtype=np.int32) // _UNCLUSTERED_CELL_ROWS
        return Shard(transform, side, rows, cells, leaf, is_clustered=False)

    first_rows, copy_counts, grouped_rows = find_copies(rows.vectors.values, rows.keys)
    point_count = len(first_rows)
    if is_clustered and point_count == len(rows) <= cell_rows:  # one cell, so nothing is reordered
        points = Points.create(Vectors(scratch_values, rows.vectors.norms), rows.keys, rows.row_ids)
        return Shard(transform, side, points, np.zeros(point_count, np.int32), leaf, is_clustered=True)

    if is_clustered:
        row_indices = first_rows if point_count < len(rows) else None
        coordinates, errors = transform.compute_coordinates(rows.vectors, side, leaf, row_indices)
        coarse_dimensions = min(
            transform.find_effective_width(_sample_evenly(coordinates)), transform.coarse_dimensions
        )
        cells = find_cells(coordinates[:, :coarse_dimensions], cell_rows, partitioner, rng, side == "right")
        order = np.argsort(cells.astype(np.min_scalar_type(cells.max())), kind="stable")
        cells = cells[order]
    elif mixes_groups:
        order = np.argsort(transform.predicates.hash_groups(rows.keys[first_rows]), kind="stable")
        cells = np.arange(point_count, dtype=np.int32) // _MIXED_GROUP_CELL_ROWS
    else:
        order = np.arange(point_count)
        cells = np.arange(point_count, dtype=np.int32) // _UNCLUSTERED_CELL_ROWS

    first_rows = first_rows[order]
    row_ids = rows.row_ids[grouped_rows[expand_ranges(compute_offsets(copy_counts)[:-1][order], copy_counts[order])]]
    vectors = Vectors(reorder_rows(scratch_values, first_rows), rows.vectors.norms[first_rows])
    points = Points.create(vectors, rows.keys[first_rows], row_ids, copy_counts[order])
    shard = Shard(transform, side, points, cells, leaf, is_clustered)
    if is_clustered:
        shard.cache.coordinates_and_errors = reorder_rows(coordinates, order), errors[order]
    return shard
