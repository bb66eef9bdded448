"""The method "modules": Mahabadi's nearest line search gives each point a first bound for the cone search."""

from dataclasses import dataclass
from typing import Self, override

import numpy as np

from netjoin_workers.core.errors import OptionError
from netjoin_workers.jit import Array, make_read_only
from netjoin_workers.methods.base import MethodTraits, Workload
from netjoin_workers.methods.cones import Cones
from netjoin_workers.methods.line_reductions.modules import LineSet
from netjoin_workers.methods.line_reductions.search import find_nearest_lines
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.spaces.base import Space, compute_row_norms
from netjoin_workers.spaces.shapes import Shapes

# The modules run in NumPy on float64 copies, which limits the size of a join.
MAX_ROWS = 100_000
MAX_DIMENSIONS = 1024
_MIN_EPS = 0.05  # a finer net would cost far more than the cone search that follows it
_MAX_EPS = 1.0


def create_line_set(points: Array, directions: Array) -> LineSet:
    """Return the lines in float64, with normalised `directions`."""
    directions = directions.astype(np.float64)
    return LineSet(points.astype(np.float64), directions / compute_row_norms(make_read_only(directions))[:, None])


@dataclass(frozen=True)
class Modules(Cones):
    """The cone search for points against lines, preceded by the reductions to point search."""

    name = "modules"

    @property
    @override
    def traits(self) -> MethodTraits:
        return super().traits._replace(is_tunable=False)

    @override
    def supports_space(self, space: Space) -> bool:
        return isinstance(space, Shapes) and space.kind == "lines"

    @override
    def estimate_index_bytes(self, rows: int, dimensions: int) -> float:
        return 3 * super().estimate_index_bytes(rows, dimensions)  # for the float64 copies

    @override
    def fit(self, workload: Workload) -> Self:
        space = workload.space
        row_count = max(workload.left_row_count, workload.right_row_count)
        assert isinstance(space, Shapes)
        if "left" in workload.samples and space.holds_shapes(workload.samples["left"].values):
            raise OptionError(
                'method="modules" finds the nearest line to each point. For lines on the left, use method="auto".'
            )
        if row_count > MAX_ROWS or space.dimensions > MAX_DIMENSIONS:
            raise OptionError(
                f'method="modules" supports {MAX_ROWS:,} rows per side in {MAX_DIMENSIONS:,} dimensions, but this '
                f'join has {row_count:,} rows in {space.dimensions:,}. Use method="auto", which is also faster.'
            )
        return super().fit(workload)

    @override
    def search_shard_exact(self, join: LocalJoin, query_indices: Array) -> None:
        if join.collector.k:
            lines = create_line_set(*np.hsplit(join.shard.points.vectors.values, 2))
            queries = join.queries.points.vectors.values[query_indices].astype(np.float64)
            eps = min(max(join.eps, _MIN_EPS), _MAX_EPS)
            line_indices = find_nearest_lines(lines, queries, eps, np.random.default_rng(0))
            join.push_candidates(query_indices.astype(np.int32), line_indices.astype(np.int32))
        super().search_shard_exact(join, query_indices)
