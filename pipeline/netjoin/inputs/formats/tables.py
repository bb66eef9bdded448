"""An Arrow table as a source."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, override

import pyarrow as pa

from netjoin.inputs.columns.inference import SAMPLE_ROW_COUNT, infer_vector_schema
from netjoin.inputs.columns.ordering import annotate_categories, has_ordered_categories
from netjoin.inputs.columns.periods import check_not_periods
from netjoin.inputs.schema import (
    ColumnMapping,
    check_unique_names,
    create_column_mapping,
    find_identifier_columns,
    unify_schemas,
)
from netjoin.inputs.source import DecodedRows, Piece, Source, split_rows


@dataclass(frozen=True)
class _TablePiece(Piece):
    schema: pa.Schema
    mapping: ColumnMapping
    table: pa.Table

    @override
    def decode_batches(self, carried: Sequence[str], max_rows: int) -> Iterator[DecodedRows]:
        schema = pa.schema([self.schema.field(name) for name in carried])
        start = self.first_row
        table = self.table.select(self.mapping.get_stored_names([*self.vectors.on, *carried]))
        for batch in self.split_batches(table.to_batches(max_rows), max_rows):
            if len(batch):
                yield *self.vectors.decode_batch(batch), self.mapping.select_columns(batch, start, schema)
                start += len(batch)

    def __getstate__(self) -> dict[str, Any]:
        # Pickling a slice would include the buffers of its parent table. Arrow's stream format trims them.
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.table.schema) as writer:
            writer.write_table(self.table)
        return {**vars(self), "table": sink.getvalue()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, table=pa.ipc.open_stream(state["table"]).read_all())


def open_table(
    table: pa.Table,
    side: str,
    on: Sequence[str] | None,
    input_type: str,
    index_columns: Sequence[str] = (),
    unconverted: Mapping[str, str] | None = None,
) -> Source:
    """Open `table`. For a converted data frame, `unconverted` has the reason for each column that it lacks."""
    description = f"the {side} input"
    check_unique_names(table.column_names, description)

    def read_first_rows(name: str) -> Iterator[pa.Array]:
        for chunk in table.column(name).chunks:
            yield from (chunk.slice(start, SAMPLE_ROW_COUNT) for start in range(0, len(chunk), SAMPLE_ROW_COUNT))

    vectors = infer_vector_schema(
        {description: table.schema}, side, on, input_type, read_first_rows if len(table) else None
    )
    check_not_periods(table.schema, vectors.on, description)
    if vectors.is_ragged and vectors.dimensions:
        vectors = vectors.with_mean_row_bytes(table[vectors.on[0]].nbytes / len(table))
    mapping = create_column_mapping(table.schema, len(table), {})
    schema, _ = unify_schemas({description: mapping.get_logical_schema(table.schema)})

    def split_into_pieces(piece_rows: int) -> list[Piece]:
        return [
            _TablePiece(start, row_count, vectors, schema, mapping, table.slice(start, row_count))
            for start, row_count in split_rows(len(table), piece_rows)
        ]

    categorical_names = [field.name for field in table.schema if has_ordered_categories(field.type)]
    dictionaries = {
        mapping.logical_names.get(name, name): (chunk.dictionary for chunk in table[name].chunks)
        for name in categorical_names
    }
    uncarriable = dict(unconverted or {})
    return Source(
        vectors,
        len(table),
        split_into_pieces,
        annotate_categories(schema, dictionaries),
        uncarriable,
        find_identifier_columns([*schema.names, *uncarriable], [*index_columns, *mapping.index_columns]),
    )
