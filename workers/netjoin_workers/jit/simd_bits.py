"""Bit planes: one bit for each of 512 points, as a Numba value that kernels combine with &, |, ^ and ~.

A plane is a plain LLVM vector, so each processor uses its widest instructions. In memory, it is a row of a matrix from
`allocate_planes`.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core.datamodel import models

from netjoin_workers.jit import Array, ir_inline_jit
from netjoin_workers.jit.intrinsics import (
    CACHE_LINE_BYTES,
    call_function,
    get_element_pointer,
    i64,
    intrinsic,
    splat_scalar,
    unpack_arguments,
)

WORDS = 8
LANES = 64 * WORDS
_VECTOR = ir.VectorType(i64, WORDS)

Plane = Any


class _PlaneType(types.Type):
    pass


_PLANE = _PlaneType("plane")
extending.register_model(_PlaneType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _VECTOR))


def _register_operator(operation: Any, instruction: str, operand_count: int) -> None:
    """Implement the Python `operation` on planes with an LLVM `instruction`."""
    extending.type_callable(operation)(lambda _: lambda a, b=_PLANE: _PLANE if a == b == _PLANE else None)
    extending.lower_builtin(operation, *[_PLANE] * operand_count)(
        lambda context, builder, signature, arguments: getattr(builder, instruction)(*arguments)
    )


_register_operator(operator.and_, "and_", 2)
_register_operator(operator.or_, "or_", 2)
_register_operator(operator.xor, "xor", 2)
_register_operator(operator.invert, "not_", 1)


def allocate_planes(count: int) -> Array:
    """Return an uninitialised uint64 array (count, WORDS) whose rows are aligned to cache lines."""
    words = np.empty((count + 1) * WORDS, np.uint64)
    return words[-words.ctypes.data % CACHE_LINE_BYTES // 8 :][: count * WORDS].reshape(count, WORDS)


@intrinsic
def load_plane(_context: Any, planes: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        planes, row = unpack_arguments(context, builder, signature, arguments)
        return builder.load(get_element_pointer(builder, planes.data, _VECTOR, row), align=8)

    return _PLANE(planes, types.int64), emit


@intrinsic
def store_plane(_context: Any, planes: Any, row: Any, plane: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        planes, row, plane = unpack_arguments(context, builder, signature, arguments)
        builder.store(plane, get_element_pointer(builder, planes.data, _VECTOR, row), align=8)

    return types.void(planes, types.int64, _PLANE), emit


@intrinsic
def broadcast_bit(_context: Any, bit: Any) -> Any:
    """Return a plane with `bit`, 0 or 1, in every lane."""
    return _PLANE(types.int64), lambda context, builder, signature, args: splat_scalar(
        builder, builder.neg(args[0]), WORDS
    )


@intrinsic
def is_full(_context: Any, plane: Any) -> Any:
    """Return whether every bit of `plane` is set."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.icmp_signed(
            "==", call_function(builder, f"llvm.vector.reduce.and.v{WORDS}i64", i64, arguments), i64(-1)
        )

    return types.boolean(_PLANE), emit


@intrinsic
def count_set_bits(_context: Any, word: Any) -> Any:
    """Return the population count of a uint64."""
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


@ir_inline_jit
def initialise_counters(counter_planes: Array, max_value: int, min_digits: int) -> int:
    """Initialise a bit-sliced counter in each lane, so that it overflows on exceeding `max_value`.

    Writes one row of `counter_planes`, uint64 (plane_count, WORDS), per binary digit. Returns the number of digits.
    """
    digit_count = 0
    while digit_count < min_digits or max_value >> digit_count:
        store_plane(counter_planes, digit_count, broadcast_bit(~max_value >> digit_count & 1))
        digit_count += 1
    return digit_count


@ir_inline_jit
def increment_counters(counter_planes: Array, digit_index: int, digit_count: int, carry: Plane) -> Plane:
    """Add `carry` to the counters in `counter_planes` at `digit_index`, and return the lanes that overflow."""
    while digit_index < digit_count:
        digit = load_plane(counter_planes, digit_index)
        store_plane(counter_planes, digit_index, digit ^ carry)
        carry = carry & digit
        digit_index = digit_index + 1
    return carry
