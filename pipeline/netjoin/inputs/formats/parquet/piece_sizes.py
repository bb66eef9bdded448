"""Estimate the memory that reading a piece needs, without decoding a Parquet page."""

from collections.abc import Sequence

import pyarrow.parquet as pq

from netjoin.inputs.files.file import File
from netjoin.inputs.formats.parquet.batches import find_leaf_indices
from netjoin.inputs.formats.parquet.pages import estimate_max_decoder_bytes, measure_decoder_bytes
from netjoin.inputs.source import Piece

_MAX_SAMPLED_FILES = 16  # each costs a read of its footer
_SAMPLED_ROWS = 256


def _find_leaves(file: File, metadata: pq.FileMetaData, names: Sequence[str]) -> list[int]:
    return find_leaf_indices(metadata, file.get_stored_names(metadata.schema.to_arrow_schema(), names))


def estimate_row_bytes(piece: Piece, columns: Sequence[str]) -> int:
    """Estimate the mean row size of `columns` for planning, from Parquet footers or else from the first rows."""
    if not (runs := piece.list_parquet_runs(columns)):
        table = next(piece.read_batches(columns, _SAMPLED_ROWS)).carried
        return int(table.nbytes // len(table))
    byte_count = row_count = 0
    for file, row_groups, names in runs[:: -(-len(runs) // _MAX_SAMPLED_FILES)]:
        with file.guard_read(piece.vectors.side, "Parquet"), file.open() as stream:
            metadata = pq.read_metadata(stream)
        leaves = _find_leaves(file, metadata, names)
        for group in map(metadata.row_group, row_groups):
            row_count += group.num_rows
            for chunk in map(group.column, leaves):
                byte_count += max(chunk.total_uncompressed_size, 4 * chunk.num_values)
    return byte_count // max(row_count, 1)


def measure_reader_bytes(piece: Piece, columns: Sequence[str], threshold_bytes: float) -> int:
    """Return the peak page memory of `columns` and the `on` columns. Ignores row groups under `threshold_bytes`."""
    peak_bytes = 0
    for file, row_groups, names in piece.list_parquet_runs([*piece.vectors.on, *columns]):
        with file.guard_read(piece.vectors.side, "Parquet"), file.open() as stream:
            metadata = pq.read_metadata(stream)
            leaves = _find_leaves(file, metadata, names)
            uniform = _find_leaves(file, metadata, piece.vector_columns)
            for group in map(metadata.row_group, row_groups):
                chunks = {leaf: group.column(leaf) for leaf in leaves}
                if sum(map(estimate_max_decoder_bytes, chunks.values())) > max(threshold_bytes, peak_bytes):
                    sizes = (measure_decoder_bytes(stream, chunk, leaf in uniform) for leaf, chunk in chunks.items())
                    peak_bytes = max(peak_bytes, sum(sizes))
    return peak_bytes
