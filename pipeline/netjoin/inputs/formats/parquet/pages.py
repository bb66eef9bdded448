"""The memory that decoding a Parquet column takes. Arrow holds whole pages, and does not expose their sizes."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

_HEADER_READ_BYTES = 1 << 15  # a header may hold two values as statistics
_DICTIONARY_PAGE = 2
_STOP, _TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 0, 1, 2, 4, 5, 6, 8, 12  # Thrift compact protocol


class _PageHeader(NamedTuple):
    """The first three are fields 1 to 3 of Parquet's PageHeader."""

    page_type: int
    uncompressed_bytes: int
    compressed_bytes: int
    header_bytes: int


def _parse_varint(content: bytes, offset: int) -> tuple[int, int]:
    value = shift = 0
    while content[offset] & 0x80:
        value, shift, offset = value | (content[offset] & 0x7F) << shift, shift + 7, offset + 1
    return value | content[offset] << shift, offset + 1


def _parse_struct(content: bytes, offset: int) -> tuple[dict[int, int], int]:
    """Return the non-negative integer fields by their ids, and the offset after the struct."""
    integers, field_id = {}, 0
    while (field_type := content[offset] & 0xF) != _STOP:
        field_id, offset = field_id + (content[offset] >> 4), offset + 1
        if field_type == _STRUCT:
            _, offset = _parse_struct(content, offset)
        elif field_type in (_I16, _I32, _I64, _BINARY):
            value, offset = _parse_varint(content, offset)
            integers[field_id] = value >> 1
            offset += value if field_type == _BINARY else 0
        elif field_type not in (_TRUE, _FALSE):
            raise LookupError(f"a page header has no field of type {field_type}")
    return integers, offset + 1


def _read_page_header(stream: pa.NativeFile, offset: int) -> _PageHeader:
    integers, header_bytes = _parse_struct(stream.read_at(_HEADER_READ_BYTES, offset), 0)
    return _PageHeader(integers[1], integers[2], integers[3], header_bytes)


def estimate_max_decoder_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    """Return an upper bound on `measure_decoder_bytes`, from the footer alone."""
    return int((1 + chunk.has_dictionary_page) * chunk.total_uncompressed_size + chunk.total_compressed_size)


def measure_decoder_bytes(stream: pa.NativeFile, chunk: pq.ColumnChunkMetaData, is_uniform: bool) -> int:
    """Return the bytes of the largest data page, compressed and not, plus the dictionary page and its copy.

    With `is_uniform`, values have one size, so the first data page is representative.
    """
    offset = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
    stop = offset + chunk.total_compressed_size
    dictionary_bytes = page_bytes = 0
    while offset < stop and not (is_uniform and page_bytes):
        try:
            header = _read_page_header(stream, offset)
        except LookupError, RecursionError:  # damaged or encrypted, which Arrow reports once it reads the page
            break
        if header.page_type == _DICTIONARY_PAGE:
            dictionary_bytes = 2 * header.uncompressed_bytes + header.compressed_bytes
        else:
            page_bytes = max(page_bytes, header.uncompressed_bytes + header.compressed_bytes)
        offset += header.header_bytes + header.compressed_bytes
    return dictionary_bytes + page_bytes
