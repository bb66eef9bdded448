"""netjoin's methods against each other and against "auto", in self-joins with k=10.

Each cell shows seconds and, in parentheses, distance computations per query.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

import netjoin
from benchmarks.datasets.samples import SAMPLE_METRICS, load_sample
from benchmarks.harness.case import Case, Row
from benchmarks.suites._method_cost import measure_join_cost


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--methods", nargs="+", metavar="METHOD", help="default: all that support the metric")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--recall", type=float)
    parser.add_argument("--repeats", type=int, default=2, help="the minimum time is reported")


def generate_cases(options: Namespace) -> Iterator[Case]:
    for name in SAMPLE_METRICS:
        yield Case(name, compare_methods, name, options)


def compare_methods(name: str, options: Namespace) -> Iterator[Row]:
    points = load_sample(options.data, name, options.data.scale_rows(options.rows))
    join_options = {"k": 10, "metric": SAMPLE_METRICS[name], "recall": options.recall, "repeats": options.repeats}
    methods = options.methods or [getattr(netjoin.methods, class_name).name for class_name in netjoin.methods.__all__]
    costs = {}
    for method in methods:
        try:
            costs[method] = measure_join_cost(points, method=method, **join_options)
        except netjoin.NetjoinError as error:  # for example, the method does not support the metric
            print(f"Skipping method={method} on {name}: {error}", file=sys.stderr)
    auto = measure_join_cost(points, method="auto", **join_options)
    slowdown = auto.seconds / min(cost.seconds for cost in costs.values()) if costs else float("nan")
    cells = {method: str(cost) for method, cost in costs.items()}
    yield Row(cells | {"auto chose": auto.report["plan"]["method"], "auto / best": f"{slowdown:.2f}"})
