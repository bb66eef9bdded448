"""The report page: one HTML file, without scripts or external resources."""

import json
from typing import Any, NamedTuple

import numpy as np

from netjoin.common import files
from netjoin.common.arrow_arrays import Array
from netjoin.common.permissions import limit_permissions
from netjoin.common.uris import Location, get_sibling_path, join_path, make_absolute, redact, split_path
from netjoin.errors import OutputError
from netjoin.output.format_v1 import REPORT_FILE, ReportView
from netjoin.output.html import render_template, truncate_text
from netjoin.output.html.distances import DistanceHistogram, compute_histogram
from netjoin.output.html.protocol import ReadableResult
from netjoin.output.html.rejects import summarize_rejects
from netjoin.output.safety_checks import is_within

_GENERATOR_TAG = b'<meta name="generator" content="netjoin">'
_HEADER_BYTES = 1024  # the generator tag is within these
_RADIUS_QUANTILES = 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99
_MAX_LISTED_ITEMS = 10  # input paths, or reasons for rejects
_MAX_VALUE_LENGTH = 2000


class Bar(NamedTuple):
    label: str
    value: float
    tick: str = ""


def _format_radius(radius: float) -> str:
    """Return text that parses as exactly `radius`."""
    return repr(float(radius) + 0.0).removesuffix(".0")


def _create_distance_bars(edges: Array, counts: Array) -> list[Bar]:
    ticks = [*map(_format_radius, edges)]
    labels = [
        f"over {low}, up to {high}" if low else f"up to {high}" for low, high in zip(["", *ticks], ticks, strict=False)
    ]
    bars = list(map(Bar, labels, counts.tolist(), ticks, strict=False))
    if counts[-1]:
        bars.append(Bar(f"over {ticks[-1]}" if ticks else "infinite", int(counts[-1])))
    return bars


def _tabulate_radii(histogram: DistanceHistogram) -> list[tuple[str, int, int]]:
    """Return (radius, pairs within it, left rows with such a pair) at `_RADIUS_QUANTILES` of both counts."""
    pair_counts = histogram.pair_counts.cumsum()
    row_counts = histogram.nearest_counts.cumsum()
    bins = np.unique(
        [np.searchsorted(counts, np.multiply(_RADIUS_QUANTILES, counts[-1])) for counts in (pair_counts, row_counts)]
    )
    table = [
        (_format_radius(histogram.edges[index]), int(pair_counts[index]), int(row_counts[index]))
        for index in bins[pair_counts[bins] < pair_counts[-1]]
    ]
    return [*table, ("any", int(pair_counts[-1]), int(row_counts[-1]))]


def _create_match_count_bars(histogram: DistanceHistogram, unmatched_row_count: int) -> list[Bar]:
    counts = -np.diff(np.trim_zeros(histogram.row_counts_by_rank), append=0)
    labels = [f"{1 << power:,} to {(2 << power) - 1:,}" if power else "1" for power in range(len(counts))]
    return [Bar("none", unmatched_row_count), *map(Bar, labels, counts.tolist(), strict=False)]


def _describe_filters(filters: dict[str, Any]) -> str:
    """Describe filters without their values, which are data such as customer IDs: the page is for sharing."""

    def describe_condition(column: str, operator: str, values: list[str]) -> str:
        return f"{column} {operator} ({len(values):,} {'value' if len(values) == 1 else 'values'})"

    def describe_conjunction(conditions: list[Any]) -> str:
        return " and ".join(describe_condition(*condition) for condition in conditions)

    return "\n".join(
        f"{side}: " + " or ".join(map(describe_conjunction, disjunction)) for side, disjunction in filters.items()
    )


def _describe_job(report: ReportView) -> dict[str, str]:
    """Return the text for each input and for each option that is set."""

    def format_value(value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return truncate_text(text, _MAX_VALUE_LENGTH)

    inputs = {}
    for side, source in report.inputs.items():
        paths = (source or {}).get("paths") or ["in memory"]
        inputs[side] = "\n".join(map(format_value, paths[:_MAX_LISTED_ITEMS]))
        if len(paths) > _MAX_LISTED_ITEMS:
            inputs[side] += f"\nand {len(paths) - _MAX_LISTED_ITEMS:,} more"
    options = report.options | {"filters": _describe_filters(report.options.get("filters") or {})}
    return inputs | {name: format_value(value) for name, value in options.items() if value not in (None, "", [], {})}


def render_page(result: ReadableResult) -> str:
    report = ReportView(result.report)
    histogram = compute_histogram(result)
    charts: dict[str, Any] = dict.fromkeys(["pair_bars", "nearest_bars", "radius_table", "match_count_bars"])
    if histogram is not None:
        charts["pair_bars"] = _create_distance_bars(histogram.edges, histogram.pair_counts)
        if (histogram.nearest_counts != histogram.pair_counts).any():
            charts["nearest_bars"] = _create_distance_bars(histogram.edges, histogram.nearest_counts)
        charts["radius_table"] = _tabulate_radii(histogram)
        charts["match_count_bars"] = _create_match_count_bars(histogram, report.unmatched_row_count)
    return render_template(
        "page.html",
        report=report,
        path=result.path,
        summary=result.summary(),
        histogram=histogram,
        stage_bars=[Bar(stage, seconds) for stage, seconds in report.seconds_by_stage.items()],
        rejects=summarize_rejects(result, _MAX_LISTED_ITEMS),
        properties=_describe_job(report),
        Bar=Bar,
        **charts,
    )


def write_page(result: ReadableResult, out: Location, page: Location | None = None) -> str:
    """Write the page to `page`, or else next to the result directory `out`. Return its redacted location."""
    directory = make_absolute(out, "out")
    target = get_sibling_path(directory, ".report.html") if page is None else make_absolute(page, "page")
    if is_within(target, directory) or files.exists(join_path(split_path(target)[0], REPORT_FILE)):
        raise OutputError(
            f"The page {redact(target)} would be inside a result, where Parquet readers would fail on it. "
            "Choose another path with `page`."
        )
    if files.exists(target) and not _is_report_page(target):
        raise OutputError(f"{redact(target)} is not a page that netjoin wrote. Choose another path with `page`.")
    files.write_bytes(target, render_page(result).encode())
    limit_permissions(target, directory)
    return redact(target)


def _is_report_page(location: str) -> bool:
    try:
        with files.open_for_reading(location) as file:
            return _GENERATOR_TAG in file.read(_HEADER_BYTES)
    except files.CorruptFileError:
        return False
