"""The method "cones": a join of points with shapes, through a tree of cones or capsules and a SIMD microkernel."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, override

import numpy as np

from netjoin_workers.jit import Array, make_read_only
from netjoin_workers.jit.simd_float import LANES
from netjoin_workers.methods.base import MethodTraits, Workload
from netjoin_workers.methods.cones.cells import CellTree, Packets, build_cell_tree, build_packets
from netjoin_workers.methods.cones.microkernel import PacketBuffers
from netjoin_workers.methods.cones.transform import ShapeTransform, fit_shape_transform
from netjoin_workers.methods.cones.traversal import SearchState, TraversalWorkspace, traverse_cells
from netjoin_workers.methods.local import LocalMethod, compute_shard_radius_scales
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.spaces.base import Space
from netjoin_workers.spaces.points import Points
from netjoin_workers.spaces.shapes import Shapes
from netjoin_workers.spaces.shapes.byte_matrix import ByteMatrix

_MAX_SHARD_ROWS = 400_000  # a larger tree prunes better, but takes longer to build in one task


@dataclass(frozen=True)
class Cones(LocalMethod):
    """Exact or approximate search of the space `Shapes`. `fit` chooses the transform."""

    shape_transform: ShapeTransform | None = field(default=None, repr=False, compare=False)

    name = "cones"

    @property
    @override
    def traits(self) -> MethodTraits:
        return super().traits._replace(is_tunable=True, max_shard_rows=_MAX_SHARD_ROWS)

    @override
    def supports_space(self, space: Space) -> bool:
        return isinstance(space, Shapes)

    @override
    def estimate_index_bytes(self, rows: int, dimensions: int) -> float:
        return rows * (8 * dimensions + 200)

    @override
    def estimate_speedup(self, workload: Workload) -> float:
        """Prefer the scan only for lines through the origin and non-negative points, which it can treat as points."""
        points = workload.samples.get("left")
        is_radial = getattr(workload.space, "radial", False)
        return 0.5 if is_radial and points and points.values.min() >= 0 else 1000.0

    @override
    def fit(self, workload: Workload) -> Self:
        if not workload.samples:
            return self
        assert isinstance(workload.space, Shapes)
        row_counts = workload.left_row_count, workload.right_row_count
        return replace(self, shape_transform=fit_shape_transform(workload.space, workload.samples, row_counts))

    @override
    def search_shard(self, join: LocalJoin, query_indices: Array, probe_factors: Array) -> None:
        self._search(join, query_indices, compute_shard_radius_scales(probe_factors) + 1e-6)

    @override
    def search_shard_exact(self, join: LocalJoin, query_indices: Array) -> None:
        self._search(join, query_indices, join.radius_scale / (1 + join.eps))

    def _search(self, join: LocalJoin, query_indices: Array, radius_scale: Array | float) -> None:
        """Push every pair within `radius_scale` times its query's bound."""
        shape_transform = self.shape_transform
        space = join.space
        assert shape_transform is not None and isinstance(space, Shapes)
        queries = join.queries.points
        shard_points = join.shard.points

        def build_index(points: Points) -> Any:
            build: Callable[..., Any] = build_cell_tree if space.holds_shapes(points.vectors.values) else build_packets
            return build(shape_transform, space, points.vectors.values, join.predicates.hash_groups(points.keys))

        query_index = join.queries.get_or_build_index("cones", lambda: build_index(queries))
        # A cached shard can outlive the job, so its index is keyed by the transform.
        cache_key = tuple(item.tobytes() if isinstance(item, np.ndarray) else item for item in shape_transform)
        shard_index = join.get_or_build_index(cache_key, lambda shard: build_index(shard.points))

        bounds = np.full(len(queries), -1.0)
        bounds[query_indices] = join.bounds[query_indices]
        radius_scales = np.zeros(len(queries))
        radius_scales[query_indices] = radius_scale
        shapes_are_queries = space.holds_shapes(queries.vectors.values)
        if shapes_are_queries:
            cells, packets = query_index, shard_index
            points, shapes = shard_points, queries
        else:
            cells = shard_index
            packets = query_index._replace(row_indices=query_index.row_indices[bounds[query_index.row_indices] >= 0])
            points, shapes = queries, shard_points
        packet_offsets = np.arange(0, len(packets.row_indices), LANES)
        if shapes_are_queries:  # in spatial order, each packet would tighten a shape's bound only slightly
            np.random.default_rng(0).shuffle(packet_offsets)
        search = SearchState(
            points=ByteMatrix.from_array(points.vectors.values),
            shapes=ByteMatrix.from_array(shapes.vectors.values),
            shapes_are_queries=shapes_are_queries,
            packet_offsets=packet_offsets,
            bounds=bounds,
            radius_scales=radius_scales,
            scale=shape_transform.scale * shape_transform.stretch * (1 + 1e-6),
            heaps=np.full((len(queries), join.collector.k), -np.inf),
            comparison_masks=join.predicates.comparison_masks,
            left_keys=make_read_only(queries.keys),
            right_keys=make_read_only(shard_points.keys),
        )
        _push_all_candidates(join, space, cells, packets, search)


def _push_all_candidates(
    join: LocalJoin, space: Shapes, cells: CellTree, packets: Packets, search: SearchState
) -> None:
    """Run the traversal to completion, pushing each batch of pairs to `join`."""
    distance_workspace = space.create_workspace()
    buffers = PacketBuffers.allocate(cells)
    workspace = TraversalWorkspace.allocate(cells)
    packet_index = stack_size = 0
    while packet_index < len(search.packet_offsets):
        packet_index, stack_size, pair_count, scored_count, exact_count = traverse_cells(
            cells, packets, search, distance_workspace, buffers, workspace, packet_index, stack_size
        )
        query_indices = workspace.query_indices[:pair_count]
        # Bounds may have fallen since a pair was found.
        surviving = np.flatnonzero(workspace.distances[:pair_count] <= search.bounds[query_indices])
        join.push_candidates(query_indices[surviving], workspace.match_indices[surviving])
        join.counters.scored_pairs += scored_count
        join.counters.exact_distances += exact_count
