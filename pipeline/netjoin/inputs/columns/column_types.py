"""Classify an Arrow type for a space's `input_type`: the same integers are numbers to one space and hashes to another.

Indexes store the column type strings, and error messages show them. Do not change their values.
"""

from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa

from netjoin.inputs.columns.lists import get_element_type, is_list, is_sparse_struct
from netjoin.inputs.columns.numeric import is_binary, is_number, is_text, unwrap_type
from netjoin.inputs.columns.times import classify_time_type

NUMBERS = "numbers"
NUMBER_LISTS = "lists of numbers"
TEXT = "text"
FIXED_LENGTH_TEXT = "strings of one length"
STRING_LISTS = "lists of strings"
BYTES = "bytes"
HASHES = "integer hashes"
INTEGER_SETS = "sets of integers"
STRING_SETS = "sets of strings"
BIT_SETS = "sets of bits"
SPARSE = "sparse vectors"
LAT_LON_POINTS = "points in degrees"
LON_LAT_POINTS = "points in degrees, longitude first"
PROJECTED_POINTS = "points in projected coordinates"
OTHER_GEOMETRIES = "geometries other than points"

FAMILIES = {
    NUMBERS: "vector",
    NUMBER_LISTS: "vector",
    LAT_LON_POINTS: "vector",
    LON_LAT_POINTS: "vector",
    PROJECTED_POINTS: "vector",
    TEXT: "text",
    FIXED_LENGTH_TEXT: "letters",
    STRING_LISTS: "words",
    BYTES: "bits",
    HASHES: "bits",
    INTEGER_SETS: "sets",
    STRING_SETS: "word sets",
    BIT_SETS: "bit sets",
    SPARSE: "sparse",
}
"""Column types of one family can be joined with each other. Those that `classify_time_type` returns are absent."""

POINT_TYPES = LAT_LON_POINTS, LON_LAT_POINTS, PROJECTED_POINTS
RAGGED_TYPES = TEXT, INTEGER_SETS, STRING_SETS, BIT_SETS, SPARSE
TEXT_TYPES = TEXT, FIXED_LENGTH_TEXT, STRING_LISTS, STRING_SETS

DENSE_OR_SPARSE = "vectors or sparse"
"""The input type of cosine and dot, until the inputs determine whether the vectors are dense or sparse."""


def _classify_coordinates(arrow_type: pa.DataType) -> str | None:
    if is_number(arrow_type):
        return NUMBERS
    return NUMBER_LISTS if get_element_type(arrow_type) is not None else None


def _classify_vectors(arrow_type: pa.DataType) -> str | None:
    return _classify_coordinates(arrow_type) or classify_time_type(arrow_type)


def _classify_text(arrow_type: pa.DataType) -> str | None:
    return TEXT if is_text(arrow_type) else None


def _classify_symbols(arrow_type: pa.DataType) -> str | None:
    if get_element_type(arrow_type) is not None:
        return NUMBER_LISTS
    if is_list(arrow_type) and is_text(unwrap_type(arrow_type.value_type)):
        return STRING_LISTS
    if is_text(arrow_type):
        return FIXED_LENGTH_TEXT
    if is_binary(arrow_type):
        return BYTES
    return HASHES if pa.types.is_integer(arrow_type) else None


def _classify_sets(arrow_type: pa.DataType) -> str | None:
    if is_sparse_struct(arrow_type):
        return INTEGER_SETS
    if not is_list(arrow_type):
        return BIT_SETS if is_binary(arrow_type) else None
    member_type = unwrap_type(arrow_type.value_type)
    if pa.types.is_integer(member_type) or pa.types.is_boolean(member_type) or pa.types.is_null(member_type):
        return INTEGER_SETS
    return STRING_SETS if is_text(member_type) else None


def _classify_hex(arrow_type: pa.DataType) -> str | None:
    return BYTES if is_text(arrow_type) or is_binary(arrow_type) else None


