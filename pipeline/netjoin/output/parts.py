"""The files that hold a result's rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from netjoin.common import files
from netjoin.common.uris import join_path
from netjoin.errors import OutputError
from netjoin.output.format_v1 import PART_FILE_PATTERN, PART_FILE_TEMPLATE

BATCH_ROWS = 1 << 17
_WRITE_BATCH_ROWS = 1 << 16
_READ_BUFFER_BYTES = 1 << 20
_TRAILER_BYTES = 8  # the footer's length and the magic number


@dataclass(frozen=True)
class PartFile:
    """A part on disk, with what is needed to verify it."""

    path: str = field(repr=False)  # a URI may hold credentials
    row_count: int
    footer_digest: str | None  # netjoin 0.3.0 recorded none
    keep_alive: object
    """The owner of a temporary directory, which must outlive every lazy reader of the file."""
    check_generation: Callable[[], None] = field(repr=False)
    """Raises if the result has been replaced. It is called after reading, to validate the rows that were read."""

    def __len__(self) -> int:
        return self.row_count


type Part = pa.Table | PartFile


def get_part_path(directory: str, index: int) -> str:
    return join_path(directory, PART_FILE_TEMPLATE.format(index=index))


def list_part_files(directory: str) -> list[str]:
    """Return the names of the parts in `directory`, ordered by index."""
    names = filter(PART_FILE_PATTERN.fullmatch, files.list_directory(directory))
    return sorted(names, key=lambda name: (len(name), name))


def write_part(directory: str, index: int, table: pa.Table) -> None:
    """Write `table` as one part. It may have any schema, and must be sorted by its first column."""
    non_primitive_columns = [column.name for column in table.schema if not pa.types.is_primitive(column.type)]
    with files.open_for_writing(get_part_path(directory, index)) as stream:
        # Plain, uncompressed numbers are written five times as fast as with Parquet's defaults.
        pq.write_table(
            table,
            stream,
            use_dictionary=non_primitive_columns,
            compression=dict.fromkeys(non_primitive_columns, "snappy") or "none",
            write_statistics=table.schema.names[:1],
            write_page_checksum=True,
            write_batch_size=_WRITE_BATCH_ROWS,
        )


def open_parquet(file: pa.NativeFile) -> pq.ParquetFile:
    """Open a file of a result for streaming, with its page checksums verified."""
    return pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False, buffer_size=_READ_BUFFER_BYTES)


def read_part(part: Part, columns: Sequence[str] | None = None) -> pa.Table:
    if not isinstance(part, PartFile):
        return part if columns is None else part.select(columns)
    with _open_part(part) as parquet:
        table = parquet.read(columns)
        check_row_count(len(table), part.row_count)
    return table


def read_in_batches(part: Part, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    if not isinstance(part, PartFile):
        yield from part.select(columns).to_batches(BATCH_ROWS)
        return
    with _open_part(part) as parquet:
        row_count = 0
        for batch in parquet.iter_batches(BATCH_ROWS, columns=columns):
            part.check_generation()
            row_count += len(batch)
            yield batch
        check_row_count(row_count, part.row_count)


def check_row_count(row_count: int, expected: int) -> None:
    """Raise ValueError for a wrong row count. Page checksums do not cover the counts in page headers."""
    if row_count != expected:
        raise ValueError(f"it has {row_count:,} rows instead of {expected:,}")


def compute_footer_digest(file: pa.NativeFile, metadata: pq.FileMetaData) -> str:
    """Return a digest of the footer, which holds the columns' names, types and offsets and has no Parquet checksum."""
    size = metadata.serialized_size + _TRAILER_BYTES
    return xxhash.xxh3_64_hexdigest(file.read_at(size, file.size() - size))


@contextmanager
def _open_part(part: PartFile) -> Iterator[pq.ParquetFile]:
    """Yield the open file. Raise OutputError if it is corrupt, or was replaced before the context exited."""
    try:
        with files.open_for_reading(part.path) as file:
            parquet = open_parquet(file)
            if part.footer_digest not in (None, compute_footer_digest(file, parquet.metadata)):
                raise ValueError("its footer does not match the manifest")
            yield parquet
    except files.CorruptFileError as error:
        part.check_generation()
        raise OutputError(f"The result is corrupt, and must be replaced with `overwrite`. {error}") from error
    part.check_generation()
