"""The audit's brute-force search, which shares no kernel, code or bound with the join."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.common.batching import batch_by_weight
from netjoin.execution import Executor, raise_if_cancelled
from netjoin.request.options import Options
from netjoin.storage import Store
from netjoin.storage.chunks import Chunk
from netjoin_workers.core.batching import split_range
from netjoin_workers.spaces import create_reference
from netjoin_workers.spaces.points import Points
from netjoin_workers.topk.collectors import COPY_DISTANCE
from netjoin_workers.topk.matches import Matches

type PairFilter = Callable[[Array, Array], Array]
"""Returns a mask of the allowed pairs, given their left and right row IDs."""

_OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_PAIRS_PER_BLOCK = 1 << 19  # bounds the temporary matrices
_TASKS_PER_THREAD = 2


class BruteForceOutput(NamedTuple):
    false_negatives: Matches  # for each left row, the k nearest eligible rows not returned. Some may be too far
    recomputed_distances: Array  # for each returned pair: NaN if its right row was not read, inf if it is ineligible
    max_norms: Array  # of the right rows that each left row was compared with


@dataclass(frozen=True)
class AuditSample:
    """Some left rows and the matches that the join returned, whose left rows are indices into `left`."""

    options: Options
    operators: tuple[str, ...]
    left: Points
    matches: Matches
    max_chunk_rows: int | None = None  # of each chunk, that are searched for false negatives
    pair_filter: PairFilter | None = None

    def _select_eligible(self, left_indices: Array, right: Points, right_indices: Array) -> Array:
        left_rows, right_rows = self.left.row_ids[left_indices], right.row_ids[right_indices]
        mask = (
            right_rows < left_rows
            if self.options.dedup
            else (right_rows != left_rows) | (not self.options.is_self_join)
        )
        for column, symbol in enumerate(self.operators):
            mask &= _OPERATORS[symbol](self.left.keys[left_indices, column], right.keys[right_indices, column])
        return np.asarray(mask & self.pair_filter(left_rows, right_rows) if self.pair_filter else mask)

    def _compute_limits(self, matches: Matches) -> Array:
        """Return the distance within which a row would improve on `matches`, or -inf where none can."""
        limits = matches.get_kth_distances(len(self.left), self.options.k, np.inf)
        limits[(limits == 0) & (not self.options.space.is_signed)] = -np.inf  # nothing beats k rows at distance 0
        limits[matches.left_rows[matches.distances == COPY_DISTANCE]] = -np.inf  # a copy needs no other link
        return np.minimum(limits, self.options.max_distance)

    def scan_chunks(self, store: Store, chunks: Sequence[Chunk]) -> BruteForceOutput:
        """Recompute the returned pairs' distances, and find the false negatives, among the right rows of `chunks`."""
        matches, k = self.matches, self.options.k
        left_values, reference = self.left.vectors.values, create_reference(self.options.space)
        recomputed = np.full(len(matches.left_rows), np.nan)
        max_norms = np.zeros(len(self.left))
        limits = self._compute_limits(matches)
        false_negatives = [Matches.concatenate([])]
        block_rows = max(_PAIRS_PER_BLOCK // len(self.left), 1)

        def compute_distances(left_indices: Array, right: Points, right_indices: Array) -> Array:
            np.maximum.at(max_norms, left_indices, right.vectors.norms[right_indices])
            return reference.compute_distances(left_values, left_indices, right.vectors.values, right_indices)

        for right in (chunk.read_points(store) for chunk in chunks):
            order = np.argsort(right.row_ids, kind="stable")
            right_indices = order[np.minimum(np.searchsorted(right.row_ids[order], matches.right_rows), len(order) - 1)]
            pair_indices = np.flatnonzero(right.row_ids[right_indices] == matches.right_rows)
            left_indices, right_indices = matches.left_rows[pair_indices], right_indices[pair_indices]
            is_eligible = self._select_eligible(left_indices, right, right_indices)
            distances = compute_distances(left_indices, right, right_indices)
            recomputed[pair_indices] = np.where(is_eligible, distances, np.inf)

            returned_pairs = left_indices * len(right) + right_indices
            right_values = right.vectors.values[: self.max_chunk_rows]
            for block in split_range(len(right_values), block_rows):
                raise_if_cancelled()
                if not len(active := np.flatnonzero(limits > -np.inf)):
                    break
                is_near = reference.find_candidates(left_values[active], right_values[block], limits[active])
                left_indices, right_indices = np.divmod(np.flatnonzero(is_near), is_near.shape[1])
                left_indices, right_indices = active[left_indices], block.start + right_indices
                is_new = self._select_eligible(left_indices, right, right_indices)
                is_new &= ~np.isin(left_indices * len(right) + right_indices, returned_pairs)
                if is_new.any():
                    left_indices, right_indices = left_indices[is_new], right_indices[is_new]
                    distances = compute_distances(left_indices, right, right_indices)
                    pairs = Matches(left_indices, right.row_ids[right_indices], distances)
                    false_negatives.append(pairs if k else pairs.take(distances <= limits[left_indices]))
                # Compacting at each doubling keeps the total cost linear.
                if sum(len(part.left_rows) for part in false_negatives) > 2 * len(false_negatives[0].left_rows):
                    false_negatives = [_select_nearest(false_negatives, k)]
                    limits = np.minimum(limits, self._compute_limits(false_negatives[0]))
        return BruteForceOutput(_select_nearest(false_negatives, k), recomputed, max_norms)

    def compute_tolerances(self, output: BruteForceOutput, pairs: Matches) -> Array:
        """Return the rounding tolerance of the distance of each of `pairs`."""
        reference, tolerances = create_reference(self.options.space), np.zeros(len(pairs.distances))
        for left_index, (start, count) in enumerate(zip(*pairs.find_ranges(np.arange(len(self.left))), strict=True)):
            get_tolerance = reference.get_tolerance(self.left.vectors.norms[left_index], output.max_norms[left_index])
            tolerances[start : start + count] = get_tolerance(pairs.distances[start : start + count])
        return tolerances

    def select_valid_pairs(self, output: BruteForceOutput) -> Array:
        """Return a mask of the returned pairs that are eligible, and have the distance that was reported."""
        distances = np.where(self.matches.distances == COPY_DISTANCE, 0, self.matches.distances)
        tolerances = self.compute_tolerances(output, self.matches._replace(distances=distances))
        return np.asarray(np.abs(output.recomputed_distances - distances) <= tolerances)


def _select_nearest(parts: Sequence[Matches], k: int | None) -> Matches:
    matches = Matches.concatenate(parts)
    matches = matches.take(np.lexsort((matches.distances, matches.left_rows)))
    return matches.take(matches.compute_ranks() <= k) if k else matches


def _scan_chunks(task: tuple[AuditSample, Store, list[Chunk]]) -> BruteForceOutput:
    sample, store, chunks = task
    return sample.scan_chunks(store, chunks)


def run_brute_force(executor: Executor, store: Store, sample: AuditSample, chunks: list[Chunk]) -> BruteForceOutput:
    """Run `AuditSample.scan_chunks` in parallel."""
    batches = batch_by_weight(chunks, lambda _: 1, max(len(chunks) / (_TASKS_PER_THREAD * executor.thread_count), 1))
    outputs = executor.map("audit", _scan_chunks, [(sample, store, batch) for batch in batches])
    false_negatives, recomputed, max_norms = zip(*outputs, strict=True)
    return BruteForceOutput(
        _select_nearest(false_negatives, sample.options.k), np.fmin.reduce(recomputed), np.max(max_norms, axis=0)
    )
