"""A SIMD vector of sixteen float32 as one Numba value, for kernels with explicit vector arithmetic.

Lanes support + - * / with each other and with scalars. LLVM maps them onto any processor's registers.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types

from netjoin_workers.jit import Array, inline_jit
from netjoin_workers.jit.intrinsics import (
    call_function,
    get_element_pointer,
    get_row_pointer,
    i32,
    i64,
    intrinsic,
    reduce_lanes,
    splat_scalar,
    unpack_arguments,
)
from netjoin_workers.jit.simd_bits import allocate_planes

LANES = 16
Lanes = Any
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(i32, LANES)
_extending: Any = extending


def allocate_lane_rows(count: int) -> Array:
    """Return an uninitialised float32 array (count, LANES) whose rows are aligned to cache lines."""
    return allocate_planes(count).view(np.float32)


class _LanesType(types.Type):
    pass


_lanes = _LanesType("lanes")
_extending.register_model(_LanesType)(
    lambda manager, numba_type: _extending.models.PrimitiveModel(manager, numba_type, _FLOATS)
)


def _create_lowering(build: Callable[..., Any]) -> Callable[..., Any]:
    """Return a Numba lowering that broadcasts scalar arguments and passes the vectors to `build`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = [
            value
            if numba_type == _lanes
            else splat_scalar(builder, context.cast(builder, value, numba_type, types.float32), LANES)
            for numba_type, value in zip(signature.args, arguments, strict=True)
        ]
        return build(builder, *vectors)

    return emit


def _register_operator(function: Any, instruction: str) -> None:
    """Implement the Python operator `function` on Lanes with an LLVM `instruction`."""
    _extending.type_callable(function)(lambda _context: lambda a, b: _lanes if _lanes in (a, b) else None)
    emit = _create_lowering(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for operand_types in ((_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)):
        _extending.lower_builtin(function, *operand_types)(emit)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


def _define_unary(build: Callable[..., Any], result: Any = _lanes) -> Callable[..., Any]:
    return intrinsic(lambda _context, a: (result(a), _create_lowering(build)))


def _define_binary(build: Callable[..., Any], result: Any = _lanes) -> Callable[..., Any]:
    return intrinsic(lambda _context, a, b: (result(a, b), _create_lowering(build)))


def _emit_select_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


def _emit_reduce_min(builder: Any, vector: Any) -> Any:
    return reduce_lanes(builder, vector, lambda low, high: _emit_select_less(builder, low, high, low, high))


def _emit_less_equal(builder: Any, a: Any, b: Any) -> Any:
    return builder.zext(builder.bitcast(builder.fcmp_ordered("<=", a, b), ir.IntType(LANES)), i64)


broadcast_scalar = _define_unary(lambda builder, a: a)
abs_lanes = _define_unary(lambda builder, a: call_function(builder, f"llvm.fabs.v{LANES}f32", _FLOATS, [a]))
sqrt_lanes = _define_unary(lambda builder, a: call_function(builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, [a]))
reduce_min = _define_unary(_emit_reduce_min, types.float32)
min_lanes = _define_binary(lambda builder, a, b: _emit_select_less(builder, a, b, a, b))
max_lanes = _define_binary(lambda builder, a, b: _emit_select_less(builder, b, a, a, b))
compare_less_equal = _define_binary(_emit_less_equal, types.uint64)  # returns a mask with one bit per lane
select_if_less = intrinsic(
    lambda _context, a, b, then, otherwise: (_lanes(a, b, then, otherwise), _create_lowering(_emit_select_less))
)
_truncate_lanes = _define_unary(lambda builder, a: builder.sitofp(builder.fptosi(a, _INTEGERS), _FLOATS))
_convert_bits_to_float = _define_unary(lambda builder, a: builder.sitofp(builder.bitcast(a, _INTEGERS), _FLOATS))
_convert_float_to_bits = _define_unary(lambda builder, a: builder.bitcast(builder.fptosi(a, _INTEGERS), _FLOATS))


@intrinsic
def broadcast_uint32(_context: Any, bits: Any) -> Any:
    """Broadcast the bits of a uint32 to every lane. The result may be selected and stored, but is not a number."""
    return _lanes(types.uint32), lambda _, builder, __, args: builder.bitcast(
        splat_scalar(builder, args[0], LANES), _FLOATS
    )


def _emit_row_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    matrix, row, *_ = unpack_arguments(context, builder, signature, arguments)
    return get_element_pointer(builder, matrix.data, _FLOATS, row)


@intrinsic
def load_lanes(_context: Any, matrix: Any, row: Any) -> Any:
    """Load `matrix[row]`. `matrix` has shape (row_count, LANES) and a 4-byte dtype."""
    return _lanes(matrix, types.int64), lambda *emit_arguments: emit_arguments[1].load(
        _emit_row_address(*emit_arguments), align=4
    )


@intrinsic
def store_lanes(_context: Any, matrix: Any, row: Any, value: Any) -> Any:
    """Write `value` to `matrix[row]`. `matrix` has shape (row_count, LANES) and a 4-byte dtype."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_row_address(context, builder, signature, arguments), align=4)

    return types.void(matrix, types.int64, _lanes), emit


@intrinsic
def load_element(_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Load `matrix[row, column]` without the negative-index check. A uint32 is widened to int64."""
    numba_type = types.int64 if matrix.dtype == types.uint32 else matrix.dtype

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, row, column = unpack_arguments(context, builder, signature, arguments)
        value = builder.load(builder.gep(get_row_pointer(builder, array, row), [column]))
        return context.cast(builder, value, matrix.dtype, numba_type)

    return numba_type(matrix, types.int64, types.int64), emit


@inline_jit
def pow_lanes(base: Lanes, exponent: float) -> Lanes:
    """Return `base ** exponent`, clamped to [2 ** -100, 2 ** 100], for `base` in [0, 2 ** 100].

    The base-2 logarithm, from a series for artanh, is accurate to 1e-5. The exponential is a Taylor series.
    """
    biased_exponent = _truncate_lanes(_convert_bits_to_float(base) * 2.0**-23 + 0.5)
    mantissa = base * _convert_float_to_bits((254 - biased_exponent) * 2.0**23)
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    logarithm = (
        biased_exponent
        - 127
        + ratio * (2.88539008 + square * (0.96179669 + square * (0.57707802 + square * 0.41219858)))
    )
    result_logarithm = min_lanes(max_lanes(logarithm * exponent, -100), 100)
    biased_exponent = _truncate_lanes(result_logarithm + 127.5)
    x = (result_logarithm - (biased_exponent - 127)) * 0.69314718
    return _convert_float_to_bits(biased_exponent * 2.0**23) * (
        1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    )
