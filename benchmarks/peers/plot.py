"""Recall against time, with one panel per workload."""

from math import ceil
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.harness.machine import describe_machine
from benchmarks.harness.timing import Measurement
from benchmarks.peers.libraries import PEERS

MAX_COLUMNS = 4
MIN_RECALL = 0.85


def plot_recall_curves(workloads: dict[str, list[Measurement]], path: Path) -> None:
    column_count, row_count = min(len(workloads), MAX_COLUMNS), ceil(len(workloads) / MAX_COLUMNS)
    figure = Figure(figsize=(4.5 * column_count, 3.5 * row_count), layout="constrained")
    figure.suptitle(describe_machine())
    for position, (name, measurements) in enumerate(workloads.items(), 1):
        axes = figure.add_subplot(row_count, column_count, position, title=name, xlabel="seconds", ylabel="recall")
        for index, label in enumerate(["netjoin", *PEERS]):
            points = [(point.seconds, point.recall) for point in measurements if point.label == label]
            if frontier := find_pareto_frontier(points):
                axes.plot(*zip(*frontier, strict=True), "o-", color=f"C{index}", label=label)
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
        axes.grid(which="both", alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=120)


def find_pareto_frontier(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Keep the (seconds, recall) points with at least `MIN_RECALL` that no faster point equals in recall."""
    frontier = []
    for seconds, recall in sorted(points):
        if recall >= MIN_RECALL and (not frontier or recall > frontier[-1][1]):
            frontier.append((seconds, recall))
    return frontier
