"""File operations on any file system. Writes are atomic, so a task may run twice, even concurrently."""

import errno
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any
from zipfile import BadZipFile

import pyarrow as pa
import xxhash
from pyarrow.fs import FileInfo, FileSelector, FileType

from netjoin.common.permissions import make_private
from netjoin.common.uris import is_uri, join_path, redact, resolve_filesystem, split_path
from netjoin.errors import InputError, OutputError

_LOCAL_READ_BYTES = 1 << 20
_REMOTE_READ_BYTES = 1 << 24  # larger, because each read from an object store is a request
_MAX_CONCURRENT_REQUESTS = 16
_MAX_REMOVE_ATTEMPTS = 5
_thread_state = threading.local()


class CorruptFileError(OutputError):
    """A file that a job wrote is missing, or its content has changed."""


class StorageError(OutputError, OSError):
    """The disk or the object store failed a request. This says nothing about the file's content."""


@contextmanager
def wrap_os_errors(
    verb: str, location: str, remedy: str = "Check the storage and its permissions, then run the job again."
) -> Iterator[None]:
    """Re-raise an OSError as a StorageError whose message omits the credentials of `location`."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        message = f"Cannot {verb} {redact(location)}: {redact(str(error)).rstrip('.')}. {remedy}"
        raise StorageError(message) from (None if is_uri(location) else error)


@contextmanager
def record_checksums(checksums: dict[str, int] | None) -> Iterator[None]:
    """Add the checksum of each file that this thread writes to `checksums`, by location. None suspends recording."""
    outer_checksums = getattr(_thread_state, "checksums", None)
    _thread_state.checksums = checksums
    try:
        yield
    finally:
        _thread_state.checksums = outer_checksums


@contextmanager
def open_for_writing(location: str, durable: bool = False, atomic: bool = True) -> Iterator[pa.NativeFile]:
    """Yield a stream whose content appears at `location` when the context exits without an error.

    A local directory is never created here, so a task that outlives its job leaves no files.
    With `atomic=False` an upload is streamed instead of buffered, and a failure can leave a partial object.
    """
    checksums = getattr(_thread_state, "checksums", None)
    try:
        with wrap_os_errors("write", location, "Check that the directory exists and has free space."):
            if not is_uri(location):
                output = _write_and_rename(location, checksums, durable)
            else:
                output = _buffer_and_upload(location, checksums) if atomic else _open_upload(location)
            with output as stream:
                yield stream
    except pa.ArrowNotImplementedError as error:
        raise InputError(
            f"Parquet cannot hold a carried column: {str(error).rstrip('.')}. Convert it, or leave it out of `columns`."
        ) from error


def create_temporary_path(directory: str) -> str:
    """Return a unique path for a temporary file that will be renamed within `directory`."""
    return join_path(directory, f".{uuid.uuid4().hex}.draft")


@contextmanager
def _write_and_rename(path: str, checksums: dict[str, int] | None, durable: bool) -> Iterator[pa.NativeFile]:
    temporary_path = create_temporary_path(split_path(path)[0])
    try:
        with pa.OSFile(temporary_path, "wb") as stream:
            yield stream
        if checksums is not None:
            checksums[path] = compute_checksum(temporary_path)
        if durable:
            sync_path(temporary_path)
        os.replace(temporary_path, path)
    except BaseException:
        delete_file(temporary_path)
        raise


def _open_upload(uri: str) -> pa.NativeFile:
    filesystem, path = resolve_filesystem(uri)
    return filesystem.open_output_stream(path, compression=None)


@contextmanager
def _buffer_and_upload(uri: str, checksums: dict[str, int] | None) -> Iterator[pa.NativeFile]:
    # An object appears when its stream closes, even after an exception, so it is built in memory first.
    sink = pa.BufferOutputStream()
    yield sink
    content = sink.getvalue()
    with _open_upload(uri) as stream:
        stream.write(content)
    if checksums is not None:
        checksums[uri] = xxhash.xxh3_64_intdigest(content)


class _RemoteFile:
    """Records a failed request, since Arrow raises the same OSError for that and for a corrupt Parquet page."""

    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file
        self.request_error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read_buffer(self, size: int) -> pa.Buffer:
        try:
            return self._file.read_buffer(size)
        except OSError as error:
            self.request_error = error
            raise

    def read(self, size: int) -> bytes:
        return bytes(self.read_buffer(size))


def _create_corrupt_file_error(location: str, error: Exception) -> CorruptFileError:
    return CorruptFileError(f"Cannot read {redact(location)}: {redact(str(error)).rstrip('.')}. Run the join again.")


@contextmanager
def open_for_reading(location: str) -> Iterator[pa.NativeFile]:
    """Yield a file. Raise CorruptFileError if it is missing or undecodable, and StorageError if a request fails."""
    with wrap_os_errors("read", location):
        filesystem, path = resolve_filesystem(location)
        try:
            file = filesystem.open_input_file(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise _create_corrupt_file_error(location, error) from None
        with file:
            remote_file = _RemoteFile(file) if is_uri(location) else None
            try:
                yield file if remote_file is None else pa.PythonFile(remote_file, "r")
            except MemoryError, StorageError:
                raise
            except (OSError, EOFError, LookupError, ValueError, BadZipFile, pa.ArrowException) as error:
                if remote_file is not None and remote_file.request_error is not None:
                    raise remote_file.request_error from None
                if isinstance(error, OSError) and error.errno:
                    raise
                raise _create_corrupt_file_error(location, error) from error


def write_bytes(location: str, content: bytes, durable: bool = False) -> None:
    with open_for_writing(location, durable) as stream:
        stream.write(content)


def sync_path(location: str) -> None:
    """Call fsync on a local file or directory."""
    if os.name == "posix" and not is_uri(location):
        descriptor = os.open(location, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a directory
                raise
        finally:
            os.close(descriptor)


def sync_directory(directory: str) -> None:
    """Sync a local directory and each entry in it."""
    if not is_uri(directory):
        map_concurrently(sync_path, [directory, *(join_path(directory, name) for name in list_directory(directory))])


def read_bytes(location: str) -> bytes:
    with open_for_reading(location) as file:
        content: bytes = file.read()
    return content


def compute_checksum(location: str) -> int:
    digest = xxhash.xxh3_64()
    with open_for_reading(location) as file:
        while block := file.read_buffer(_REMOTE_READ_BYTES if is_uri(location) else _LOCAL_READ_BYTES):
            digest.update(block)
    return digest.intdigest()


def exists(location: str) -> bool:
    with wrap_os_errors("access", location):
        filesystem, path = resolve_filesystem(location)
        return bool(filesystem.get_file_info(path).type != FileType.NotFound)


def list_directory(directory: str) -> dict[str, FileInfo]:
    """Return the entries of `directory` by name, or an empty dict if it does not exist."""
    with wrap_os_errors("list", directory):
        filesystem, path = resolve_filesystem(directory)
        return {entry.base_name: entry for entry in filesystem.get_file_info(FileSelector(path, allow_not_found=True))}


def delete_file(location: str) -> None:
    """Delete a file, if it exists."""
    with wrap_os_errors("delete", location), suppress(FileNotFoundError):
        filesystem, path = resolve_filesystem(location)
        filesystem.delete_file(path)


def copy_file(source: str, target: str) -> None:
    """Copy within one file system. An object store copies server-side, and fails if `source` has been deleted."""
    with wrap_os_errors("write", target):
        filesystem, path = resolve_filesystem(source)
        filesystem.copy_file(path, resolve_filesystem(target)[1])


def move_file(source: str, target: str) -> None:
    """Replace `target` atomically and durably. Azure has no `move` without a hierarchical namespace."""
    if is_uri(source):
        copy_file(source, target)
        with suppress(StorageError):  # the next clean-up deletes it
            delete_file(source)
        return
    with wrap_os_errors("write", target):
        os.replace(source, target)
        sync_path(os.path.dirname(target))


def delete_matching_files(directory: str, predicate: Callable[[str], object]) -> None:
    """Delete the files in `directory` whose names satisfy `predicate`."""
    map_concurrently(delete_file, [join_path(directory, name) for name in list_directory(directory) if predicate(name)])


def make_directory(directory: str) -> None:
    if is_uri(directory):  # an object store has no directories
        return
    try:
        os.makedirs(directory, exist_ok=True)
    except OSError as error:
        raise OutputError(f"Cannot make {directory}: {error.strerror}. Check the path and the free space.") from error


def make_private_directory(directory: str) -> None:
    """Create a directory for copies of input rows, which other users must not read."""
    make_directory(directory)
    make_private(directory)


def remove_directory(directory: str) -> None:
    """Remove a directory that netjoin created and its contents, if it exists."""
    if is_uri(directory):
        filesystem, path = resolve_filesystem(directory)
        with suppress(OSError):
            filesystem.delete_dir(path)
        return
    # A cancelled task on a cluster keeps running, and may add a file between the listing and the rmdir.
    for _ in range(_MAX_REMOVE_ATTEMPTS):
        shutil.rmtree(directory, ignore_errors=True)
        if not os.path.exists(directory):
            return


def map_concurrently[Item, Value](request: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Call `request` on each item in a thread pool, to overlap the round trips to an object store."""
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(request, items))
