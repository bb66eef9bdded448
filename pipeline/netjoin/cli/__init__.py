"""The `netjoin` command. Heavy libraries load only once a command needs them."""

from netjoin.cli.entry_point import main

__all__ = ["main"]
