"""`netjoin.plan`: a job's plan from a sample of its inputs, or from their sizes alone."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from netjoin.errors import OptionError, format_value
from netjoin.execution import open_executor
from netjoin.inputs import Source, open_source
from netjoin.inputs.columns.column_types import classify_type
from netjoin.job.batch_reader import BatchReader
from netjoin.planning.plan import Plan
from netjoin.planning.resources import choose_resources
from netjoin.request.options import Deduplication, check_radius, parse_memory_limit
from netjoin.request.plugin_lookup import get_input_type, parse_metric
from netjoin.request.request import Request, create_request, open_request
from netjoin.request.validation import MAX_DIMENSIONS
from netjoin.stages.plan.planner import Planner
from netjoin.stages.plan.sizing import InputSummary
from netjoin.storage.chunks import columns_to_points, points_to_columns
from netjoin_workers.geometry.transform import Embedding, pad_width
from netjoin_workers.spaces.base import Side
from netjoin_workers.spaces.points import Points

# The sample of a real input, which must be quick to read.
_SAMPLED_PIECES = 16
_MAX_SAMPLE_ROWS = 16_384
_MAX_SAMPLE_VALUES = 1 << 22

# The synthetic rows that stand for an input given by its size.
_MAX_SYNTHETIC_ROWS = 256
_MIN_SYNTHETIC_ROWS = 4
_MAX_SYNTHETIC_VALUES = 1 << 18
_MAX_ROW_COUNT = 1e15
_ASSUMED_RANGE_MATCHES = 10  # for each left row


@dataclass
class _HypotheticalCluster:
    """A `Machine` of single-threaded workers that is never contacted."""

    thread_count: int
    threads_per_worker: int = 1
    in_process: bool = False
    memory_bytes: int = 16 * 10**9


def _is_size(side: Any) -> bool:
    return isinstance(side, tuple) and len(side) == 2 and all(isinstance(value, int | float) for value in side)


def _generate_rows(dimensions: int, metric: Any) -> Any:
    """Return random rows that `metric` accepts."""
    input_type, rng = get_input_type(metric), np.random.default_rng(0)
    row_count = max(min(_MAX_SYNTHETIC_ROWS, _MAX_SYNTHETIC_VALUES // dimensions), _MIN_SYNTHETIC_ROWS)
    shape = row_count, dimensions
    permutations = rng.permuted(np.tile(np.arange(dimensions), (row_count, 1)), axis=1)
    if input_type == "text":
        return [bytes(row).decode() for row in rng.integers(ord("a"), ord("z"), shape, np.uint8)]
    if input_type == "sets":
        return list(permutations + dimensions * rng.integers(100, size=shape))
    if classify_type(pa.binary(), input_type):
        return [bytes(row) for row in np.packbits(rng.random(shape) < 0.5, axis=1)]
    if parse_metric(metric).name == "ulam":
        return permutations
    return (rng.uniform(0.1, 0.9, shape) / math.sqrt(dimensions)).astype(np.float32)  # inside the unit ball


def _create_synthetic_source(size: Any, side: str, metric: Any) -> Source:
    """Return a source that reports the row count in `size`, but holds only a few rows."""
    if not _is_size(size) or not (1 <= size[0] < _MAX_ROW_COUNT and 1 <= size[1] <= MAX_DIMENSIONS):
        raise OptionError(
            f"The {side} side is {format_value(size)}. Give both sides as data, or both as (rows, dimensions), "
            f"with up to {MAX_DIMENSIONS:,} dimensions."
        )
    source = open_source(_generate_rows(int(size[1]), metric), side, None, get_input_type(metric))
    return replace(source, row_count=int(size[0]))


def _read_sample(request: Request, side: Side) -> tuple[Points | None, int]:
    """Return the first rows of pieces from all over a side, shuffled, and an estimate of its rows that can match."""
    source, reader = request.inputs[side == "right"].source, BatchReader.from_request(request, side)
    sample_rows = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // request.dimensions)
    tables, read_count = [], 0
    for piece in source.split_into_pieces(max(-(-source.row_count // _SAMPLED_PIECES), 1)):
        batch = next(piece.read_batches(reader.columns, -(-sample_rows * piece.row_count // source.row_count)))
        tables.append(points_to_columns(reader.decode_batch(batch).points))
        read_count += len(batch.carried)
    if not (point_count := sum(len(table["rows"]) for table in tables)):
        return None, 0
    points = columns_to_points({name: np.concatenate([table[name] for table in tables]) for name in tables[0]})
    order = np.random.default_rng(request.options.seed).permutation(point_count)
    return points.take(order), source.row_count * point_count // read_count


def _plan_without_sample(planner: Planner, has_synthetic_rows: bool) -> Plan:
    """Plan for full-rank rows. Synthetic rows show only how many dimensions the metric embeds them in."""
    request = planner.request
    space, dimensions = request.options.space, request.dimensions
    if has_synthetic_rows:
        batch = next(request.right.split_into_pieces(_MAX_SYNTHETIC_ROWS)[0].read_batches([], _MAX_SYNTHETIC_ROWS))
        points = BatchReader.from_request(request, "right").decode_batch(batch).points
        space = planner.fit_space(points, float(points.vectors.norms.max()))
        dimensions = Embedding.fit(space, points.vectors).embed_absolute(points.vectors, "right").shape[1]
    planner.choose_method(space, dimensions, dimensions)
    match_fraction = 1.0
    if not request.options.k:
        match_fraction = _ASSUMED_RANGE_MATCHES / max(planner.inputs.right_rows, _ASSUMED_RANGE_MATCHES)
    return planner.create_plan(planner.expected_leaf_count, dimensions, pad_width(dimensions), None, match_fraction)


def _count_output_rows(plan: Plan, request: Request) -> int:
    if request.options.dedup:
        return request.left.row_count
    pair_count = round(plan.left_rows * plan.layout.matches_per_row)
    unmatched_count = max(plan.left_rows - pair_count, 0)
    match request.options.how:
        case "semi":
            return plan.left_rows - unmatched_count
        case "anti":
            return unmatched_count
        case "left":
            return pair_count + unmatched_count
    return pair_count


def plan_dry_run(
    left: Any, right: Any, options: Mapping[str, Any], dedup: Deduplication | None, worker_count: int | None
) -> Plan:
    """Return the plan of a job without running it. With `worker_count`, plan for a cluster of that size."""
    samples: dict[Side, Points | None] = {"left": None, "right": None}
    if has_sizes := _is_size(left) or _is_size(right):
        left_source = _create_synthetic_source(left, "left", options["metric"])
        right_source = left_source if right is None else _create_synthetic_source(right, "right", options["metric"])
        request = create_request(left_source, right_source, options, dedup)
        left_rows, right_rows = left_source.row_count, right_source.row_count
        check_radius(request.options, request.dimensions)
    else:
        request = open_request(left, right, options, dedup)
        samples["left"], left_rows = _read_sample(request, "left")
        samples["right"], right_rows = (
            (samples["left"], left_rows) if request.has_identical_sides else _read_sample(request, "right")
        )

    def draw_sample(side: Side, row_count: int) -> Points:
        points = samples[side]
        assert points is not None
        return points.take(slice(row_count))

    max_right_norm = float(samples["right"].vectors.norms.max()) if samples["right"] else 1.0
    inputs = InputSummary(left_rows, right_rows, max_right_norm, request.carried_row_bytes, draw_sample)
    with (
        open_executor(options["cluster"], False)
        if worker_count is None
        else nullcontext(_HypotheticalCluster(worker_count))
    ) as machine:
        memory_limit = parse_memory_limit(options["memory_limit"])
        resources = choose_resources(request, machine, memory_limit, resumable=options["out"] is not None)
        planner = Planner(request, resources, machine.thread_count, inputs)
        if samples["left"] and samples["right"]:
            plan, _ = planner.plan_from_sample(planner.draw_sample())
        else:
            plan = _plan_without_sample(planner, has_sizes)
    return replace(plan, output_rows=_count_output_rows(plan, request))
