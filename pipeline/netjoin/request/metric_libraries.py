"""Identify what a metric function depends on: the libraries that it calls, and Python's bytecode version."""

import functools
import importlib.util
import re
import sys
from dataclasses import fields
from pathlib import Path

import xxhash

from netjoin.common import files
from netjoin_workers.spaces.base import Space
from netjoin_workers.spaces.function_digest import find_packages

BYTECODE_TAG = sys.implementation.cache_tag
_FINGERPRINT = re.compile(r" [0-9a-f]{16}>")


def is_same_metric(stored_spec: str, stored_bytecode_tag: str | None, space: Space) -> bool:
    """Return whether `space` is the metric that was stored as `stored_spec`.

    A function's fingerprint covers its bytecode, so under another Python version only its name can be compared.
    """
    if stored_bytecode_tag == BYTECODE_TAG or not space.is_user_defined:
        return stored_spec == space.spec
    return _FINGERPRINT.sub("", stored_spec) == _FINGERPRINT.sub("", space.spec)


@functools.cache
def _compute_checksum(path: str, _size: int, _mtime_ns: int) -> int:
    """Return a file's checksum. The size and modification time only serve as cache keys."""
    return files.compute_checksum(path)


def _list_package_files(package: str) -> list[tuple[str, Path]]:
    """Return each file with its name inside the package, which is the same on every machine."""
    module = sys.modules.get(package)
    spec = importlib.util.find_spec(package) if module is None else getattr(module, "__spec__", None)
    if spec is None or spec.submodule_search_locations is None:
        return [(package, Path(spec.origin))] if spec and spec.origin and spec.has_location else []
    return sorted(
        (path.relative_to(root).as_posix(), path)
        for root in spec.submodule_search_locations
        for path in Path(root).rglob("*")
        if path.suffix in (".py", ".so", ".pyd") and "__pycache__" not in path.parts
    )


def compute_library_digest(space: Space) -> str | None:
    """Return a digest of the packages outside the standard library that `space`'s functions use; None if none."""
    functions = [value for field in fields(space) if callable(value := getattr(space, field.name))]
    packages = find_packages(functions)
    if not packages:
        return None
    digest = xxhash.xxh3_64()
    for package in sorted(packages):
        for name, path in _list_package_files(package):
            if path.is_file():
                status = path.stat()
                digest.update(ascii((name, _compute_checksum(str(path), status.st_size, status.st_mtime_ns))).encode())
    return digest.hexdigest()
