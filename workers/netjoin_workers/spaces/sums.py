"""Float64 sums over two rows, in one fixed order and without fused multiply-adds: the same bits on every processor.

Term j is added to SIMD lane j % 16 while full vectors remain, the lanes are reduced by halves, and the remaining terms
are added one by one. Sums of uint8 terms are exact in any order, so they use integer lanes.

Each intrinsic takes `(left, i, right, j)` and sums over `left[i]` and `right[j]`. The matrices are C-contiguous, with
one dtype and one width.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from netjoin_workers.jit.intrinsics import (
    get_element_pointer,
    get_row_pointer,
    i32,
    i64,
    intrinsic,
    reduce_lanes,
    shuffle_lanes,
    splat_scalar,
    unpack_arguments,
)

_LANE_COUNT = 16  # fixes the order of summation, so it must not follow the processor's vector width
_DOUBLE = ir.DoubleType()


def _emit_widening(builder: Any, value: Any, scalar_type: Any) -> Any:
    """Convert a scalar, or each lane of a vector, to `scalar_type`. Integers are unsigned."""
    is_vector = isinstance(value.type, ir.VectorType)
    wide_type = ir.VectorType(scalar_type, value.type.count) if is_vector else scalar_type
    if value.type == wide_type:
        return value
    if not isinstance(value.type.element if is_vector else value.type, ir.IntType):
        return builder.fpext(value, wide_type)
    return builder.uitofp(value, wide_type) if scalar_type == _DOUBLE else builder.zext(value, wide_type)


def _create_row_sum(is_difference: bool, is_scaled: bool) -> Callable[..., float]:
    """Return an intrinsic that sums x * y over two rows, or (x - y)^2 if `is_difference`.

    If `is_scaled`, it takes two more arguments: the float64 factors that multiply x and y first.
    """

    def emit_sum(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, i, right, j, *factors = unpack_arguments(context, builder, signature, arguments)
        row_pointers = [get_row_pointer(builder, left, i), get_row_pointer(builder, right, j)]
        dimensions = builder.extract_value(left.shape, 1)
        item_type = context.get_data_type(signature.args[0].dtype)
        has_integer_lanes = signature.args[0].dtype == types.uint8 and not is_scaled

        def emit_term(load_type: Any, index: Any, scalar_type: Any) -> Any:
            x, y = (
                _emit_widening(
                    builder, builder.load(get_element_pointer(builder, pointer, load_type, index), align=1), scalar_type
                )
                for pointer in row_pointers
            )
            if is_scaled:
                is_scalar = load_type == item_type
                x_factor, y_factor = factors if is_scalar else [splat_scalar(builder, f, _LANE_COUNT) for f in factors]
                x, y = builder.fmul(x, x_factor), builder.fmul(y, y_factor)
            subtract, multiply = (builder.fsub, builder.fmul) if scalar_type == _DOUBLE else (builder.sub, builder.mul)
            if is_difference:
                x = y = subtract(x, y)
            return multiply(x, y)

        if has_integer_lanes:  # adjacent terms are added first, which halves the lanes
            lane_type, lane_count, add = i32, _LANE_COUNT // 2, builder.add
        else:
            lane_type, lane_count, add = _DOUBLE, _LANE_COUNT, builder.fadd
        lanes = cgutils.alloca_once_value(builder, ir.VectorType(lane_type, lane_count)(None))
        vector_count = builder.udiv(dimensions, i64(_LANE_COUNT))
        with cgutils.for_range(builder, vector_count) as loop:
            terms = emit_term(ir.VectorType(item_type, _LANE_COUNT), loop.index, lane_type)
            if has_integer_lanes:
                terms = builder.add(*(shuffle_lanes(builder, terms, range(first, _LANE_COUNT, 2)) for first in (0, 1)))
            builder.store(add(builder.load(lanes), terms), lanes)

        lane_sum = reduce_lanes(builder, _emit_widening(builder, builder.load(lanes), _DOUBLE), builder.fadd)
        total = cgutils.alloca_once_value(builder, lane_sum)
        remainder_start = builder.mul(vector_count, i64(_LANE_COUNT))
        with cgutils.for_range_slice(builder, remainder_start, dimensions, i64(1)) as (index, _):
            builder.store(builder.fadd(builder.load(total), emit_term(item_type, index, _DOUBLE)), total)
        return builder.load(total)

    def type_sum(_context: Any, left: Any, i: Any, right: Any, j: Any) -> Any:
        signature = types.float64(left, types.int64, right, types.int64)
        return (signature, emit_sum) if left.dtype == right.dtype else None

    def type_scaled_sum(
        _context: Any, left: Any, i: Any, right: Any, j: Any, left_factor: Any, right_factor: Any
    ) -> Any:
        signature = types.float64(left, types.int64, right, types.int64, types.float64, types.float64)
        return (signature, emit_sum) if left.dtype == right.dtype else None

    row_sum: Callable[..., float] = intrinsic(type_scaled_sum if is_scaled else type_sum)
    return row_sum


compute_inner_product = _create_row_sum(is_difference=False, is_scaled=False)
compute_squared_distance = _create_row_sum(is_difference=True, is_scaled=False)
compute_scaled_squared_distance = _create_row_sum(is_difference=True, is_scaled=True)
