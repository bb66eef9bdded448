"""Index format 2: the stored keys and file names, and the functions that map Python objects to them.

    netjoin-index.json    the catalog
    rows-UUID/            a segment: the tables CHUNK, carried-CHUNK, keys-CHUNK and present-CHUNK
    groups-UUID/          for the i-th `by` column, the table i of its distinct values
    removed-UUID/         the table of removed row IDs
    shards-UUID/          a partition: see `ShardFiles`

The string literals in this module are in users' files, so changing one needs a new version. Format 2 extends format 1
with the keys `vectors.crs`, `vectors.normalize`, `space.bytecode`, `partition.function_version` and the files' `rows`
and `superseded`; with the dtype `<c16`; and with `by` dictionaries of several row groups.
"""

import base64
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from netjoin.common.arrow_arrays import Array
from netjoin.index_format.catalog import Catalog, ChunkRecord, FileRecord, Partition, Segment, SpaceRecord
from netjoin.inputs.columns.vectors import VectorSchema
from netjoin.storage import Columns, Store
from netjoin_workers.geometry.pca import Projection
from netjoin_workers.geometry.transform import VectorTransform
from netjoin_workers.partitioners.tree import PartitionTree
from netjoin_workers.shards.cache import CellCentroids
from netjoin_workers.shards.shard import Shard
from netjoin_workers.shards.shard_bounds import ShardBounds
from netjoin_workers.spaces import base
from netjoin_workers.spaces.points import Points

type Json = dict[str, Any]

VERSION = 2
VERSION_KEY = "format_version"
CATALOG_FILE = "netjoin-index.json"
LOCK_FILE = "netjoin.lock"

SEGMENT_PREFIX = "rows"
DICTIONARY_PREFIX = "groups"
REMOVED_ROWS_PREFIX = "removed"
PARTITION_PREFIX = "shards"

INDEX_LABEL = "index"
"""The `label` of an index's `ShardFiles`."""
ROW_IDS_COLUMN = "rows"
EMBEDDING_CHECK_ROWS = 64
"""The number of leading sample rows whose embedding is stored."""

# From the field of a built-in space to its stored key. The fields of other spaces are stored under their own names.
_SPACE_OPTION_KEYS = {
    "bits": "bits",
    "cost": "cost",
    "dimensions": "dimensions",
    "encoding": "encoding",
    "kind": "kind",
    "p": "p",
    "precision": "precision",
    "rank": "rank",
    "text": "text",
}
_SPACE_OPTION_FIELDS = {key: name for name, key in _SPACE_OPTION_KEYS.items()}


def encode_catalog(catalog: Catalog) -> Json:
    return {
        VERSION_KEY: VERSION,
        "space": _encode_space(catalog.space),
        "vectors": _encode_vectors(catalog.vectors, catalog.is_built_by_0_3_0),
        "on": catalog.on,
        "by": catalog.by,
        "carried": catalog.carried,
        "schema": base64.b64encode(catalog.schema.serialize()).decode(),
        "segments": [_encode_segment(segment) for segment in catalog.segments],
        "partition": catalog.partition and _encode_partition(catalog.partition),
        "removed": catalog.removed_rows_directory,
        "groups": catalog.dictionary_directory,
        "generation": catalog.generation,
    }


def decode_catalog(stored: Json) -> Catalog:
    return Catalog(
        format_version=stored[VERSION_KEY],
        space=_decode_space(stored["space"]),
        vectors=_decode_vectors(stored["vectors"]),
        on=stored["on"],
        by=stored["by"],
        carried=stored["carried"],
        schema=pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored["schema"]))),
        segments=[_decode_segment(segment) for segment in stored["segments"]],
        partition=stored["partition"] and _decode_partition(stored["partition"]),
        removed_rows_directory=stored["removed"],
        dictionary_directory=stored["groups"],
        generation=stored["generation"],
        is_built_by_0_3_0="normalize" not in stored["vectors"],
    )


def _rename_keys(options: Json | None, new_keys: dict[str, str]) -> Json | None:
    return options and {new_keys.get(key, key): value for key, value in options.items()}


