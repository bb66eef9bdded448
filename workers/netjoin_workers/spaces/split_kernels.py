"""Distance kernels for SPLIT matrices: `left` and `right` are complex128 `(row_count, dimensions)`.

Pair i is `left[left_indices[i]]` with `right[right_indices[i]]`.
"""

import math

import numpy as np

from netjoin_workers.jit import Array, internal_jit, kernel
from netjoin_workers.spaces.shapes.compensated import two_product, two_sum

_PARALLEL_TOLERANCE = 1e-13  # relative; a smaller angular part is the rounding error of its subtraction


@kernel
def subtract_rows(left: Array, right: Array, left_indices: Array, right_indices: Array) -> Array:
    """Return the differences as float64 `(pair_count, dimensions)`, each rounded only after the subtraction."""
    differences = np.empty((len(left_indices), left.shape[1]))
    for pair in range(len(left_indices)):
        for column in range(left.shape[1]):
            a, b = left[left_indices[pair], column], right[right_indices[pair], column]
            high, error = two_sum(a.real, -b.real)
            differences[pair, column] = high + (error + (a.imag - b.imag))
    return differences


@kernel
def compute_inner_products(left: Array, right: Array, left_indices: Array, right_indices: Array) -> Array:
    """Return float64 `(pair_count,)`, accumulated in twice that precision."""
    products = np.empty(len(left_indices))
    for pair in range(len(left_indices)):
        high = low = 0.0
        for column in range(left.shape[1]):
            a, b = left[left_indices[pair], column], right[right_indices[pair], column]
            for x, y in ((a.real, b.real), (a.real, b.imag), (a.imag, b.real), (a.imag, b.imag)):
                product, product_error = two_product(x, y)
                high, sum_error = two_sum(high, product)
                low += product_error + sum_error
        products[pair] = high + low
    return products


@internal_jit
def _get_power_of_two_scale(norm: float) -> float:
    """Return a factor that brings `norm` into [0.5, 1) without rounding."""
    return math.ldexp(1.0, -math.frexp(norm)[1])


@kernel
def compute_cosine_distances(
    left: Array, left_norms: Array, right: Array, right_norms: Array, left_indices: Array, right_indices: Array
) -> Array:
    """Return float64 `(pair_count,)`, from |a - rb|^2 = (|a| - r|b|)^2 + 2r|a||b|(1 - cos), with r near |a| / |b|.

    The norms are float64 `(row_count,)`.
    """
    distances = np.empty(len(left_indices))
    for pair in range(len(left_indices)):
        i, j = left_indices[pair], right_indices[pair]
        left_scale, right_scale = _get_power_of_two_scale(left_norms[i]), _get_power_of_two_scale(right_norms[j])
        norm = left_norms[i] * left_scale
        ratio = norm / (right_norms[j] * right_scale)
        squared_distance = difference_of_squares = 0.0
        for column in range(left.shape[1]):
            a, b = left[i, column] * left_scale, right[j, column] * right_scale
            product, error = two_product(ratio, b.real)
            difference = (a.real - product) + (a.imag - error - ratio * b.imag)
            squared_distance += difference * difference
            difference_of_squares += difference * (a.real + product)
        angular_part = squared_distance - (difference_of_squares / (2 * norm)) ** 2
        is_parallel = angular_part <= _PARALLEL_TOLERANCE * squared_distance
        distances[pair] = 0.0 if is_parallel else min(angular_part / (2 * norm * norm), 2.0)
    return distances
