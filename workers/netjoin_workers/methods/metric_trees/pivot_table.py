"""A metric tree's only view of its points: the distance function, and distances to pivots, which give lower bounds."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from netjoin_workers.core.batching import PAIRS_PER_BATCH, split_range
from netjoin_workers.jit import Array
from netjoin_workers.jit.intrinsics import (
    call_function,
    get_element_pointer,
    get_row_pointer,
    i64,
    intrinsic,
    reduce_lanes,
    unpack_arguments,
)
from netjoin_workers.spaces.base import Space, Vectors
from netjoin_workers.spaces.pivots import compute_distance_matrix, select_pivots

PIVOT_COUNT = 8  # one SIMD vector of float32
_PIVOT_SAMPLE_ROWS = 128  # the candidates for pivots: more spread them better, and cost more distances
_MAX_PIVOT_DISTANCE = 1e38  # finite in float32


class PivotTable:
    """Points, their distances to a few pivots, and their `by` groups. Each group gets a tree of its own."""

    def __init__(self, space: Space, vectors: Vectors, point_group_hashes: Array) -> None:
        point_count = len(point_group_hashes)
        self.space = space
        self.vectors = vectors.to_read_only()
        self.group_hashes, self.groups = np.unique(point_group_hashes, return_inverse=True)
        sample = np.random.default_rng(0).choice(point_count, min(point_count, _PIVOT_SAMPLE_ROWS), replace=False)
        self.pivots = select_pivots(space, vectors.take(sample), PIVOT_COUNT)[0]
        self.pivot_distances = self.compute_pivot_distances(self.vectors, np.arange(point_count))

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def nbytes(self) -> int:
        return self.pivot_distances.nbytes + self.groups.nbytes

    def find_groups(self, group_hashes: Array) -> tuple[Array, Array]:
        """Return each hash's group index, and a mask of the hashes that have a group here."""
        groups = np.minimum(np.searchsorted(self.group_hashes, group_hashes), len(self.group_hashes) - 1)
        return groups, self.group_hashes[groups] == group_hashes

    def convert_to_metric(self, distances: Array) -> Array:
        """Return the space's `distances` in a form that satisfies the triangle inequality."""
        return np.sqrt(distances) if self.space.is_squared else distances

    def compute_distances(self, left_points: Array, right_points: Array) -> Array:
        """Return the metric distance between left_points[i] and right_points[i]."""
        left_points, right_points = left_points.astype(np.int32, copy=False), right_points.astype(np.int32, copy=False)
        distances = self.space.compute_distances(self.vectors, self.vectors, left_points, right_points)
        return self.convert_to_metric(distances)

    def compute_pivot_distances(self, vectors: Vectors, indices: Array) -> Array:
        """Return the distances from the `vectors` at `indices` to the pivots, float32 (len(indices), PIVOT_COUNT)."""
        pivot_distances = np.zeros((len(indices), PIVOT_COUNT), np.float32)
        for batch in split_range(len(indices), PAIRS_PER_BATCH // PIVOT_COUNT):
            distances = self.convert_to_metric(
                compute_distance_matrix(self.space, vectors, self.pivots, indices[batch])
            )
            pivot_distances[batch, : distances.shape[1]] = np.minimum(distances, _MAX_PIVOT_DISTANCE)
        return pivot_distances


@intrinsic
def compute_pivot_bound(_context: Any, left_table: Any, left_row: Any, right_table: Any, right_row: Any) -> Any:
    """Return max(abs(left_table[left_row] - right_table[right_row])), a lower bound on the two points' distance.

    Both tables are float32 (count, PIVOT_COUNT).
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left_table, left_row, right_table, right_row = unpack_arguments(context, builder, signature, arguments)
        vector_type = ir.VectorType(ir.FloatType(), PIVOT_COUNT)
        left, right = (
            builder.load(
                get_element_pointer(builder, get_row_pointer(builder, table, row), vector_type, i64(0)), align=4
            )
            for table, row in ((left_table, left_row), (right_table, right_row))
        )
        differences = call_function(builder, f"llvm.fabs.v{PIVOT_COUNT}f32", vector_type, [builder.fsub(left, right)])
        maximum = reduce_lanes(builder, differences, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
        return builder.fpext(maximum, ir.DoubleType())

    return types.float64(left_table, types.uint64, right_table, types.uint64), generate_code
