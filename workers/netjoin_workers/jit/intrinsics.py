"""Helpers that emit LLVM IR for intrinsics, and general-purpose intrinsics that kernels call."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

i8, i16, i32, i64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
CACHE_LINE_BYTES = 64
MASK_LANES = 32  # the values that `compute_threshold_mask` compares


def intrinsic(typing: Callable[..., Any]) -> Callable[..., Any]:
    """Apply Numba's decorator, with the type that callers see: without the context argument."""
    return extending.intrinsic(typing)


def call_function(builder: Any, name: str, return_type: Any, arguments: Sequence[Any]) -> Any:
    """Emit a call of the LLVM function `name`, and declare it if necessary."""
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def unpack_arguments(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> list[Any]:
    """Return an intrinsic's arguments, with each array as a struct that has `data`, `shape` and `strides`."""
    return [
        context.make_array(numba_type)(context, builder, argument) if isinstance(numba_type, types.Array) else argument
        for numba_type, argument in zip(signature.args, arguments, strict=True)
    ]


def get_row_pointer(builder: Any, array: Any, row: Any) -> Any:
    byte_offset = builder.mul(row, builder.extract_value(array.strides, 0))
    return builder.bitcast(builder.gep(builder.bitcast(array.data, i8.as_pointer()), [byte_offset]), array.data.type)


def get_element_pointer(builder: Any, pointer: Any, element_type: Any, index: Any) -> Any:
    """Return the address of element `index`, with `pointer` cast to an array of `element_type`."""
    return builder.gep(builder.bitcast(pointer, element_type.as_pointer()), [index])


def shuffle_lanes(builder: Any, vector: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(i32, len(lanes))(list(lanes)))


def reduce_lanes(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Reduce `vector` to a scalar by repeatedly combining its halves."""
    while (half := vector.type.count // 2) > 0:
        vector = combine(
            shuffle_lanes(builder, vector, range(half)), shuffle_lanes(builder, vector, range(half, 2 * half))
        )
    return builder.extract_element(vector, i32(0))


def splat_scalar(builder: Any, value: Any, lane_count: int) -> Any:
    """Return a vector with `value` in every lane."""
    vector = builder.insert_element(ir.VectorType(value.type, lane_count)(None), value, i32(0))
    return shuffle_lanes(builder, vector, [0] * lane_count)


@intrinsic
def count_trailing_zeros(_context: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of the non-zero uint64 `bits`."""
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def prefetch_row(_context: Any, array: Any, row: Any, max_bytes: Any) -> Any:
    """Prefetch up to `max_bytes` of array[row]. An out-of-range `row` is harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, row, max_bytes = unpack_arguments(context, builder, signature, arguments)
        pointer = get_row_pointer(builder, array, row)
        row_bytes = builder.extract_value(array.strides, 0)
        byte_count = builder.select(builder.icmp_signed("<", row_bytes, max_bytes), row_bytes, max_bytes)
        with cgutils.for_range_slice(builder, i64(0), byte_count, i64(CACHE_LINE_BYTES)) as (offset, _):
            address = get_element_pointer(builder, pointer, i8, offset)
            call_function(builder, "llvm.prefetch.p0", ir.VoidType(), [address, i32(0), i32(3), i32(1)])

    return types.void(array, types.int64, types.int64), emit


@intrinsic
def compute_threshold_mask(
    _context: Any, values: Any, row: Any, start: Any, factor: Any, addend: Any, thresholds: Any
) -> Any:
    """Return a mask whose bit j < MASK_LANES is set if factor * values[row, start + j] + addend <= its threshold.

    `values` is a float32 matrix. `thresholds` is a float32 scalar, or a float32 array indexed by start + j.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, row, start, factor, addend, thresholds = unpack_arguments(context, builder, signature, arguments)
        vector_type = ir.VectorType(ir.FloatType(), MASK_LANES)

        def load_vector(pointer: Any) -> Any:
            return builder.load(
                get_element_pointer(builder, builder.gep(pointer, [start]), vector_type, i64(0)), align=4
            )

        products = builder.fmul(
            load_vector(get_row_pointer(builder, values, row)), splat_scalar(builder, factor, MASK_LANES)
        )
        is_array = isinstance(signature.args[5], types.Array)
        limits = load_vector(thresholds.data) if is_array else splat_scalar(builder, thresholds, MASK_LANES)
        passing = builder.fcmp_ordered("<=", builder.fadd(products, splat_scalar(builder, addend, MASK_LANES)), limits)
        return builder.zext(builder.bitcast(passing, ir.IntType(MASK_LANES)), i64)

    return types.uint64(values, types.int64, types.int64, types.float32, types.float32, thresholds), emit


@intrinsic
def shift_right(_context: Any, array: Any, row: Any, start: Any, count: Any) -> Any:
    """Move array[row, start : start + count] to the next higher index."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, row, start, count = unpack_arguments(context, builder, signature, arguments)
        source = builder.gep(get_row_pointer(builder, array, row), [start])
        cgutils.raw_memmove(builder, builder.gep(source, [i64(1)]), source, count, array.itemsize)

    return types.void(array, types.uint64, types.uint64, types.uint64), emit


@intrinsic
def view_float32_matrix(_context: Any, address: Any, width: Any) -> Any:
    """Return a view of the float32 matrix at `address`, so that a kernel can select among many matrices.

    The caller must keep the memory alive. The view reports zero rows.
    """
    matrix_type = types.Array(types.float32, 2, "C")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, width = arguments
        array = context.make_array(matrix_type)(context, builder)
        data = builder.inttoptr(address, array.data.type)
        strides = [builder.mul(width, i64(4)), i64(4)]
        context.populate_array(array, data=data, shape=[i64(0), width], strides=strides, itemsize=4, meminfo=None)
        return array._getvalue()

    return matrix_type(types.uint64, types.int64), emit
