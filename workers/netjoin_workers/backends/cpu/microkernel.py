"""The microkernel: 8-bit codes of a group of queries against panels of points, with the threshold test fused in.

A query is a row of 32-bit words, and a panel has one row of SIMD vectors for each word. Before each checkpoint come
one word of norms and the codes of the dimensions since the previous checkpoint. At a checkpoint a lane holds half the
squared code distance so far, so the scan exits early from a panel in which no pair can pass. Lanes wrap around on
overflow, which can cause false positives but no false negatives. They are biased by half their range, because AVX2
compares only signed values.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from netjoin_workers.geometry.transform import WIDTH_MULTIPLE
from netjoin_workers.jit import cpu_features
from netjoin_workers.jit.intrinsics import (
    call_function,
    get_element_pointer,
    get_row_pointer,
    i8,
    i32,
    i64,
    intrinsic,
    splat_scalar,
    unpack_arguments,
)

SHAPE = cpu_features.MICROKERNEL or cpu_features.AVX2  # without one, the constants are needed but nothing is compiled
GROUP_QUERIES = SHAPE.query_count
MAX_CODE = SHAPE.max_code
PANEL_LANES = SHAPE.vector_count * SHAPE.vector_lanes
DIMENSIONS_PER_WORD = SHAPE.lane_bits // 8
LANE_RANGE = 2**SHAPE.lane_bits

_UNROLLED_WORDS = WIDTH_MULTIPLE // DIMENSIONS_PER_WORD
_LANE_VECTOR = ir.VectorType(ir.IntType(SHAPE.lane_bits), SHAPE.vector_lanes)
_BYTE_VECTOR = ir.VectorType(i8, SHAPE.vector_lanes * DIMENSIONS_PER_WORD)
_LANE_MASK = ir.IntType(SHAPE.vector_lanes)


def _add_norms(builder: Any, total: Any, point_norms: Any, query_norm: Any) -> Any:
    return builder.add(builder.add(total, point_norms), query_norm)


def _add_products(builder: Any, total: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each lane of `total` the dot product of that lane's `unsigned` and `signed` bytes."""
    operands = [builder.bitcast(unsigned, _BYTE_VECTOR), builder.bitcast(signed, _BYTE_VECTOR)]
    if SHAPE is cpu_features.VNNI:
        return call_function(builder, "llvm.x86.avx512.vpdpbusd.512", _LANE_VECTOR, [total, *operands])
    total = builder.add(total, call_function(builder, "llvm.x86.avx2.pmadd.ub.sw", _LANE_VECTOR, operands))
    # An empty statement that pins the sum: LLVM would otherwise reassociate the additions and spill registers.
    return builder.asm(ir.FunctionType(_LANE_VECTOR, [_LANE_VECTOR]), "", "=x,0", [total], side_effect=True)


