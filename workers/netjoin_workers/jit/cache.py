"""The on-disk cache of compiled kernels: one checksummed file per kernel and signature, so it needs no lock.

An entry is machine code, so it is loaded only if no other unprivileged user could have written it.
"""

import ast
import functools
import hashlib
import logging
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_dir

_PACKAGE = "netjoin_workers"
_PACKAGE_PARENT = Path(__file__).parents[2]
_DEFINITION_START = re.compile(rb"^(?:@|def |class )", re.MULTILINE)
_SUPERUSER_ID = 0
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def _read_module(module_name: str) -> tuple[bytes, list[str]]:
    """Return the digest of a module's source, and the names in this package that it imports at its top level."""
    path = _PACKAGE_PARENT.joinpath(*module_name.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    source = path.read_bytes() if path.is_file() else b""  # an imported name need not be a module
    imported_names = []
    # Imports precede the first definition, and parsing the rest would add a twentieth to a small job's time.
    for node in ast.parse(_DEFINITION_START.split(source, maxsplit=1)[0]).body:
        if isinstance(node, ast.ImportFrom):
            imported_names += [node.module or "", *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Import):
            imported_names += [alias.name for alias in node.names]
    return hashlib.sha256(source).digest(), [name for name in imported_names if name.startswith(_PACKAGE)]


@functools.cache
def compute_source_digest(module_name: str) -> str:
    """Digest a module and its transitive imports, since callees and constants are compiled into a kernel."""
    module_names = {module_name: None}
    pending = [module_name]
    while pending:
        for name in _read_module(pending.pop())[1]:
            if name not in module_names:
                module_names[name] = None
                pending.append(name)
    return hashlib.sha256(b"".join(_read_module(name)[0] for name in module_names)).hexdigest()


def _get_user_id() -> int:
    return os.geteuid() if os.name == "posix" else _SUPERUSER_ID


def _list_directories(user_id: int) -> list[Path]:
    """List the directories of `user_id`: under the configured root, then under this user's own cache directory."""
    configured_root = os.environ.get("NETJOIN_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR")
    return [Path(root, f"user-{user_id}") for root in (configured_root, user_cache_dir("netjoin")) if root]


def _is_trusted(status: os.stat_result) -> bool:
    """Return whether only this user or the superuser can write a file. A symbolic link's mode fails the test."""
    is_private = not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name != "posix" or (is_private and status.st_uid in (_get_user_id(), _SUPERUSER_ID))


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


@functools.cache
def _find_writable_directory() -> Path | None:
    for directory in _list_directories(_get_user_id()):
        with suppress(OSError):
            directory.mkdir(mode=0o755, parents=True, exist_ok=True)
            if _is_trusted(directory.lstat()):
                tempfile.TemporaryFile(dir=directory).close()
                return directory.absolute()
    return None


def load_entry(key: str) -> bytes | None:
    """Return the payload stored under `key`, or None if every copy is missing, corrupt or untrusted."""
    # The superuser's entries serve every user, as in a container image.
    directories = [_list_directories(user_id)[0] for user_id in (_get_user_id(), _SUPERUSER_ID)]
    for directory in dict.fromkeys(filter(None, [*directories, _find_writable_directory()])):
        with suppress(OSError):
            if not _is_trusted(directory.lstat()):
                continue
            with open(directory / key, "rb") as file:
                content = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _compute_checksum(key, payload):
                return payload
    return None


def save_entry(key: str, payload: bytes) -> None:
    """Store `payload` under `key`, atomically. A failure, such as a full disk, only costs a later compilation."""
    if (directory := _find_writable_directory()) is None:
        return
    with suppress(OSError), tempfile.NamedTemporaryFile(dir=directory, delete_on_close=False) as file:
        file.write(_compute_checksum(key, payload) + payload)
        file.close()
        os.chmod(file.name, 0o644)
        os.replace(file.name, directory / key)


@functools.cache
def log_compilation() -> None:
    """Explain the delay, once per process."""
    frequency = "once" if _find_writable_directory() else "on every run, since NETJOIN_CACHE_DIR is not writable"
    logging.getLogger("netjoin").warning("netjoin: compiling kernels for this processor (%s).", frequency)