def _encode_space(space: SpaceRecord) -> Json:
    options = _rename_keys(space.options, _SPACE_OPTION_KEYS)
    return {"name": space.name, "text": space.spec, "options": options, "bytecode": space.bytecode_tag}


def _decode_space(stored: Json) -> SpaceRecord:
    options = _rename_keys(stored["options"], _SPACE_OPTION_FIELDS)
    return SpaceRecord(name=stored["name"], spec=stored["text"], options=options, bytecode_tag=stored["bytecode"])


def _encode_vectors(vectors: VectorSchema, is_built_by_0_3_0: bool) -> Json:
    stored = {
        "side": vectors.side,
        "on": vectors.on,
        "dtype": dtype_to_descr(vectors.dtype),
        "dimensions": vectors.dimensions,
        "holds": vectors.column_type,
        "size": vectors.size,
        "crs": vectors.crs,
    }
    # The absence of `normalize` marks rows that 0.3.0 stored, so it must survive later commits.
    return stored if is_built_by_0_3_0 else stored | {"normalize": vectors.normalize}


def _decode_vectors(stored: Json) -> VectorSchema:
    return VectorSchema(
        side=stored["side"],
        on=tuple(stored["on"]),
        dtype=descr_to_dtype(stored["dtype"]),
        dimensions=stored["dimensions"],
        column_type=stored["holds"],
        size=stored["size"],
        crs=stored["crs"],
        normalize=stored.get("normalize", "none"),
    )


def _encode_segment(segment: Segment) -> Json:
    return {
        "folder": segment.directory,
        "first_row": segment.first_row,
        "chunks": [_encode_chunk(chunk) for chunk in segment.chunks],
        "files": [_encode_file(file) for file in segment.files],
    }


def _decode_segment(stored: Json) -> Segment:
    return Segment(
        directory=stored["folder"],
        first_row=stored["first_row"],
        chunks=[_decode_chunk(chunk) for chunk in stored["chunks"]],
        files=[_decode_file(file) for file in stored["files"]],
    )


def _encode_chunk(chunk: ChunkRecord) -> Json:
    return {
        "name": chunk.name,
        "first_row": chunk.first_row,
        "span": chunk.input_row_count,
        "rows": chunk.row_count,
        "dtype": chunk.dtype,
        "longest_row": chunk.max_norm,
        "carried_bytes": chunk.carried_bytes,
        "removed": chunk.removed_row_count,
    }


def _decode_chunk(stored: Json) -> ChunkRecord:
    return ChunkRecord(
        name=stored["name"],
        first_row=stored["first_row"],
        input_row_count=stored["span"],
        row_count=stored["rows"],
        dtype=stored["dtype"],
        max_norm=stored["longest_row"],
        carried_bytes=stored["carried_bytes"],
        removed_row_count=stored["removed"],
    )


def _encode_file(file: FileRecord) -> Json:
    stored: Json = {"stamp": file.stamp, "digest": file.digest}
    if file.rows is not None:
        stored["rows"] = [file.rows.start, file.rows.stop]
    if file.is_superseded:
        stored["superseded"] = True
    return stored


def _decode_file(stored: Json) -> FileRecord:
    return FileRecord(
        stamp=stored["stamp"],
        digest=stored["digest"],
        rows=range(*stored["rows"]) if "rows" in stored else None,
        is_superseded=stored.get("superseded", False),
    )


def _encode_partition(partition: Partition) -> Json:
    return {
        "folder": partition.directory,
        "segments": partition.segment_count,
        "method": partition.method,
        "partitioner": partition.partitioner,
        "prescale": partition.prescale,
        "cell_rows": partition.cell_rows,
        "shard_rows": partition.shard_row_counts,
        "function_version": partition.function_version,
    }


def _decode_partition(stored: Json) -> Partition:
    return Partition(
        directory=stored["folder"],
        segment_count=stored["segments"],
        method=stored["method"],
        partitioner=stored["partitioner"],
        prescale=stored["prescale"],
        cell_rows=stored["cell_rows"],
        shard_row_counts=stored["shard_rows"],
        function_version=stored["function_version"],
    )


