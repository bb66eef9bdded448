"""The manifest of a finished result. It is in the footer of a zero-row Parquet file, which any reader accepts."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from netjoin.common import files
from netjoin.common.uris import join_path, redact
from netjoin.errors import OutputError
from netjoin.output.format_v1 import (
    INCOMPLETE_FILE,
    MANIFEST_METADATA_KEY,
    PART_FILE_PATTERN,
    REPORT_FILE,
    SUCCESS_FILE,
    ManifestRecord,
    PartEntry,
    decode_manifest,
    encode_manifest,
)
from netjoin.output.parts import compute_footer_digest, list_part_files, write_part


class Manifest(NamedTuple):
    """The manifest of the result in `directory`."""

    directory: str
    schema: pa.Schema
    parts: list[PartEntry]
    report: dict[str, Any]
    rejects_id: str | None
    checksum: int  # of the report file, which differs for each publication

    @property
    def file_names(self) -> set[str]:
        """Every file that netjoin wrote in the directory."""
        return {REPORT_FILE, SUCCESS_FILE, *(part.file_name for part in self.parts)}

    def check_parts(self) -> None:
        """Raise OutputError if a part is missing or its size has changed."""
        sizes = {name: entry.size for name, entry in files.list_directory(self.directory).items()}
        for part in self.parts:
            if sizes.get(part.file_name) != part.byte_count:
                raise OutputError(
                    f"The result in {redact(self.directory)} is corrupt: {part.file_name} is missing or has changed. "
                    "Run the join again with `overwrite`."
                )


def check_generation(directory: str, checksum: int) -> None:
    """Raise OutputError unless `directory` still holds the result whose manifest has this `checksum`."""
    # This order detects a replacement on an object store at any point: the report changes while the marker exists.
    with suppress(files.CorruptFileError):
        if (
            not files.exists(join_path(directory, INCOMPLETE_FILE))
            and files.compute_checksum(join_path(directory, REPORT_FILE)) == checksum
        ):
            return
    raise OutputError(
        f"The result in {redact(directory)} was replaced or removed after it was opened. "
        "Open the current result with `netjoin.open`, or give each join its own `out`."
    )


def write_manifest(directory: str, schema: pa.Schema, report: dict[str, Any], rejects_id: str | None = None) -> None:
    """Turn a directory of parts into a finished result."""

    def describe_part(name: str) -> PartEntry:
        with files.open_for_reading(join_path(directory, name)) as file:
            metadata = pq.read_metadata(file)
            return PartEntry(name, metadata.num_rows, file.size(), compute_footer_digest(file, metadata))

    # Workers that died may have left temporary files.
    files.delete_matching_files(directory, lambda name: not PART_FILE_PATTERN.fullmatch(name))
    if not files.list_directory(directory):
        write_part(directory, 0, pa.Table.from_batches([], schema))  # readers need one part to get the schema
    record = ManifestRecord(files.map_concurrently(describe_part, list_part_files(directory)), report, rejects_id)
    metadata = {**(schema.metadata or {}), MANIFEST_METADATA_KEY: encode_manifest(record)}
    with files.open_for_writing(join_path(directory, REPORT_FILE)) as stream:
        pq.write_table(pa.Table.from_batches([], schema.with_metadata(metadata)), stream)
    files.write_bytes(join_path(directory, SUCCESS_FILE), b"")


def read_manifest(directory: str) -> Manifest | None:
    """Return the manifest of the result in `directory`, or None if it holds no finished result."""
    try:
        with files.open_for_reading(join_path(directory, REPORT_FILE)) as file:
            content = file.read_buffer()
            schema = pq.read_schema(pa.BufferReader(content))
            metadata = dict(schema.metadata or {})
            stored = json.loads(metadata.pop(MANIFEST_METADATA_KEY))
    except files.CorruptFileError:
        return None
    if files.exists(join_path(directory, INCOMPLETE_FILE)):
        return None
    record = decode_manifest(stored, directory)
    checksum = xxhash.xxh3_64_intdigest(content)
    return Manifest(directory, schema.with_metadata(metadata), record.parts, record.report, record.rejects_id, checksum)
