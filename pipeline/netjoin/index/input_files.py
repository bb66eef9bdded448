"""Determine which input files are already in an index, and which of them have changed since they were added."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from netjoin.common.uris import get_address, is_uri
from netjoin.errors import InputError
from netjoin.index_format.catalog import FileRecord, Segment
from netjoin.inputs import File, NoFilesSelectedError, Source, open_source
from netjoin.inputs.formats.delta.files import DeltaFile
from netjoin.request.request import ColumnNames

Replace = Literal["id", "file", "none"]


class Addition(NamedTuple):
    """The part of an input that is new to an index, and its effect on the existing rows."""

    source: Source | None  # None if no file is new
    file_records: list[FileRecord]  # of the files in `source`
    segments: list[Segment]  # the existing ones, with their file records updated
    replaced_rows: list[range]  # under replace="file"


class _InspectedFile(NamedTuple):
    file: File
    path: str  # normalized
    digest: str  # covers the Hive partition keys too
    row_count: int | None  # None unless it is a Parquet file


def _normalize_path(name: str) -> str:
    if is_uri(name):
        return get_address(name)
    return os.path.join(os.path.realpath(os.path.dirname(name)), os.path.basename(name))


def _get_path(record: FileRecord) -> str:
    return _normalize_path(record.stamp[0])


def _inspect_file(file: File, path: str) -> _InspectedFile:
    row_count = None
    with suppress(pa.ArrowException, OSError), file.open() as stream:  # it may have another format
        row_count = file.count_live_rows(0, pq.read_metadata(stream).num_rows)
    return _InspectedFile(file, path, file.compute_digest("right"), row_count)


def _find_dropped_delta_paths(input_files: list[File], indexed_paths: Iterable[str]) -> set[str]:
    """Return the indexed files that an input Delta table has dropped, in a delete, update or compaction."""
    tables = {file.table_location: file.live_names for file in input_files if isinstance(file, DeltaFile)}
    roots = tuple(f"{get_address(root) if is_uri(root) else os.path.realpath(root)}/" for root in tables)
    live_paths = {_normalize_path(name) for names in tables.values() for name in names}
    return {path for path in indexed_paths if path.startswith(roots) and path not in live_paths}


def _find_row_ranges(segments: list[Segment], changed_paths: set[str]) -> Iterator[range]:
    """Yield the ranges of row IDs that came from `changed_paths`."""
    for segment in segments:
        records = [record for record in segment.files if _get_path(record) in changed_paths]
        if records and len(records) == len(segment.files) and records[0].rows is None:
            yield range(segment.first_row, segment.first_row + segment.input_row_count)
            continue
        for record in records:
            if record.rows is None:
                raise InputError(
                    f"The index did not record which rows came from {record.stamp[0]}, which was added together "
                    'with other files. Pass replace="id" if it has an `id` column, or build the index again.'
                )
            yield range(segment.first_row + record.rows.start, segment.first_row + record.rows.stop)


def _update_file_records(segment: Segment, changed_paths: set[str], replace: Replace | None) -> Segment:
    records = []
    for record in segment.files:
        if replace not in ("file", "id") or _get_path(record) not in changed_paths:
            records.append(record)
        elif replace == "id":
            records.append(dataclasses.replace(record, is_superseded=True))
    return dataclasses.replace(segment, files=records)


def _list_files(data: Any, on: ColumnNames, input_type: str) -> Source | list[File]:
    """Return the files of `data` without reading them, or its source if it has no files."""
    input_files: list[File] = []

    def collect_file(file: File) -> bool:
        input_files.append(file)
        return False

    try:
        return open_source(data, "right", on, input_type, file_filter=collect_file)
    except NoFilesSelectedError:
        return input_files


def _compare_files(input_files: list[File], segments: list[Segment]) -> tuple[list[_InspectedFile], set[str]]:
    """Return the files that differ from every indexed version of their path, and the indexed paths that changed."""
    records_by_path = defaultdict(list)
    for segment in segments:
        for record in segment.files:
            if not record.is_superseded:
                records_by_path[_get_path(record)].append(record)

    candidates = []
    changed_paths = _find_dropped_delta_paths(input_files, records_by_path)
    for file in input_files:
        path = _normalize_path(file.name)
        records = records_by_path[path]
        if any(record.stamp == file.stamp for record in records):  # a stamp has a modification time or a digest
            continue
        candidate = _inspect_file(file, path)
        if any(record.digest == candidate.digest for record in records):
            continue
        if records:
            changed_paths.add(path)
        candidates.append(candidate)
    return candidates, changed_paths


def _drop_indexed_copies(candidates: list[_InspectedFile], segments: list[Segment]) -> list[_InspectedFile]:
    """Return the candidates whose content is not in the index under another path."""
    paths_by_digest = defaultdict(set)
    for segment in segments:
        for record in segment.files:
            paths_by_digest[record.digest].add(_get_path(record))
    # A match under the file's own path is a superseded version, to which the file has been reverted.
    return [candidate for candidate in candidates if paths_by_digest[candidate.digest] <= {candidate.path}]


def _open_files(
    data: Any, on: ColumnNames, input_type: str, new_files: list[_InspectedFile]
) -> tuple[Source, list[FileRecord]]:
    names = {new.file.name for new in new_files}
    source = open_source(data, "right", on, input_type, file_filter=lambda file: file.name in names)
    for new in new_files:
        new.file.check_unchanged("right")  # since its digest was computed
    row_counts = [source.row_count] if len(new_files) == 1 else [new.row_count or 0 for new in new_files]
    are_ranges_known = sum(row_counts) == source.row_count
    records = [
        FileRecord(new.file.stamp, new.digest, range(start, stop) if are_ranges_known else None)
        for new, (start, stop) in zip(new_files, pairwise(accumulate(row_counts, initial=0)), strict=True)
    ]
    return source, records


def open_addition(
    data: Any, on: ColumnNames, input_type: str, segments: list[Segment], replace: Replace | None
) -> Addition:
    """Open `data` without the files whose content is already in `segments`, under any name."""
    input_files = _list_files(data, on, input_type)
    if isinstance(input_files, Source):
        return Addition(input_files, [], segments, [])
    candidates, changed_paths = _compare_files(input_files, segments)
    if changed_paths and replace is None:
        raise InputError(
            f'The index holds an earlier version of {min(changed_paths)}. Pass replace="file" to replace the rows of '
            'that version, replace="id" to replace the rows that have the same `id`, or replace="none" to keep all.'
        )
    replaced_rows = list(_find_row_ranges(segments, changed_paths)) if replace == "file" else []
    segments = [_update_file_records(segment, changed_paths, replace) for segment in segments]
    new_files = _drop_indexed_copies(candidates, segments)
    source, file_records = _open_files(data, on, input_type, new_files) if new_files else (None, [])
    return Addition(source, file_records, segments, replaced_rows)
