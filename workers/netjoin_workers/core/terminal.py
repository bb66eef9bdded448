"""Escape text on its way to a terminal, since a column or file name can hold a control sequence."""

import logging
import re

# C0 and C1 controls, line and paragraph separators, bidirectional overrides and isolates, and lone surrogates.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(line: str) -> str:
    """Write each control character, newlines included, as `repr` does. Applying it twice changes nothing more."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], line)


def _escape_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_control_characters(record.getMessage()), None
    return True


logging.getLogger("netjoin").addFilter(_escape_log_record)
