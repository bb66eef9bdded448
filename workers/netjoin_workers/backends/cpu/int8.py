"""8-bit scalar quantisation. Clipping only shrinks distances, and each row's rounding error is computed exactly."""

import math
from typing import Any

import numpy as np

from netjoin_workers.backends.cpu.codec import EncodedQueries, Hits, PackedPoints
from netjoin_workers.backends.cpu.microkernel import (
    DIMENSIONS_PER_WORD,
    GROUP_QUERIES,
    LANE_RANGE,
    MAX_CODE,
    PANEL_LANES,
    SHAPE,
    find_passing_panel,
)
from netjoin_workers.jit import Array, fastmath_kernel, kernel, make_read_only
from netjoin_workers.jit.intrinsics import CACHE_LINE_BYTES, count_trailing_zeros, prefetch_row

_LANE_TYPE: Any = np.dtype(f"uint{SHAPE.lane_bits}").type
_BIAS = LANE_RANGE // 2
_BROADCAST = (2**32 - 1) // (LANE_RANGE - 1)  # multiplying by it repeats a value in every lane of a 32-bit word
_PREFETCH_BYTES = 512
_ERROR_MARGIN = 1.01  # the errors are float32 sums

# The scale is chosen from samples, so that few codes are clipped and few lanes overflow.
_SCALE_SAMPLE_QUERIES = 48
_SCALE_SAMPLE_POINTS = 96
_UNCLIPPED_QUANTILE = 0.95
_NO_OVERFLOW_QUANTILE = 0.98
_SCALE_MARGIN = 1.1
_MIN_CODE_UNIT = 2.0**-60  # for samples that are all zero


@fastmath_kernel
def _quantize_rows(
    coordinates: Array, row_order: Array, checkpoints: Array, scale: float, codes: Array, sums: Array
) -> Array:
    """Quantise float32 coordinates[row_order], and return each row's float32 rounding error.

    Writes the int8 (row_count, width) `codes` and the int32 (row_count, 2, checkpoint_count) `sums`: sums[i, 0] and
    sums[i, 1] are the sum of squares and the sum of row i's codes, up to each checkpoint.
    """
    errors = np.empty(len(row_order), np.float32)
    factor, max_code = np.float32(scale), np.float32(MAX_CODE)
    for i in range(len(row_order)):
        row, squared_error = row_order[i], np.float32(0)
        for j in range(coordinates.shape[1]):
            clipped = min(max(coordinates[row, j] * factor, -max_code), max_code)
            code = np.rint(clipped)
            codes[i, j] = np.int32(code)
            squared_error += (clipped - code) * (clipped - code)
        errors[i] = np.sqrt(squared_error)
        squares, total, start = np.int32(0), np.int32(0), np.uint64(0)
        for checkpoint in range(len(checkpoints)):
            for j in range(start, np.uint64(checkpoints[checkpoint])):
                squares = np.int32(squares + codes[i, j] * codes[i, j])
                total = np.int32(total + codes[i, j])
            sums[i, 0, checkpoint], sums[i, 1, checkpoint], start = squares, total, np.uint64(checkpoints[checkpoint])
    return errors


@kernel
def _write_query_words(lane_codes: Array, sums: Array, checkpoint_ends: Array, words: Array) -> None:
    """Write the uint32 (query_count, word_count) `words` from `_quantize_rows`' codes, viewed as lanes, and sums."""
    for i in range(len(lane_codes)):
        # Points are stored as MAX_CODE - code, which adds MAX_CODE * the query's sum to the products.
        # The 1 compensates for halving two odd norms, so that a score is never negative.
        word, previous_offset = 0, -_BIAS - 1
        for checkpoint in range(len(checkpoint_ends)):
            offset = sums[i, 0, checkpoint] // 2 - MAX_CODE * sums[i, 1, checkpoint]
            words[i, word] = ((offset - previous_offset) & (LANE_RANGE - 1)) * _BROADCAST
            norm_word_count = np.uint64(checkpoint + 1)
            for j in range(np.uint64(word + 1), np.uint64(checkpoint_ends[checkpoint])):
                words[i, j] = lane_codes[i, j - norm_word_count] * _BROADCAST
            word, previous_offset = checkpoint_ends[checkpoint], offset


