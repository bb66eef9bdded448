"""The parameters that the commands share, and their conversion to the API's options."""

from collections.abc import Callable
from typing import Any

import click

import netjoin


def _parse_column_names(context: click.Context, option: click.Parameter, text: str | None) -> str | list[str] | None:
    """Split at commas. A single name remains a string, so that `--columns all` is columns="all"."""
    return [name.strip() for name in text.split(",") if name.strip()] if text and "," in text else text


def _parse_keep_order(context: click.Context, option: click.Parameter, text: str | None) -> str | list[str] | None:
    """Split an order such as max:date into its rule and its column."""
    return text.split(":", 1) if text and ":" in text else text


ENCODING_OPTION = click.option(
    "--encoding", metavar="NAME", help="Of LEFT or DATA, if it is CSV and not UTF-8: cp1252."
)
JSON_OPTION = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
JOIN_PARAMETERS = (
    click.argument("left"),
    click.argument("right", required=False),
    click.option(
        "--right-on", metavar="COLUMNS", callback=_parse_column_names, help="As --on, if RIGHT's names differ."
    ),
    click.option("--right-encoding", metavar="NAME", help="As --encoding, for RIGHT."),
    click.option("--left-shape", metavar="SHAPE", help="LEFT's rows are shapes: 'lines(point=p, direction=d)'."),
    click.option("--right-shape", metavar="SHAPE", help="RIGHT's are: 'segments(start=[x1,y1], end=[x2,y2])'."),
    click.option(
        "--right-by", metavar="COLUMNS", callback=_parse_column_names, help="As --by, if RIGHT's names differ."
    ),
    click.option("--right-filter", metavar="CONDITION", multiple=True, help="As --filter, for RIGHT."),
    click.option("-k", "--k", type=int, help="Neighbours for each left row. Default: 1, or all within --radius."),
    click.option("--where", metavar="CONDITION", multiple=True, help="Left against right: 'label != label'."),
    click.option("--how", metavar="KIND", help="inner (the default), left, semi, anti or mutual."),
)
ON_OPTION = click.option(
    "--on",
    metavar="COLUMNS",
    callback=_parse_column_names,
    help="The column to compare, or several numeric ones: x,y,z.",
)
DEDUP_PARAMETERS = (
    click.option(
        "--keep",
        metavar="ORDER",
        callback=_parse_keep_order,
        help="first (the default), or max, min, longest or shortest with a column: max:date.",
    ),
    click.option("--groups", metavar="KIND", help="greedy (the default) or connected."),
)
INPUT_PARAMETERS = (
    ON_OPTION,
    ENCODING_OPTION,
    click.option("--metric", metavar="NAME", help="euclidean (the default), cosine, haversine, levenshtein, ..."),
    click.option("--normalize", metavar="FORM", help="For text: nfc (the default), none, or fold to ignore case."),
    click.option(
        "--by", metavar="COLUMNS", callback=_parse_column_names, help="Match only rows that are equal in these."
    ),
    click.option(
        "--columns", metavar="COLUMNS", callback=_parse_column_names, help="Carry these into the output: a,b or all."
    ),
)
EXECUTION_PARAMETERS = (
    click.option("--on-invalid", metavar="ACTION", help="error (the default), or skip such rows."),
    click.option("--method", metavar="NAME", help="The local join, such as kdtree or 'lsh(tables=4)'. Default: auto."),
    click.option("--partition", metavar="NAME", help="auto (the default), rnet, lsh or dolphinn."),
    click.option("--cluster", metavar="FILE|ADDRESS", help="A cluster.yaml or a scheduler. Default: threads."),
    click.option("--memory-limit", metavar="SIZE", help="Such as 2GB; on a cluster, for each worker."),
    click.option("--shard-rows", type=int, help="Rows in a shard. Default: from the plan."),
    click.option("--seed", type=int, help="Seeds every sample. Default: 0."),
    click.option("--progress/--no-progress", default=None, help="Default: bars, or log lines for long stages."),
    JSON_OPTION,
)
SHARED_PARAMETERS = (
    *INPUT_PARAMETERS,
    click.option("--radius", metavar="DISTANCE", help="The maximum distance of a match, inclusive."),
    click.option(
        "--filter",
        "--left-filter",
        "left_filter",
        metavar="CONDITION",
        multiple=True,
        help="Use only such left rows: 'split == test'.",
    ),
    click.option("--eps", type=float, help="Accept distances proved to be within 1 + EPS of the true ones."),
    click.option("--recall", type=float, help="Accept this fraction of the true neighbours, such as 0.95."),
    click.option("--overwrite", is_flag=True, help="Replace an existing result in --out."),
    click.option("--work-dir", metavar="DIR", help="The directory for scratch files. Default: beside --out."),
    *EXECUTION_PARAMETERS,
)


def add_parameters(*parameters: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return one decorator that adds click's `parameters` to a command, in order."""

    def decorate_command(command: Any) -> Any:
        for parameter in reversed(parameters):
            command = parameter(command)
        return command

    return decorate_command


def convert_to_api_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return keyword arguments for the API. Unset options are omitted, so that only the API defines defaults."""
    if options.get("right") is None and (options.get("right_encoding") or options.get("right_shape")):
        raise click.UsageError("--right-encoding and --right-shape need a RIGHT.")
    first_input = "data" if "data" in options else "left"
    for input_name, option_name in ((first_input, "encoding"), ("right", "right_encoding")):
        if encoding := options.pop(option_name, None):
            options[input_name] = netjoin.Csv(options[input_name], encoding)
    filters = {}
    for side in ("left", "right"):
        if shape_spec := options.pop(f"{side}_shape", None):
            from netjoin.shapes import parse_shape

            options[side] = parse_shape(f"--{side}-shape", options[side], shape_spec)
        if conditions := options.pop(f"{side}_filter", None):
            filters[side] = list(conditions)
    options["filters"] = filters or None
    return {name: value for name, value in options.items() if value not in (None, ())}
