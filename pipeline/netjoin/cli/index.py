"""The `netjoin index` commands."""

import itertools
import re
import sys
from typing import Any

import click

import netjoin
from netjoin.cli.parameters import (
    ENCODING_OPTION,
    EXECUTION_PARAMETERS,
    INPUT_PARAMETERS,
    JSON_OPTION,
    ON_OPTION,
    add_parameters,
    convert_to_api_options,
)
from netjoin.cli.printing import echo_help_without_subcommand, echo_result

_ROW_RANGE_PATTERN = re.compile(r"(?P<first>[0-9]+)(?:-(?P<last>[0-9]+))?")


@click.group("index", invoke_without_command=True)
@click.pass_context
def index_commands(context: click.Context) -> None:
    """Store a partitioned right side. Pass its directory as the RIGHT of a join."""
    echo_help_without_subcommand(context)


@index_commands.command("build")
@click.argument("data")
@click.argument("path", required=False)
@click.option("--out", metavar="DIR", help="An alternative to PATH.")
@click.option("--overwrite", is_flag=True, help="Replace an existing index.")
@add_parameters(*INPUT_PARAMETERS, *EXECUTION_PARAMETERS)
def build_index(as_json: bool, path: str | None, out: str | None, **options: Any) -> None:
    """Index DATA in the directory PATH."""
    directory = path or out
    if not directory:
        raise click.UsageError("PATH is missing. Pass the index directory after DATA.")
    _echo_summary(as_json, netjoin.Index.build(path=directory, **convert_to_api_options(options)))


@index_commands.command("add")
@click.argument("path")
@click.argument("data")
@click.option(
    "--replace",
    metavar="ROWS",
    help="Remove in the same change: id (rows whose id is in DATA), file (rows of each changed file) or none.",
)
@add_parameters(ON_OPTION, ENCODING_OPTION, *EXECUTION_PARAMETERS)
def add_rows(as_json: bool, path: str, **options: Any) -> None:
    """Append the rows of DATA, except those of files that the index already holds."""
    index = netjoin.Index.open(path)
    added_rows = index.add(**convert_to_api_options(options))
    prefix = f"Added rows {added_rows[0]} to {added_rows[-1]}; " if added_rows else "Nothing was new; "
    _echo_summary(as_json, index, prefix, added=[added_rows.start, added_rows.stop])


@index_commands.command("remove")
@click.argument("path")
@click.argument("rows", nargs=-1, required=True)
@JSON_OPTION
def remove_rows(as_json: bool, path: str, rows: tuple[str, ...]) -> None:
    """Remove ROWS: row numbers or inclusive ranges, such as 7,100-199; or - to read them from standard input."""
    text = sys.stdin.read() if rows == ("-",) else " ".join(rows)
    index = netjoin.Index.open(path)
    index.remove(itertools.chain(*_parse_row_ranges(text, index.info["next_row"])))
    _echo_summary(as_json, index)


@index_commands.command("compact")
@click.argument("path")
@add_parameters(*EXECUTION_PARAMETERS)
def compact_index(as_json: bool, path: str, **options: Any) -> None:
    """Repartition all rows that have not been removed."""
    index = netjoin.Index.open(path)
    index.compact(**convert_to_api_options(options))
    _echo_summary(as_json, index)


@index_commands.command("info")
@click.argument("path")
@JSON_OPTION
def show_info(as_json: bool, path: str) -> None:
    """Show what an index holds."""
    info = netjoin.Index.open(path).info
    echo_result(as_json, info, "\n".join(f"{name:20}{value}" for name, value in info.items()))


def _parse_row_ranges(text: str, row_count: int) -> list[range]:
    """Parse row numbers and inclusive ranges below `row_count`, separated by commas or white space."""
    ranges = []
    for token in re.findall(r"[^,\s]+", text):
        match = _ROW_RANGE_PATTERN.fullmatch(token)
        rows = range(int(match["first"]), int(match["last"] or match["first"]) + 1) if match else range(0)
        if not rows or rows.stop > row_count:
            raise click.UsageError(
                f"ROWS includes {token!r:.60}. Pass numbers from 0 to {row_count - 1}, or ranges such as 100-199."
            )
        ranges.append(rows)
    return ranges


def _echo_summary(as_json: bool, index: netjoin.Index, prefix: str = "", **extra_fields: Any) -> None:
    info = index.info
    text = f"{prefix}{info['rows']:,} rows under {info['metric']} in {info['path']}"
    echo_result(as_json, info | extra_fields, text)
