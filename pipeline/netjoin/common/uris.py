"""Locations are plain strings, an absolute path or a URI, so that no file system object is ever pickled."""

import os
import re
from functools import lru_cache
from urllib.parse import unquote

import pyarrow as pa
from pyarrow.fs import FileSystem, LocalFileSystem

from netjoin.errors import OutputError, format_value
from netjoin_workers.core.redaction import has_unescaped_credentials, redact_secrets

Location = str | os.PathLike[str]

_URI = re.compile(r"(?P<root>[^/]*://[^/?]*)(?P<path>[^?]*)(?P<options>.*)", re.DOTALL)
_PROBE_NAME = "netjoin-probe"


def is_uri(location: str) -> bool:
    return "://" in location


def redact(text: str) -> str:
    """Return a location or a message without the credentials of any URI in it."""
    return redact_secrets(text)


def get_address(location: str) -> str:
    """Return `location` without its credentials and query options."""
    root, path, _ = _split_uri(redact(location))
    return root + path


def make_absolute(location: Location, option: str) -> str:
    """Return the value of `option` as a URI or an absolute path without symlinks, which is valid in any process."""
    if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)):
        raise OutputError(f"`{option}` is {redact(format_value(location))}. Pass the path or URI of a directory.")
    try:
        if text.startswith("file://"):
            text = FileSystem.from_uri(text)[1]
        if not is_uri(text):
            return os.path.realpath(os.path.expanduser(text))
        resolve_filesystem(text)
    except (OSError, ValueError) as error:
        raise OutputError(f"`{option}` is {redact(text)}: {redact(str(error))}.") from None
    root, path, options = _split_uri(text)
    return root + path.rstrip("/") + options


def resolve_filesystem(location: str) -> tuple[FileSystem, str]:
    """Return the file system of `location` and the path within it."""
    if not is_uri(location):
        return LocalFileSystem(), location
    if has_unescaped_credentials(location):
        raise OSError("its credentials hold a reserved character. Percent-encode them, and any @ in the path")
    root, path, options = _split_uri(location)
    # Only pyarrow knows what precedes a URI's path in each file system: a bucket, a container, a slash or nothing.
    filesystem, probe_path = _open_filesystem(f"{root}/{_PROBE_NAME}{options}")
    prefix = probe_path.removesuffix(_PROBE_NAME)
    return filesystem, prefix + unquote(path[1:]) if path else prefix.rstrip("/")


def add_suffix(location: str, suffix: str) -> str:
    """Append `suffix` to the path of `location`, before any query options."""
    root, path, options = _split_uri(location)
    return root + path + suffix + options


def join_path(directory: str, name: str) -> str:
    return add_suffix(directory, f"/{name}")


def split_path(location: str) -> tuple[str, str]:
    """Return the parent directory and the base name. This is the inverse of `join_path`."""
    root, path, options = _split_uri(location)
    directory, _, name = path.rpartition("/")
    return root + directory + options, name


def get_sibling_path(location: str, suffix: str) -> str:
    """Return `_NAME` + `suffix` beside `location`, a name that readers of the parent directory skip."""
    parent, name = split_path(location)
    # Spark reads a name that starts with an underscore if it contains "=".
    if is_uri(location):
        return join_path(parent, f"_{re.sub('(?i)=|%3D', '%253D', name)}{suffix}")
    return join_path(parent, f"_{name.replace('=', '%3D')}{suffix}")


def _split_uri(location: str) -> tuple[str, str, str]:
    """Return the scheme with the authority, the path, and the query. A local path has only the second."""
    match = _URI.fullmatch(location)
    return (match["root"], match["path"], match["options"]) if match else ("", location, "")


@lru_cache(maxsize=64)
def _open_filesystem(origin: str) -> tuple[FileSystem, str]:
    try:
        filesystem_and_path: tuple[FileSystem, str] = FileSystem.from_uri(origin)
    except ValueError, ImportError, pa.ArrowException:  # Arrow's message quotes the URI, or pieces of it
        raise OSError(
            "pyarrow.fs cannot open it. Check the scheme, bucket and options, and percent-encode any credentials"
        ) from None
    return filesystem_and_path
