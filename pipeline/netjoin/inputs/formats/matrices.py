"""A NumPy matrix, in memory or in a .npy file, as a source."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from netjoin.common.uris import is_uri
from netjoin.errors import InputError
from netjoin.inputs.columns.column_types import NUMBER_LISTS, classify_type
from netjoin.inputs.columns.vectors import VectorSchema
from netjoin.inputs.files.file import File
from netjoin.inputs.formats.sequences import VALUE_COLUMN, convert_matrix, convert_sequence, is_supported_dtype
from netjoin.inputs.formats.tables import open_table
from netjoin.inputs.source import DecodedRows, Piece, Source, split_rows

_HASH_INPUT_TYPES = "symbols", "bits", "bits as sets"  # for these, a 1-D array has one hash per row


class _MatrixPiece(Piece):
    @abstractmethod
    def load_rows(self) -> NDArray[Any]: ...

    @override
    def decode_batches(self, carried: Sequence[str], max_rows: int) -> Iterator[DecodedRows]:
        matrix = self.load_rows()
        masked_rows = np.flatnonzero(np.ma.getmaskarray(matrix).any(axis=1)).tolist() if _is_masked(matrix) else []
        view = matrix.view(np.ndarray)
        view.flags.writeable = False  # so that no stage can modify the caller's array
        yield view, dict.fromkeys(masked_rows, "a value is masked"), pa.Table.from_arrays([], names=[])


@dataclass(frozen=True)
class _ArrayPiece(_MatrixPiece):
    values: NDArray[Any]

    @override
    def load_rows(self) -> NDArray[Any]:
        return self.values


@dataclass(frozen=True)
class _NpyPiece(_MatrixPiece):
    file: File

    @override
    def load_rows(self) -> NDArray[Any]:
        return _open_memmap(self.file, self.vectors.side)[self.first_row : self.first_row + self.row_count]


def open_matrix(matrix: NDArray[Any], side: str, input_type: str) -> Source:
    """Open an array with one vector per row, or an array of strings, objects or hashes."""
    is_column = matrix.ndim == 1 and (matrix.dtype.kind in "OS" or input_type in _HASH_INPUT_TYPES)
    if is_column or matrix.dtype.kind in "UT":
        return open_table(convert_sequence(matrix, side), side, [VALUE_COLUMN], input_type)
    vectors = _create_vector_schema(matrix, side)
    if _needs_decoding(input_type):
        return open_table(convert_matrix(matrix), side, [VALUE_COLUMN], input_type)
    values = matrix if _is_masked(matrix) else np.asarray(matrix)

    def split_into_pieces(piece_rows: int) -> list[Piece]:
        return [
            _ArrayPiece(start, row_count, vectors, values[start : start + row_count])
            for start, row_count in split_rows(len(values), piece_rows)
        ]

    return Source(vectors, len(values), split_into_pieces)


def open_npy(files: Sequence[File], side: str, input_type: str) -> Source:
    """Open a .npy file. Each task memory-maps the rows that it reads."""
    file = files[0]
    if len(files) > 1 or is_uri(file.location):
        raise InputError(f"A .npy input must be one local file, and the {side} input is not. Convert it to Parquet.")
    matrix = _open_memmap(file, side)
    if matrix.ndim == 1 or _needs_decoding(input_type):
        return replace(open_matrix(matrix, side, input_type), paths=[file.name], stamp=[file.stamp])
    vectors = _create_vector_schema(matrix, side)
    row_count = len(matrix)

    def split_into_pieces(piece_rows: int) -> list[Piece]:
        return [_NpyPiece(start, count, vectors, file) for start, count in split_rows(row_count, piece_rows)]

    return Source(vectors, row_count, split_into_pieces, paths=[file.name], stamp=[file.stamp], in_memory=False)


def _needs_decoding(input_type: str) -> bool:
    """Return whether the space reads the rows of a matrix as something other than dense vectors, such as sets."""
    return classify_type(pa.list_(pa.float64()), input_type) != NUMBER_LISTS


def _is_masked(matrix: NDArray[Any]) -> bool:
    # `np.ma` is imported on first use. The type check spares plain arrays that delay.
    return type(matrix) is not np.ndarray and np.ma.is_masked(matrix)


def _open_memmap(file: File, side: str) -> NDArray[Any]:
    file.check_unchanged(side)
    try:
        return np.asarray(np.lib.format.open_memmap(file.path, mode="r"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {file.describe_location(side)} as .npy: {error}. Save a numeric matrix to it."
        ) from error


def _create_vector_schema(matrix: NDArray[Any], side: str) -> VectorSchema:
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise InputError(
            f"The {side} input has shape {matrix.shape}, not (rows, dimensions). "
            "Reshape it: (1, -1) makes it one vector, and (-1, 1) one number per row."
        )
    if not is_supported_dtype(matrix.dtype):
        raise InputError(f"The {side} input holds {matrix.dtype}. Convert it to integers or floats of up to 64 bits.")
    return VectorSchema(side, (), matrix.dtype.newbyteorder("="), matrix.shape[1])
