"""Conversion of a result's pairs to dense and sparse matrices."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from netjoin.common.arrow_arrays import Array, to_numpy
from netjoin.output.format_v1 import ReportView
from netjoin.output.parts import BATCH_ROWS, Part, read_part

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

_MAX_COPY_THREADS = 8  # page faults on new memory are most of the cost, and threads take them in parallel


class Neighbours(NamedTuple):
    """Each left row's matches, nearest first. A row with fewer than k is padded with -1 and infinity."""

    rows: NDArray[np.int64]
    distances: NDArray[np.float64]


@dataclass(frozen=True)
class MatrixBuilder:
    """Builds matrices from `parts`. With `include_self`, each row's first match is itself, at distance 0."""

    parts: Sequence[Part]
    report: ReportView
    include_self: bool

    def to_arrays(self) -> Neighbours:
        k = self.report.k
        if (
            k
            and self.report.left_row_count * k == self.report.pair_count == sum(map(len, self.parts))
            and not self.include_self
        ):  # every left row has k matches
            return Neighbours(*(column.reshape(-1, k) for column in self._read_columns(["right_row", "distance"])))
        match_counts, right_rows, distances = self._read_matches()
        width = match_counts.max(initial=self.include_self) if k is None else k + self.include_self
        shape = (len(match_counts), width)
        if len(right_rows) == len(match_counts) * width:
            return Neighbours(right_rows.reshape(shape), distances.reshape(shape))
        padded = Neighbours(np.full(shape, -1, np.int64), np.full(shape, np.inf))
        match_mask = np.arange(width) < match_counts[:, None]
        padded.rows[match_mask] = right_rows
        padded.distances[match_mask] = distances
        return padded

    def to_sparse(self) -> csr_matrix:
        from scipy.sparse import csr_matrix

        match_counts, right_rows, distances = self._read_matches()
        shape = (len(match_counts), self.report.right_row_count)
        return csr_matrix((distances, right_rows, np.concatenate([[0], match_counts.cumsum()])), shape=shape)

    def _read_matches(self) -> tuple[Array, Array, Array]:
        """Return the match count of each left row, and the right rows and distances of all matches in order."""
        columns = self._read_columns(["left_row", "right_row", "distance"])
        match_mask = columns[1] >= 0
        if not match_mask.all():
            columns = [column[match_mask] for column in columns]
        left_rows, right_rows, distances = columns
        counts = np.diff(np.searchsorted(left_rows, np.arange(self.report.left_row_count + 1)))
        if not self.include_self:
            return counts, right_rows, distances
        starts = counts.cumsum() - counts
        return counts + 1, np.insert(right_rows, starts, np.arange(len(counts))), np.insert(distances, starts, 0.0)

    def _read_columns(self, names: list[str]) -> list[Array]:
        """Copy the columns of all parts into new arrays, with -1 for a null."""
        from dask.system import cpu_count

        *part_starts, row_count = accumulate(map(len, self.parts), initial=0)
        targets = [np.empty(row_count, np.float64 if name == "distance" else np.int64) for name in names]

        def copy_part(part: Part, part_start: int) -> None:
            for target, source in zip(targets, read_part(part, names).columns, strict=True):
                start = part_start
                for chunk in filter(len, source.chunks):
                    values = pa.chunked_array([chunk.fill_null(-1) if chunk.null_count else chunk])
                    target[start : start + len(chunk)] = to_numpy(values, target.dtype)
                    start += len(chunk)

        with ThreadPoolExecutor(min(cpu_count(), _MAX_COPY_THREADS)) as pool:
            list((pool.map if row_count > BATCH_ROWS else map)(copy_part, self.parts, part_starts))
        return targets
