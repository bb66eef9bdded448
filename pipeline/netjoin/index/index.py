"""`netjoin.Index`: a right input that is read and partitioned once, and supports additions and removals."""

import dataclasses
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args, override

import numpy as np

from netjoin.common.uris import Location, make_absolute, redact
from netjoin.errors import InputError, OptionError, OutputError
from netjoin.execution import open_executor
from netjoin.index.input_files import Replace, open_addition
from netjoin.index.row_selection import ID_COLUMN, find_rows_replaced_by_id, parse_row_ids
from netjoin.index.validation import create_catalog, widen_catalog
from netjoin.index.write_lock import create_index_directory, hold_write_lock
from netjoin.index.writer import IndexWriter, mark_rows_removed
from netjoin.index_format import catalog_io
from netjoin.index_format.catalog import Catalog, FileRecord
from netjoin.index_format.catalog_io import has_catalog, read_catalog
from netjoin.index_format.rows import StoredSource, open_stored_source
from netjoin.index_format.spaces import drop_stale_partition, restore_space
from netjoin.inputs import Openable, Source
from netjoin.inputs.columns.normalization import Normalization
from netjoin.inputs.interpretation import apply_normalization, check_bit_encoding
from netjoin.request.defaults import apply_defaults
from netjoin.request.options import (
    parse_memory_limit,
    parse_options,
    validate_choice,
    validate_flag,
    validate_normalize,
)
from netjoin.request.plugin_lookup import get_input_type, parse_metric
from netjoin.request.predicates import parse_keys
from netjoin.request.request import ColumnNames
from netjoin.storage import ParquetStore
from netjoin_workers.spaces.base import Space

INDEX_ON_LEFT_MESSAGE = "An index can only be the right side of a join. Pass the queries as the left side."

# From this fraction of the existing rows, repartitioning everything costs only a few times as much as reading the
# addition. Smaller additions are left for each join to partition, at a negligible cost.
_MIN_REPARTITION_FRACTION = 0.2
_PLANNED_K = 10  # the shards are planned for a typical join, since the real `k` is not known yet
_WRITE_OPTIONS = "on_invalid", "cluster", "memory_limit", "shard_rows", "partition", "method", "seed", "progress"


