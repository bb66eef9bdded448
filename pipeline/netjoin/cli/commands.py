"""The `netjoin` command group, with its commands for joins and results."""

import re
import shlex
import sys
from pathlib import Path
from typing import Any

import click

import netjoin
from netjoin.cli.index import index_commands
from netjoin.cli.parameters import (
    DEDUP_PARAMETERS,
    JOIN_PARAMETERS,
    JSON_OPTION,
    SHARED_PARAMETERS,
    add_parameters,
    convert_to_api_options,
)
from netjoin.cli.printing import echo_escaped, echo_help_without_subcommand, echo_result
from netjoin.cli.spelling import OptionSpeller
from netjoin.errors import NetjoinError

_EXIT_AUDIT_FAILED = 1
_SIZE_PATTERN = re.compile(r"(?P<row_count>[0-9]+(?:\.[0-9]+)?(?:e[0-9]{1,2})?)x(?P<dimensions>[0-9]+)")
# The other sections of a report, such as the list of input files, are for scripts.
_PRINTED_SECTIONS = ("rows", "options", "promise", "plan", "work", "stages", "audit")


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="netjoin", message="netjoin %(version)s")
@click.pass_context
def commands(context: click.Context) -> None:
    """The nearest-neighbour join for Parquet. Try `netjoin demo`."""
    echo_help_without_subcommand(context)


@commands.command("join")
@click.option("--out", metavar="DIR", required=True, help="The output directory.")
@add_parameters(*JOIN_PARAMETERS, *SHARED_PARAMETERS)
def run_join(as_json: bool, **options: Any) -> None:
    """Find the nearest rows of RIGHT for each row of LEFT.

    Each is a Parquet file, directory, quoted glob or URI, or a CSV, TSV or .npy file.
    Without RIGHT, LEFT is joined with itself.
    """
    result = netjoin.join(**convert_to_api_options(options))
    echo_result(as_json, result.report, result.summary())


@commands.command("plan")
@click.option("--out", metavar="DIR", help="Accepted, so that a join's arguments can be planned unchanged.")
@add_parameters(*JOIN_PARAMETERS, *SHARED_PARAMETERS)
@click.option("--workers", type=int, help="Plan for a cluster of this many workers, without contacting one.")
@click.option("--dedup", is_flag=True, help="Plan `netjoin dedup` of LEFT instead.")
@add_parameters(*DEDUP_PARAMETERS)
def show_plan(as_json: bool, **options: Any) -> None:
    """Show what a join would do, from a sample of its inputs. A side can also be a size, such as 1e9x768."""
    for side in ("left", "right"):
        size = _SIZE_PATTERN.fullmatch(options[side] or "")
        if size and not Path(options[side]).exists():
            options[side] = int(float(size["row_count"])), int(size["dimensions"])
    plan = netjoin.plan(**convert_to_api_options(options))
    echo_result(as_json, plan.to_dict(), _respell_options(str(plan)))


@commands.command("dedup")
@click.argument("data")
@click.option("--out", metavar="DIR", required=True, help="The output directory.")
@add_parameters(*DEDUP_PARAMETERS, *SHARED_PARAMETERS)
def run_dedup(as_json: bool, **options: Any) -> None:
    """Mark the rows of DATA that are within --radius of a kept row."""
    result = netjoin.dedup(**convert_to_api_options(options))
    echo_result(as_json, result.report, result.summary())


@commands.command("audit")
@click.argument("out")
@click.option("--sample", type=int, help="The number of left rows to check. Default: 1000.")
@click.option("--left", metavar="PATH", help="The left input, if it has moved.")
@click.option("--right", metavar="PATH", help="The right input, if it has moved.")
@click.option("--seed", type=int, help="Seeds the sample. Default: 0.")
@JSON_OPTION
def run_audit(out: str, as_json: bool, **options: Any) -> None:
    """Check a result against brute force. Exits with status 1 if it violates its guarantee."""
    audit_result = netjoin.audit(out, **convert_to_api_options(options))
    echo_result(as_json, audit_result, audit_result["text"])
    if not audit_result["passed"]:
        sys.exit(_EXIT_AUDIT_FAILED)


@commands.command("report")
@click.argument("out")
@click.option("--page", metavar="FILE", help="The path of the HTML page. Default: _OUT.report.html, beside OUT.")
@JSON_OPTION
def show_report(out: str, page: str | None, as_json: bool) -> None:
    """Show the report of a finished result, and write it as one HTML page. --json writes none without --page."""
    import yaml

    from netjoin.output.html.page import write_page

    result = netjoin.open(out)
    page_message = ""
    if page is not None or not as_json:
        try:
            page_message = f"The page is {write_page(result, out, page)}\n"
        except NetjoinError as error:
            if page is not None:
                raise
            # The report of a read-only result is still printed.
            echo_escaped(f"netjoin: wrote no page. {_respell_options(str(error))}", to_stderr=True)
    sections = {name: value for name, value in result.report.items() if name in _PRINTED_SECTIONS}
    text = yaml.safe_dump(sections, sort_keys=False, width=120) + page_message + result.summary()
    echo_result(as_json, result.report, text)


@commands.command("demo")
@click.argument("demo_directory", metavar="[DIR]", default="netjoin-demo", type=click.Path(path_type=Path))
def run_demo(demo_directory: Path) -> None:
    """Write sample files into DIR (./netjoin-demo), join them and audit the result."""
    from netjoin.cli.demo import write_samples

    queries, data = write_samples(demo_directory)
    out = str(demo_directory / "out")
    echo_escaped(f"Wrote {queries} and {data}. The very first join also compiles the kernels, which takes a while.")
    for arguments in (
        ["join", str(queries), str(data), "--out", out, "-k", "5", "--columns", "topic", "--overwrite"],
        ["audit", out],
    ):
        echo_escaped(f"\n$ netjoin {shlex.join(arguments)}")
        commands.main(arguments, "netjoin", standalone_mode=False, obj=OptionSpeller(commands, arguments))
    echo_escaped(f"\nRead the pairs with any Parquet reader, for example pandas.read_parquet({out!r}).")


commands.add_command(index_commands)


def _respell_options(message: str) -> str:
    speller: OptionSpeller = click.get_current_context().obj
    return speller.respell(message)
