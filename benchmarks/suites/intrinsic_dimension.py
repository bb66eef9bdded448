"""The cost of an exact join as a function of intrinsic dimension d, ambient dimension D and row count n.

The points lie on a randomly rotated plane or sphere, and k=10. Each cell shows microseconds and distance computations
per query.
"""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.datasets.synthetic import generate_manifold_pair
from benchmarks.harness.case import Case, Row
from benchmarks.suites._method_cost import measure_join_cost

DEFAULTS = {"d": 4, "D": 32, "n": 30_000}
GRIDS = {"d": (1, 2, 4, 6, 8, 10), "D": (8, 32, 128, 512), "n": (10_000, 30_000, 90_000, 270_000)}
METHODS = "kdtree", "rptree", "pcatree", "scan"
LINE_STYLES = {"plane": "o-", "sphere": "s--"}

# (variable, manifold, method) to the points (value, microseconds per query, distances per query)
type Curves = dict[tuple[str, str, str], list[tuple[int, float, float]]]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--plot", type=Path, metavar="PATH", help="default: in the output directory")


def generate_cases(options: Namespace) -> Iterator[Case]:
    curves: Curves = defaultdict(list)

    def measure_point(variable: str, manifold: str, value: int) -> Iterator[Row]:
        sizes, cells = DEFAULTS | {variable: value}, {}
        queries, points = generate_manifold_pair(manifold, sizes["d"], sizes["D"], options.data.scale_rows(sizes["n"]))
        for method in METHODS:
            cost = measure_join_cost(queries, points, k=10, method=method)
            microseconds = 1e6 * cost.seconds / len(queries)
            curves[variable, manifold, method].append((value, microseconds, cost.distances_per_query))
            cells[method] = f"{microseconds:.1f} us ({cost.distances_per_query:,.0f})"
        yield Row(cells)

    for variable, manifold in product(GRIDS, LINE_STYLES):
        for value in GRIDS[variable]:
            yield Case(f"{manifold}, {variable}={value}", measure_point, variable, manifold, value)
    if curves:
        plot_curves(curves, options.plot or options.output_directory / "intrinsic_dimension.png")


def plot_curves(curves: Curves, path: Path) -> None:
    figure = Figure(figsize=(13, 7), layout="constrained")
    grid = figure.subplots(2, len(GRIDS), sharex="col", sharey="row")
    columns, handles = dict(zip(GRIDS, grid.T, strict=True)), {}
    for (variable, manifold, method), points in curves.items():
        values, *costs = zip(*points, strict=True)
        for axes, cost in zip(columns[variable], costs, strict=True):
            (line,) = axes.plot(values, cost, LINE_STYLES[manifold], color=f"C{METHODS.index(method)}", markersize=4)
            handles[f"{method}, {manifold}"] = line
    for variable, (top, bottom) in columns.items():
        top.set_title(", ".join(f"{name} = {value:,}" for name, value in DEFAULTS.items() if name != variable))
        bottom.set(xlabel=variable, xscale="linear" if variable == "d" else "log")
        bottom.set_xticks(GRIDS[variable], [f"{value:,}" for value in GRIDS[variable]])
        bottom.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    for row, label in zip(grid, ("microseconds per query", "distances per query"), strict=True):
        row[0].set(ylabel=label, yscale="log")
        for axes in row:
            axes.grid(alpha=0.3)
    grid[0, -1].legend(handles.values(), handles.keys(), fontsize="small", ncols=2)
    figure.savefig(path, dpi=80)
