"""Joins with lines and segments against BLAS and Shapely, and the accuracy of nearest-line search."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import ceil

import numpy as np
import pyarrow as pa
import shapely
from threadpoolctl import threadpool_limits

import netjoin
from benchmarks.datasets.catalog import DataDirectory
from benchmarks.datasets.parquet import to_matrix, to_vector_column
from benchmarks.harness.case import Case, Row
from benchmarks.harness.comparison import Baseline, compare_in_process
from netjoin_workers.methods.line_reductions import create_line_set
from netjoin_workers.methods.line_reductions.search import find_nearest_lines

BLOCK_ROWS = 1024
SHAPELY_QUERY_FRACTION = 0.2

type SegmentInputs = tuple[np.ndarray, np.ndarray, np.ndarray]  # query points, segment starts and ends, each (n, 2)


def generate_cases(options: Namespace) -> Iterator[Case]:
    data = options.data
    yield Case("lines, through the origin", compare_lines, data, through_origin=True)
    yield Case("lines, to the shifted image", compare_lines, data, through_origin=False)
    for name, generate in (("uniform", generate_uniform_segments), ("streets", generate_streets)):
        yield Case(f"segments, {name}", compare_segments, generate, data.scale_rows(1_000_000))
    for max_gain in (1, 2, 4):
        yield Case(f"gain, 1/{max_gain} to {max_gain}", measure_label_accuracy, data, max_gain)
    for name, dimensions, point_spread, direction_spread in (
        ("scattered", 16, 1, 1),
        ("nearly concurrent", 16, 1e-5, 1),
        ("nearly parallel", 16, 1, 1e-3),
        ("scattered", 3, 1, 1),
    ):
        arguments = data.scale_rows(20_000), dimensions, point_spread, direction_spread
        yield Case(f"modules, {name}, {dimensions} dimensions", measure_approximation_ratios, *arguments)


def to_shapes[Shape](shape_class: type[Shape], **matrices: np.ndarray | None) -> Shape:
    """Each keyword names an argument of `shape_class`. None omits it."""
    columns = {role: to_vector_column(matrix) for role, matrix in matrices.items() if matrix is not None}
    return shape_class(pa.table(columns), **{role: role for role in columns})


def read_fashion_split(data: DataDirectory, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 images (n, 784) and their labels (n,)."""
    table = data.read_table("fashion")
    mask = table["split"].to_numpy() == split
    return to_matrix(table["vector"]).astype(np.uint8)[mask], table["label"].to_numpy()[mask]


def search_lines_with_blas(queries: np.ndarray, points: np.ndarray | None, directions: np.ndarray) -> np.ndarray:
    """Brute force by blocked float32 GEMM on all cores: one product for lines through the origin, otherwise two."""
    directions = directions.astype(np.float32)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    if points is not None:
        offsets = points.astype(np.float32)  # becomes twice each line's nearest point to the origin
        offsets -= np.vecdot(offsets, directions)[:, None] * directions
        squared_norms = np.vecdot(offsets, offsets)
        offsets *= 2

    def search_block(block: np.ndarray) -> np.ndarray:
        block = block.astype(np.float32)
        best_scores, best_rows = np.full(len(block), -np.inf), np.zeros(len(block), np.int64)
        for start in range(0, len(directions), BLOCK_ROWS):
            lines = slice(start, start + BLOCK_ROWS)
            scores = block @ directions[lines].T
            scores *= scores
            if points is not None:
                scores += block @ offsets[lines].T
                scores -= squared_norms[lines]
            indices = scores.argmax(axis=1)
            top_scores = scores[np.arange(len(block)), indices]
            best_rows = np.where(top_scores > best_scores, indices + start, best_rows)
            best_scores = np.maximum(top_scores, best_scores)
        return best_rows

    with threadpool_limits(1), ThreadPoolExecutor(pa.cpu_count()) as pool:
        return np.concatenate([*pool.map(search_block, np.array_split(queries, ceil(len(queries) / BLOCK_ROWS)))])


def compare_lines(data: DataDirectory, through_origin: bool) -> Iterator[Row]:
    (queries, _), (images, _) = read_fashion_split(data, "test"), read_fashion_split(data, "train")
    shifted = np.roll(images.reshape(-1, 28, 28), 1, axis=2).reshape(images.shape)
    points, directions = (None, images) if through_origin else (images, shifted.astype(np.int16) - images)

    def run_join(query_count: int | None = None, line_count: int | None = None) -> netjoin.Result:
        origins = None if through_origin else points[:line_count]
        lines = to_shapes(netjoin.Lines, direction=directions[:line_count], point=origins)
        return netjoin.join(queries[:query_count], lines)

    run_join(3000, 6000)
    baselines = {"float32 BLAS": Baseline(partial(search_lines_with_blas, queries, points, directions))}
    row, results = compare_in_process(run_join, baselines, target=8)
    agreement = np.mean(results["netjoin"].to_arrays().rows[:, 0] == results["float32 BLAS"])
    assert agreement > 0.995, f"agreement={agreement}"  # float32 misorders a few near ties
    yield row


