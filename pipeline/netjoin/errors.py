"""The errors that netjoin raises."""

import re
from collections.abc import Iterable
from typing import Any

from netjoin_workers.core.errors import InputError, NetjoinError, OptionError
from netjoin_workers.core.redaction import redact_secrets

__all__ = [
    "ClusterError",
    "InputError",
    "NetjoinError",
    "OptionError",
    "OutputError",
    "create_option_error",
    "format_names",
    "format_value",
]

_MAX_REPR_LENGTH = 200  # keeps a message to a line or two


class OutputError(NetjoinError):
    """The output or work directory cannot be used."""


class ClusterError(NetjoinError):
    """The cluster cannot be started or reached, or does not meet the job's requirements."""


def format_value(value: Any) -> str:
    """Return a one-line repr of `value` without secrets, or only its type if it is long, as for a table."""
    text = redact_secrets(repr(value))
    return text if len(text) <= _MAX_REPR_LENGTH and "\n" not in text else f"of type {type(value).__name__}"


def format_names(names: Iterable[str]) -> str:
    """Join column names for a message, quoting any that could be mistaken for part of its text."""
    return ", ".join(name if re.fullmatch(r"[\w.-]+", name) else repr(name) for name in names)


def create_option_error(option: str, value: Any, remedy: str) -> OptionError:
    return OptionError(f"`{option}` is {format_value(value)}. {remedy}")
