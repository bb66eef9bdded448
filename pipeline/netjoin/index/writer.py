"""Write the files of an index: segments by the read stage, shards by the partition stage, and tombstones."""

from dataclasses import dataclass, replace

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.common.uris import join_path
from netjoin.execution import Executor
from netjoin.index_format import v2
from netjoin.index_format.catalog import Catalog, ChunkRecord, FileRecord, Partition, Segment
from netjoin.index_format.catalog_io import create_directory
from netjoin.index_format.rows import RemovedRows, StoredSource, list_stored_dictionaries, open_store
from netjoin.index_format.spaces import compute_function_version
from netjoin.inputs import Source
from netjoin.job.batch_reader import BatchReader
from netjoin.planning.resources import Resources, choose_resources, compute_chunk_rows
from netjoin.request.options import Options
from netjoin.request.predicates import Key
from netjoin.request.request import Input, Request
from netjoin.stages.partition import partition_rows
from netjoin.stages.plan.create_job import create_job, create_planner
from netjoin.stages.read.key_encoding import KeyEncoding, encode_keys, remove_chunk_dictionaries
from netjoin.stages.read.read import read_sources
from netjoin.storage import ParquetStore
from netjoin.storage.chunks import Chunk
from netjoin_workers.spaces.base import Side

_MAX_CHUNK_BYTES = 6 * 10**6  # under any `memory_limit`, so that a join with a lower one can read the chunks
_ASSUMED_COLUMN_BYTES = 32  # for one value of a carried column, in the memory estimate


@dataclass(frozen=True)
class IndexWriter:
    """Writes new directories into the index at `path`. They take effect when a catalog that names them is committed."""

    path: str
    executor: Executor
    options: Options
    memory_limit: int | None

    def _create_request(self, source: Source, carried: list[str], keys: list[Key]) -> tuple[Request, Resources]:
        """Return a self-join of `source`, for the stages to size their tasks by."""
        side = Input(source, carried, None, _ASSUMED_COLUMN_BYTES * len(carried))
        request = Request(self.options, (side, side), keys)
        resources = choose_resources(request, self.executor, self.memory_limit, False)
        return request, replace(resources, in_memory=False)

    def _create_store(self, prefix: str, resources: Resources) -> tuple[str, ParquetStore]:
        """Create a directory that all workers can access, and return its name and store."""
        directory = create_directory(self.path, prefix)
        self.executor.check_shared_directory(join_path(self.path, directory))
        return directory, ParquetStore(join_path(self.path, directory), resources.cache_bytes)

    def write_segment(
        self, catalog: Catalog, source: Source, keys: list[Key], file_records: list[FileRecord]
    ) -> Catalog:
        """Write the rows of `source`, and return `catalog` with them as its last segment."""
        request, resources = self._create_request(source, catalog.schema.names, keys)
        directory, store = self._create_store(v2.SEGMENT_PREFIX, resources)
        reader = BatchReader("right", self.options, keys, None, catalog.schema.names, encodes_all_keys=True)
        chunk_rows = compute_chunk_rows(request, resources)
        chunk_bytes = min(resources.batch_bytes, _MAX_CHUNK_BYTES)
        try:
            chunks, rejected_rows = read_sources(
                self.executor, store, [(reader, source)], chunk_rows, chunk_bytes, resources=resources
            )
            rejected_rows.check_valid_rows_remain()
            rejected_rows.delete_tables()
            nonempty_chunks = [chunk for chunk in chunks["right"] if chunk.row_count]
            if keys and nonempty_chunks:
                dictionary_directory = create_directory(self.path, v2.DICTIONARY_PREFIX)
                dictionary_store = open_store(self.path, dictionary_directory)
                dictionaries = list_stored_dictionaries(self.path, catalog)
                encoding = KeyEncoding(keys, True, dictionaries, dictionary_store, resources.dictionary_bytes)
                encode_keys(self.executor, store, encoding, {"right": nonempty_chunks})
                remove_chunk_dictionaries(store)
                catalog = replace(catalog, dictionary_directory=dictionary_directory)
        finally:
            self.executor.broadcast(store.clear_cache)
        segment = Segment(directory, catalog.next_row, list(map(_record_chunk, chunks["right"])), file_records)
        return replace(catalog, segments=[*catalog.segments, segment])

    def write_partition(self, source: StoredSource, keys: list[Key]) -> Partition | None:
        """Write shards for all live rows. Return None if there are too few rows for a join to benefit."""
        request, resources = self._create_request(source, [], keys)
        chunks: list[Chunk] = [chunk for chunk in source.chunks if chunk.row_count]
        directory, store = self._create_store(v2.PARTITION_PREFIX, resources)
        shard_files = v2.ShardFiles(store)
        sides: dict[Side, list[Chunk]] = {"left": chunks, "right": chunks}
        try:
            if (
                not chunks
                or (planner := create_planner(self.executor, store, request, resources, sides)).has_small_side
            ):
                return None
            planning_sample = planner.draw_sample(fit_method=False)
            plan, geometry = planner.plan_from_sample(planning_sample)
            job = replace(create_job(planner, store, v2.INDEX_LABEL, sides, plan, geometry), is_symmetric=True)
            sample = planning_sample.points["right"]
            # A later join fits the space to the same sample, and uses the shards only if it gets the same coordinates.
            coordinates = job.embedding.embed_absolute(sample.vectors.take(slice(v2.EMBEDDING_CHECK_ROWS)), "right")
            shard_files.write_embedding_check(v2.EmbeddingCheck(sample, planner.inputs.max_right_norm, coordinates))
            shards = partition_rows(self.executor, job, [], chunks).data_shards
            shard_files.write_shard_sizes([(shard.point_count, shard.cell_count) for shard in shards])
        finally:
            self.executor.broadcast(store.clear_cache)
        return Partition(
            directory=directory,
            segment_count=len(source.catalog.segments),
            method=job.method.name,
            partitioner=job.plan.partition,
            prescale=job.embedding.prescale,
            cell_rows=job.layout.right_cell_rows,
            shard_row_counts=[shard.row_count for shard in shards],
            function_version=compute_function_version(source.catalog, self.options.space),
        )


