"""Final matches: the partitions that hold them in the store, and the limit on those that reach the driver."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.job.context import JobContext
from netjoin.storage import Store
from netjoin_workers.topk.collectors import Candidates, Sink
from netjoin_workers.topk.matches import Matches
from netjoin_workers.topk.topk import TopK

MAX_ROW_MATCHES = 1 << 16
"""The most matches of one left row that a task may return to the driver."""

OMITTED = -1
"""The right row of the single placeholder for a validation row with over MAX_ROW_MATCHES matches."""


class TooManyMatchesError(Exception):
    """Recall cannot be measured within the memory limit, so the join must run exactly. Users never see this."""


class ResultPartition(NamedTuple):
    """The stored matches of the left rows in [start, stop)."""

    name: str
    start: int
    stop: int
    pair_count: int = 0
    matched_row_count: int = 0  # left rows, except one that an earlier partition counts
    rank_offset: int = 0  # the matches of left row `start` that are in earlier partitions
    first_pair: int = 0  # in the stored table

    @classmethod
    def save(cls, store: Store, name: str, start: int, stop: int, matches: Matches) -> Self:
        if not (pair_count := len(matches.left_rows)):
            return cls(name, start, stop)
        store.write(name, matches._asdict())
        matched_row_count = int(np.count_nonzero(matches.left_rows[1:] != matches.left_rows[:-1])) + 1
        return cls(name, start, stop, pair_count, matched_row_count)

    def load(self, store: Store) -> Matches:
        if not self.pair_count:
            return Matches.concatenate([])
        table = store.read_bucket(self.name, 0)
        return Matches(**table.slice_rows(self.first_pair, self.first_pair + self.pair_count).gather_columns())

    def compute_ranks(self, matches: Matches) -> Array:
        """Return each pair's rank, from 1, among all the matches of its left row."""
        ranks = matches.compute_ranks()
        ranks[: np.searchsorted(matches.left_rows, self.start, "right")] += self.rank_offset
        return ranks


class ReduceOutput(NamedTuple):
    """Every result partition, in order, and the matches of the validation rows."""

    partitions: list[ResultPartition]
    validation_matches: Matches


def finalize_top_k(job: JobContext, top_k: TopK, labels: Array, row_ids: Array) -> Matches:
    """Return the k matches of each query. Query i is left row row_ids[i], and is labelled labels[i]."""
    excluded_rows = row_ids if job.options.is_self_join else None
    return Matches.from_top_k(labels, top_k.right_rows, top_k.distances, job.options.k or 0, excluded_rows)


def finalize_range(job: JobContext, candidates: Iterable[Candidates]) -> Matches:
    """Return the distinct candidates of a range join, in order, without a self-join's pairs of a row with itself."""
    matches = Matches.from_candidates(candidates)
    return matches.take(matches.left_rows != matches.right_rows) if job.options.is_self_join else matches


def limit_matches(sink: Sink, left_rows: Array) -> Sink:
    """Wrap `sink`, to raise TooManyMatchesError once one of `left_rows` has over MAX_ROW_MATCHES."""
    distinct_rows = np.unique(left_rows)
    counts = np.zeros(len(distinct_rows), np.int64)

    def send_candidates(candidates: Candidates) -> None:
        indices = np.searchsorted(distinct_rows, candidates.left_rows)
        np.add.at(counts, indices, 1)
        if counts[indices].max(initial=0) > MAX_ROW_MATCHES:
            raise TooManyMatchesError
        sink(candidates)

    return send_candidates
