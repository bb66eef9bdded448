"""How a report identifies an input's files, and whether they have changed since."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import xxhash

from netjoin.inputs.files.file import are_times_equal, has_modification_time
from netjoin.inputs.source import Source

MAX_LISTED_FILES = 1000  # a report is stored in a Parquet footer, which every reader of the result decodes
# Version 0.3.0 read INT96 timestamps in nanoseconds, which overflow. Its records lack this key, and so never match.
_INT96_KEY = "int96"

type Record = Mapping[str, Any]


def describe_files(source: Source) -> dict[str, Any]:
    """Return the report's record of a source that has files."""
    record = _summarize_record({"paths": source.paths, "files": source.stamp})
    if source.has_int96_columns:
        record[_INT96_KEY] = True
    if "files" not in record:
        locations = source.locations or source.paths
        # The digest decides whether a common directory holds just these files.
        record["paths"] = locations if len(locations) <= MAX_LISTED_FILES else [_get_common_directory(locations)]
    elif source.locations not in ([], source.paths) and (source.partition_keys or _has_digests(record)):
        # Expanded globs would lose the partition keys above them, and name the superseded files of a Delta table.
        record["locations"] = source.locations
    return record


def get_locations(record: Record) -> list[str]:
    """Return what to open to read the same rows again."""
    return list(record.get("locations", record["paths"]))


def get_encoding(record: Record) -> str | None:
    """Return the CSV encoding that the user named. In a stamp it follows the path, size and time."""
    encoding: str | None = next(iter(record["files"][0][3:]), None) if record.get("files") else record.get("encoding")
    return encoding


def is_same_input(stored: Record, current: Record) -> bool:
    """Return whether a result for the `stored` input can be reused for the `current` one."""
    if stored.get(_INT96_KEY) != current.get(_INT96_KEY):
        return False
    stored, current = ({**_summarize_record(record), "locations": None} for record in (stored, current))
    if "files_digest" in current:
        return all(stored.get(name) == current[name] for name in ("files_digest", "paths_digest"))
    return stored == current


def has_same_files(record: Record, source: Source) -> bool:
    """Return whether `source`, which was opened from `get_locations(record)`, has the files of the record."""
    stamps = source.stamp or []
    if "files" not in record:
        return bool(record["files_digest"] == _compute_digest(stamps))
    return len(record["files"]) == len(stamps) and all(map(_are_stamps_equal, record["files"], stamps, strict=True))


def _has_digests(record: Record) -> bool:
    return any(isinstance(stamp[2], str) for stamp in record["files"])


def _are_stamps_equal(stored: Sequence[Any], current: Sequence[Any]) -> bool:
    if len(stored) < 3 or stored[:2] != current[:2] or stored[3:] != current[3:]:
        return stored == current
    if isinstance(stored[2], str):  # a digest in place of the time
        return bool(stored[2] == current[2])
    if not has_modification_time(stored[2]):  # version 0.3 stored no digest
        return True
    return isinstance(current[2], int) and are_times_equal(stored[2], current[2])


def _summarize_record(record: Record) -> dict[str, Any]:
    if len(record.get("files", ())) <= MAX_LISTED_FILES:
        return dict(record)
    return {
        "file_count": len(record["files"]),
        "files_digest": _compute_digest(record["files"]),
        "paths_digest": _compute_digest(record["paths"]),
        "encoding": get_encoding(record),
    }


def _compute_digest(items: Sequence[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(items).encode())


def _get_common_directory(locations: Sequence[str]) -> str:
    """Return the deepest common directory, with the URI options of the first location."""
    _, separator, options = locations[0].partition("?") if "://" in locations[0] else ("", "", "")
    paths = (location.removesuffix(separator + options).split("/")[:-1] for location in locations)
    components = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return "/".join(names[0] for names in components) + "/" + separator + options