def _record_chunk(chunk: Chunk) -> ChunkRecord:
    return ChunkRecord(
        name=chunk.name,
        first_row=chunk.first_row,
        input_row_count=chunk.input_row_count,
        row_count=chunk.row_count,
        dtype=chunk.dtype,
        max_norm=chunk.max_norm,
        carried_bytes=chunk.carried_bytes,
    )


def _count_removed_rows(store: ParquetStore, chunk: ChunkRecord, removed_ids: Array) -> int:
    """Count the stored rows of `chunk` that are in `removed_ids`, which ascend and are relative to the segment."""
    start, stop = np.searchsorted(removed_ids, [chunk.first_row, chunk.first_row + chunk.input_row_count])
    if chunk.row_count in (0, chunk.input_row_count) or start == stop:  # the counts suffice
        return min(int(stop - start), chunk.row_count)
    stored_ids = store.read(chunk.name, [v2.ROW_IDS_COLUMN])[v2.ROW_IDS_COLUMN]
    return int(np.isin(stored_ids, removed_ids[start:stop]).sum())


def mark_rows_removed(path: str, catalog: Catalog, row_ids: Array) -> Catalog:
    """Write a tombstone table that includes `row_ids`, and return `catalog` with that table and updated counts."""
    removed_ids = np.union1d(RemovedRows.from_catalog(path, catalog).read_row_ids(), row_ids)
    segments = []
    for segment in catalog.segments:
        store = open_store(path, segment.directory)
        relative_ids = removed_ids - segment.first_row
        chunks = [
            replace(chunk, removed_row_count=_count_removed_rows(store, chunk, relative_ids))
            for chunk in segment.chunks
        ]
        segments.append(replace(segment, chunks=chunks))
    directory = create_directory(path, v2.REMOVED_ROWS_PREFIX)
    v2.write_removed_rows(open_store(path, directory), removed_ids)
    return replace(catalog, segments=segments, removed_rows_directory=directory)