def get_carried_table_name(chunk_name: str) -> str:
    return f"carried-{chunk_name}"


def get_keys_table_name(chunk_name: str) -> str:
    return f"keys-{chunk_name}"


def get_valid_mask_table_name(chunk_name: str) -> str:
    """Return the name of a table that exists only if the chunk has skipped rows."""
    return f"present-{chunk_name}"


def get_dictionary_table_name(key_index: int) -> str:
    return str(key_index)


def read_valid_mask(store: Store, chunk_name: str) -> Array:
    return np.asarray(store.read(get_valid_mask_table_name(chunk_name))["present"])


def write_removed_rows(store: Store, row_ids: Array) -> None:
    store.write("rows", {ROW_IDS_COLUMN: row_ids})


def read_removed_rows(store: Store) -> Array:
    return np.asarray(store.read("rows")[ROW_IDS_COLUMN])


def _encode_points(points: Points) -> Columns:
    """Return the columns that have one value for each point, which excludes the row IDs."""
    columns: Columns = {"values": points.vectors.values, "norms": points.vectors.norms}
    return columns | {"keys": points.keys} if points.keys.shape[1] else columns


def decode_vector_columns(columns: Columns) -> base.Vectors:
    return base.Vectors(columns["values"], columns["norms"])


def _decode_points(columns: Columns, row_ids: Array, copy_counts: Array | None = None) -> Points:
    keys = columns.get("keys", np.empty((len(columns["values"]), 0), np.int64))
    return Points.create(decode_vector_columns(columns), keys, row_ids, copy_counts)


class StoredShard(NamedTuple):
    """The stored part of a `Shard`. The rest depends on the processor, and is derived on loading."""

    points: Points
    cells: Array
    leaf: int
    is_clustered: bool


class EmbeddingCheck(NamedTuple):
    """What a join needs to verify that its embedding is the one that an index's shards were built with."""

    sample: Points  # the rows that the space was fitted to
    max_norm: float  # of all indexed rows, which the fit depends on too
    coordinates: Array  # the embedding of the first EMBEDDING_CHECK_ROWS of `sample`