@kernel
def _write_panels(lane_codes: Array, sums: Array, packed: PackedPoints) -> None:
    """Write `packed.codes` from the points' codes, viewed as lanes, and `_quantize_rows`' sums."""
    panels, cell_starts, panel_starts, checkpoint_ends, _ = packed
    for cell in range(len(cell_starts) - 1):
        for slot in range((panel_starts[cell + 1] - panel_starts[cell]) * PANEL_LANES):
            # Padding repeats the last point, so it makes no additional panel pass.
            i = min(cell_starts[cell] + slot, cell_starts[cell + 1] - 1)
            panel, lane = panel_starts[cell] + slot // PANEL_LANES, slot % PANEL_LANES
            word, previous_half_norm = 0, 0
            for checkpoint in range(len(checkpoint_ends)):
                panels[panel, word, lane] = sums[i, 0, checkpoint] // 2 - previous_half_norm
                norm_word_count = np.uint64(checkpoint + 1)
                for j in range(np.uint64(word + 1), np.uint64(checkpoint_ends[checkpoint])):
                    panels[panel, j, lane] = lane_codes[i, j - norm_word_count]
                word, previous_half_norm = checkpoint_ends[checkpoint], sums[i, 0, checkpoint] // 2


def _quantize(coordinates: Array, row_order: Array, checkpoints: Array, scale: float) -> tuple[Array, Array, Array]:
    """Return the codes, sums and errors of `_quantize_rows`."""
    codes = np.empty((len(row_order), coordinates.shape[1]), np.int8)
    sums = np.empty((len(row_order), 2, len(checkpoints)), np.int32)
    return codes, sums, _quantize_rows(make_read_only(coordinates), row_order, checkpoints, scale, codes, sums)


def _compute_checkpoint_ends(checkpoints: Array) -> Array:
    """Convert dimensions to words, with one word of norms for each checkpoint."""
    ends: Array = checkpoints // DIMENSIONS_PER_WORD + np.arange(1, len(checkpoints) + 1)
    return ends


def _allocate_aligned_lanes(shape: tuple[int, ...]) -> Array:
    buffer: Array = np.empty(math.prod(shape) * DIMENSIONS_PER_WORD + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, _LANE_TYPE, buffer, -buffer.ctypes.data % CACHE_LINE_BYTES)


