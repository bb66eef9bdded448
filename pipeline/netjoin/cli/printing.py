"""Print the command's output."""

import json
import traceback
from types import TracebackType
from typing import Any

import click

from netjoin_workers.core.terminal import escape_control_characters


def echo_escaped(text: str, *, to_stderr: bool = False) -> None:
    """Print `text` with its control characters escaped, except newlines, since it may contain user data."""
    click.echo("\n".join(map(escape_control_characters, text.split("\n"))), err=to_stderr)


def echo_result(as_json: bool, record: dict[str, Any], text: str) -> None:
    """Print `record` if `as_json`, and otherwise `text`."""
    echo_escaped(json.dumps(record, indent=2) if as_json else text)


def echo_help_without_subcommand(context: click.Context) -> None:
    """Print a command group's help if the command line names none of its commands."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def echo_traceback(error_type: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    """Print an escaped traceback, as `sys.excepthook`, since another library's error may contain a raw file name."""
    echo_escaped("".join(traceback.format_exception(error_type, error, frames)).rstrip(), to_stderr=True)
