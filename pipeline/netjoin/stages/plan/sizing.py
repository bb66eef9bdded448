"""The choices that need no rows: the sizes of shards, cells, shard groups and result partitions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from netjoin.errors import OptionError
from netjoin.index_format.catalog import Partition
from netjoin.planning import cost_model
from netjoin.planning.layout import NO_CELLS, Layout
from netjoin.planning.plan import Plan
from netjoin.planning.projection import project_cost
from netjoin.planning.resources import Resources
from netjoin.request.request import Request
from netjoin_workers.backends import select_backend
from netjoin_workers.geometry.statistics import SampleStatistics
from netjoin_workers.methods.base import Method, MethodTraits
from netjoin_workers.spaces.base import Side
from netjoin_workers.spaces.points import Points

_SMALL_SIDE_ROWS = 2500  # with fewer on one side, partitioning the other costs more than scanning all of it

# Shards. A small job gets a few, so that the cores have work.
_MIN_SHARDS_WITH_CELLS = 2.5
_MIN_SHARDS_WITHOUT_CELLS = 1.5
_MIN_SHARD_ROWS = 8192
_MAX_SHARDS = 20_000  # the driver holds a record for each
_SMALL_SIDE_SHARD_VALUES = 1 << 21  # many small shards keep the cores busy, and their rows in the CPU cache
_MIN_SMALL_SIDE_SHARD_ROWS = 4096

# Leaves of the partition tree.
_LEAVES_PER_SHARD = 2.5  # leaves aim well below a shard's size, since they come out uneven
_LEAVES_PER_LOW_MEMORY_SHARD = 2.0  # where memory keeps shards small, a few split leaves cost less than more shards
_MAX_TWO_SIDED_LEAF_FACTOR = 1.3  # a leaf holds both sides, but the sides may be distributed differently
_MIN_QUERIES_PER_LEAF = 1000  # with fewer, several leaves share a query block
_MIN_QUERY_BLOCKS = 4  # to keep the cores busy

# Cells. Small ones prune best, but each costs every query a centroid distance and the start of a scan.
_APPROXIMATE_CELL_FACTOR = 0.6  # times the square root of the right rows
_EXACT_CELL_FACTOR = 0.75
_MIN_CELL_ROWS = 128
_MAX_CELL_ROWS = 512  # unless that makes over _MAX_CELLS_PER_SQRT_ROW * sqrt(rows) cells
_MAX_CELLS_PER_SQRT_ROW = 8
_MAX_CELL_ROWS_PER_DIMENSION = 32  # in few dimensions, small cells prune nearly everything
_MAX_CELL_EXTRA_ROWS = 64
_MIN_CELL_ROWS_PER_NEIGHBOUR = 3  # so that the nearest cell gives a finite upper bound
_MIN_CELLS_PER_EXPLICIT_SHARD = 6
_MAX_PRUNABLE_DIMENSIONS = 8  # beyond them, cells do not repay their cost on a small right side

# Shard groups, as fractions of the cache. An exact join makes codes at more scales than one that keeps only codes.
_GROUP_CACHE_FRACTION = 0.65
_CODES_ONLY_GROUP_CACHE_FRACTION = 0.9
_CODE_BYTES_PER_DIMENSION = 3
_COORDINATE_BYTES_PER_DIMENSION = 4
_SHARD_ROW_BYTES = 80  # scalars

# Result partitions.
_MIN_RESULT_PARTITIONS = 8
_MIN_PARTITION_PAIRS = 1 << 16
_MAX_SHARDS_PER_PARTITION = 4  # with an explicit `shard_rows`

# What every process pins in its cache.
_LEAF_BYTES_PER_DIMENSION = 20  # two float64 origins and a float32 centre
_LEAF_BYTES_PER_COORDINATE = 8
_HALFSPACE_BYTES = 12  # an int64 key and a float32 offset
_MAX_HALFSPACES = 384  # of one shard, as in `compute_bounding_region`
_PINNED_MARGIN = 1.25  # under a higher limit, another sample gives another tree


class InputSummary(NamedTuple):
    """Describes the rows that can match."""

    left_rows: int
    right_rows: int
    max_right_norm: float
    carried_row_bytes: int
    draw_sample: Callable[[Side, int], Points]


@dataclass
class Sizer:
    """Computes a job's layout from the sizes of its inputs."""

    request: Request
    resources: Resources
    thread_count: int  # of all workers
    inputs: InputSummary
    method: Method | None = None  # None: not chosen yet
    index_partition: Partition | None = None  # an index's shards, which this job takes as they are
    reasons: dict[str, str] = field(default_factory=dict)  # for the choices made so far

    @property
    def traits(self) -> MethodTraits:
        return self.method.traits if self.method else MethodTraits()

    @property
    def has_explicit_layout(self) -> bool:
        return self.request.options.shard_rows is not None or self.request.options.partition != "auto"

    @property
    def has_small_side(self) -> bool:
        """Whether one side is so small that the other is scanned without being clustered."""
        if self.has_explicit_layout or self.index_partition:
            return False
        return min(self.inputs.left_rows, self.inputs.right_rows) < _SMALL_SIDE_ROWS

    @property
    def partitioner(self) -> str:
        if self.index_partition:
            return self.index_partition.partitioner
        return "rnet" if self.request.options.partition == "auto" else self.request.options.partition

    @property
    def stored_rows(self) -> int:
        return self.inputs.right_rows + (0 if self.request.has_identical_sides else self.inputs.left_rows)

    @property
    def shard_rows(self) -> int:
        return self._choose_shard_rows()[0]

    @property
    def leaf_rows(self) -> float:
        """The target size of a leaf, for both sides together."""
        if self.has_small_side:
            return math.inf
        side_factor = self.stored_rows / max(self.inputs.left_rows, self.inputs.right_rows, 1)
        is_low_memory = self.shard_rows >= self.resources.max_shard_rows
        leaves_per_shard = _LEAVES_PER_LOW_MEMORY_SHARD if is_low_memory else _LEAVES_PER_SHARD
        return max(1.0, self.shard_rows / leaves_per_shard * min(side_factor, _MAX_TWO_SIDED_LEAF_FACTOR))

    @property
    def expected_leaf_count(self) -> int:
        return max(math.ceil(self.stored_rows / self.leaf_rows), 1)

    def create_plan(
        self,
        leaf_count: int,
        embedded_dimensions: int,
        code_width: int,
        statistics: SampleStatistics | None,
        match_fraction: float,
    ) -> Plan:
        """Return the plan, given the `match_fraction` of all pairs that lie within the radius."""
        assert self.method is not None
        request, resources = self.request, self.resources
        self._check_pinned_bytes(leaf_count, embedded_dimensions, code_width)
        layout = self._create_layout(leaf_count, code_width, match_fraction)
        intrinsic_dimension = statistics.intrinsic_dimension if statistics else None
        reasons = {
            "store": "the job fits in memory" if resources.in_memory else resources.disk_reason,
            "shard_rows": self._choose_shard_rows()[1],
            "cells": self._explain_cells(layout),
        }
        if layout.codes_only:
            reasons["codes_only"] = "the cache cannot hold every data shard with its coordinates"
        return Plan(
            mode=request.options.mode,
            selected_method=self.method,
            partition=self.partitioner,
            tile=select_backend().name,
            store="memory" if resources.in_memory else "parquet",
            left_rows=self.inputs.left_rows,
            right_rows=self.inputs.right_rows,
            dimensions=request.dimensions,
            measures=statistics,
            layout=layout,
            reasons=self.reasons | reasons,
            **vars(project_cost(request, resources, self.thread_count, layout, intrinsic_dimension)),
        )

    def _choose_shard_rows(self) -> tuple[int, str]:
        """Return the most rows of a shard, and the reason."""
        if explicit_rows := self.request.options.shard_rows:
            return explicit_rows, "`shard_rows` was given"
        row_count = self.stored_rows
        min_shard_count = _MIN_SHARDS_WITH_CELLS if self.traits.needs_cells else _MIN_SHARDS_WITHOUT_CELLS
        preferred_rows = self.traits.max_shard_rows or cost_model.MAX_SHARD_ROWS
        limits = [
            (max(int(row_count / min_shard_count), _MIN_SHARD_ROWS), "a few shards give the cores work"),
            max(
                (preferred_rows, "the method's preferred size"),
                (int(row_count * _LEAVES_PER_SHARD / _MAX_SHARDS), f"smaller ones would exceed {_MAX_SHARDS:,} shards"),
            ),
            (self.resources.max_shard_rows, "the most that fit in a task's memory"),
        ]
        if self.has_small_side:
            cached_rows = max(_SMALL_SIDE_SHARD_VALUES // self.request.dimensions, _MIN_SMALL_SIDE_SHARD_ROWS)
            limits.append((cached_rows, "one side is small, so the other is scanned in blocks that fit the CPU cache"))
        return min(limits)

    def _create_layout(self, leaf_count: int, code_width: int, match_fraction: float) -> Layout:
        options, inputs, left_row_count = self.request.options, self.inputs, self.request.left.row_count
        matches_per_row = min(options.k or math.inf, max(inputs.right_rows - options.is_self_join, 0) * match_fraction)
        candidates_per_row = max(matches_per_row if options.k is None else min(options.k, inputs.right_rows), 1)
        max_pairs = self.resources.compute_max_pairs(inputs.carried_row_bytes)
        partition_pairs = max(left_row_count * candidates_per_row / _MIN_RESULT_PARTITIONS, _MIN_PARTITION_PAIRS)
        partition_rows = max(int(min(partition_pairs, max_pairs) / candidates_per_row), 1)
        if options.k is None:  # reduce splits a range join's partition that proves too large
            partition_rows = max(partition_rows, -(-left_row_count // cost_model.MAX_TASKS))
        if options.shard_rows:
            partition_rows = min(partition_rows, _MAX_SHARDS_PER_PARTITION * options.shard_rows)
        if self.index_partition:
            right_cell_rows = self.index_partition.cell_rows
        elif self.has_explicit_layout or inputs.left_rows >= _SMALL_SIDE_ROWS:
            right_cell_rows = self._choose_cell_rows()
        else:
            right_cell_rows = NO_CELLS
        shard_group_rows, codes_only = self._choose_shard_group_rows(code_width)
        return Layout(
            leaf_count=leaf_count,
            code_width=code_width,
            shard_rows=self.shard_rows,
            left_cell_rows=NO_CELLS if self.has_small_side else self._choose_cell_rows(),
            right_cell_rows=right_cell_rows,
            leaves_per_block=self._choose_leaves_per_block(leaf_count),
            shard_group_rows=shard_group_rows,
            codes_only=codes_only,
            partition_rows=partition_rows,
            max_pairs=max_pairs,
            matches_per_row=float(matches_per_row),
        )

    def _explain_cells(self, layout: Layout) -> str:
        if self.index_partition:
            return "the index's cells are reused"
        if not layout.has_right_cells:
            return f"fewer than {_SMALL_SIDE_ROWS:,} left rows do not repay clustering the right rows"
        if not self.traits.needs_cells:
            return "the method builds its own index on each shard"
        return "the size balances pruning against each query's centroid distances"

    def _choose_shard_group_rows(self, code_width: int) -> tuple[int, bool]:
        """Return the rows of a shard group, and whether they are held without their coordinates."""
        request, resources = self.request, self.resources
        if resources.in_memory:
            return max(self.inputs.right_rows, 1), False
        row_bytes = request.dimensions * max(request.right.itemsize, 4) + _CODE_BYTES_PER_DIMENSION * code_width
        row_bytes += _SHARD_ROW_BYTES + resources.index_row_bytes
        coordinate_bytes = _COORDINATE_BYTES_PER_DIMENSION * code_width
        row_count = int(_GROUP_CACHE_FRACTION * resources.cache_bytes / (row_bytes + coordinate_bytes))
        can_release = self.traits.supports_codes_only and request.options.mode == "recall"
        if codes_only := can_release and row_count < self.inputs.right_rows:
            row_count = int(_CODES_ONLY_GROUP_CACHE_FRACTION * resources.cache_bytes / row_bytes)
        return max(row_count, 1), codes_only

    def _choose_leaves_per_block(self, leaf_count: int) -> int:
        left_rows = self.inputs.left_rows
        if (
            self.request.has_identical_sides
            or self.has_explicit_layout
            or left_rows >= _MIN_QUERIES_PER_LEAF * leaf_count
        ):
            return 1
        return math.ceil(leaf_count / max(_MIN_QUERY_BLOCKS, left_rows * _LEAVES_PER_SHARD / self.shard_rows))

    def _choose_cell_rows(self) -> int:
        if not self.traits.needs_cells:
            return self.shard_rows
        options, dimensions, row_count = self.request.options, self.request.dimensions, self.inputs.right_rows
        factor = _APPROXIMATE_CELL_FACTOR if options.mode == "recall" else _EXACT_CELL_FACTOR
        cell_rows = min(
            max(math.sqrt(row_count) * factor, _MIN_CELL_ROWS),
            max(_MAX_CELL_ROWS, math.sqrt(row_count) / _MAX_CELLS_PER_SQRT_ROW),
            _MAX_CELL_ROWS_PER_DIMENSION * dimensions + _MAX_CELL_EXTRA_ROWS,
        )
        if self.has_explicit_layout:
            cell_rows = min(cell_rows, self.shard_rows / _MIN_CELLS_PER_EXPLICIT_SHARD)
        elif row_count < _SMALL_SIDE_ROWS and dimensions > _MAX_PRUNABLE_DIMENSIONS:
            cell_rows = row_count
        min_cell_rows = max(_MIN_CELL_ROWS_PER_NEIGHBOUR * min(options.k or 0, row_count), 2)
        return int(max(min(cell_rows, self.shard_rows), min_cell_rows))

    def _check_pinned_bytes(self, leaf_count: int, embedded_dimensions: int, code_width: int) -> None:
        """Raise OptionError if the geometry and the shard bounds would exceed their half of the cache."""

        def count_shards(leaves: int) -> int:
            return max(leaves, math.ceil(self.inputs.right_rows / self.shard_rows))

        def estimate_bytes(leaves: int) -> int:
            leaf_bytes = _LEAF_BYTES_PER_DIMENSION * embedded_dimensions + _LEAF_BYTES_PER_COORDINATE * code_width
            halfspace_count = min(3 << embedded_dimensions, _MAX_HALFSPACES, leaves)
            return leaves * leaf_bytes + count_shards(leaves) * halfspace_count * _HALFSPACE_BYTES

        resources, pinned_bytes = self.resources, estimate_bytes(leaf_count)
        if resources.in_memory or pinned_bytes <= resources.max_pinned_bytes:
            return
        # A higher limit allows a larger sample, so the tree may then reach its expected size.
        max_leaf_count = math.ceil(_PINNED_MARGIN * max(leaf_count, self.expected_leaf_count))
        megabytes = resources.compute_limit_megabytes(estimate_bytes(max_leaf_count))
        alternative = ", or raise `shard_rows`" if self.request.options.shard_rows else ""
        raise OptionError(
            f"The bounds of about {count_shards(leaf_count):,} shards take {pinned_bytes / 1e6:,.0f} MB in each "
            f"process, but {resources.max_pinned_bytes / 1e6:,.0f} MB are available for them. "
            f"Raise `memory_limit` to {megabytes}MB or more{alternative}."
        )