def generate_uniform_segments(count: int, rng: np.random.Generator) -> SegmentInputs:
    points, starts = rng.random((2, count, 2))
    return points, starts, starts + rng.normal(size=(count, 2)) / np.sqrt(count)


def generate_streets(count: int, rng: np.random.Generator) -> SegmentInputs:
    """Addresses, and polylines of 20 segments, around towns with Pareto-distributed sizes. The unit is metres."""
    towns, sizes = rng.uniform(0, 1e6, (300, 2)), rng.pareto(1.2, 300) + 1

    def draw_locations(location_count: int) -> np.ndarray:
        indices = rng.choice(len(towns), location_count, p=sizes / sizes.sum())
        return towns[indices] + rng.normal(size=(location_count, 2)) * 2000 * np.sqrt(sizes[indices, None])

    headings = rng.uniform(0, 2 * np.pi, (count // 20, 1)) + rng.normal(0, 0.3, (count // 20, 21)).cumsum(axis=1)
    steps = np.stack([np.cos(headings), np.sin(headings)], axis=2) * rng.lognormal(4, 1, (*headings.shape, 1))
    vertices = draw_locations(count // 20)[:, None] + steps.cumsum(axis=1)
    return draw_locations(count), vertices[:, :-1].reshape(-1, 2), vertices[:, 1:].reshape(-1, 2)


def compare_segments(generate: Callable[[int, np.random.Generator], SegmentInputs], count: int) -> Iterator[Row]:
    """Creating Shapely's geometry objects is not timed. Building its whole tree is."""
    points, starts, ends = generate(count, np.random.default_rng(0))

    def run_join(row_count: int | None = None) -> netjoin.Result:
        segments = to_shapes(netjoin.Segments, start=starts[:row_count], end=ends[:row_count])
        return netjoin.join(points[:row_count], segments)

    run_join(9000)
    queries = shapely.points(points[: int(SHAPELY_QUERY_FRACTION * count)])
    baseline = Baseline(
        lambda tree: tree.query_nearest(queries, return_distance=True, all_matches=False)[1],
        SHAPELY_QUERY_FRACTION,
        partial(shapely.STRtree, shapely.linestrings(np.stack([starts, ends], 1))),
    )
    row, results = compare_in_process(run_join, {"Shapely": baseline}, target=3)
    actual = results["netjoin"].to_arrays().distances[: len(queries), 0]
    np.testing.assert_allclose(actual, results["Shapely"], rtol=1e-9, atol=1e-15 * np.abs(points).max())
    yield row


def measure_label_accuracy(data: DataDirectory, max_gain: int) -> Iterator[Row]:
    """Classify test images that are multiplied by a random gain, by their nearest training image or line."""
    (queries, expected), (images, labels) = read_fashion_split(data, "test"), read_fashion_split(data, "train")
    queries = queries * max_gain ** np.random.default_rng(0).uniform(-1, 1, (len(queries), 1)).astype(np.float32)
    cells = {}
    for name, right in (("nearest point", images), ("nearest line", to_shapes(netjoin.Lines, direction=images))):
        actual = labels[netjoin.join(queries, right).to_arrays().rows[:, 0]]
        cells[name] = f"{np.mean(actual == expected):.1%}"
    yield Row(cells)


def measure_approximation_ratios(
    line_count: int, dimensions: int, point_spread: float, direction_spread: float, eps: float = 0.1
) -> Iterator[Row]:
    """Compare the "modules" method's own candidates with the exact distances, before any certification pass."""
    rng = np.random.default_rng(0)
    (points, directions), queries = rng.normal(size=(2, line_count, dimensions)), rng.normal(size=(300, dimensions))
    points, directions = points * point_spread, directions * direction_spread + (1 - direction_spread)
    lines = create_line_set(points, directions)
    approximate = lines.take(find_nearest_lines(lines, queries, eps, rng)).compute_distances(queries)
    exact = netjoin.join(queries, to_shapes(netjoin.Lines, direction=directions, point=points)).to_arrays().distances
    ratios = approximate / exact[:, 0]
    cells = {"within 1 + eps": f"{np.mean(ratios <= 1 + eps):.1%}", "exact": f"{np.mean(ratios < 1 + 1e-9):.1%}"}
    yield Row(cells | {"max ratio": f"{ratios.max():.3f}"})
