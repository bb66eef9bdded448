"""Deciding whether sampled rows meet the guarantee, from the output of the brute force."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.execution import Executor
from netjoin.job.results import OMITTED
from netjoin.planning import recall_test
from netjoin.request.options import Options
from netjoin.stages.audit.brute_force import AuditSample, run_brute_force
from netjoin.storage import Store
from netjoin.storage.chunks import Chunk
from netjoin_workers.spaces import create_reference
from netjoin_workers.spaces.references.base import Tolerance
from netjoin_workers.topk.collectors import COPY_DISTANCE

type AuditReport = dict[str, Any]
"""The value of `report["audit"]`, and of `netjoin.audit`."""

_FALSE_ALARM_RISK = 0.001  # of failing a join whose mean recall meets the target
_UNDERFLOW_TOLERANCE = 1e-319
_EPS_ROUNDING = 1e-9


class _RowVerdict(NamedTuple):
    recall: float  # NaN without a true match
    worst_ratio: float  # of a returned distance to the true one at its rank
    meets_guarantee: bool  # of an exact or eps join


def create_empty_report() -> AuditReport:
    return {"rows": 0, "recall": 1.0, "worst_ratio": 1.0, "passed": True, "text": "nothing to audit"}


def get_eps_factor(options: Options) -> float:
    """Return the factor by which a returned distance may exceed the true one."""
    return (1 + options.eps) * (1 + _EPS_ROUNDING) if options.eps else 1.0


def is_certainly_within(distances: Array, tolerances: Array, limits: Array | float) -> Array:
    """Return a mask of the distances within `limits` despite rounding. A copy is within a limit of 0."""
    return np.asarray(distances + tolerances <= limits + _UNDERFLOW_TOLERANCE)


def _evaluate_row(options: Options, returned: Array, missed: Array, get_tolerance: Tolerance) -> _RowVerdict:
    """Evaluate one row from its ascending `returned` distances, and those of its false negatives."""
    missed = missed[is_certainly_within(missed, get_tolerance(missed), options.max_distance)]
    if options.dedup:  # the copies of a linked row need no link
        missed = np.array(
            [value for value in np.unique(missed) if not (np.abs(returned - value) <= get_tolerance(value)).any()]
        )
    expected = np.sort(np.append(returned, missed))[: options.k]
    if not len(expected):
        return _RowVerdict(np.nan, 1.0, True)
    paired = expected[: len(returned)]
    is_worse = returned > paired + get_tolerance(paired)
    with np.errstate(divide="ignore"):
        worst_ratio = float((returned[is_worse] / paired[is_worse]).max(initial=1.0))
    # With eps, only the true matches within radius / (1 + eps) are required.
    eps_factor = get_eps_factor(options)
    is_required = expected <= (options.max_distance / eps_factor if options.eps else np.inf)
    is_too_far = returned > paired * eps_factor + get_tolerance(paired)
    meets_guarantee = not (is_required[len(returned) :].any() or is_too_far[is_required[: len(returned)]].any())
    hit_count = np.count_nonzero(returned <= expected[-1] + get_tolerance(expected[-1]))
    return _RowVerdict(float(hit_count / len(expected)), worst_ratio, meets_guarantee)


def create_audit_report(
    recalls: Array,
    target_recall: float | None,
    meets_guarantee: bool | np.bool_,
    distances_match: bool | np.bool_,
    worst_ratio: float | None = None,
) -> AuditReport:
    """Summarise each row's recall, or NaN. With a `target_recall` those decide, and otherwise `meets_guarantee`."""
    row_count = len(recalls)
    recalls = np.ones(1) if np.isnan(recalls).all() else recalls[~np.isnan(recalls)]
    if target_recall is not None:  # a few rows cannot refute a mean, so only a significant shortfall fails
        meets_guarantee = not recall_test.is_mean_below(recalls, target_recall, _FALSE_ALARM_RISK)
    text = f"audit of {row_count:,} rows: recall {recalls.mean():.4f}"
    if worst_ratio:
        text += f", worst ratio {worst_ratio:.4f}"
    if not distances_match:
        text += "; distances differ from the inputs'"
    elif not meets_guarantee:
        text += "; the guarantee is violated"
    return {
        "rows": row_count,
        "recall": float(recalls.mean()),
        "worst_ratio": worst_ratio,
        "passed": bool(meets_guarantee and distances_match),
        "text": text,
    }


def audit_sample(executor: Executor, store: Store, sample: AuditSample, chunks: list[Chunk]) -> AuditReport:
    """Compare the sample's matches with a brute force over the right rows of `chunks`."""
    if len(omitted := sample.matches.left_rows[sample.matches.right_rows == OMITTED]):
        if not len(indices := np.delete(np.arange(len(sample.left)), omitted)):
            return create_empty_report()
        sample = replace(sample, left=sample.left.take(indices), matches=sample.matches.select_rows(indices))
    options, matches, output = sample.options, sample.matches, run_brute_force(executor, store, sample, chunks)
    is_unread = np.isnan(output.recomputed_distances)
    is_valid = (is_unread | sample.select_valid_pairs(output)) & (matches.distances <= options.max_distance)
    reported = np.where(matches.distances == COPY_DISTANCE, 0, matches.distances)
    distances = np.where(is_unread, reported, output.recomputed_distances)
    indices, false_negatives = np.arange(len(sample.left)), output.false_negatives
    returned_by_row = np.split(distances, matches.find_ranges(indices)[0][1:])
    missed_by_row = np.split(false_negatives.distances, false_negatives.find_ranges(indices)[0][1:])
    tolerances = map(
        create_reference(options.space).get_tolerance, sample.left.vectors.norms, output.max_norms, strict=True
    )
    verdicts = [
        _evaluate_row(options, np.sort(returned), missed, get_tolerance)
        for returned, missed, get_tolerance in zip(returned_by_row, missed_by_row, tolerances, strict=True)
    ]
    recalls, ratios, meets_guarantee = map(np.array, zip(*verdicts, strict=True))
    worst_ratio = float(ratios.max()) if not options.space.is_signed and np.isfinite(ratios).all() else None
    return create_audit_report(recalls, options.recall, meets_guarantee.all(), is_valid.all(), worst_ratio)
