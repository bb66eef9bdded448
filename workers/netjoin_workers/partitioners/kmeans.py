"""Balanced k-means: Lloyd iterations that drop small cells and split large ones, with separate cells for outliers."""

import numpy as np

from netjoin_workers.geometry.bounds import compute_half_norms, compute_products, find_nearest_centres
from netjoin_workers.jit import Array, kernel, make_read_only
from netjoin_workers.partitioners import Partitioner, lsh
from netjoin_workers.partitioners.rnet import build_net

_ITERATION_COUNT = 6
_FINAL_ITERATION_COUNT = 2  # these split no cells, so that the centres converge
_TRAINING_ROWS_PER_CELL = 48
_MIN_TRAINING_ROWS = 2048
# Multiples of the target size. Training drops and splits cells at the first two; the result never exceeds the last.
_DROP_SIZE_RATIO = 0.25
_SPLIT_SIZE_RATIO = 2.0
_MAX_SIZE_RATIO = 4
_OUTLIER_DISTANCE_RATIO = 8.0  # to the third quartile of the rows' distances from their centres
_ROWS_PER_BATCH = 2048


@kernel
def _add_rows(rows: Array, cells: Array, sums: Array) -> None:
    """Add the first columns of rows[i] to the float32 (cell_count, width) sums[cells[i]], unless cells[i] is -1."""
    for i in range(len(rows)):
        cell = cells[i]
        if cell >= 0:
            for j in range(sums.shape[1]):
                sums[cell, j] += rows[i, j]


def compute_cell_means(rows: Array, cells: Array, cell_count: int, width: int) -> Array:
    """Return each cell's mean in the first `width` dimensions. Rows of cell -1 are ignored."""
    sums = np.zeros((cell_count, width), np.float32)
    _add_rows(make_read_only(rows), make_read_only(cells), sums)
    sums /= np.maximum(np.bincount(cells + 1, minlength=cell_count + 1)[1:, None], 1)
    return sums


def assign_to_centres(rows: Array, centres: Array) -> tuple[Array, Array]:
    """Return each row's nearest centre, and half its squared distance."""
    centre_half_norms = compute_half_norms(centres)
    cells = np.empty(len(rows), np.int32)
    costs = compute_half_norms(rows)
    for start in range(0, len(rows), _ROWS_PER_BATCH):
        batch = slice(start, start + _ROWS_PER_BATCH)
        cells[batch], min_costs = find_nearest_centres(compute_products(centres, rows[batch]), centre_half_norms)
        costs[batch] += min_costs
    return cells, costs


def _compute_outlier_threshold(costs: Array) -> float:
    rank = len(costs) * 3 // 4
    third_quartile = float(np.partition(costs, rank)[rank])
    return _OUTLIER_DISTANCE_RATIO**2 * third_quartile if third_quartile > 0 else np.inf


def _update_centres(
    rows: Array, centres: Array, target_size: float, may_split: bool, rng: np.random.Generator
) -> Array:
    """Run one Lloyd iteration."""
    cells, costs = assign_to_centres(rows, centres)
    cells[costs > _compute_outlier_threshold(costs)] = -1  # outliers would distort the means
    sizes = np.bincount(cells + 1, minlength=len(centres) + 1)[1:]
    means = compute_cell_means(rows, cells, len(centres), rows.shape[1])
    is_split = (sizes > _SPLIT_SIZE_RATIO * target_size) & may_split
    min_size = min(max(_DROP_SIZE_RATIO * target_size, 1.0), float(sizes.max()))
    new_centres = [
        lsh.select_seeds(rows[cells == cell], round(sizes[cell] / target_size), rng)
        for cell in np.flatnonzero(is_split)
    ]
    return np.concatenate([means[~is_split & (sizes >= min_size)], *new_centres])


def find_centres(
    rows: Array, count: int, partitioner: Partitioner, rng: np.random.Generator, converge: bool = True
) -> tuple[Array, Array]:
    """Return about `count` centres, and each row's nearest centre. Without `converge`, one iteration runs."""
    training_count = max(_TRAINING_ROWS_PER_CELL * count, _MIN_TRAINING_ROWS)
    training_rows = rows[np.sort(rng.permutation(len(rows))[:training_count])]
    centres = partitioner(training_rows, count, rng)
    for remaining_count in reversed(range(_ITERATION_COUNT if converge else 1)):
        may_split = remaining_count >= _FINAL_ITERATION_COUNT
        centres = _update_centres(training_rows, centres, len(training_rows) / count, may_split, rng)
    cells, costs = assign_to_centres(rows, centres)
    threshold = _compute_outlier_threshold(costs)
    outliers = rows[costs > threshold]
    if len(outliers):
        centres = np.concatenate([centres, outliers[build_net(outliers, count, np.sqrt(2 * threshold)).centres]])
        cells, _ = assign_to_centres(rows, centres)
    return centres, cells


def find_cells(
    rows: Array, cell_rows: int, partitioner: Partitioner, rng: np.random.Generator, converge: bool = True
) -> Array:
    """Return each row's cell, numbered consecutively from 0. No cell has more than four times `cell_rows` rows.

    Cells that only batch similar queries need not `converge`.
    """
    count = round(len(rows) / cell_rows)
    if count <= 1:
        return np.zeros(len(rows), np.int32)
    _, cells = find_centres(rows, count, partitioner, rng, converge)
    sizes = np.bincount(cells)
    next_cell = len(sizes)
    for cell in np.flatnonzero(sizes > _MAX_SIZE_RATIO * cell_rows):
        row_indices = np.flatnonzero(cells == cell)
        for bucket in lsh.split_into_buckets(rows[row_indices], len(row_indices) // cell_rows, rng):
            cells[row_indices[bucket]] = next_cell
            next_cell += 1
    renumbered: Array = np.cumsum(np.bincount(cells) > 0, dtype=np.int32) - 1
    return renumbered[cells]
