"""Shapes as a source. Each row is a shape's anchor point followed by its other parameters, in one matrix."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import to_arrow
from netjoin.errors import InputError, format_names
from netjoin.inputs.columns import column_types
from netjoin.inputs.columns.crs import find_common_crs
from netjoin.inputs.columns.inference import SAMPLE_ROW_COUNT, infer_vector_schema
from netjoin.inputs.columns.lists import RowErrors, find_rows, get_list_lengths, is_list, unpack_lists
from netjoin.inputs.columns.numeric import unwrap_array, unwrap_type
from netjoin.inputs.columns.vectors import VectorSchema
from netjoin.inputs.opening import open_source
from netjoin.inputs.source import DecodedRows, Piece, Source
from netjoin_workers.spaces.shapes import Shapes
from netjoin_workers.spaces.split_floats import cast_exactly, get_common_dtype

# The relative rounding error of parameters that were stored in these types.
_PRECISIONS = {np.dtype(np.float16): 1e-3, np.dtype(np.float32): 1e-6}


@dataclass(frozen=True)
class _ShapePiece(Piece):
    """Reads the parameter columns as carried columns of the anchor, so that the input is read only once."""

    anchor_piece: Piece
    parameters: list[VectorSchema]
    dimensions: int

    @override
    def decode_batches(self, carried: Sequence[str], max_rows: int) -> Iterator[DecodedRows]:
        names = list(dict.fromkeys([*carried, *(parameter.on[0] for parameter in self.parameters)]))
        for batch in self.anchor_piece.read_batches(names, max_rows):
            # Without parameter columns, the column is the direction of a shape that passes through the origin.
            parts = [batch.values] if self.parameters else [np.zeros_like(batch.values), batch.values]
            errors = dict(batch.rejected)
            for parameter in self.parameters:
                name = parameter.on[0]
                chunks = batch.carried.column(name)
                column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
                values, decode_errors = parameter.decode_batch(pa.record_batch([_flatten_nested(column)], [name]))
                parts.append(values)
                errors = _check_nested_lengths(column, name, self.dimensions) | decode_errors | errors
            matrix = np.hstack([cast_exactly(part, self.vectors.dtype) for part in parts])
            yield matrix, errors, batch.carried.select(carried)


def open_shapes(data: Any, side: str, shape_type: str, roles: Mapping[str, list[str] | None]) -> Source:
    """Open `data` as shapes.

    `roles` maps two parameter names to columns: first the anchor point, or None for the origin; then the rest, such
    as "radius" or "basis".
    """
    (anchor_role, anchor_names), (role, names) = roles.items()
    assert names is not None
    anchor = open_source(data, side, anchor_names or names)
    parameters = [_infer_parameter_schema(anchor, role, name) for name in names] if anchor_names else []
    if not anchor.on:
        raise InputError(f"The {side} input is a matrix, but {shape_type} need named columns. Give a table or a file.")
    parts = [anchor.vectors, *parameters]
    for part in parts:
        if part.type_family != "vector":
            raise InputError(
                f"Column {part.on[0]!r} of the {side} input holds {part.column_type}; {shape_type} need numbers."
            )

    dimensions = anchor.dimensions or 1
    unit_width = 1 if role == "radius" else dimensions
    # A column without values has no inferred dimensions.
    parameters = [replace(parameter, dimensions=parameter.dimensions or unit_width) for parameter in parameters]
    widths = [parameter.dimensions or 1 for parameter in parameters] or [dimensions]
    rank = max(sum(widths) // dimensions, 1) if role == "basis" else 1
    if anchor.dimensions and (sum(widths) != rank * unit_width or any(1 < width < dimensions for width in widths)):
        expected = {"radius": "one number", "basis": f"vectors of {dimensions} values"}
        raise InputError(
            f"The {side} input's {role} ({format_names(names)}) has {' + '.join(map(str, widths))} values. "
            f"With a {anchor_role} of {dimensions} dimensions it needs {expected.get(role, f'{dimensions} values')}."
        )

    arguments = ", ".join(f"{name}={columns}" for name, columns in roles.items() if columns)
    precision = max(_PRECISIONS.get(part.dtype, Shapes.precision) for part in parts[-len(widths) :])
    space = Shapes(shape_type, dimensions, rank, precision, f"{side} {shape_type}({arguments})")
    vectors = VectorSchema(
        side,
        (*(anchor_names or []), *names),
        get_common_dtype(part.dtype for part in parts),
        dimensions + sum(widths) if anchor.dimensions else None,
        column_types.NUMBER_LISTS,
        crs=find_common_crs((f"column {part.on[0]!r} of the {side} input", part.crs) for part in parts),
    )

    def split_into_pieces(piece_rows: int) -> list[Piece]:
        return [
            _ShapePiece(piece.first_row, piece.row_count, vectors, piece, parameters, dimensions)
            for piece in anchor.split_into_pieces(piece_rows)
        ]

    return replace(anchor, vectors=vectors, split_into_pieces=split_into_pieces, implied_space=space)


def _infer_parameter_schema(anchor: Source, role: str, name: str) -> VectorSchema:
    def read_first_rows(column_name: str) -> Iterator[pa.Array]:
        for piece in anchor.split_into_pieces(anchor.row_count or 1):
            for batch in piece.read_batches([column_name], SAMPLE_ROW_COUNT):
                yield from map(_flatten_nested, batch.carried.column(0).chunks)

    arrow_type = anchor.get_column_type(name, role, anchor.side)
    description = f"column {name!r} in a file of the {anchor.side} input"
    if declarations := [(description, crs) for column, crs in anchor.vectors.geometry_columns if column == name]:
        geo_metadata = {"columns": {name: {"crs": find_common_crs(declarations)}}}
        schema = pa.schema([(name, arrow_type)], {"geo": json.dumps(geo_metadata)})
    elif _is_nested(arrow_type):
        schema = pa.schema([(name, pa.large_list(unwrap_type(arrow_type).value_type.value_type))])
    else:
        schema = pa.schema([(name, arrow_type)])
    return infer_vector_schema({f"the {anchor.side} input": schema}, anchor.side, [name], "vectors", read_first_rows)


def _is_nested(arrow_type: pa.DataType) -> bool:
    storage_type = unwrap_type(arrow_type)
    return is_list(storage_type) and is_list(storage_type.value_type)


def _flatten_nested(column: pa.Array) -> pa.Array:
    """Concatenate the vectors of each row of a column of lists of vectors. Return any other column unchanged."""
    if not _is_nested(column.type):
        return column
    column = unwrap_array(column)
    row_offsets, vectors = unpack_lists(column)
    vector_offsets, values = unpack_lists(vectors)
    offsets = to_arrow(vector_offsets[row_offsets].astype(np.int64))
    return pa.LargeListArray.from_arrays(offsets, values, mask=column.is_null())


def _check_nested_lengths(column: pa.Array, name: str, dimensions: int) -> RowErrors:
    if not _is_nested(column.type):
        return {}
    row_offsets, vectors = unpack_lists(unwrap_array(column))
    invalid_rows = find_rows(row_offsets, np.flatnonzero(get_list_lengths(vectors) != dimensions))
    return dict.fromkeys(invalid_rows, f"column {name!r} holds a vector without {dimensions} values")