class _PanelEmitter:
    """Emits the IR that accumulates the scores of a group of queries against one panel, in registers."""

    def __init__(self, builder: Any, query_pointers: list[Any], thresholds: Any) -> None:
        self._builder = builder
        self._query_pointers = query_pointers
        self._thresholds = thresholds
        self._accumulators = [
            [cgutils.alloca_once(builder, _LANE_VECTOR) for _ in range(SHAPE.vector_count)] for _ in query_pointers
        ]

    def _broadcast_word(self, pointer: Any, index: Any) -> Any:
        word = self._builder.load(get_element_pointer(self._builder, pointer, i32, index))
        return self._builder.bitcast(splat_scalar(self._builder, word, _BYTE_VECTOR.count // 4), _LANE_VECTOR)

    def _compare_with_threshold(self, row: int, totals: Any) -> Any:
        """Return the lanes of `totals` that exceed the threshold of query `row`."""
        return self._builder.icmp_signed(">", totals, self._broadcast_word(self._thresholds, i64(row)))

    def clear_accumulators(self) -> None:
        for accumulators in self._accumulators:
            for accumulator in accumulators:
                self._builder.store(_LANE_VECTOR(None), accumulator)

    def accumulate_word(self, panel: Any, word_index: Any, combine: Any) -> None:
        builder = self._builder
        first_vector = get_element_pointer(
            builder, panel, _LANE_VECTOR, builder.mul(word_index, i64(SHAPE.vector_count))
        )
        vectors = [builder.load(builder.gep(first_vector, [i64(i)]), align=1) for i in range(SHAPE.vector_count)]
        for query_pointer, accumulators in zip(self._query_pointers, self._accumulators, strict=True):
            word = self._broadcast_word(query_pointer, word_index)
            for accumulator, vector in zip(accumulators, vectors, strict=True):
                builder.store(combine(builder, builder.load(accumulator), vector, word), accumulator)

    def check_all_exceed(self) -> Any:
        """Return an i1 that is true if every score exceeds its threshold."""
        builder = self._builder

        def select_min(a: Any, b: Any) -> Any:
            return builder.select(builder.icmp_signed("<", a, b), a, b)

        minima = (functools.reduce(select_min, map(builder.load, row)) for row in self._accumulators)
        exceeds = functools.reduce(
            builder.and_, (self._compare_with_threshold(row, totals) for row, totals in enumerate(minima))
        )
        return builder.icmp_unsigned("==", builder.bitcast(exceeds, _LANE_MASK), _LANE_MASK(-1))

    def store_results(self, scores: Any, masks: Any) -> None:
        builder = self._builder
        for row, accumulators in enumerate(self._accumulators):
            mask = i64(0)
            for i, total in enumerate(map(builder.load, accumulators)):
                builder.store(
                    total,
                    get_element_pointer(builder, scores, _LANE_VECTOR, i64(row * SHAPE.vector_count + i)),
                    align=1,
                )
                passing = builder.bitcast(builder.not_(self._compare_with_threshold(row, total)), _LANE_MASK)
                mask = builder.or_(mask, builder.shl(builder.zext(passing, i64), i64(i * SHAPE.vector_lanes)))
            builder.store(mask, get_element_pointer(builder, masks, i64, i64(row)))


@intrinsic
def find_passing_panel(
    _context: Any,
    query_codes: Any,
    group: Any,
    thresholds: Any,
    panels: Any,
    checkpoint_ends: Any,
    start: Any,
    stop: Any,
    scores: Any,
    masks: Any,
) -> Any:
    """Return the first panel from `start` that has a score within its query's threshold, or `stop` if none has.

    query_codes: uint32 (query_count, word_count). group: int64 (GROUP_QUERIES,), rows of `query_codes`.
    thresholds: uint32 (GROUP_QUERIES,), biased. panels, checkpoint_ends: as in `PackedPoints`.
    For the returned panel, writes `scores` (GROUP_QUERIES, PANEL_LANES), and sets bit j of the uint64 masks[row] if
    scores[row, j] passed.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        query_codes, group, thresholds, panels, checkpoint_ends, start, stop, scores, masks = unpack_arguments(
            context, builder, signature, arguments
        )
        queries = (
            builder.load(get_element_pointer(builder, group.data, i64, i64(row))) for row in range(GROUP_QUERIES)
        )
        query_pointers = [get_row_pointer(builder, query_codes, query) for query in queries]
        emitter = _PanelEmitter(builder, query_pointers, thresholds.data)
        result = cgutils.alloca_once(builder, i64)
        next_word = cgutils.alloca_once(builder, i64)
        exit_block = builder.append_basic_block("exit")
        builder.store(stop, result)
        with cgutils.for_range_slice(builder, start, stop, i64(1)) as (panel_index, _):
            panel = get_row_pointer(builder, panels, panel_index)
            next_panel_block = builder.append_basic_block("next_panel")
            emitter.clear_accumulators()
            builder.store(i64(0), next_word)
            with cgutils.for_range(builder, checkpoint_ends.nitems) as checkpoint:
                norm_word = builder.load(next_word)
                stop_word = builder.load(get_element_pointer(builder, checkpoint_ends.data, i64, checkpoint.index))
                emitter.accumulate_word(panel, norm_word, _add_norms)
                first_word = builder.add(norm_word, i64(1))
                with cgutils.for_range_slice(builder, first_word, stop_word, i64(_UNROLLED_WORDS)) as (word, _):
                    for offset in range(_UNROLLED_WORDS):
                        emitter.accumulate_word(panel, builder.add(word, i64(offset)), _add_products)
                builder.store(stop_word, next_word)
                with builder.if_then(emitter.check_all_exceed()):
                    builder.branch(next_panel_block)
            emitter.store_results(scores.data, masks.data)
            builder.store(panel_index, result)
            builder.branch(exit_block)
            builder.position_at_end(next_panel_block)
        builder.branch(exit_block)
        builder.position_at_end(exit_block)
        return builder.load(result)

    parameters = query_codes, group, thresholds, panels, checkpoint_ends, types.int64, types.int64, scores, masks
    return types.int64(*parameters), emit
