"""Infer the `VectorSchema` of an input from its Arrow schemas and a sample of its first rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from netjoin.errors import InputError, format_names
from netjoin.inputs.columns import column_types
from netjoin.inputs.columns.bits import HASH_BYTES, decode_bytes
from netjoin.inputs.columns.decimals import get_exact_dtype
from netjoin.inputs.columns.geometry import SPHERICAL_COLUMN_TYPES, classify_geometry, find_crs
from netjoin.inputs.columns.lists import get_element_type, get_list_lengths, is_sparse_struct
from netjoin.inputs.columns.numeric import get_numpy_dtype, is_number, unwrap_array, unwrap_type
from netjoin.inputs.columns.sparse import are_indicator_vectors
from netjoin.inputs.columns.text import decode_code_points
from netjoin.inputs.columns.vectors import VectorSchema
from netjoin_workers.spaces.sparse import TERM_DTYPE
from netjoin_workers.spaces.split_floats import get_common_dtype

SAMPLE_ROW_COUNT = 256  # the row length is the most common one in a sample, so that a few invalid rows do not decide it

_FAMILY_DTYPES: dict[str, Any] = {
    "text": np.uint32,
    "letters": np.uint32,
    "words": np.int64,
    "bits": np.uint8,
    "sets": np.int64,
    "word sets": np.int64,
    "bit sets": np.int64,
    "sparse": TERM_DTYPE,
}
# Spark stores a vector as sparse once a third of it is zeros, but such vectors are joined faster as dense ones.
_MAX_SPARSE_DENSITY = 1 / 8
# Scalar columns, which are often labels or identifiers. They are the default `on` only if no list column qualifies.
_SCALAR_TYPES = column_types.HASHES, column_types.TEXT, column_types.FIXED_LENGTH_TEXT, column_types.BIT_SETS
_MAX_LISTED_COLUMNS = 20  # in an error message


def infer_vector_schema(
    schemas: Mapping[str, pa.Schema],
    side: str,
    on: Sequence[str] | None,
    input_type: str,
    read_first_rows: Callable[[str], Iterable[pa.Array]] | None,
) -> VectorSchema:
    """Infer how to decode the `on` columns for a space with this `input_type`.

    `schemas` maps a description of each part of the input to its schema. `read_first_rows` yields a column from its
    start in small arrays, since a list type does not specify a length. It is None for an input without rows.
    """
    names = tuple(on or _infer_on(schemas.values(), side, input_type, is_empty=read_first_rows is None))
    crs, geometry_columns = find_crs(schemas, names[0])
    column_type, arrow_types = _classify_columns(schemas, names, input_type)
    if column_type not in column_types.FAMILIES or column_type in column_types.POINT_TYPES:  # times, or geometries
        return VectorSchema(
            side, names, np.dtype(np.float64), 2, column_type, crs=crs, geometry_columns=geometry_columns
        )

    dtype = _FAMILY_DTYPES.get(column_types.FAMILIES[column_type]) or _choose_dtype(arrow_types, input_type)
    vectors = VectorSchema(side, names, np.dtype(dtype), None, column_type, geometry_columns=geometry_columns)
    if column_type == column_types.NUMBERS:
        return replace(vectors, dimensions=len(names))
    if column_type == column_types.HASHES:
        return replace(vectors, dimensions=HASH_BYTES)
    is_dense_list = column_type == column_types.NUMBER_LISTS
    is_fixed_size = bool(arrow_types) and all(map(pa.types.is_fixed_size_list, arrow_types))
    if is_dense_list and is_fixed_size and arrow_types[0].list_size:
        return replace(vectors, dimensions=arrow_types[0].list_size)

    sample = take_sample(read_first_rows(names[0]) if read_first_rows else [])
    if is_dense_list and input_type == column_types.DENSE_OR_SPARSE and any(map(is_sparse_struct, arrow_types)):
        sparse = infer_dimensions(replace(vectors, column_type=column_types.SPARSE, dtype=TERM_DTYPE), sample)
        if (sparse.dimensions or 0) <= _MAX_SPARSE_DENSITY * (sparse.size or 0):
            return sparse
    is_integer_set = column_type == column_types.INTEGER_SETS
    if not sample or (is_integer_set and all(map(_has_null_elements, arrow_types))):
        return vectors  # without values it has no dimensions, and is compatible with any column type
    if is_integer_set and are_indicator_vectors(sample):
        raise InputError(
            f"The {side} input's rows hold only 0 and 1, so as sets they are all alike. "
            "If a 1 marks a member, convert them to bool or to a sparse matrix."
        )
    return infer_dimensions(vectors, sample)


def take_sample(arrays: Iterable[pa.Array]) -> list[pa.Array]:
    """Return the first arrays, without their nulls, up to a total of about `SAMPLE_ROW_COUNT` values."""
    sample = []
    row_count = 0
    for array in map(unwrap_array, arrays):
        if array.null_count < len(array):
            sample.append(array.drop_null() if array.null_count else array)
            row_count += len(sample[-1])
            if row_count >= SAMPLE_ROW_COUNT:
                break
    return sample


def infer_dimensions(vectors: VectorSchema, sample: list[pa.Array]) -> VectorSchema:
    """Return `vectors` with the dimensions that the rows of `sample` have."""
    if vectors.column_type == column_types.BIT_SETS:
        byte_count = _find_modal_length(decode_bytes(array)[0].lengths for array in sample)
        vectors = replace(vectors, size=8 * (byte_count or 1))
    if vectors.is_ragged:
        decoded = [vectors.decode_columns([array])[0] for array in sample]
        mean_length = sum(len(rows.items) for rows in decoded) // max(sum(map(len, decoded)), 1) + 1
        if vectors.column_type == column_types.SPARSE:
            vectors = replace(vectors, size=_find_modal_length(map(get_list_lengths, sample)))
        return replace(vectors, dimensions=mean_length)
    match vectors.column_type:
        case column_types.NUMBER_LISTS | column_types.STRING_LISTS:
            lengths = [get_list_lengths(array) for array in sample]
        case column_types.BYTES:
            lengths = [decode_bytes(array)[0].lengths for array in sample]
        case _:
            lengths = [decode_code_points(array, vectors.normalize)[0].lengths for array in sample]
    return replace(vectors, dimensions=_find_modal_length(lengths))


def _find_modal_length(length_arrays: Iterable[NDArray[Any]]) -> int | None:
    """Return the most common non-zero length."""
    counts = Counter(length for lengths in length_arrays for length in lengths.tolist() if length)
    return counts.most_common(1)[0][0] if counts else None


def _has_null_elements(arrow_type: pa.DataType) -> bool:
    return bool(get_element_type(arrow_type) == pa.null())


def _choose_dtype(arrow_types: list[pa.DataType], input_type: str) -> np.dtype[Any]:
    element_types = [get_element_type(arrow_type) or arrow_type for arrow_type in arrow_types] or [pa.null()]
    if input_type in SPHERICAL_COLUMN_TYPES:  # float64 resolves degrees to nanometres, so decimals need no split
        return np.result_type(*set(map(get_numpy_dtype, element_types)))
    return get_common_dtype(map(get_exact_dtype, element_types))


def _classify_columns(
    schemas: Mapping[str, pa.Schema], names: Sequence[str], input_type: str
) -> tuple[str, list[pa.DataType]]:
    """Return the column type, on which all parts must agree, and the Arrow type of each column in each part."""
    arrow_types = []
    parts_by_column_type = {}
    for description, schema in schemas.items():
        for name in names:
            if name not in schema.names:
                remedy = "a list, for several columns" if "," in name else f"one of: {_format_schema(schema)}"
                raise InputError(f"There is no column {name!r} in {description}. Set `on` to {remedy}.")
            arrow_type = unwrap_type(schema.field(name).type)
            if pa.types.is_null(arrow_type):  # the writer had no values to infer a type from
                continue
            column_type = _classify_field(schema, schema.field(name), description, input_type, len(names))
            if not (column_type == column_types.INTEGER_SETS and _has_null_elements(arrow_type)):
                parts_by_column_type[column_type] = description
            arrow_types.append(arrow_type)
    if len(parts_by_column_type) > 1:
        conflict = " but ".join(f"{column_type} in {part}" for column_type, part in parts_by_column_type.items())
        raise InputError(f"Column {names[0]!r} holds {conflict}. Give it one type in every file.")
    if parts_by_column_type:
        return next(iter(parts_by_column_type)), arrow_types
    return _get_default_column_type(input_type) if len(names) == 1 else column_types.NUMBERS, arrow_types


def _get_default_column_type(input_type: str) -> str:
    """Return the column type to assume for a column without values."""
    return (
        column_types.classify_type(pa.list_(pa.int64()), input_type)
        or column_types.classify_type(pa.string(), input_type)
        or column_types.TEXT
    )


def _classify_field(schema: pa.Schema, field: pa.Field, description: str, input_type: str, column_count: int) -> str:
    """Return the column type of one of `column_count` columns in `on`, or raise InputError if it is unusable."""
    if column_count > 1 and input_type == "symbols" and is_number(unwrap_type(field.type)):
        return column_types.NUMBERS
    error_prefix = f"Column {field.name!r} in {description} holds"
    geometry_type = classify_geometry(schema, field, input_type)
    if geometry_type and (remedy := column_types.suggest_geometry_remedy(geometry_type, input_type)):
        raise InputError(f"{error_prefix} {geometry_type}. {remedy}")
    column_type = geometry_type or column_types.classify_type(field.type, input_type)
    if column_type is None:
        raise InputError(
            f"{error_prefix} {field.type}, not {column_types.describe_input_type(input_type)}. "
            f"{column_types.suggest_metrics(field.type)}"
        )
    if column_count > 1 and column_type != column_types.NUMBERS:
        raise InputError(f"{error_prefix} {column_type}, not scalars. Set `on` to that column alone.")
    return column_type


def _infer_on(schemas: Iterable[pa.Schema], side: str, input_type: str, is_empty: bool) -> list[str]:
    """Return the default for `on`: the only candidate column, or raise InputError."""
    for schema in schemas:
        names = _find_candidate_columns(schema, input_type)
        if is_empty and not names:
            names = [field.name for field in schema if pa.types.is_null(field.type)][:1]
        if len(names) > 1:
            is_vector = column_types.classify_type(schema.field(names[0]).type, input_type) == column_types.NUMBER_LISTS
            raise InputError(
                f"The {side} input has several {'vector' if is_vector else 'candidate'} columns. "
                f"Set `on` to one of: {format_names(names)}."
            )
        if names:
            return names
    if len(schema) == 1 and not is_number(schema.types[0]):
        return list(schema.names)
    if input_type not in SPHERICAL_COLUMN_TYPES and column_types.classify_type(pa.float64(), input_type):
        raise InputError(
            f"The {side} input has no column of lists of numbers. "
            f"Set `on` to the numeric columns that make a point; its columns are: {_format_schema(schema)}."
        )
    raise InputError(
        f"Set `on` to the {side} input's column of {column_types.describe_input_type(input_type)}. "
        f"It has: {_format_schema(schema)}."
    )


def _find_candidate_columns(schema: pa.Schema, input_type: str) -> list[str]:
    """Prefer lists, then text and bytes, then geometries. Scalar numbers qualify only as a table's sole hash column."""
    types_by_name = {
        field.name: column_types.classify_type(field.type, input_type) for field in schema if field.name != "id"
    }
    candidates = {
        name: column_type
        for name, column_type in types_by_name.items()
        if column_type in column_types.FAMILIES and column_type != column_types.NUMBERS
    }
    return (
        [name for name in candidates if candidates[name] not in _SCALAR_TYPES]
        or [name for name in candidates if candidates[name] != column_types.HASHES or len(types_by_name) == 1]
        or [field.name for field in schema if classify_geometry(schema, field, input_type)]
    )


def _format_schema(schema: pa.Schema) -> str:
    fields = list(schema)[:_MAX_LISTED_COLUMNS]
    return ", ".join(f"{format_names([field.name])} ({field.type})" for field in fields) or "(none)"
