"""Find the table that a directory belongs to. Such a directory also holds files of deleted and superseded rows."""

import re
from collections.abc import Collection
from typing import NamedTuple

from pyarrow.fs import FileSelector, FileType

from netjoin.common.uris import is_uri, join_path, resolve_filesystem, split_path
from netjoin.inputs.formats.spark_streaming import LOG_DIRECTORY

DELTA = "Delta"
SPARK_STREAMING = "Spark streaming"
# The subdirectory that marks each format, and the pattern of a name in it, where the subdirectory's name is common.
_MARKERS = {
    "_delta_log": (DELTA, None),
    LOG_DIRECTORY: (SPARK_STREAMING, None),
    ".hoodie": ("Hudi", None),
    "metadata": ("Iceberg", re.compile(r"(v\d+|\d+-.+)(\.gz)?\.metadata\.json(\.gz)?|version-hint\.text")),
    "snapshot": ("Paimon", re.compile(r"snapshot-\d+")),
}
_DATA_PATHS = {
    "DuckLake": re.compile(r"/ducklake-[0-9a-f-]{36}(-delete)?\.parquet$"),
    "Hive ACID": re.compile(r"/(base|(delete_)?delta_\d{7})_\d{7}(_v?\d+)*/[^/]+$"),
}
_ACCESS_DENIED = re.compile(r"(?i)denied|forbidden|authoriz|\b40[13]\b")


class TableRoot(NamedTuple):
    location: str
    format_name: str


class TableFinder:
    """Inspects each directory once."""

    def __init__(self) -> None:
        self._roots: dict[str, TableRoot | None] = {}

    def find_root(self, directory: str, names: Collection[str] | None = None) -> TableRoot | None:
        """Return the nearest table at or above `directory`. `names` are its entries, if it has been listed."""
        if directory not in self._roots:
            parent = split_path(directory)[0]
            is_top = parent in ("", directory)
            try:
                root = _inspect_directory(directory, [name for name in _MARKERS if names is None or name in names])
            except OSError as error:
                # A user may have access to a prefix and not to its parents, and an account's root has no such paths.
                if not ((is_top and is_uri(directory)) or _ACCESS_DENIED.search(str(error))):
                    raise
                root = None
            self._roots[directory] = root or (None if is_top else self.find_root(parent))
        return self._roots[directory]


def find_format_by_path(path: str) -> str | None:
    """Recognise the formats whose catalog is a database."""
    return next((name for name, pattern in _DATA_PATHS.items() if pattern.search(path)), None)


def _inspect_directory(directory: str, markers: list[str]) -> TableRoot | None:
    for marker in markers:
        (filesystem, path), (format_name, pattern) = resolve_filesystem(join_path(directory, marker)), _MARKERS[marker]
        if filesystem.get_file_info(path).type != FileType.Directory:
            continue
        if not pattern or any(
            pattern.fullmatch(info.base_name) for info in filesystem.get_file_info(FileSelector(path))
        ):
            return TableRoot(directory, format_name)
    return None
