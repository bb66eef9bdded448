"""Double-double arithmetic on residuals, for distances that would otherwise suffer cancellation.

A number is the sum of a high and a low float64. No operation is fused or reordered, so results are identical on every
processor. Throughout, `rows`, `unit_basis`, `coefficients` and `position` are the float64 arrays of a `Workspace`.
"""

import math

import numpy as np

from netjoin_workers.jit import Array, internal_jit
from netjoin_workers.spaces.base import SAFE_SQUARED_NORM_RANGE, compute_rescaled_norm
from netjoin_workers.spaces.sums import compute_inner_product

# Row indices in `Workspace.rows`: the residual's two parts, the rounding error of a segment's direction, and the
# current pair's point, anchor and first basis vector.
HIGH, LOW, DIRECTION_LOW, POINT, ANCHOR, BASIS = range(6)
_MAX_REFINEMENT_ITERATIONS = 12
_RELATIVE_NOISE = 2.0**-96  # a residual below this fraction of the largest cancelled term is rounding error
_CONVERGENCE_TOLERANCE = 1e-6  # a relative step this small changes the norm only in the second order
_DEPENDENCE_TOLERANCE = 1e-14  # a unit vector with a smaller orthogonal component is linearly dependent
_MIN_NORM = 1e-300  # the reciprocal of a smaller norm may overflow
_SPLITTER = 2.0**27 + 1  # splits a float64 into two halves whose products are exact


@internal_jit
def two_sum(a: float, b: float) -> tuple[float, float]:
    """Return `a + b` and its rounding error (Knuth's TwoSum)."""
    total = a + b
    b_virtual = total - a
    return total, (a - (total - b_virtual)) + (b - b_virtual)


@internal_jit
def two_product(a: float, b: float) -> tuple[float, float]:
    """Return `a * b` and its rounding error (Dekker's TwoProduct)."""
    a_high, b_high = a * _SPLITTER, b * _SPLITTER
    a_high, b_high = a_high - (a_high - a), b_high - (b_high - b)
    a_low, b_low = a - a_high, b - b_high
    return a * b, ((a_high * b_high - a * b) + a_high * b_low + a_low * b_high) + a_low * b_low


@internal_jit
def compute_norm(rows: Array, row: int) -> float:
    """Return the Euclidean norm of `rows[row]`, without overflow or underflow."""
    total = compute_inner_product(rows, row, rows, row)
    return (
        math.sqrt(total)
        if SAFE_SQUARED_NORM_RANGE[0] < total < SAFE_SQUARED_NORM_RANGE[1]
        else compute_rescaled_norm(rows, row, rows, row, 0.0)
    )


@internal_jit
def orthonormalise(unit_basis: Array, coefficients: Array) -> float:
    """Apply Gram-Schmidt to `unit_basis` in place, and return the amplification of its rounding errors.

    `unit_basis` has shape (rank, dimensions); a linearly dependent row becomes zero. Writes `coefficients`, shape (rank
    + 1, rank), such that the new rows are `coefficients[:-1]` @ the old rows, and `coefficients[-1]` holds the old
    norms. The amplification is 1 for orthogonal rows.
    """
    amplification = 1.0
    for row in range(len(unit_basis)):
        coefficients[-1, row] = compute_norm(unit_basis, row)
        for column in range(len(unit_basis)):
            coefficients[row, column] = row == column
        for iteration in range(3 if row else 1):  # normalise, orthogonalise, then remove that step's rounding
            for previous_row in range(row if iteration else 0):
                projection = compute_inner_product(unit_basis, row, unit_basis, previous_row)
                for dimension in range(unit_basis.shape[1]):
                    unit_basis[row, dimension] -= projection * unit_basis[previous_row, dimension]
                for column in range(row):
                    coefficients[row, column] -= projection * coefficients[previous_row, column]
            norm = compute_norm(unit_basis, row) if iteration else coefficients[-1, row]
            factor = 1 / norm if norm > (_DEPENDENCE_TOLERANCE if iteration else _MIN_NORM) else 0.0
            for dimension in range(unit_basis.shape[1]):
                unit_basis[row, dimension] *= factor
            for column in range(row + 1):
                coefficients[row, column] *= factor
        for column in range(row + 1):
            amplification = max(
                amplification,
                abs(coefficients[row, column]) * coefficients[-1, column] if coefficients[row, row] else np.inf,
            )
    return amplification


@internal_jit
def compute_excess_norm(rows: Array, radius: float) -> float:
    """Return max(norm - `radius`, 0) for the residual `rows[HIGH] + rows[LOW]`."""
    norm = compute_norm(rows, HIGH)
    if norm == 0:
        return 0.0
    scale = math.ldexp(1.0, min(-math.frexp(norm)[1], 1000))
    total, error = two_product(radius * scale, -radius * scale)
    for dimension in range(rows.shape[1]):
        high = rows[HIGH, dimension] * scale
        square, product_error = two_product(high, high)
        total, sum_error = two_sum(total, square)
        error += sum_error + product_error + 2 * high * (rows[LOW, dimension] * scale)
    excess = max(total + error, 0.0)
    return (excess / ((norm + radius) * scale) if radius else math.sqrt(excess)) / scale


@internal_jit
def refine_residual(rows: Array, unit_basis: Array, coefficients: Array, position: Array, is_segment: bool) -> float:
    """Orthogonalise the residual against the basis by iterative refinement, and return its norm.

    Updates `rows[HIGH]`, `rows[LOW]` and `position`. `unit_basis` and `coefficients` come from `orthonormalise`. If
    `is_segment`, the position is clamped to [0, 1], and the anchor must be the nearer end.
    """
    max_term = compute_norm(rows, HIGH)
    for iteration in range(_MAX_REFINEMENT_ITERATIONS):
        max_projection = 0.0
        for unit in range(len(unit_basis)):
            projection = compute_inner_product(unit_basis, unit, rows, HIGH)
            if is_segment and not iteration and not 0 < projection * coefficients[0, 0] < 1:
                break
            max_projection = max(max_projection, abs(projection))
            for vector in range(unit + 1):
                step = projection * coefficients[unit, vector]
                position[vector] += step
                max_term = max(max_term, abs(step) * coefficients[-1, vector])
                for dimension in range(rows.shape[1]):
                    product, product_error = two_product(-step, rows[BASIS + vector, dimension])
                    high, sum_error = two_sum(rows[HIGH, dimension], product)
                    low = rows[LOW, dimension] + (sum_error + (product_error - step * rows[DIRECTION_LOW, dimension]))
                    rows[HIGH, dimension], rows[LOW, dimension] = two_sum(high, low)
        norm = compute_norm(rows, HIGH)
        if norm <= _RELATIVE_NOISE * max_term:
            return 0.0
        if max_projection <= _CONVERGENCE_TOLERANCE * norm:
            break
    return compute_excess_norm(rows, 0.0)
