"""The rows that a job rejected, in a sibling file of its result. An ID in both footers links the two."""

import itertools
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from netjoin.common import files
from netjoin.common.uris import add_suffix, get_sibling_path, redact
from netjoin.errors import OutputError
from netjoin.output.format_v1 import REJECTS_ID_METADATA_KEY, REJECTS_SCHEMA, REJECTS_SUFFIX
from netjoin.output.parts import check_row_count, open_parquet

_BATCH_ROWS = 1 << 15


def get_rejects_path(out: str) -> str:
    return get_sibling_path(out, REJECTS_SUFFIX)


def get_legacy_rejects_path(out: str) -> str:
    """Return the path that netjoin 0.3.0 used."""
    return add_suffix(out, REJECTS_SUFFIX)


def merge_rejects(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield non-empty tables of `REJECTS_SCHEMA`. Small ones are merged, since each row group enlarges the footer."""
    pending = []
    row_count = 0
    for table in filter(len, tables):
        pending.append(table.cast(REJECTS_SCHEMA))
        row_count += len(table)
        if row_count >= _BATCH_ROWS:
            yield pa.concat_tables(pending)
            pending = []
            row_count = 0
    if pending:
        yield pa.concat_tables(pending)


def write_rejects(location: str, tables: Iterable[pa.Table], rejects_id: str) -> bool:
    """Stream `tables` to a file. If they have no rows, write nothing and return False."""
    merged_tables = merge_rejects(tables)
    first_table = next(merged_tables, None)
    if first_table is None:
        return False
    schema = REJECTS_SCHEMA.with_metadata({REJECTS_ID_METADATA_KEY: rejects_id})
    with (
        files.open_for_writing(location, durable=True, atomic=False) as stream,
        pq.ParquetWriter(stream, schema, write_page_checksum=True) as writer,
    ):
        for table in itertools.chain([first_table], merged_tables):
            writer.write_table(table)
    return True


def read_rejects_id(location: str) -> str | None:
    """Return the ID of a rejects file, or None if netjoin did not write a file at `location`."""
    try:
        with files.open_for_reading(location) as file:
            return str((pq.read_schema(file).metadata or {})[REJECTS_ID_METADATA_KEY].decode())
    except files.CorruptFileError:
        return None


def read_rejects(out: str, rejects_id: str | None) -> Iterator[pa.RecordBatch]:
    """Yield the rejects of the result in `out`. Raise OutputError if no rejects file has `rejects_id`."""
    if rejects_id is None:
        return
    missing_error = OutputError(
        f"{redact(get_rejects_path(out))} is missing, or belongs to another result. "
        "Keep it next to the result directory."
    )
    candidates = get_rejects_path(out), get_legacy_rejects_path(out)
    location = next((path for path in candidates if read_rejects_id(path) == rejects_id), None)
    if location is None:
        raise missing_error
    with files.open_for_reading(location) as file:
        parquet = open_parquet(file)
        if parquet.schema_arrow.metadata[REJECTS_ID_METADATA_KEY].decode() != rejects_id:  # replaced since the check
            raise missing_error
        row_count = 0
        for batch in parquet.iter_batches(_BATCH_ROWS):
            row_count += len(batch)
            yield batch.cast(REJECTS_SCHEMA)
        check_row_count(row_count, parquet.metadata.num_rows)
