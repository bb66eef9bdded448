"""The files of one version of a Delta table, from its log, which `deltalake` reads."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pyarrow as pa
import xxhash
from pyarrow.fs import FileSystem, S3FileSystem

from netjoin.common.uris import is_uri, join_path, redact, resolve_filesystem
from netjoin.errors import InputError
from netjoin.inputs.files.directory_tree import get_natural_key
from netjoin.inputs.formats.delta.files import DeltaFile, EmptyDeltaFile, TableSchema, compute_selection_digest


@dataclass(frozen=True)
class DeltaSnapshot:
    location: str
    files: dict[str, DeltaFile]  # in the order in which they were written, by path below the root: "/a/b"

    def select_files(self, paths: Sequence[str]) -> list[DeltaFile]:
        """Return the files at or below `paths`, where "" is the root."""
        if len(paths) == 1 and (file := self.files.get(paths[0])):
            return [file]
        selected = set(paths)

        def is_selected(path: str) -> bool:
            return path in selected or (bool(path) and is_selected(path.rpartition("/")[0]))

        return [file for path, file in self.files.items() if is_selected(path)]


def load_delta_table(location: str, side: str) -> DeltaSnapshot:
    """Load the current version. Its files are read through `location`, as any other files are."""
    try:
        from deltalake import DeltaTable
    except ImportError:
        raise InputError(
            f"The {side} input {redact(location)} is a Delta table, and reading one needs deltalake. "
            "Install the extra: pip install 'netjoin[delta]'."
        ) from None
    with _translate_log_errors(location, side):
        uri, storage_options = _translate_location(location)
        return _read_snapshot(DeltaTable(uri, storage_options=storage_options), location, None)


def read_delta_object(table: Any, side: str) -> DeltaSnapshot:
    """Describe a `DeltaTable` at the version that it has loaded. Remote files are read with its storage options."""
    location = table.table_uri.rstrip("/")
    with _translate_log_errors(location, side):
        if location.startswith("file://"):
            return _read_snapshot(table, FileSystem.from_uri(location)[1], None)
        return _read_snapshot(table, location, table._storage_options or {})


@contextmanager
def _translate_log_errors(location: str, side: str) -> Iterator[None]:
    from deltalake.exceptions import DeltaError

    try:
        yield
    except (DeltaError, OSError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"Cannot read the log of the {side} input's Delta table {redact(location)}: "
            f"{redact(' '.join(str(error).split()))}. If it needs storage options, pass a `deltalake.DeltaTable`."
        ) from None


def _translate_location(location: str) -> tuple[str, dict[str, str]]:
    """Return deltalake's URI and storage options for a location that has pyarrow's keys and options in it."""
    if not is_uri(location):
        return location, {}
    (filesystem, path), parts = resolve_filesystem(location), urlsplit(location)
    if not isinstance(filesystem, S3FileSystem):
        return parts._replace(query="").geturl(), {}
    query, options = dict(parse_qsl(parts.query)), {"aws_region": filesystem.region}
    if parts.username:
        options |= {
            "aws_access_key_id": unquote(parts.username),
            "aws_secret_access_key": unquote(parts.password or ""),
        }
    if endpoint := query.get("endpoint_override"):
        options["aws_endpoint_url"] = endpoint if is_uri(endpoint) else f"{query.get('scheme', 'https')}://{endpoint}"
    if options.get("aws_endpoint_url", os.environ.get("AWS_ENDPOINT_URL", "")).startswith("http://"):
        options["aws_allow_http"] = "true"
    return f"s3://{quote(path, safe='/=')}", options


def _read_snapshot(table: Any, location: str, storage_options: Mapping[str, str] | None) -> DeltaSnapshot:
    mapping_mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    schema = TableSchema(pa.schema(table.schema().to_arrow()), mapping_mode)
    schema_digest = xxhash.xxh3_128_hexdigest(json.dumps(json.loads(table.schema().to_json()), sort_keys=True).encode())
    root_uri = unquote(table.table_uri).rstrip("/")
    selections = {
        unquote(uri.as_py()).removeprefix(f"{root_uri}/"): selection.values
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
        for uri, selection in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }
    actions = pa.table(table.get_add_actions())
    files = {}
    live_names: set[str] = set()
    paths = [unquote(path) for path in actions["path"].to_pylist()] if len(actions) else []
    times = actions["modification_time"].to_pylist() if paths else []
    for index in sorted(range(len(paths)), key=lambda index: (times[index], get_natural_key(paths[index]))):
        path = paths[index].removeprefix(f"{root_uri}/")
        partition = dict(actions["partition"][index].items()) if "partition" in actions.column_names else {}
        selection = selections.pop(path, None)
        selection = None if selection is None else pa.concat_arrays([selection])  # without the other files' bits
        identity = f"{schema_digest} {times[index]} {compute_selection_digest(selection)}"
        files[f"/{path}"] = DeltaFile(
            _get_file_location(location, path),
            actions["size_bytes"][index].as_py(),
            None,
            {name: value.cast(pa.string()).as_py() for name, value in partition.items()},
            xxhash.xxh3_128_hexdigest(identity.encode()),
            table_location=location,
            schema=schema,
            partition_values=partition,
            selection=selection,
            storage_options=storage_options,
            live_names=live_names,
        )
    live_names.update(file.name for file in files.values())
    if selections:
        raise ValueError(f"a deletion vector belongs to {next(iter(selections))}, which is not among its files")
    empty_file = EmptyDeltaFile(location, 0, None, {}, schema_digest, table_location=location, schema=schema)
    return DeltaSnapshot(location, files or {"": empty_file})


def _get_file_location(table_location: str, path: str) -> str:
    """`path` is relative to the table, or, as in a shallow clone, an absolute path or a URI."""
    if path.startswith(("/", "file:")):
        return "/" + path.removeprefix("file:").lstrip("/")
    if is_uri(path):
        return quote(path, safe="/=:@")
    return join_path(table_location, quote(path, safe="/=") if is_uri(table_location) else path)
