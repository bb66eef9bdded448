"""Parquet data pages without values. They are valid, but Arrow's reader takes one for the end of its column."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from netjoin.inputs.files.file import File


def stop_at_short_column(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    try:
        yield from batches
    except pa.ArrowInvalid as error:
        if "columns do not have the same size" not in str(error):
            raise


def read_with_duckdb(file: File, schema: pa.Schema, start: int, stop: int, max_rows: int) -> Iterator[pa.RecordBatch]:
    """Yield the rows from `start` to `stop`."""
    import duckdb
    from fsspec import AbstractFileSystem  # type: ignore[import-untyped]

    class InputFileSystem(AbstractFileSystem):  # type: ignore[misc]
        """Serves only `file`, so that no character of its name is taken for a glob."""

        protocol = "input"

        def _open(self, *arguments: object, **options: object) -> pa.NativeFile:
            return file.open()

        def info(self, path: str, **options: object) -> dict[str, object]:
            return {"name": path, "size": file.size, "type": "file"}

        def modified(self, path: str) -> datetime:
            return datetime.fromtimestamp(0, UTC)

    if "decimal256" in str(schema):  # DuckDB would round them to float64
        raise pa.ArrowInvalid("it has an empty data page, and decimals of more than 38 digits")
    columns = ", ".join('"{}"'.format(name.replace('"', '""')) for name in schema.names)
    settings: dict[str, Any] = {"threads": 1, "autoload_known_extensions": False, "autoinstall_known_extensions": False}
    try:
        with duckdb.connect(config=settings) as connection:
            connection.register_filesystem(InputFileSystem(skip_instance_cache=True))
            connection.execute("SET enable_geoparquet_conversion = false; SET arrow_lossless_conversion = true")
            relation = connection.read_parquet("input://file").select(columns).limit(stop - start, start)
            for batch in relation.to_arrow_reader(min(max_rows, 2048)):
                yield batch.rename_columns(schema.names).cast(schema)
    except duckdb.Error as error:
        raise pa.ArrowInvalid(str(error)) from error