def _classify_bits(arrow_type: pa.DataType) -> str | None:
    scalar_type = arrow_type.value_type if is_list(arrow_type) else arrow_type
    return BYTES if is_binary(arrow_type) or pa.types.is_integer(scalar_type) else None


def _classify_sparse(arrow_type: pa.DataType) -> str | None:
    return SPARSE if is_sparse_struct(arrow_type) or get_element_type(arrow_type) is not None else None


class _InputType(NamedTuple):
    classify: Callable[[pa.DataType], str | None]
    description: str  # of the accepted columns, for error messages


_HEX_DESCRIPTION = "hexadecimal text or binary values"
_BITS_DESCRIPTION = "binary values, integers or lists of integers"
_INPUT_TYPES = {
    "vectors": _InputType(_classify_vectors, "numbers, lists of numbers or times"),
    DENSE_OR_SPARSE: _InputType(
        lambda arrow_type: _classify_vectors(arrow_type) or _classify_sparse(arrow_type),
        "numbers, lists of numbers or sparse vectors",
    ),
    "any": _InputType(
        lambda arrow_type: _classify_vectors(arrow_type) or _classify_text(arrow_type),
        "numbers, lists of numbers or text",
    ),
    "places": _InputType(_classify_coordinates, "points, or two of latitude and longitude"),
    "angles": _InputType(_classify_coordinates, "points, or two of longitude and latitude"),
    "text": _InputType(_classify_text, "text"),
    "symbols": _InputType(_classify_symbols, "binary values, integer hashes, or lists or strings of one length"),
    "hex": _InputType(_classify_hex, _HEX_DESCRIPTION),
    "bits": _InputType(_classify_bits, _BITS_DESCRIPTION),
    "sets": _InputType(_classify_sets, "lists of integers, strings or booleans, or binary values"),
    "hex as sets": _InputType(lambda arrow_type: _classify_hex(arrow_type) and BIT_SETS, _HEX_DESCRIPTION),
    "bits as sets": _InputType(lambda arrow_type: _classify_bits(arrow_type) and BIT_SETS, _BITS_DESCRIPTION),
    "sparse": _InputType(_classify_sparse, "sparse vectors or lists of numbers"),
}


def classify_type(arrow_type: pa.DataType, input_type: str) -> str | None:
    """Return the column type of `arrow_type`, or None if a space with this `input_type` cannot use it."""
    return _INPUT_TYPES[input_type].classify(unwrap_type(arrow_type))


def describe_input_type(input_type: str) -> str:
    return _INPUT_TYPES[input_type].description


def suggest_geometry_remedy(column_type: str, input_type: str) -> str | None:
    """Return advice if a space with this `input_type` cannot use geometries of `column_type`, and otherwise None."""
    if column_type == OTHER_GEOMETRIES:
        return "Convert them to points, such as their centroids."
    if (
        classify_type(pa.float64(), input_type) is None
    ):  # `check_coordinates` checks other metrics, once both sides are open
        return 'Set `metric` to "haversine".' if column_type == LAT_LON_POINTS else 'Set `metric` to "euclidean".'
    return None


def suggest_metrics(arrow_type: pa.DataType) -> str:
    """Return advice for a column of `arrow_type` that the chosen metric cannot use."""
    if classify_type(arrow_type, "text"):
        return (
            'For text, set `metric` to "levenshtein" (edits), "hamming" (strings of one length) or a function; '
            'for "jaccard", split it into lists. For hexadecimal hashes, set it to "hamming(encoding=hex)" or '
            '"jaccard(encoding=hex)". Numbers and vectors written as text must be converted first.'
        )
    if is_sparse_struct(unwrap_type(arrow_type)):
        return 'For sparse vectors, set `metric` to "cosine", "dot" or "jaccard".'
    if is_binary(unwrap_type(arrow_type)):
        return 'To compare bits, set `metric` to "hamming" or "jaccard".'
    if classify_type(arrow_type, "sets") == STRING_SETS:
        return 'To compare sets, set `metric` to "jaccard".'
    return "Convert it, or set `on` to another column."
