"""Read and atomically replace the catalog file, and manage the directories that it refers to."""

import json
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from netjoin.common import files
from netjoin.common.permissions import copy_permissions
from netjoin.common.uris import join_path, redact
from netjoin.errors import InputError, OutputError
from netjoin.index_format import v1, v2
from netjoin.index_format.catalog import Catalog

_DIRECTORY_PREFIXES = v2.SEGMENT_PREFIX, v2.PARTITION_PREFIX, v2.REMOVED_ROWS_PREFIX, v2.DICTIONARY_PREFIX
GENERATED_NAME = re.compile(rf"({'|'.join(_DIRECTORY_PREFIXES)})-[0-9a-f]{{32}}|\.[0-9a-f]{{32}}\.draft")
"""Matches the directories and catalog drafts that writers create. Nothing else is ever deleted."""


def has_catalog(path: str) -> bool:
    return files.exists(join_path(path, v2.CATALOG_FILE))


def read_catalog(path: str) -> Catalog:
    """Read the catalog of the index at `path`, in any supported format."""
    if not has_catalog(path):
        raise InputError(f"There is no index in {redact(path)}. Build one with Index.build or `netjoin index build`.")
    catalog_path = join_path(path, v2.CATALOG_FILE)
    content = files.read_bytes(catalog_path)
    try:
        stored = json.loads(content)
        version = stored[v2.VERSION_KEY]
        if version <= v2.VERSION:
            return v2.decode_catalog(v1.migrate_catalog(stored) if version == v1.VERSION else stored)
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:  # OSError: from Arrow, for the schema
        raise InputError(f"{redact(catalog_path)} is damaged: {error!r}. Build the index again.") from error
    raise InputError(f"The index in {redact(path)} has format {version}, from a later netjoin. Upgrade netjoin.")


def commit_catalog(path: str, catalog: Catalog, previous_directories: set[str], check_lock: Callable[[], None]) -> None:
    """Make `catalog` the current generation. `previous_directories` stay until the next commit, for running joins.

    A writer that takes over an expired lease first deletes all drafts. So a commit that is delayed past `check_lock`
    fails, and cannot replace that writer's catalog.
    """
    for directory in catalog.directories - previous_directories:
        files.sync_directory(join_path(path, directory))
    stored = v2.encode_catalog(replace(catalog, generation=uuid.uuid4().hex))
    catalog_path = join_path(path, v2.CATALOG_FILE)
    draft_path = files.create_temporary_path(path)
    files.write_bytes(draft_path, json.dumps(stored).encode(), durable=True)
    copy_permissions(catalog_path, draft_path)
    files.sync_path(path)
    check_lock()
    files.move_file(draft_path, catalog_path)
    with suppress(OutputError):  # the change is committed, and the next one cleans up
        remove_unreferenced(path, catalog.directories | previous_directories, check_lock)


def create_directory(path: str, prefix: str) -> str:
    """Create a uniquely named directory in the index at `path`, and return its name."""
    name = f"{prefix}-{uuid.uuid4().hex}"
    files.make_directory(join_path(path, name))
    copy_permissions(path, join_path(path, name))
    return name


def remove_unreferenced(path: str, referenced_names: set[str], check_lock: Callable[[], None]) -> None:
    """Remove the generated directories and drafts that are not in `referenced_names`."""
    names = files.list_directory(path)
    check_lock()  # after listing, so that `names` has nothing that a later writer created
    for name in names:
        if GENERATED_NAME.fullmatch(name) and name not in referenced_names:
            remove = files.delete_file if name.endswith(".draft") else files.remove_directory
            remove(join_path(path, name))
