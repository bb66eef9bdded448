"""The microkernel that suits the processor that Numba compiles for, after Numba's CPU overrides."""

from typing import NamedTuple

from netjoin_workers.jit.numba_internals import get_compilation_target


class MicrokernelShape(NamedTuple):
    """How an instruction set scores a group of queries against a panel of points, all in registers."""

    name: str  # LLVM's name of the CPU feature
    lane_bits: int  # a lane sums the products of one pair, modulo 2 ** lane_bits
    vector_lanes: int
    vector_count: int  # in a panel
    query_count: int  # in a group
    max_code: int


VNNI = MicrokernelShape("avx512vnni", lane_bits=32, vector_lanes=16, vector_count=4, query_count=6, max_code=127)
# 2 * 180 * 90 < 2 ** 15, so pmaddubsw never saturates.
AVX2 = MicrokernelShape("avx2", lane_bits=16, vector_lanes=16, vector_count=2, query_count=6, max_code=90)

_FEATURES = get_compilation_target()[2].split(",")
MICROKERNEL: MicrokernelShape | None = next((shape for shape in (VNNI, AVX2) if f"+{shape.name}" in _FEATURES), None)
