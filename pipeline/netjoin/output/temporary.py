"""A temporary directory for a job that has no `out`."""

import os
import tempfile
import uuid
import weakref

from netjoin.common import files
from netjoin.common.permissions import make_private
from netjoin.common.uris import Location, is_uri, join_path, make_absolute
from netjoin.errors import OutputError

# `work_dir` may be inside a Parquet dataset, whose readers skip names that start with an underscore.
SCRATCH_PREFIX = "_netjoin-"


def _remove_if_owner(path: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        files.remove_directory(path)


class TemporaryDirectory:
    """A directory that is deleted when this object is collected, but not by a pickled copy or a forked process."""

    def __init__(self, path: str) -> None:
        self.path = path
        weakref.finalize(self, _remove_if_owner, path, os.getpid())

    def remove(self) -> None:
        files.remove_directory(self.path)


def create_temporary_directory(work_dir: Location | None) -> TemporaryDirectory:
    """Create an empty directory inside `work_dir`, or else inside the system's temporary directory."""
    parent = make_absolute(tempfile.gettempdir() if work_dir is None else work_dir, "work_dir")
    if is_uri(parent):
        return TemporaryDirectory(join_path(parent, SCRATCH_PREFIX + uuid.uuid4().hex))
    files.make_directory(parent)
    try:
        path = tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent)
    except OSError as error:
        raise OutputError(
            f"Cannot create a directory in {parent}: {error.strerror}. Choose another `work_dir`."
        ) from error
    make_private(path)
    return TemporaryDirectory(path)
