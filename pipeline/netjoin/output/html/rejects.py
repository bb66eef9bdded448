"""The most frequent reasons among a result's rejects, counted in bounded memory."""

from typing import Any

import pyarrow as pa

from netjoin.errors import OutputError
from netjoin.output.format_v1 import ReportView
from netjoin.output.html.protocol import ReadableResult

_GROUP_KEYS = ["side", "reason"]
_MAX_CANDIDATES = 10_000  # a reason may quote a value, so there can be as many reasons as rows


def _count_reasons(result: ReadableResult, candidates: pa.Table | None) -> pa.Table | None:
    """Return side, reason, row_count and row_min, most frequent first. Counts are exact only with `candidates`."""
    totals = None
    for batch in result.iter_rejects():
        rows = (
            pa.table(batch)
            if candidates is None
            else pa.table(batch).join(candidates, _GROUP_KEYS, join_type="left semi")
        )
        counts = rows.group_by(_GROUP_KEYS, use_threads=False).aggregate([("row", "count"), ("row", "min")])
        if totals is not None:
            groups = pa.concat_tables([totals, counts]).group_by(_GROUP_KEYS, use_threads=False)
            counts = groups.aggregate([("row_count", "sum"), ("row_min", "min")]).rename_columns(counts.column_names)
        totals = counts.sort_by([("row_count", "descending"), ("row_min", "ascending")])[:_MAX_CANDIDATES]
    return totals


def summarize_rejects(result: ReadableResult, max_reasons: int) -> dict[str, Any]:
    """Return the most frequent reasons and the count of the other rows, or the error that prevents reading them."""
    try:
        totals = _count_reasons(result, None)
        if totals is not None and len(totals) == _MAX_CANDIDATES:
            totals = _count_reasons(result, totals.select(_GROUP_KEYS))
    except OutputError as error:  # the directory was moved without its rejects
        return {"error": str(error)}
    reasons = [] if totals is None else totals[:max_reasons].to_pylist()
    other_row_count = ReportView(result.report).rejected_row_count - sum(reason["row_count"] for reason in reasons)
    return {"error": None, "reasons": reasons, "other_row_count": other_row_count}
