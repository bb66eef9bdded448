"""Auditing each type of result. Only inner and left joins keep all their pairs, so the others need other rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.execution import Executor
from netjoin.inputs.columns.numeric import view_as_numpy
from netjoin.output.parts import Part, read_part
from netjoin.request.keep import get_keep_key
from netjoin.request.request import Request
from netjoin.stages.audit.brute_force import AuditSample, PairFilter, run_brute_force
from netjoin.stages.audit.verdict import (
    AuditReport,
    audit_sample,
    create_audit_report,
    get_eps_factor,
    is_certainly_within,
)
from netjoin.storage import Store
from netjoin.storage.chunks import Chunk, gather_rows, read_carried
from netjoin_workers.core.batching import split_range
from netjoin_workers.spaces.points import Points
from netjoin_workers.topk.matches import Matches

_ROWS_PER_BATCH = 1024  # of one brute force, which holds their k + 1 neighbours


class _MatchMasks(NamedTuple):
    """Whether each row has a match, as far as rounding allows that to be decided."""

    possible: Array
    certain: Array
    required: Array  # certain, and not excused by eps


@dataclass(frozen=True)
class ResultAuditor:
    """Audits the output `parts` of `request` against the chunks of its inputs."""

    executor: Executor
    store: Store
    request: Request
    left: list[Chunk]
    right: list[Chunk]
    parts: Sequence[Part]

    def audit_rows(self, points: Points) -> AuditReport:
        """Audit the left rows `points`, which must ascend."""
        options = self.request.options
        if options.dedup:
            return self._audit_dedup(points)
        if options.how in ("semi", "anti"):
            return self._audit_semi_join(points)
        matches = Matches(*self._read_output(points, "left_row", "right_row", "distance")).select_rows(points.row_ids)
        if options.how == "mutual" and options.k:
            return self._audit_mutual_join(points, matches, options.k)
        sample = self._create_sample(points, options.k, matches)
        return audit_sample(self.executor, self.store, sample, self._nonempty_right)

    def _audit_semi_join(self, points: Points) -> AuditReport:
        options, has_match = self.request.options, self._find_match_masks(points)
        is_matched = np.isin(points.row_ids, self._read_output(points, "left_row")[0]) == (options.how == "semi")
        recalls = np.where(is_matched | has_match.certain, is_matched, np.nan)
        meets_guarantee, distances_match = is_matched[has_match.required].all(), has_match.possible[is_matched].all()
        return create_audit_report(recalls, options.recall, meets_guarantee, distances_match)

    def _audit_mutual_join(self, points: Points, matches: Matches, k: int) -> AuditReport:
        options, eps_factor = self.request.options, get_eps_factor(self.request.options)
        expected, expected_tolerances = self._find_nearest(points, k + 1)
        is_valid, tolerances = self._validate_pairs(points, matches)
        matches, tolerances = matches.take(is_valid), tolerances[is_valid]
        right_rows = np.union1d(expected.right_rows, matches.right_rows)
        swapped = replace(self, request=self.request.swap_sides(), left=self.right, right=self.left)
        left_cutoffs, right_cutoffs = _get_cutoffs(expected, len(points), k), swapped._compute_cutoffs(right_rows, k)

        def get_pair_cutoffs(pairs: Matches) -> Array:
            """Return the k-th and the next distance, each from the row of the pair that has the lower one."""
            right_indices = np.searchsorted(right_rows, pairs.right_rows)
            return np.asarray(np.minimum(left_cutoffs[pairs.left_rows], right_cutoffs[right_indices]).T)

        # A tie at rank k may go either way.
        kth_distances, next_distances = get_pair_cutoffs(expected)
        upper_bounds = expected.distances + 2 * expected_tolerances
        is_certain = upper_bounds < next_distances
        is_certain &= is_certainly_within(expected.distances, expected_tolerances, options.max_distance)
        is_required = is_certain
        if options.eps:
            is_required = upper_bounds * eps_factor < np.minimum(kth_distances, options.max_distance)
        stride = int(right_rows.max(initial=0)) + 1
        is_missed = ~np.isin(
            expected.left_rows * stride + expected.right_rows, matches.left_rows * stride + matches.right_rows
        )
        lower_bounds, cutoffs = matches.distances - 2 * tolerances, get_pair_cutoffs(matches)[0]
        hit_counts = np.bincount(matches.left_rows[lower_bounds <= cutoffs], minlength=len(points))
        pair_counts = hit_counts + np.bincount(expected.left_rows[is_certain & is_missed], minlength=len(points))
        recalls = np.where(pair_counts, hit_counts / np.maximum(pair_counts, 1), np.nan)
        is_within_eps = not is_missed[is_required].any() and (lower_bounds <= cutoffs * eps_factor).all()
        distances_match = is_valid.all() and (matches.distances <= options.max_distance).all()
        return create_audit_report(recalls, None, options.recall is not None or is_within_eps, distances_match)

    def _audit_dedup(self, points: Points) -> AuditReport:
        options, ranks = self.request.options, self._compute_keep_ranks()
        groups = np.concatenate([_read_columns(part, ["group"])[0] for part in self.parts])
        row_ids, kept_rows, distances = self._read_output(points, "row", "group", "distance")
        is_dropped = row_ids != kept_rows

        def is_kept_earlier(left_rows: Array, right_rows: Array) -> Array:
            return np.asarray((ranks[right_rows] < ranks[left_rows]) & (groups[right_rows] == right_rows))

        links = Matches(np.flatnonzero(is_dropped), kept_rows[is_dropped], distances[is_dropped])
        distances_match = self._validate_pairs(points, links, is_kept_earlier)[0].all()
        if options.dedup and options.dedup.groups == "greedy":
            distances_match &= not (distances > options.max_distance).any()
            missed = self._find_match_masks(
                points, lambda left, right: is_kept_earlier(left, right) & (groups[left] == left)
            )
        else:  # a dropped row's path to its kept row begins with a neighbour in the same group
            linked = self._find_match_masks(points, lambda left, right: groups[left] == groups[right])
            distances_match &= linked.possible[is_dropped].all()
            missed = self._find_match_masks(points, lambda left, right: groups[left] != groups[right])
        recalls = np.where(is_dropped | missed.certain, ~missed.certain, np.nan)
        meets_guarantee = options.recall is not None or not missed.required.any()
        return create_audit_report(recalls, None, meets_guarantee, distances_match)

    def _compute_keep_ranks(self) -> Array:
        """Return each row's rank in the order of `keep`."""
        import pyarrow.compute as pc

        if (key := get_keep_key(self.request.options.dedup, self.request.left)) is None:
            return np.arange(self.request.left.row_count)
        keys = key.compute_keys(read_carried(self.store, self.left, [key.column]).column(0))
        return view_as_numpy(pc.rank(keys, key.direction, tiebreaker="first"))

    @property
    def _nonempty_right(self) -> list[Chunk]:
        return [chunk for chunk in self.right if chunk.row_count]

    def _read_output(self, points: Points, *names: str) -> list[Array]:
        """Return the columns `names` of the output rows whose first such column is a row ID of `points`."""
        tables = self.executor.map("look up", _select_part_rows, [(part, names, points.row_ids) for part in self.parts])
        return list(map(np.concatenate, zip(*tables, strict=True)))

    def _create_sample(
        self, points: Points, k: int | None, matches: Matches, pair_filter: PairFilter | None = None
    ) -> AuditSample:
        options = replace(self.request.options, k=k, dedup=None)
        return AuditSample(options, self.request.predicates.operators, points, matches, pair_filter=pair_filter)

    def _validate_pairs(
        self, points: Points, matches: Matches, pair_filter: PairFilter | None = None
    ) -> tuple[Array, Array]:
        """Return a mask of the pairs that are eligible and have their true distance, and each pair's tolerance."""
        sample = replace(self._create_sample(points, None, matches, pair_filter), max_chunk_rows=0)
        output = run_brute_force(self.executor, self.store, sample, self._nonempty_right)
        return sample.select_valid_pairs(output), sample.compute_tolerances(output, matches)

    def _find_nearest(self, points: Points, k: int, pair_filter: PairFilter | None = None) -> tuple[Matches, Array]:
        """Return the true k nearest neighbours, and the tolerances of their distances."""
        sample = self._create_sample(points, k, Matches.concatenate([]), pair_filter)
        output = run_brute_force(self.executor, self.store, sample, self._nonempty_right)
        return output.false_negatives, sample.compute_tolerances(output, output.false_negatives)

    def _find_match_masks(self, points: Points, pair_filter: PairFilter | None = None) -> _MatchMasks:
        (indices, _, distances), tolerances = self._find_nearest(points, 1, pair_filter)
        radius, eps_factor = self.request.options.max_distance, get_eps_factor(self.request.options)
        masks = _MatchMasks(*np.zeros((3, len(points)), bool))
        masks.possible[indices] = distances - tolerances <= radius
        masks.certain[indices] = is_certainly_within(distances, tolerances, radius)
        masks.required[indices] = is_certainly_within(distances, tolerances, radius / eps_factor)
        return masks

    def _compute_cutoffs(self, row_ids: Array, k: int) -> Array:
        """Return the k-th and the next distance of the ascending left rows `row_ids`, with shape (rows, 2)."""
        cutoffs = np.empty((len(row_ids), 2))
        for batch in split_range(len(row_ids), _ROWS_PER_BATCH):
            points = gather_rows(self.executor, self.store, self.left, row_ids[batch])
            cutoffs[batch] = _get_cutoffs(self._find_nearest(points, k + 1)[0], len(points), k)
        return cutoffs


def _get_cutoffs(nearest: Matches, row_count: int, k: int) -> Array:
    """Return the distances at ranks k and k + 1, or inf, with shape (row_count, 2)."""
    cutoffs, ranks = np.full((row_count, 2), np.inf), nearest.compute_ranks()
    mask = ranks >= k
    cutoffs[nearest.left_rows[mask], ranks[mask] - k] = nearest.distances[mask]
    return cutoffs


def _read_columns(part: Part, names: Sequence[str]) -> list[Array]:
    return [view_as_numpy(column.combine_chunks()) for column in read_part(part, names).drop_null().columns]


def _select_part_rows(task: tuple[Part, Sequence[str], Array]) -> list[Array]:
    part, names, row_ids = task
    columns = _read_columns(part, names)
    mask = np.isin(columns[0], row_ids)
    return [column[mask] for column in columns]
