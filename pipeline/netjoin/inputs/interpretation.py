"""How an opened source's values are interpreted: text normalization, and bits stored as text or bytes."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array
from netjoin.errors import InputError, format_names
from netjoin.inputs.columns import column_types
from netjoin.inputs.columns.inference import SAMPLE_ROW_COUNT, infer_dimensions, take_sample
from netjoin.inputs.columns.lists import get_list_lengths, is_list, unpack_lists
from netjoin.inputs.columns.numeric import view_as_numpy
from netjoin.inputs.source import Source
from netjoin_workers.spaces.base import Space

_HEX_HASH = re.compile(rb"(?i)(0x)?[0-9a-f]{8,}")
_MIN_HEX_FRACTION = 0.9  # a few invalid rows must not prevent detection
_MIN_DIGIT_HASH_LENGTH = 16


def _read_sample(source: Source) -> list[pa.Array]:
    """Return the first non-null values of the `on` column, undecoded."""
    if not source.row_count or source.resolve_name(source.on[0]) not in source.schema.names:
        return []
    batches = (
        batch
        for piece in source.split_into_pieces(source.row_count)
        for batch in piece.read_batches(source.on, SAMPLE_ROW_COUNT)
    )
    return take_sample(chunk for batch in batches for chunk in batch.carried.column(0).chunks)


def apply_normalization(source: Source, normalize: str) -> Source:
    """Return a source whose text is decoded with the Unicode normalization `normalize`."""
    if source.vectors.normalize == normalize:
        return source
    vectors = replace(source.vectors, normalize=normalize)
    if vectors.column_type == column_types.FIXED_LENGTH_TEXT and (sample := _read_sample(source)):
        vectors = infer_dimensions(vectors, sample)  # normalization changes the length
    if vectors.column_type not in column_types.TEXT_TYPES:
        return replace(source, vectors=vectors)
    return replace(
        source,
        vectors=vectors,
        split_into_pieces=lambda piece_rows: [
            replace(piece, vectors=vectors) for piece in source.split_into_pieces(piece_rows)
        ],
    )


def detect_bit_encoding(source: Source, space: Space) -> str | None:
    """Return "hex" or "bits" if `space` has no `encoding` and the first rows could be bits in that one."""
    if not space.literal_encoding or vars(space)["encoding"] or not source.row_count or len(source.on) > 1:
        return None
    if source.vectors.column_type == column_types.FIXED_LENGTH_TEXT:
        return "hex" if _resembles_hex(_read_sample(source)) else None
    if source.vectors.column_type == column_types.INTEGER_SETS:
        return "bits" if _resembles_packed_sets(source) else None
    if source.type_family == "vector" and source.dtype in (np.uint8, np.int8):
        first_batch = next(source.split_into_pieces(source.row_count)[0].read_batches([], SAMPLE_ROW_COUNT))
        return "bits" if _uses_high_bit(first_batch.values) else None
    return None


def _uses_high_bit(values: Array) -> bool:
    """Detect packed bits. Category codes and ASCII leave a byte's high bit clear, and signs use only -1."""
    return bool((values < -1).any() if values.dtype == np.int8 else (values > 127).any())


def _resembles_hex(sample: list[pa.Array]) -> bool:
    values = [value for array in sample for value in array.cast(pa.large_binary()).to_pylist() if value]
    hashes = [value for value in values if _HEX_HASH.fullmatch(value)]
    if not hashes or len(hashes) < _MIN_HEX_FRACTION * len(values):
        return False
    characters = set(b"".join(hashes).lower().decode())
    if characters.isdisjoint("abcdef"):  # strings of 0s and 1s have the same distances either way
        return len(hashes[0]) >= _MIN_DIGIT_HASH_LENGTH and not characters <= set("01")
    return not characters <= set("abcde")


def _resembles_packed_sets(source: Source) -> bool:
    """Detect rows of one length whose bytes use the high bit or repeat within a row, unlike the members of a set."""
    sample = _read_sample(source)
    if not all(is_list(array.type) and array.type.value_type in (pa.uint8(), pa.int8()) for array in sample):
        return False
    lengths = {length for array in sample for length in get_list_lengths(array).tolist()}
    if len(lengths) != 1 or lengths == {0}:
        return False
    rows = np.concatenate([view_as_numpy(unpack_lists(array)[1]) for array in sample]).reshape(-1, *lengths)
    return _uses_high_bit(rows) or not np.diff(np.sort(rows)).all()


def check_bit_encoding(source: Source, space: Space) -> None:
    """Raise InputError if the rows are valid both as bits and literally: the two rank pairs differently."""
    if encoding := detect_bit_encoding(source, space):
        assert space.literal_encoding is not None
        literal_encoding, effect = space.literal_encoding
        raise InputError(
            f"The {source.side} rows ({format_names(source.on) or 'the matrix'}) may be "
            f"{'hexadecimal hashes' if encoding == 'hex' else 'packed bits'}. "
            f'Set `metric` to "{space.name}(encoding={encoding})" to compare their bits, '
            f'or to "{space.name}(encoding={literal_encoding})" to {effect}.'
        )
