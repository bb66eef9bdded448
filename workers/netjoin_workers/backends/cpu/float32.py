"""float32 codes for BLAS: for processors without a microkernel, and for rows that 8 bits cannot separate."""

from typing import Any

import llvmlite.binding
import numpy as np
from numba import types
from numba.extending import get_cython_function_address

from netjoin_workers.backends.cpu.codec import EncodedQueries, Hits, PackedPoints
from netjoin_workers.jit import Array
from netjoin_workers.jit.intrinsics import MASK_LANES, compute_threshold_mask, count_trailing_zeros

GROUP_QUERIES = 192  # in one sgemm call
_TRANSPOSE = ord("T")
_NO_TRANSPOSE = ord("N")
_UNDERFLOW_MARGIN = 1e-32

# SciPy's sgemm, called by name: np.dot inside a kernel takes several seconds to compile.
llvmlite.binding.add_symbol("netjoin_sgemm", get_cython_function_address("scipy.linalg.cython_blas", "sgemm"))
_sgemm: Any = types.ExternalFunction("netjoin_sgemm", types.void(*[types.uintp] * 13))


def _append_norms(coordinates: Array, factor: float, norm_column: int) -> Array:
    """Return scaled rows with two more columns, such that (q, |q|^2 / 2, 1) . (-x, 1, |x|^2 / 2) is the score."""
    codes = np.empty((len(coordinates), coordinates.shape[1] + 2), np.float32)
    np.multiply(coordinates, factor, out=codes[:, :-2])
    codes[:, -2:] = 1
    codes[:, norm_column] = np.vecdot(codes[:, :-2], codes[:, :-2]) / 2
    return codes


class Float32Codec:
    name = "blas"

    def choose_scale(self, queries: Array, points: Array) -> float:
        return 1.0

    def pack_points(
        self, points: Array, point_order: Array, cell_starts: Array, checkpoints: Array, scale: float
    ) -> PackedPoints:
        codes = _append_norms(points[point_order], -scale, norm_column=-1)
        return PackedPoints(codes, cell_starts, cell_starts, checkpoints, 0.0)

    def encode_queries(self, queries: Array, checkpoints: Array, scale: float) -> EncodedQueries:
        codes = _append_norms(queries, scale, norm_column=-2)
        return EncodedQueries(codes, np.sqrt(2 * codes[:, -2], dtype=np.float64))  # the error grows with the norm

    def compute_thresholds(self, radii: Array, errors: Array, packed: PackedPoints) -> Array:
        # The norm of a point in range is at most the query's norm plus the radius.
        roundoff = (packed.codes.shape[1] + 8) * 2.0**-23
        thresholds: Array = radii**2 / 2 + roundoff * (2 * errors + radii) ** 2 + _UNDERFLOW_MARGIN
        return thresholds

    def find_unrepresentable(self, queries: Array, scale: float) -> Array:
        return np.zeros(len(queries), bool)

    def estimate_rounding_bias(self, width: int) -> float:
        return 0.0


def allocate_workspace(query_codes: Array, packed: PackedPoints) -> tuple[Array, ...]:
    """Return buffers for a group's codes, its scores, and sgemm's integer and float arguments."""
    max_cell_rows = 0
    for cell in range(len(packed.cell_starts) - 1):
        max_cell_rows = max(max_cell_rows, packed.cell_starts[cell + 1] - packed.cell_starts[cell])
    alpha_beta = np.empty(2, np.float32)
    alpha_beta[0], alpha_beta[1] = 1, 0
    return (
        np.empty((GROUP_QUERIES, query_codes.shape[1]), np.float32),
        np.empty((GROUP_QUERIES, max_cell_rows + MASK_LANES), np.float32),
        np.empty(6, np.int32),
        alpha_beta,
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
    """Implement `scan._filter_by_threshold` with one matrix product."""
    group_codes, scores, integers, alpha_beta = workspace
    first_slot, stop_slot = packed.cell_starts[cell] + point_start, packed.cell_starts[cell] + point_stop
    for row in range(group_stop - group_start):
        query = query_indices[group_start + row]
        for j in range(query_codes.shape[1]):
            group_codes[row, j] = query_codes[query, j]
    # scores = group_codes @ points.T. Fortran takes every argument by address.
    integers[0], integers[1] = _TRANSPOSE, _NO_TRANSPOSE
    integers[2], integers[3] = stop_slot - first_slot, group_stop - group_start
    integers[4], integers[5] = query_codes.shape[1], scores.shape[1]
    trans_a, alpha = integers.ctypes.data, alpha_beta.ctypes.data
    m, n, k = trans_a + 8, trans_a + 12, trans_a + 16
    a, b, c = packed.codes[first_slot:].ctypes.data, group_codes.ctypes.data, scores.ctypes.data
    _sgemm(trans_a, trans_a + 4, m, n, k, alpha, a, k, b, k, alpha + 4, c, trans_a + 20)
    point_count = np.uint64(stop_slot - first_slot)
    for row in range(group_stop - group_start):
        threshold = np.float32(thresholds[query_indices[group_start + row]] * (1 + 2.0**-22))  # rounded up
        for offset in range(np.uint64(0), point_count, np.uint64(MASK_LANES)):
            mask = compute_threshold_mask(scores, row, offset, 1, 0, threshold) & (
                ~np.uint64(0) >> (np.uint64(64) - min(point_count - offset, np.uint64(64)))
            )
            while mask:
                j = np.int64(offset) + count_trailing_zeros(mask)
                mask &= mask - np.uint64(1)
                hits.query_indices[hit_count], hits.slots[hit_count], hits.scores[hit_count] = (
                    query_indices[group_start + row],
                    first_slot + j,
                    scores[row, j],
                )
                hit_count += 1
    return hit_count
