"""Give one writer at a time access to an index: by a file lock, or by a lease on an object store."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock, Timeout

from netjoin.common import files
from netjoin.common.uris import is_uri, join_path, redact
from netjoin.errors import OutputError
from netjoin.index_format.catalog_io import GENERATED_NAME, has_catalog, read_catalog, remove_unreferenced
from netjoin.index_format.v2 import CATALOG_FILE, LOCK_FILE
from netjoin.output.lease import Lease

_INDEX_ENTRY_NAME = re.compile(rf"{GENERATED_NAME.pattern}|{CATALOG_FILE}|{LOCK_FILE}|lease-\w+")


@contextmanager
def hold_write_lock(path: str) -> Iterator[Callable[[], None]]:
    """Lock the index at `path`, and yield a function that raises once the lock is lost. Only a lease can be lost.

    The files of a failed change are removed here; those of a killed process are removed by the next commit.
    """
    locked_error = OutputError(f"Another process is changing the index in {redact(path)}. Wait for it to finish.")
    lease = Lease(path) if is_uri(path) else None

    def check_lock() -> None:
        if lease is not None and not lease.is_held():
            raise OutputError(
                f"Another process took over the index in {redact(path)} after this one's lease expired. "
                "This change was not committed: repeat it."
            )

    with files.wrap_os_errors("change the index in", path), ExitStack() as stack:
        if lease is not None:
            stack.callback(lease.release)
            if not lease.acquire():
                raise locked_error
        else:
            try:
                stack.enter_context(FileLock(join_path(path, LOCK_FILE), timeout=0))
            except Timeout:
                raise locked_error from None
        existing_names = {name for name in files.list_directory(path) if not name.endswith(".draft")}
        remove_unreferenced(path, existing_names, check_lock)  # the drafts of a writer whose lease expired
        try:
            yield check_lock
        except BaseException as error:
            if isinstance(error, Exception):
                check_lock()  # a lost lease is the likely cause, since the next writer deletes this one's files
            with suppress(OutputError):
                committed_names = read_catalog(path).directories if has_catalog(path) else set()
                remove_unreferenced(path, existing_names | committed_names, check_lock)
            raise


def create_index_directory(path: str) -> None:
    """Create `path` if necessary. Raise OutputError if it contains anything that is not part of an index."""
    files.make_directory(path)
    unrelated_names = [name for name in files.list_directory(path) if not _INDEX_ENTRY_NAME.fullmatch(name)]
    if unrelated_names:
        raise OutputError(
            f"{redact(path)} contains other files, such as {min(unrelated_names)}. Choose a new directory."
        )
