"""Respell a message's references to Python options as the command's flags.

A message refers to an option as `name`, as `name` to "value", or as name=value with a Python literal. It quotes the
user's own text, such as a column name, with `repr` or `format_names`, and quoted text is never changed.
"""

import ast
import logging
import re
import shlex
from collections.abc import Sequence
from typing import Any

import click

_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_SCALAR = rf"(?:{_STRING}|True|False|-?[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)"
_LITERAL = rf"(?:{_SCALAR}|[\[(]{_SCALAR}(?:, {_SCALAR})*[\])])"
# A reference is a complete word, unlike k=1 in a path.
_WORD_START = r"(?<![^\s(])"
_WORD_END = r"(?=[.,;:?)]*(?:\s|$))"
_REFERENCE = (
    rf"{_WORD_START}(?:`(?P<name>\w+)`(?: to (?P<value>{_LITERAL}))?"
    rf"|(?P<tick>`?)(?P<keyword>\w+)=(?P<argument>{_LITERAL})(?P=tick)){_WORD_END}"
)
_UNCHANGED = (
    rf"(?<!\w){_STRING}(?!\w)",
    r"\w\([^()]*\)",  # a call, such as lsh(seed=1)
    r"`\w+` of \w+ is ",  # an option of a metric, a method or a shape
)


class OptionSpeller:
    """Respells messages with the flags of the command that `arguments` selects."""

    def __init__(self, root: click.Group, arguments: Sequence[str]) -> None:
        command: click.Command = root
        for argument in arguments:
            if isinstance(command, click.Group):
                command = command.commands.get(argument, command)
        self._arguments = arguments
        # Advice can be about another command, as in "Run the join again with `overwrite`".
        parameters = [*root.commands["dedup"].params, *root.commands["join"].params, *command.params]
        self._parameters = {parameter.name: parameter for parameter in parameters}
        # The API has one option for both sides' filters. Respell it as the flag that the user passed.
        filter_options = [self._parameters[name] for name in ("left_filter", "right_filter")]
        passed_filter_options = [option for option in filter_options if {*option.opts} & {*arguments}]
        self._parameters["filters"] = (passed_filter_options or filter_options)[0]

    def respell(self, message: str) -> str:
        """Return `message` with each reference to an option replaced by its flag."""
        # Messages do not quote paths, so an argument that could contain a reference is matched literally.
        literal_arguments = [
            re.escape(argument) for argument in self._arguments if re.search(r"`.*\s|\s.*[`=]", argument)
        ]
        return re.sub("|".join([*literal_arguments, *_UNCHANGED, _REFERENCE]), self._respell_match, message)

    def respell_log_record(self, record: logging.LogRecord) -> bool:
        """Respell `record` in place, as a logging filter that drops nothing."""
        record.msg = self.respell(record.getMessage())
        record.args = None
        return True

    def _respell_match(self, match: re.Match[str]) -> str:
        name = match["name"] or match["keyword"]
        literal = match["value"] or match["argument"]
        if name is None or (parameter := self._parameters.get(name)) is None:
            return match[0]
        if isinstance(parameter, click.Argument):
            return match[0].replace(f"`{name}`", parameter.human_readable_name)
        if literal is None:
            return parameter.opts[0]
        try:
            return _format_flag(parameter, ast.literal_eval(literal))
        except SyntaxError, ValueError:
            return match[0]


def _format_flag(parameter: click.Parameter, value: Any) -> str:
    """Return the shell arguments that set `parameter` to `value`."""
    flag = parameter.opts[0]
    if isinstance(value, bool):
        return flag if value else next(iter(parameter.secondary_opts), f"no {flag}")
    if isinstance(value, list | tuple):
        value = ("," if isinstance(value, list) else ":").join(map(str, value))  # as --on x,y and --keep max:day
    return f"{flag} {shlex.quote(str(value))}"
