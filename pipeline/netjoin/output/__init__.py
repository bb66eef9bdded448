"""The result directory: its schema, its files and its atomic publication."""

from collections.abc import Sequence

from netjoin.common.uris import Location, is_uri, make_absolute
from netjoin.output.destination import Destination
from netjoin.output.local import LocalDestination
from netjoin.output.parts import get_part_path, read_part, write_part
from netjoin.output.remote import RemoteDestination
from netjoin.output.schema import create_join_schema
from netjoin.output.temporary import TemporaryDirectory, create_temporary_directory

__all__ = [
    "Destination",
    "TemporaryDirectory",
    "create_join_schema",
    "create_temporary_directory",
    "get_part_path",
    "open_destination",
    "read_part",
    "write_part",
]


def open_destination(
    out: Location, input_paths: Sequence[str], overwrite: bool, work_dir: Location | None
) -> Destination:
    """Return the Destination for a local path or a URI. Entering it acquires the lock."""
    path = make_absolute(out, "out")
    return (RemoteDestination if is_uri(path) else LocalDestination)(path, input_paths, overwrite, work_dir)
