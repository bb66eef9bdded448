"""File modes of local outputs and scratch directories. An object store has none, so a URI is ignored."""

import os
import shutil
import stat
from contextlib import suppress

from netjoin.common.uris import is_uri


def _has_mode(location: str) -> bool:
    return os.name == "posix" and not is_uri(location) and os.path.exists(location)


def _set_group(path: str, group_id: int) -> bool:
    """Change the group of `path`. Return False if the user is not a member of that group."""
    with suppress(OSError):
        os.chown(path, -1, group_id)
    return os.stat(path).st_gid == group_id


def _set_mode(path: str, mode: int) -> None:
    with suppress(OSError):  # another member of the group owns it, or the file system has no modes
        os.chmod(path, mode)


def make_private(directory: str) -> None:
    """Restrict `directory` to its owner, plus the group of its parent if that parent is group-shared."""
    if not _has_mode(directory):
        return
    parent = os.stat(os.path.dirname(directory))
    setgid = parent.st_mode & stat.S_ISGID
    is_group_shared = parent.st_mode & stat.S_IWGRP and (setgid or not parent.st_mode & stat.S_IWOTH)
    _set_mode(directory, (0o770 if is_group_shared and _set_group(directory, parent.st_gid) else 0o700) | setgid)


def copy_permissions(source: str, target: str) -> None:
    """Give `target` the group, mode and access control lists of `source`, if that exists."""
    if not _has_mode(source):
        return
    source_status, target_status = os.stat(source), os.stat(target)
    has_same_group = _set_group(target, source_status.st_gid)
    with suppress(OSError):
        shutil.copystat(source, target)
        os.utime(target, ns=(target_status.st_atime_ns, target_status.st_mtime_ns))
    if not has_same_group:
        _set_mode(target, stat.S_IMODE(source_status.st_mode) & ~stat.S_IRWXG)
    elif source_status.st_mode & stat.S_ISGID and os.path.isdir(target):
        for entry in os.scandir(target):
            _set_group(entry.path, source_status.st_gid)


def limit_permissions(file: str, directory: str) -> None:
    """Deny `file` to the users who cannot read `directory`, the result that it describes."""
    if _has_mode(file) and _has_mode(directory):
        directory_status = os.stat(directory)
        allowed_mode = directory_status.st_mode
        if not _set_group(file, directory_status.st_gid):
            allowed_mode &= ~stat.S_IRWXG
        _set_mode(file, stat.S_IMODE(os.stat(file).st_mode) & (allowed_mode | stat.S_IRWXU))