@dataclass(frozen=True)
class ShardFiles:
    """The files of one partition. A job uses the same layout in its own store, under its own `label`.

    Only an index has an embedding check and shard sizes.
    """

    store: Store
    label: str = INDEX_LABEL

    def write_tree(self, tree: PartitionTree) -> None:
        arrays = {
            "large_groups": tree.large_groups,
            "blocks": tree.group_labels,
            "origins": tree.origins,
            "centres": tree.centres,
            "first_child": tree.first_child,
            "child_counts": tree.child_counts,
        }
        self.store.write_arrays(f"{self.label}-tree", arrays)

    def read_tree(self) -> PartitionTree:
        arrays = self.store.read_arrays(f"{self.label}-tree")
        return PartitionTree(
            large_groups=arrays["large_groups"],
            group_labels=arrays["blocks"],
            origins=arrays["origins"],
            centres=arrays["centres"],
            first_child=arrays["first_child"],
            child_counts=arrays["child_counts"],
        )

    def write_projection(self, transform: VectorTransform) -> None:
        arrays = {
            "axes": transform.axes,
            "stages": transform.dimension_checkpoints,
            "head": np.asarray(transform.coarse_dimensions),
            "kept": np.asarray(transform.retained_variance),
            "stretch": np.asarray(transform.max_stretch),
        }
        self.store.write_arrays(f"{self.label}-axes", arrays)

    def read_projection(self) -> Projection:
        arrays = self.store.read_arrays(f"{self.label}-axes")
        return Projection(
            axes=arrays["axes"],
            dimension_checkpoints=arrays["stages"],
            coarse_dimensions=arrays["head"].item(),
            retained_variance=arrays["kept"].item(),
            max_stretch=arrays["stretch"].item(),
        )

    def write_shard_bounds(self, shard_bounds: ShardBounds) -> None:
        arrays = {
            "leaves": shard_bounds.leaves,
            "districts": shard_bounds.shard_groups,
            "radii": shard_bounds.radii,
            "slack_keys": shard_bounds.halfspace_keys,
            "slack": shard_bounds.halfspace_offsets,
        }
        self.store.write_arrays(f"{self.label}-atlas", arrays)

    def read_shard_bounds(self) -> ShardBounds:
        arrays = self.store.read_arrays(f"{self.label}-atlas")
        return ShardBounds(
            leaves=arrays["leaves"],
            shard_groups=arrays["districts"],
            radii=arrays["radii"],
            halfspace_keys=arrays["slack_keys"],
            halfspace_offsets=arrays["slack"],
        )

    def get_shard_name(self, side: base.Side, shard_id: int) -> str:
        return f"{self.label}-shard-{side}-{shard_id}"

    def _get_row_ids_name(self, side: base.Side, shard_id: int) -> str:
        return f"{self.label}-members-{side}-{shard_id}"

    def write_shard(self, side: base.Side, shard_id: int, shard: Shard) -> None:
        columns = _encode_points(shard.points) | {"copies": shard.points.count_copies(), "cell": shard.cells}
        self.store.write(self.get_shard_name(side, shard_id), columns)
        arrays = {"rows": shard.points.row_ids, "leaf": np.array(shard.leaf), "compact": np.array(shard.is_clustered)}
        self.store.write_arrays(self._get_row_ids_name(side, shard_id), arrays)

    def read_shard(self, side: base.Side, shard_id: int, dtype: np.dtype[Any], copy_values: bool) -> StoredShard:
        """Read a shard with its values as `dtype`. With `copy_values` they are never a view of Arrow's memory."""
        columns = self.store.read(self.get_shard_name(side, shard_id))
        arrays = self.store.read_arrays(self._get_row_ids_name(side, shard_id))
        values = columns["values"].copy() if copy_values else columns["values"]
        columns = columns | {"values": values.astype(dtype, copy=False)}
        points = _decode_points(columns, arrays["rows"], columns["copies"])
        return StoredShard(points, columns["cell"], int(arrays["leaf"]), bool(arrays["compact"]))

    def read_row_ids(self, side: base.Side, shard_id: int) -> Array:
        return self.store.read_arrays(self._get_row_ids_name(side, shard_id))["rows"]

    def get_centroids_name(self, shard_id: int) -> str:
        return f"{self.label}-summary-{shard_id}"

    def write_centroids(self, shard_id: int, centroids: CellCentroids) -> None:
        arrays = {"centres": centroids.centres, "costs": centroids.costs}
        self.store.write_arrays(self.get_centroids_name(shard_id), arrays)

    def read_centroids(self, shard_id: int) -> CellCentroids:
        arrays = self.store.read_arrays(self.get_centroids_name(shard_id))
        return CellCentroids(centres=arrays["centres"], costs=arrays["costs"])

    def write_embedding_check(self, check: EmbeddingCheck) -> None:
        self.store.write("sample", _encode_points(check.sample) | {ROW_IDS_COLUMN: check.sample.row_ids})
        self.store.write_arrays("witness", {"places": check.coordinates, "longest_row": np.array(check.max_norm)})

    def read_embedding_check(self) -> EmbeddingCheck:
        columns = self.store.read("sample")
        arrays = self.store.read_arrays("witness")
        sample = _decode_points(columns, columns[ROW_IDS_COLUMN])
        return EmbeddingCheck(sample, max_norm=float(arrays["longest_row"]), coordinates=arrays["places"])

    def write_shard_sizes(self, sizes: list[tuple[int, int]]) -> None:
        """Write each shard's `(point_count, cell_count)`."""
        self.store.write("sizes", {"sizes": np.array(sizes)})

    def read_shard_sizes(self) -> list[tuple[int, int]]:
        """Return each shard's `(point_count, cell_count)`."""
        return [(point_count, cell_count) for point_count, cell_count in self.store.read("sizes")["sizes"].tolist()]
