"""Restoring the request of a finished result from its report."""

import os
from dataclasses import replace
from typing import Any

from netjoin.errors import InputError, OptionError
from netjoin.index import Index, resolve_index
from netjoin.inputs import Csv, Source
from netjoin.inputs.filters import restore_filters
from netjoin.inputs.identity import get_encoding, get_locations, has_same_files
from netjoin.output.result import Result
from netjoin.request.defaults import apply_defaults
from netjoin.request.keep import restore_deduplication
from netjoin.request.metric_libraries import is_same_metric
from netjoin.request.plugin_lookup import parse_metric
from netjoin.request.request import Request, create_request
from netjoin.request.validation import open_sides
from netjoin.shapes import restore_shape

# The options that determine which pairs a result holds.
_RESULT_OPTIONS = (
    "on",
    "right_on",
    "metric",
    "k",
    "radius",
    "eps",
    "recall",
    "by",
    "right_by",
    "where",
    "how",
    "on_invalid",
)


def restore_request(result: Result, left: Any, right: Any, metric: Any) -> Request:
    """Return the request of `result`, with no carried column. `left`, `right` and `metric` override the report's."""
    options = result.report["options"]
    arguments = apply_defaults({name: options[name] for name in _RESULT_OPTIONS if options[name] != []})
    # Version 0.3.0 neither normalized nor recorded it. None: the job compares no text.
    arguments["normalize"] = options.get("normalize", "none") or arguments["normalize"]
    if options["metric"].startswith(("function", "earthmover(")):  # the report has only a digest of it
        arguments["metric"] = parse_metric(metric or result.space)
        if not is_same_metric(options["metric"], result.report.get("bytecode"), arguments["metric"]):
            raise OptionError(f"This result's metric was {options['metric']}. Pass that same one as `metric`.")
    if result.sources and left is None and right is None:
        sources = result.sources
    else:
        sources, arguments = _open_sources(result.report, {"left": left, "right": right}, arguments)
    arguments["filters"] = restore_filters(options["filters"], *sources)
    request = create_request(*sources, arguments, restore_deduplication(options, sources[0]))
    if request.options.space.name == "jaccard" and "empty_set_distance" not in options:
        space: Any = request.options.space
        request = replace(request, options=replace(request.options, space=replace(space, empty_sets_match=True)))
    return replace(request, inputs=(request.inputs[0]._replace(carried=[]), request.inputs[1]._replace(carried=[])))


def _open_sources(
    report: dict[str, Any], overrides: dict[str, Any], arguments: dict[str, Any]
) -> tuple[tuple[Source, Source], dict[str, Any]]:
    """Open both inputs, and raise InputError if one has changed. Also return `arguments` with an index's options."""
    sides = ["left"] if report["options"]["self_join"] else ["left", "right"]
    inputs = {side: _restore_input(report["inputs"][side], overrides[side], side) for side in sides}
    inputs["right"], arguments = resolve_index(inputs["left"], inputs.get("right"), arguments)
    left, right = (
        data if isinstance(data, Index) else restore_shape(data, side, report["options"]["metric"])
        for side, data in inputs.items()
    )
    sources = open_sides(left, right, arguments)
    for side, source in zip(sides, sources, strict=False):
        has_changed = overrides[side] is None and not has_same_files(report["inputs"][side], source)
        if has_changed or source.row_count != report["rows"][side]:
            raise InputError(
                f"The {side} input has changed since the join. Pass the original as `{side}`, or join again."
            )
    return sources, arguments


def _restore_input(record: dict[str, Any], data: Any, side: str) -> Any:
    """Return `data`, or if it is None the files in the report's `record`, in the form that `join` takes."""
    if "paths" not in record:
        if data is None:
            raise InputError(f"The {side} side of this result was in memory. Pass it again as `{side}`.")
        return data
    if data is None:
        locations = get_locations(record)
        data = locations[0] if len(locations) == 1 else locations
    encoding = get_encoding(record)
    return Csv(data, encoding) if encoding and isinstance(data, str | os.PathLike | list) else data
