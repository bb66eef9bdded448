"""Detect the format of an input, and open it as a source."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from netjoin.common.uris import Location, is_uri, redact
from netjoin.errors import InputError, OptionError, create_option_error
from netjoin.inputs.columns.column_types import classify_type
from netjoin.inputs.columns.ordering import annotate_partition_keys
from netjoin.inputs.files.file import File
from netjoin.inputs.formats.delta.table import read_delta_object
from netjoin.inputs.formats.frames import open_pandas, open_polars
from netjoin.inputs.formats.matrices import open_matrix, open_npy
from netjoin.inputs.formats.parquet.source import open_parquet
from netjoin.inputs.formats.sequences import VALUE_COLUMN, convert_sequence, convert_sparse_matrix
from netjoin.inputs.formats.streams import read_stream
from netjoin.inputs.formats.tables import open_table
from netjoin.inputs.listing import list_files
from netjoin.inputs.schema import parse_column_names
from netjoin.inputs.source import Openable, Source

_CSV_SUFFIX = re.compile(r"\.[ct]sv(\.(gz|bz2|zst|lz4))?$", re.IGNORECASE)
_DATA_LOCATION = re.compile(rf"(?i)^(s3|gs|gcs|abfss?|hdfs|file|fsspec\+\w+)://|\.(parquet|npy)$|{_CSV_SUFFIX.pattern}")
_MAX_INSPECTED_ITEMS = 100  # each costs a file system lookup, and the list may be a large column of text
_MAX_PATH_LENGTH = 4096  # PATH_MAX on Linux


@dataclass(frozen=True)
class Csv:
    """CSV or TSV files in an `encoding` that Python knows, such as "cp1252", whatever their names end in."""

    path: Location | Sequence[Location] = field(repr=False)  # a URI may hold keys
    encoding: str

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except LookupError, TypeError, ValueError:
            raise create_option_error(
                "encoding", self.encoding, "Give a name such as cp1252, latin-1 or cp932."
            ) from None


class NoFilesSelectedError(InputError):
    """`file_filter` excluded every file."""


def open_source(
    data: Any,
    side: str,
    on: str | Sequence[str] | None,
    input_type: str = "vectors",
    file_filter: Callable[[File], bool] | None = None,
) -> Source:
    """Open one side of a join, for a space with this `input_type`. `on` is ignored if `data` has no columns.

    Files for which `file_filter` returns False are not opened.
    """
    names = None if on is None else parse_column_names("on", on)
    if names == []:
        raise OptionError("`on` is empty. Name a vector column, or several numeric columns.")
    if isinstance(data, Openable):
        return data.open_source(side, names)
    if isinstance(data, str | os.PathLike | Csv) or (
        isinstance(data, list | tuple) and _are_locations(data, input_type, names)
    ):
        return _open_files(data, side, names, input_type, file_filter)
    if _is_instance(data, "deltalake", "DeltaTable"):
        snapshot = read_delta_object(data, side)
        return _open_listed_files(
            [redact(snapshot.location)], [*snapshot.files.values()], side, names, input_type, file_filter
        )
    if isinstance(data, np.ndarray):
        return open_matrix(data, side, input_type)
    if isinstance(data, pa.Table | pa.RecordBatch):
        return open_table(pa.table(data), side, names, input_type)
    if _is_instance(data, "dask", "DataFrame", "Series"):
        data = data.compute()
    if _is_instance(data, "pandas", "DataFrame"):
        return open_pandas(data, side, names, input_type)
    if _is_instance(data, "pandas", "Series", "Index"):
        name = VALUE_COLUMN if data.name is None else str(data.name)
        frame = (
            data.to_frame(name=name)
            if _is_instance(data, "pandas", "Series")
            else data.to_frame(index=False, name=name)
        )
        return open_pandas(frame, side, [name], input_type)
    if _is_instance(data, "polars", "DataFrame", "LazyFrame"):
        return open_polars(data.lazy().collect(), side, names, input_type)
    if _is_instance(data, "polars", "Series"):
        return open_polars(data.to_frame(VALUE_COLUMN), side, [VALUE_COLUMN], input_type)
    if isinstance(data, list | tuple | pa.Array | pa.ChunkedArray):
        return open_table(convert_sequence(data, side), side, [VALUE_COLUMN], input_type)
    if _is_instance(data, "scipy", "sparray", "spmatrix"):
        return open_table(convert_sparse_matrix(data, side), side, [VALUE_COLUMN], input_type)
    if hasattr(data, "__arrow_c_stream__"):
        return open_table(read_stream(data), side, names, input_type)
    raise InputError(
        f"The {side} input is of type {type(data).__name__}, which cannot be joined. Pass Parquet, CSV or .npy paths, "
        "an Arrow or Delta table, a pandas, Polars or Dask frame, a 2-D NumPy or SciPy sparse array, or a list."
    )


def _are_locations(items: Sequence[Any], input_type: str, on: list[str] | None) -> bool:
    """Return whether a list names files, rather than being a column of text. Sends no request to a remote store."""
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return False
    if any(isinstance(item, os.PathLike) for item in items):
        return True
    if not items:
        return input_type != "sets" and not classify_type(pa.string(), input_type)
    if not classify_type(pa.string(), input_type):
        return _is_location(items[0]) or "/" in items[0] or "*" in items[0]
    if all(_is_location(item) or (bool(on) and _is_path_pattern(item)) for item in items):
        return True
    # `on` names a column, which text does not have, so data files among the items mean that another is mistyped.
    return bool(on) and any(map(_has_data_files, items[:_MAX_INSPECTED_ITEMS]))


def _is_location(text: str) -> bool:
    return bool(_DATA_LOCATION.search(text)) or next(_find_local_paths(text), None) is not None


def _is_path_pattern(text: str) -> bool:
    return "/" in text and "*" in text


def _has_data_files(text: str) -> bool:
    paths = (path for match in _find_local_paths(text) for path in _find_local_paths(f"{glob.escape(match)}/*"))
    return any(map(_DATA_LOCATION.search, chain(_find_local_paths(text), paths)))


def _find_local_paths(text: str) -> Iterator[str]:
    """Yield the path `text` if it exists, or else its matches as a glob. Wildcards alone, such as "?", are text."""
    if "\0" in text or len(text) > _MAX_PATH_LENGTH:
        return
    if os.path.lexists(path := os.path.expanduser(text)):
        yield path
    elif path.strip("*?"):
        yield from glob.iglob(path, recursive=True)


def _open_files(
    data: Any, side: str, on: list[str] | None, input_type: str, file_filter: Callable[[File], bool] | None
) -> Source:
    data, encoding = (data.path, data.encoding) if isinstance(data, Csv) else (data, None)
    locations = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(location, str | os.PathLike) for location in locations):
        raise InputError(f"The {side} input is a Csv of {type(data).__name__}. Give it a path, or a list of paths.")
    locations = [*map(os.fspath, locations)]
    source = _open_listed_files(*list_files(locations, side), side, on, input_type, file_filter, encoding)
    return replace(
        source,
        locations=[
            redact(location) if is_uri(location) else os.path.abspath(os.path.expanduser(location))
            for location in locations
        ],
    )


def _open_listed_files(
    paths: list[str],
    files: list[File],
    side: str,
    on: list[str] | None,
    input_type: str,
    file_filter: Callable[[File], bool] | None,
    encoding: str | None = None,
) -> Source:
    files = list(filter(file_filter, files))
    if not files:
        raise NoFilesSelectedError(f"No file of the {side} input is left to read.")
    source = _open_by_format(paths, files, side, on, input_type, encoding)
    return replace(source, schema=annotate_partition_keys(source.schema, source.partition_keys))


def _open_by_format(
    paths: list[str], files: list[File], side: str, on: list[str] | None, input_type: str, encoding: str | None
) -> Source:
    if encoding or all(_CSV_SUFFIX.search(file.path) for file in files):
        from netjoin.inputs.formats.csv.source import open_csv

        return open_csv(paths, files, side, on, input_type, encoding)
    if any(file.path.endswith(".npy") for file in files):
        return open_npy(files, side, input_type)
    return open_parquet(paths, files, side, on, input_type)


def _is_instance(data: object, package: str, *names: str) -> bool:
    """Check the class by name, without importing a library that may not be installed."""
    return any(base.__name__ in names and base.__module__.split(".")[0] == package for base in type(data).__mro__)