def _create_join_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of the join that a change is planned as."""
    for name in options:
        if name not in _WRITE_OPTIONS:
            raise OptionError(f"An index has no option `{name}`. Its other options are: {', '.join(_WRITE_OPTIONS)}.")
    return apply_defaults({"k": _PLANNED_K, **options})


class _ShardCache(NamedTuple):
    """The shards that an `Index` object keeps loaded between joins, for one generation."""

    token: str
    clear: weakref.finalize[Any, Any]  # also runs when the object is garbage-collected


class Index(Openable):
    """A stored right input. Pass it, or its path, as the `right` of a join. Each use reads its latest commit."""

    def __init__(self, path: str, metric: Any = None) -> None:
        self.path = path
        self._metric = metric
        self._was_joined = False
        self._shard_cache: _ShardCache | None = None

    @classmethod
    def build(
        cls,
        data: Any,
        path: Location,
        *,
        on: ColumnNames = None,
        metric: Any = None,
        normalize: Normalization = "nfc",
        by: ColumnNames = None,
        columns: ColumnNames = None,
        overwrite: bool = False,
        **options: Any,
    ) -> Index:
        """Build an index of `data` in the directory `path`.

        Args:
            data: As `join`'s `right`.
            path: A directory or URI.
            on: As for `join`; also the default for the left side of joins with this index.
            metric: As for `join`.
            normalize: As for `join`. It applies to later additions and joins too.
            by: Joins with this index match only rows that are equal in these columns.
            columns: The columns to store. They are carried into every result, and `where` and `filters` can use them.
            overwrite: Replace an existing index.
            **options: on_invalid, cluster, memory_limit, shard_rows, partition, method, seed and progress.
        """
        index = cls(make_absolute(path, "path"), metric)
        arguments = _create_join_arguments(options) | {"metric": metric}
        addition = open_addition(data, on, get_input_type(metric), [], None)
        assert addition.source is not None
        source = apply_normalization(addition.source, validate_normalize(normalize))
        if source.space is None:
            check_bit_encoding(source, parse_metric(metric))
        catalog = create_catalog(source, arguments, on, by, columns)
        create_index_directory(index.path)
        with hold_write_lock(index.path) as check_lock:
            if has_catalog(index.path) and not validate_flag("overwrite", overwrite):
                raise OutputError(f"{redact(index.path)} already contains an index. Open it, or set `overwrite`.")
            catalog = index._write_change(catalog, arguments, source, addition.file_records)
            catalog_io.commit_catalog(index.path, catalog, set(), check_lock)
        return index

    @classmethod
    def open(cls, path: Location, metric: Any = None) -> Index:
        """Open an existing index. Pass `metric` only if it is a function, since an index stores no code."""
        index = cls(make_absolute(path, "path"), metric)
        restore_space(read_catalog(index.path).space, metric)  # raises if `metric` differs
        return index

    def add(self, data: Any, on: ColumnNames = None, *, replace: Replace | None = None, **options: Any) -> range:
        """Append rows, and return their row numbers. A file whose content is already in the index is skipped.

        Args:
            data: As `join`'s `right`.
            on: As for `build`, if the names differ.
            replace: The rows to remove in the same atomic change. "id": those whose `id` is that of a new row.
                "file": those of each file that has changed since it was added. "none": no rows. Without it, a file
                that has changed is an error.
            **options: As for `build`.
        """
        arguments = _create_join_arguments(options)
        if replace is not None:
            validate_choice("replace", replace, get_args(Replace))
        with hold_write_lock(self.path) as check_lock:
            previous = read_catalog(self.path)
            if replace == "id" and ID_COLUMN not in previous.carried:
                raise OptionError('replace="id" needs an index that keeps an `id` column. Build it from rows with one.')
            input_type = self._restore_space(previous).input_type
            addition = open_addition(data, on or previous.on, input_type, previous.segments, replace)
            if replace == "file" and addition.source is not None and not addition.file_records:
                raise OptionError('replace="file" needs `data` to be files. Pass their paths, or pass replace="id".')
            catalog = dataclasses.replace(previous, segments=addition.segments)
            if addition.replaced_rows:
                row_ids = np.concatenate([np.arange(rows.start, rows.stop) for rows in addition.replaced_rows])
                catalog = mark_rows_removed(self.path, catalog, row_ids)
            if addition.source is not None and addition.source.row_count:
                source = apply_normalization(addition.source, catalog.vectors.normalize)
                catalog = widen_catalog(catalog, self._open_generation(catalog), source)
                catalog = self._write_change(catalog, arguments, source, addition.file_records, replace == "id")
            if catalog != previous:
                catalog_io.commit_catalog(self.path, catalog, previous.directories, check_lock)
        return range(previous.next_row, catalog.next_row)

    def remove(self, rows: Any) -> None:
        """Remove rows by number, ignoring those already removed. Row numbers never change and are never reused."""
        with hold_write_lock(self.path) as check_lock:
            previous = read_catalog(self.path)
            row_ids = parse_row_ids(rows, previous.next_row)
            if len(row_ids):
                catalog = mark_rows_removed(self.path, previous, row_ids)
                catalog_io.commit_catalog(self.path, catalog, previous.directories, check_lock)

    def compact(self, **options: Any) -> None:
        """Repartition all live rows. This makes joins faster if many rows were added in small batches."""
        with hold_write_lock(self.path) as check_lock:
            previous = read_catalog(self.path)
            catalog = self._write_change(previous, _create_join_arguments(options))
            catalog_io.commit_catalog(self.path, catalog, previous.directories, check_lock)

    @property
    def info(self) -> dict[str, Any]:
        """The settings and row counts of the latest commit."""
        catalog = read_catalog(self.path)
        return {
            "path": redact(self.path),
            "format_version": catalog.format_version,
            "metric": catalog.space.spec,
            "normalize": catalog.vectors.normalize,
            "on": list(catalog.vectors.on),
            "dimensions": catalog.vectors.dimensions,
            "by": catalog.by,
            "columns": catalog.carried,
            "rows": catalog.live_row_count,
            "next_row": catalog.next_row,
            "removed": catalog.removed_row_count,
            "shards": len(catalog.partition.shard_row_counts) if catalog.partition else 0,
            "unpartitioned_rows": sum(segment.live_row_count for segment in catalog.unpartitioned_segments),
        }

    def __len__(self) -> int:
        return read_catalog(self.path).live_row_count

    def __repr__(self) -> str:
        return f"Index({redact(self.path)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.path, self._metric)

    @override
    def open_source(self, side: str, on: list[str] | None) -> Source:
        if side != "right":
            raise InputError(INDEX_ON_LEFT_MESSAGE)
        source = self._open_generation(read_catalog(self.path))
        source = dataclasses.replace(source, was_joined_before=self._was_joined)
        self._was_joined = True
        return source

    def resolve_space(self, catalog: Catalog, metric: Any) -> Space:
        """Return the index's space, checking a join's `metric` against it. A metric function is kept for later."""
        if metric is not None and metric != catalog.space.spec:
            restore_space(catalog.space, metric)  # raises if `metric` differs
            self._metric = metric
        return self._restore_space(catalog)

    def _restore_space(self, catalog: Catalog) -> Space:
        space = restore_space(catalog.space, self._metric if catalog.space.needs_function else None)
        if space is None:
            raise OptionError(f"This index was built for {catalog.space.spec}. Pass that function as `metric`.")
        return space

    def _open_generation(self, catalog: Catalog) -> StoredSource:
        """Return the rows of `catalog` as a source, and evict the cached shards of any other generation."""
        token = f"{id(self)}-{catalog.generation or uuid.uuid4().hex}"
        if self._shard_cache is None or self._shard_cache.token != token:
            if self._shard_cache is not None:
                self._shard_cache.clear()
            clear = weakref.finalize(self, ParquetStore(self.path, 0, token).clear_cache)
            self._shard_cache = _ShardCache(token, clear)
        space = self._restore_space(catalog)
        return open_stored_source(self.path, drop_stale_partition(catalog, space), space, token)

    def _write_change(
        self,
        catalog: Catalog,
        arguments: dict[str, Any],
        source: Source | None = None,
        file_records: Sequence[FileRecord] = (),
        replace_ids: bool = False,
    ) -> Catalog:
        """Write `source` as a new segment, repartition if it is large or None, and return the uncommitted catalog."""
        stored = self._open_generation(catalog)
        should_repartition = source is None or source.row_count >= _MIN_REPARTITION_FRACTION * catalog.next_row
        arguments = arguments | {"metric": None, "normalize": catalog.vectors.normalize}
        options = parse_options(arguments, True, stored.implied_space, stored.type_family, None)
        with open_executor(arguments["cluster"], arguments["progress"]) as executor:
            writer = IndexWriter(self.path, executor, options, parse_memory_limit(arguments["memory_limit"]))
            keys = parse_keys(catalog.by, None, None, stored, stored)
            if source is not None:
                catalog = writer.write_segment(catalog, source, keys, list(file_records))
            if replace_ids:
                replaced_row_ids = find_rows_replaced_by_id(self._open_generation(catalog))
                if len(replaced_row_ids):
                    catalog = mark_rows_removed(self.path, catalog, replaced_row_ids)
            if should_repartition:
                partition = writer.write_partition(self._open_generation(catalog), keys)
                catalog = dataclasses.replace(catalog, partition=partition)
        return catalog
