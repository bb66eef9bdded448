"""Expand paths, directories, globs and URIs to a fixed list of files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from netjoin.common.uris import is_uri, redact, resolve_filesystem, split_path
from netjoin.errors import InputError
from netjoin.inputs.files.directory_tree import HIDDEN_PREFIXES, BrokenLinkError, DirectoryTree, Entry, get_natural_key
from netjoin.inputs.files.file import File, has_modification_time, map_concurrently
from netjoin.inputs.formats.delta.table import DeltaSnapshot, load_delta_table
from netjoin.inputs.formats.spark_streaming import read_committed_names
from netjoin.inputs.formats.table_formats import DELTA, SPARK_STREAMING, TableFinder, TableRoot, find_format_by_path

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class _TablePart(NamedTuple):
    """A table, or the directory or file `path` in it: "" or "/a/b"."""

    root: TableRoot
    path: str


class _Listing(NamedTuple):
    location: str
    tree: DirectoryTree
    matches: list[Entry]
    leaves: list[tuple[Entry, _TablePart | None]]  # files, and tables or their parts, in natural order
    has_uncommitted_files: bool


def list_files(locations: Sequence[str], side: str) -> tuple[list[str], list[File]]:
    """Return the paths that `locations` match, and all files at or below them, in row order.

    Only the live files of a Delta table are listed, and only the committed files of a Spark streaming sink.
    """
    if not locations or not all(locations):
        raise InputError(f"The {side} input is empty. Name at least one file or directory.")
    list_location = partial(_list_location, side=side, finder=TableFinder(), read_spark_log=cache(read_committed_names))
    load_table = cache(partial(load_delta_table, side=side))
    matched_paths, files = [], []
    for listing in (map_concurrently if is_uri(locations[0]) else map)(list_location, locations):
        tables = {part.root.location: load_table(part.root.location) for _, part in listing.leaves if part}
        listed_files = list(_create_files(listing, tables))
        if not listed_files:
            raise InputError(f"The {side} input {redact(listing.location)} {_describe_absence(listing, tables)}")
        matched_paths += [redact(listing.tree.get_location(match.path)) for match in listing.matches]
        files += listed_files
    # Without modification times, only its content tells a changed file from the one that a stored result had.
    untimed = [index for index, file in enumerate(files) if not (file.digest or has_modification_time(file.mtime_ns))]
    digests = map_concurrently(lambda index: files[index].compute_digest(side), untimed)
    for index, digest in zip(untimed, digests, strict=True):
        files[index] = replace(files[index], digest=digest)
    return matched_paths, files


def _list_location(
    location: str, side: str, finder: TableFinder, read_spark_log: Callable[[str], set[str]]
) -> _Listing:
    try:
        tree = DirectoryTree(location)
        matches = tree.find_matches()
        leaves = {entry.path: (entry, part) for entry, part in _find_leaves(tree, matches, finder)}
        uncommitted_paths = _remove_uncommitted_files(leaves, read_spark_log)
    except BrokenLinkError as error:
        raise InputError(
            f"The {side} input has a symbolic link without a target: {error}. Restore the target, or remove the link."
        ) from None
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"The {side} input {redact(location)} cannot be listed: {redact(str(error))}") from None
    for entry, part in leaves.values():
        format_name = part.root.format_name if part else find_format_by_path(entry.real_location.partition("?")[0])
        if format_name not in (None, DELTA):
            raise InputError(
                f"The {side} input {redact(location)} has files of a table in the {format_name} format "
                f"({redact(part.root.location if part else entry.real_location)}), which include deleted and "
                "superseded rows. Read the table with its own library, and pass those rows as an Arrow table or "
                "write them to Parquet outside the table's directory."
            )
    return _Listing(
        location,
        tree,
        [match for match in matches if match.path not in uncommitted_paths],
        [leaves[path] for path in sorted(leaves, key=get_natural_key)],
        bool(uncommitted_paths),
    )


def _remove_uncommitted_files(
    leaves: dict[str, tuple[Entry, _TablePart | None]], read_spark_log: Callable[[str], set[str]]
) -> set[str]:
    """Make the committed files of a Spark streaming sink plain files. Remove the others, and return their paths."""
    uncommitted_paths = set()
    for path, (entry, part) in list(leaves.items()):
        if part is None or part.root.format_name != SPARK_STREAMING:
            continue
        if part.path.rpartition("/")[2] in read_spark_log(part.root.location):
            leaves[path] = entry, None
        else:
            del leaves[path]
            uncommitted_paths.add(path)
    return uncommitted_paths


def _find_leaves(
    tree: DirectoryTree, entries: list[Entry], finder: TableFinder
) -> Iterator[tuple[Entry, _TablePart | None]]:
    """Descend one level at a time, so that the directories of an object store are listed in parallel."""
    while entries:
        tree.list_children(entries)
        directories = []
        for entry in entries:
            part = _find_table_part(tree, entry, finder)
            if entry.is_directory and (part is None or part.root.format_name == SPARK_STREAMING):
                directories.append(entry)
            else:
                yield entry, part
        entries = tree.list_children(directories)


def _find_table_part(tree: DirectoryTree, entry: Entry, finder: TableFinder) -> _TablePart | None:
    if entry.is_directory:
        names = {child.name for child in tree.list_children([entry], include_hidden=True)}
        root = finder.find_root(entry.real_location, names)
    elif entry.path or entry.real_location.partition("?")[0].endswith(".parquet"):
        root = finder.find_root(split_path(entry.real_location)[0])
    else:  # a file that was named outright, and is not a table's
        return None
    if root is None:
        return None
    path = resolve_filesystem(entry.real_location)[1].removeprefix(resolve_filesystem(root.location)[1].rstrip("/"))
    is_hidden = any(name.startswith(HIDDEN_PREFIXES) and "=" not in name for name in path.split("/"))
    return None if is_hidden else _TablePart(root, path)


def _create_files(listing: _Listing, tables: dict[str, DeltaSnapshot]) -> Iterator[File]:
    """Yield each file once, however many symbolic links lead to it, unless they give it different partition keys."""
    unlinked = {entry.real_location for entry, _ in listing.leaves if not entry.link_directories}
    seen = set()
    table_paths: dict[tuple[str, str], list[str]] = {}
    order: list[File | tuple[str, str]] = []
    for entry, part in listing.leaves:
        directories = entry.path.split("/")[: None if entry.is_directory else -1]
        keys = _parse_hive_keys(directories)
        if entry.link_directories:
            if entry.real_location in unlinked or (identity := (entry.real_location, *keys.items())) in seen:
                continue
            seen.add(identity)
        if part is None:
            order.append(File(listing.tree.get_location(entry.path), entry.size, entry.mtime_ns, keys))
            continue
        # The table's partition columns come from its log, so only the directories above its root give keys.
        names = entry.path.split("/")
        table = part.root.location, "/".join(names[: max(len(names) - part.path.count("/"), 0)])
        if table not in table_paths:
            order.append(table)
        table_paths.setdefault(table, []).append(part.path)
    for item in order:
        if isinstance(item, File):
            yield item
        else:
            keys = _parse_hive_keys(item[1].split("/"))
            yield from (
                replace(file, partition_keys=keys | file.partition_keys)
                for file in tables[item[0]].select_files(table_paths[item])
            )


def _parse_hive_keys(directories: Sequence[str]) -> dict[str, str | None]:
    pairs = [name.split("=", 1) for name in directories if "=" in name]
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def _describe_absence(listing: _Listing, tables: dict[str, DeltaSnapshot]) -> str:
    if tables:
        return (
            f"has no file of the current version of the Delta table {redact(next(iter(tables)))}. Pass that directory; "
            "for an earlier version, pass a `DeltaTable`; or move a file that is not the table's out of it."
        )
    if listing.has_uncommitted_files:
        return (
            "has no file that the Spark streaming log (_spark_metadata) lists as committed. "
            "To read uncommitted files, move them out of the stream's directory."
        )
    if listing.matches:
        return "holds no files. Check the path."
    return "matches no files. Check the path." if listing.tree.pattern else "does not exist. Check the path."