def _sample_evenly(rows: Array, count: int) -> Array:
    return rows[:: max(1, len(rows) // count)]


def _select_quantile(values: Array, quantile: float) -> float:
    rank = int(quantile * values.size)
    return float(np.partition(values.ravel(), rank)[rank])


class Int8Codec:
    name = SHAPE.name

    def choose_scale(self, queries: Array, points: Array) -> float:
        queries = _sample_evenly(queries, _SCALE_SAMPLE_QUERIES)
        points = _sample_evenly(points, _SCALE_SAMPLE_POINTS)
        max_coordinate = _SCALE_MARGIN * max(
            _select_quantile(np.abs(rows).max(axis=1), _UNCLIPPED_QUANTILE) for rows in (queries, points)
        )
        squares = np.vecdot(queries, queries)[:, None] + np.vecdot(points, points) - 2 * queries @ points.T
        max_distance = _SCALE_MARGIN * math.sqrt(max(_select_quantile(squares, _NO_OVERFLOW_QUANTILE), 0))
        return 1 / max(max_coordinate / MAX_CODE, max_distance / math.sqrt(2 * LANE_RANGE), _MIN_CODE_UNIT)

    def pack_points(
        self, points: Array, point_order: Array, cell_starts: Array, checkpoints: Array, scale: float
    ) -> PackedPoints:
        codes, sums, errors = _quantize(points, point_order, checkpoints, scale)
        panel_starts = np.concatenate([[0], np.cumsum(-(-np.diff(cell_starts) // PANEL_LANES))])
        checkpoint_ends = _compute_checkpoint_ends(checkpoints)
        panels = _allocate_aligned_lanes((panel_starts[-1], checkpoint_ends[-1], PANEL_LANES))
        packed = PackedPoints(panels, cell_starts, panel_starts, checkpoint_ends, float(errors.max()))
        _write_panels(np.subtract(MAX_CODE, codes, out=codes).view(_LANE_TYPE), sums, packed)
        return packed

    def encode_queries(self, queries: Array, checkpoints: Array, scale: float) -> EncodedQueries:
        codes, sums, errors = _quantize(queries, np.arange(len(queries)), checkpoints, scale)
        checkpoint_ends = _compute_checkpoint_ends(checkpoints)
        words = np.empty((len(queries), checkpoint_ends[-1]), np.uint32)
        _write_query_words(codes.view(_LANE_TYPE), sums, checkpoint_ends, words)
        return EncodedQueries(words, errors)

    def compute_thresholds(self, radii: Array, errors: Array, packed: PackedPoints) -> Array:
        thresholds: Array = (radii + (errors + packed.max_error) * _ERROR_MARGIN) ** 2 / 2 + 2
        return thresholds

    def find_unrepresentable(self, queries: Array, scale: float) -> Array:
        max_squared_norm = min(queries.shape[1] * MAX_CODE**2, 3.0 * LANE_RANGE)  # beyond it, codes clip or overflow
        return np.asarray(np.vecdot(queries, queries) * scale**2 > max_squared_norm)

    def estimate_rounding_bias(self, width: int) -> float:
        return width / 12  # the variance of uniform rounding, in each dimension


def allocate_workspace(query_codes: Array, packed: PackedPoints) -> tuple[Array, ...]:
    """Return the buffers `group`, `thresholds`, `scores` and `masks` of `find_passing_panel`."""
    return (
        np.empty(GROUP_QUERIES, np.int64),
        np.empty(GROUP_QUERIES, np.uint32),
        np.empty((GROUP_QUERIES, PANEL_LANES), _LANE_TYPE),
        np.empty(GROUP_QUERIES, np.uint64),
    )


def filter_by_threshold(
    query_codes: Array,
    thresholds: Array,
    query_indices: Array,
    group_start: int,
    group_stop: int,
    packed: PackedPoints,
    cell: int,
    point_start: int,
    point_stop: int,
    workspace: tuple[Array, ...],
    hits: Hits,
    hit_count: int,
) -> int:
    """Implement `scan._filter_by_threshold` with the microkernel."""
    group, lane_thresholds, scores, masks = workspace
    for row in range(GROUP_QUERIES):
        group[row] = query_indices[min(group_start + row, group_stop - 1)]
        lane_thresholds[row] = (np.int64(min(thresholds[group[row]], LANE_RANGE - 1)) ^ _BIAS) * _BROADCAST
        next_query = query_indices[min(group_start + GROUP_QUERIES + row, len(query_indices) - 1)]
        prefetch_row(query_codes, next_query, _PREFETCH_BYTES)
    first_panel = packed.panel_starts[cell]
    panel = first_panel + point_start // PANEL_LANES
    stop_panel = first_panel + (point_stop + PANEL_LANES - 1) // PANEL_LANES
    while True:
        panel = find_passing_panel(
            query_codes, group, lane_thresholds, packed.codes, packed.checkpoint_ends, panel, stop_panel, scores, masks
        )
        if panel >= stop_panel:
            return hit_count
        first_slot = packed.cell_starts[cell] + (panel - first_panel) * PANEL_LANES
        valid_lanes = ~np.uint64(0) >> np.uint64(64 - min(PANEL_LANES, packed.cell_starts[cell + 1] - first_slot))
        for row in range(group_stop - group_start):
            mask = masks[row] & valid_lanes
            while mask:
                lane, hit = count_trailing_zeros(mask), np.uint64(hit_count)
                mask &= mask - np.uint64(1)
                hits.query_indices[hit], hits.slots[hit] = group[row], first_slot + lane
                hits.scores[hit] = np.int64(scores[row, lane]) ^ _BIAS
                hit_count += 1
        panel += 1
