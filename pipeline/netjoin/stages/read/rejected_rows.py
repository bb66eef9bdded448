"""The rows that the read stage rejects. They stay in the store, in one table for each chunk."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import to_arrow
from netjoin.errors import InputError
from netjoin.storage import Store
from netjoin.storage.chunks import Chunk
from netjoin_workers.core.ragged import compute_offsets
from netjoin_workers.spaces.base import Side

_PREFIX = "rejects-"


def _create_string_array(texts: list[str]) -> pa.Array:
    """Return `texts` as an Arrow array, without `pa.array`, which imports pandas and so takes 40 MB."""
    encoded = [text.encode() for text in texts]
    offsets = compute_offsets(np.fromiter(map(len, encoded), np.int64, len(encoded))).astype(np.int32)
    return pa.Array.from_buffers(pa.string(), len(texts), [None, *map(pa.py_buffer, (offsets, b"".join(encoded)))])


def write_rejected_rows(store: Store, chunk_name: str, first_row: int, reasons: dict[int, str]) -> int:
    """Store `reasons`, which is keyed by the index in the chunk, and return the bytes written."""
    rows = first_row + np.fromiter(reasons, np.int64, len(reasons))
    texts = _create_string_array(list(reasons.values()))
    store.write(_PREFIX + chunk_name, {"row": rows, "reason": pa.chunked_array([texts])})
    return int(rows.nbytes + texts.nbytes)


@dataclass(frozen=True)
class RejectedRows:
    """Iterates over tables of `side`, `row` and `reason`, reading one at a time."""

    store: Store
    chunks: dict[Side, list[Chunk]]  # of each side that was read

    def __iter__(self) -> Iterator[pa.Table]:
        return (
            self._read_table(side, chunk)
            for side in self.chunks
            for chunk in self.chunks[side]
            if chunk.rejected_row_count
        )

    def _read_table(self, side: Side, chunk: Chunk) -> pa.Table:
        columns = self.store.read(_PREFIX + chunk.name)
        sides = pa.repeat(_create_string_array([side])[0], chunk.rejected_row_count)
        return pa.Table.from_arrays([sides, to_arrow(columns["row"]), columns["reason"]], ["side", "row", "reason"])

    def check_valid_rows_remain(self) -> None:
        """Raise InputError if every row of a side is rejected: it was misread, and an empty result would hide that."""
        for side, chunks in self.chunks.items():
            rejected_count = sum(chunk.rejected_row_count for chunk in chunks)
            if rejected_count and not any(chunk.selected_row_count for chunk in chunks):
                _, row, reason = self._read_table(side, next(chunk for chunk in chunks if chunk.rejected_row_count))[
                    :1
                ].columns
                is_filtered = rejected_count < sum(chunk.input_row_count for chunk in chunks)
                filtered = " that passes `filters`" if is_filtered else ""
                raise InputError(
                    f"Every row of the {side} input{filtered} is invalid ({rejected_count:,} rejected). "
                    f"The first is row {row[0]}: {reason[0]}. Fix the rows, or check `on` and `metric`."
                )

    def delete_tables(self) -> None:
        self.store.remove(_PREFIX)
