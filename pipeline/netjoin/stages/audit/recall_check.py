"""Validating a job's matches before they are written: the test of the mean recall, and the brute-force audit."""

import math
from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.errors import OptionError
from netjoin.execution import Executor
from netjoin.job.context import JobContext
from netjoin.job.memory_limits import get_max_checked_rows
from netjoin.job.query_sample import CheckedRows, QuerySample, SamplePurpose, draw_samples
from netjoin.job.random_streams import RandomStream, create_rng
from netjoin.job.strata.features import REFERENCE_ROW_COUNT, save_reference_points
from netjoin.job.strategy import TuningResult
from netjoin.planning import cost_model, recall_test
from netjoin.request.request import Request
from netjoin.stages.audit.brute_force import AuditSample
from netjoin.stages.audit.verdict import AuditReport, audit_sample
from netjoin.storage.chunks import Chunk
from netjoin_workers.methods.local_join import WorkCounters
from netjoin_workers.spaces.points import Points
from netjoin_workers.topk.matches import Matches

_AUDIT_WORK_FRACTION = 0.03  # of the job's work
_AUDIT_PAIR_DIVISOR = 4  # of `max_pairs`: the driver holds the audited matches, and their copies
_MIN_AUDITED_RIGHT_ROWS = 256


class ValidationSample(NamedTuple):
    """The left rows that validate one attempt. They are drawn before it, so that reduce can return their matches."""

    audit_points: Points
    recall_draws: list[Points]
    row_ids: Array  # of all of those, distinct and ascending


class RecallProof(NamedTuple):
    """The uniform sample that passed the test of the mean recall."""

    checked_rows: CheckedRows
    recalls: Array  # of the rows that have a true match
    probe_factor: float
    attempt_count: int


def _compute_audit_size(request: Request, job: JobContext, scored_pairs: int) -> cost_model.AuditSize:
    layout, has_prebuilt_shards = job.layout, job.prebuilt_shards is not None
    size = cost_model.compute_audit_size(
        request, scored_pairs, layout.code_width, _AUDIT_WORK_FRACTION, has_prebuilt_shards
    )
    max_row_count = max(int(layout.max_pairs / _AUDIT_PAIR_DIVISOR / max(layout.matches_per_row, 1)), 1)
    return size._replace(row_count=min(size.row_count, max_row_count))


def draw_validation_sample(
    executor: Executor, request: Request, job: JobContext, left: list[Chunk], tuning: TuningResult | None
) -> ValidationSample:
    """Draw the rows to audit. For an approximate search, also draw its recall check and store its reference points."""
    max_audit_rows = _compute_audit_size(request, job, job.plan.left_rows * job.plan.right_rows).row_count
    reference_row_count = min(REFERENCE_ROW_COUNT, get_max_checked_rows(job) // 2) if tuning else 0
    sizes = [max_audit_rows, *(tuning.draw_sizes if tuning else []), reference_row_count]
    *samples, reference_points = draw_samples(executor, job, left, sizes, SamplePurpose.VALIDATION)
    if tuning:
        save_reference_points(job, QuerySample.save(job, "reference", reference_points).load_queries())
    return ValidationSample(samples[0], samples[1:], np.unique(np.concatenate([rows.row_ids for rows in samples])))


def check_recall(
    executor: Executor,
    job: JobContext,
    tuning: TuningResult,
    sample: ValidationSample,
    matches: Matches,
    first_added_row: int | None,
    counters: WorkCounters,
) -> RecallProof | None:
    """Check one draw after another while the test can still pass. Return None if it does not."""
    target, risk = job.options.recall, recall_test.get_attempt_risk(job.attempt)
    assert target is not None
    checked_draws, recalls = [], np.empty(0)
    for draw_index, points in enumerate(sample.recall_draws):
        query_sample = QuerySample.save(job, f"check-{draw_index}", points)
        checked = query_sample.check_matches(executor, matches, first_added_row, counters)
        checked_draws.append(checked)
        recalls = np.append(recalls, checked.recalls[~np.isnan(checked.recalls)])
        if not len(recalls):
            continue
        if recall_test.passes(recalls, target, tuning.stake, risk):
            checked_rows = CheckedRows(*map(np.concatenate, zip(*checked_draws, strict=True)))
            return RecallProof(checked_rows, recalls, float(tuning.parameters.probe_factor), job.attempt + 1)
        final_row_count = len(recalls) * sum(tuning.draw_sizes) // sum(tuning.draw_sizes[: draw_index + 1])
        if not recall_test.can_still_pass(recalls, target, final_row_count, risk):
            break
    return None


def audit_matches(
    executor: Executor,
    request: Request,
    job: JobContext,
    right: list[Chunk],
    sample: ValidationSample,
    matches: Matches,
    scored_pairs: int,
) -> AuditReport:
    """Audit as many rows as a small fraction of the job's work allows. Raise if an exact or eps join fails."""
    row_count, right_fraction = _compute_audit_size(request, job, scored_pairs)
    points = sample.audit_points.take(np.unique(sample.audit_points.row_ids[:row_count], return_index=True)[1])
    right = [chunk for chunk in right if chunk.row_count]
    order = create_rng(job.options.seed, RandomStream.AUDIT_CHUNKS).permutation(len(right))
    chunks = [right[index] for index in np.sort(order[: max(1, round(right_fraction * len(right)))])]
    max_chunk_rows = job.plan.right_rows
    if len(chunks) == 1:
        max_chunk_rows = max(math.ceil(right_fraction * job.plan.right_rows), _MIN_AUDITED_RIGHT_ROWS)
    returned = matches.select_rows(points.row_ids)
    audited = AuditSample(job.options, job.predicates.operators, points, returned, max_chunk_rows)
    report = audit_sample(executor, job.store, audited, chunks)
    report["right_rows"] = sum(min(chunk.row_count, max_chunk_rows) for chunk in chunks)
    if report["right_rows"] < job.plan.right_rows:
        report["text"] = report["text"].replace(":", f" against {report['right_rows']:,} of the right rows:", 1)
    if report["passed"] or job.options.mode == "recall":
        return report
    if job.options.space.is_user_defined:
        raise OptionError(
            f"The metric failed the {report['text']}. It must give the same distance every time. If it does, "
            "it breaks the triangle inequality: give netjoin.metrics.Function(function, prune=False)."
        )
    raise AssertionError(
        f"Internal error: the {job.options.mode} join failed the {report['text']}. No output was written. "
        "Please report this bug."
    )
