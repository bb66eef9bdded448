"""Run a command line, and convert its errors to messages and exit statuses."""

import gc
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from netjoin.cli.commands import commands
from netjoin.cli.printing import echo_escaped, echo_traceback
from netjoin.cli.spelling import OptionSpeller
from netjoin.common.memory_scope import LIMIT_COVERS_PROCESS
from netjoin.errors import NetjoinError
from netjoin.request.defaults import OPTION_HINTS
from netjoin_workers.core.terminal import escape_control_characters

_EXIT_USER_ERROR = 2
_EXIT_INTERRUPTED = 130  # 128 + SIGINT


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run `arguments`, or `sys.argv`. An error that the user can fix is printed as one line, with no traceback."""
    is_standalone = arguments is None
    speller = OptionSpeller(commands, sys.argv[1:] if arguments is None else arguments)
    memory_scope_token = LIMIT_COVERS_PROCESS.set(True)
    logger = logging.getLogger("netjoin")
    logger.addFilter(speller.respell_log_record)
    if is_standalone:
        sys.excepthook = echo_traceback
    try:
        sys.exit(commands.main(arguments, "netjoin", standalone_mode=False, obj=speller) or 0)
    except click.NoSuchOption as error:
        advice = speller.respell(OPTION_HINTS.get(error.option_name.lstrip("-").replace("-", "_"), ""))
        _exit_with_error(f"There is no option {error.option_name}. {advice}" if advice else error.format_message())
    except click.ClickException as error:
        _exit_with_error(error.format_message().replace("\n", " "))
    except NetjoinError as error:
        _exit_with_error(speller.respell(str(error)))
    except OSError as error:
        _exit_with_error(str(error))
    except (click.Abort, KeyboardInterrupt) as error:
        if isinstance(error.__cause__, EOFError):  # click treats it as an aborted prompt, but no command prompts
            raise error.__cause__ from None
        _exit_with_error("Interrupted.", _EXIT_INTERRUPTED)
    finally:
        logger.removeFilter(speller.respell_log_record)
        LIMIT_COVERS_PROCESS.reset(memory_scope_token)
        if is_standalone:  # the garbage collection at exit would take a third of a second
            gc.freeze()


def _exit_with_error(message: str, exit_status: int = _EXIT_USER_ERROR) -> NoReturn:
    echo_escaped(f"netjoin: {escape_control_characters(message)}", to_stderr=True)
    sys.exit(exit_status)
