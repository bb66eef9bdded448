"""The in-memory form of an index's catalog. These field names are not stored: see `v2`."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from netjoin.inputs.columns.vectors import VectorSchema


@dataclass(frozen=True)
class SpaceRecord:
    """What is needed to construct the space again, or to recognise a metric function."""

    name: str
    spec: str
    options: dict[str, Any] | None  # non-default field values; None if one is a function, since code is never stored
    bytecode_tag: str | None = None  # of the Python that computed the function's digest in `spec`

    @property
    def needs_function(self) -> bool:
        return self.options is None


@dataclass(frozen=True)
class FileRecord:
    """One version of an input file whose rows are in a segment."""

    stamp: list[Any]  # `File.stamp`, which starts with the path
    digest: str
    rows: range | None = None  # relative to the segment; None if unknown
    is_superseded: bool = False  # a later version was added with replace="id"


@dataclass(frozen=True)
class ChunkRecord:
    """The stored fields of a `Chunk`."""

    name: str
    first_row: int  # relative to the segment
    input_row_count: int
    row_count: int  # without invalid rows and rows with a null key, but with removed rows
    dtype: Any  # a NumPy descr
    max_norm: float
    carried_bytes: int
    removed_row_count: int = 0

    @property
    def live_row_count(self) -> int:
        return self.row_count - self.removed_row_count


@dataclass(frozen=True)
class Segment:
    """The rows of one `build` or `add`. The row IDs in its files start at 0."""

    directory: str
    first_row: int
    chunks: list[ChunkRecord]
    files: list[FileRecord]

    @property
    def input_row_count(self) -> int:
        return sum(chunk.input_row_count for chunk in self.chunks)

    @property
    def live_row_count(self) -> int:
        return sum(chunk.live_row_count for chunk in self.chunks)


@dataclass(frozen=True)
class Partition:
    """The shards built from the first `segment_count` segments."""

    directory: str
    segment_count: int
    method: str
    partitioner: str
    prescale: float
    cell_rows: int
    shard_row_counts: list[int]
    function_version: list[str | None] | None = None  # see `compute_function_version`


@dataclass(frozen=True)
class Catalog:
    """One generation of an index: its settings and the directories that it consists of."""

    format_version: int  # of the file that it was read from
    space: SpaceRecord
    vectors: VectorSchema
    on: list[str] | None  # None if `build` inferred the columns
    by: list[str]
    carried: list[str]
    schema: pa.Schema  # of the `carried` and `by` columns
    segments: list[Segment] = field(default_factory=list)
    partition: Partition | None = None
    removed_rows_directory: str | None = None
    dictionary_directory: str | None = None  # holds the distinct values of the `by` columns
    generation: str = ""  # a new one at each commit; empty before the first
    is_built_by_0_3_0: bool = False  # that release did not normalize text, and rounded 64-bit integers

    @property
    def next_row(self) -> int:
        """The ID of the next row to be added. IDs are never reused."""
        return sum(segment.input_row_count for segment in self.segments)

    @property
    def live_row_count(self) -> int:
        return sum(segment.live_row_count for segment in self.segments)

    @property
    def removed_row_count(self) -> int:
        return sum(chunk.removed_row_count for segment in self.segments for chunk in segment.chunks)

    @property
    def unpartitioned_segments(self) -> list[Segment]:
        """The segments whose rows are in no shard."""
        return self.segments[self.partition.segment_count if self.partition else 0 :]

    @property
    def directories(self) -> set[str]:
        """The names of all directories that this generation refers to."""
        optional = self.removed_rows_directory, self.dictionary_directory, self.partition and self.partition.directory
        return {name for name in optional if name} | {segment.directory for segment in self.segments}
