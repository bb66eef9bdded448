"""The errors that a space or a method may raise."""

from netjoin_workers.core.terminal import escape_control_characters


class NetjoinError(Exception):
    """The base of every error that the user can fix."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class InputError(NetjoinError):
    """An input is missing, unreadable or contains a row that cannot be joined."""


class OptionError(NetjoinError):
    """An option is invalid, or contradicts another."""
