"""The entries below one location: glob matching, symbolic links and directory listings."""

import errno
import os
import re
import stat
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType

from netjoin.common.uris import add_suffix, is_uri, resolve_filesystem
from netjoin.inputs.files.file import map_concurrently

WILDCARD = re.compile(r"[*?\[]")
HIDDEN_PREFIXES = "_", "."


class Entry(NamedTuple):
    path: str  # below the tree's root: "" or "/a/b"
    real_location: str  # with symbolic links resolved
    file_type: FileType  # NotFound for a dangling link
    size: int = 0
    mtime_ns: int | None = None
    link_directories: tuple[str, ...] = ()  # the real directory of each link that `path` passes through

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_directory(self) -> bool:
        return bool(self.file_type == FileType.Directory)


class DirectoryTree:
    """One location, split into a plain root and the glob pattern below it."""

    def __init__(self, location: str) -> None:
        if location.startswith("file://"):
            location = FileSystem.from_uri(location)[1]
        self.is_remote = is_uri(location)
        location, separator, options = (
            location.partition("?") if self.is_remote else (os.path.expanduser(location), "", "")
        )
        parts = location.split("/") if self.is_remote else Path(location).parts
        wildcard_indices = [index for index, part in enumerate(parts) if WILDCARD.search(part)]
        root_length = (
            wildcard_indices[0]
            if wildcard_indices and (self.is_remote or not os.path.lexists(location))
            else len(parts)
        )
        self.pattern = [part for part in parts[root_length:] if part]
        self.root_location = (
            "/".join(parts[:root_length]).rstrip("/") + separator + options
            if self.is_remote
            else Path(*parts[:root_length]).absolute().as_posix()
        )
        self._listings: dict[str, list[Entry]] = {}

    def find_matches(self) -> list[Entry]:
        """Return the entries that the location names, in natural order."""
        if self.is_remote:
            filesystem, path = resolve_filesystem(self.root_location)
            root = self._create_remote_entry("", filesystem.get_file_info(path))
        else:
            root = _create_local_entry("", os.path.realpath(self.root_location), ())
        if root.file_type == FileType.NotFound and (self.is_remote or not os.path.islink(self.root_location)):
            return []
        entries = [root]
        for index, part in enumerate(self.pattern, 1):
            if part != "**":
                children = self.list_children(entries, include_hidden=part.startswith(HIDDEN_PREFIXES))
                entries = [child for child in children if fnmatchcase(child.name, part)]
            elif index < len(self.pattern):
                level = entries
                while level := self.list_children(level):
                    entries = entries + level
                entries = [*{entry.path: entry for entry in entries}.values()]
        return sorted(entries, key=lambda entry: get_natural_key(entry.path))

    def list_children(self, entries: Iterable[Entry], include_hidden: bool = False) -> list[Entry]:
        """List the directories among `entries`. A dangling link is an error, since it may have been one."""
        directories = [entry for entry in map(self.check_exists, entries) if entry.is_directory]
        unlisted = [entry for entry in directories if entry.path not in self._listings]
        listings = map_concurrently(self._list_remote, unlisted) if self.is_remote else map(_list_local, unlisted)
        self._listings.update(zip((entry.path for entry in unlisted), listings, strict=True))
        children = (child for entry in directories for child in self._listings[entry.path])
        return [child for child in children if include_hidden or not child.name.startswith(HIDDEN_PREFIXES)]

    def check_exists(self, entry: Entry) -> Entry:
        if entry.file_type == FileType.NotFound:
            raise BrokenLinkError(self.get_location(entry.path))
        return entry

    def get_location(self, path: str) -> str:
        if self.is_remote:
            return add_suffix(self.root_location, quote(path, safe="/="))
        return self.root_location.rstrip("/") + path or "/"

    def _list_remote(self, directory: Entry) -> list[Entry]:
        filesystem, path = resolve_filesystem(directory.real_location)
        infos = filesystem.get_file_info(FileSelector(path))
        return [
            self._create_remote_entry(f"{directory.path}/{info.base_name}", info) for info in infos if info.base_name
        ]

    def _create_remote_entry(self, path: str, info: FileInfo) -> Entry:
        return Entry(path, self.get_location(path), info.type, info.size or 0, info.mtime_ns)


class BrokenLinkError(Exception):
    """The argument is the path of a symbolic link without a target."""


def get_natural_key(path: str) -> list[tuple[list[str | int], str]]:
    """Sort part-2 before part-10, one directory level at a time."""
    return [
        ([int(token) if index % 2 else token for index, token in enumerate(re.split(r"([0-9]+)", name))], name)
        for name in path.split("/")
    ]


def _list_local(directory: Entry) -> list[Entry]:
    children = []
    with os.scandir(directory.real_location) as items:
        for item in items:
            real_path, link_directories = item.path, directory.link_directories
            if item.is_symlink():
                real_path, link_directories = os.path.realpath(item), (*link_directories, directory.real_location)
                if any(Path(parent).is_relative_to(real_path) for parent in link_directories):
                    continue  # a cycle: the target contains the link
            children.append(_create_local_entry(f"{directory.path}/{item.name}", real_path, link_directories))
    return children


def _create_local_entry(path: str, real_path: str, link_directories: Sequence[str]) -> Entry:
    try:
        status = os.stat(real_path)
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) or error.errno == errno.ELOOP:
            return Entry(path, real_path, FileType.NotFound)
        raise
    file_type = FileType.Directory if stat.S_ISDIR(status.st_mode) else FileType.File
    return Entry(path, real_path, file_type, status.st_size, status.st_mtime_ns, tuple(link_directories))
