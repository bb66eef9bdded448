"""Result format 1: every file name, metadata key and report key that readers of a stored result depend on.

    OUT/part-000000.parquet, ...   the rows, with the columns in `schema.py`
    OUT/_report.parquet            no rows; its footer holds the manifest and the report as JSON
    OUT/_SUCCESS                   empty
    OUT/INCOMPLETE.parquet         only on an object store, while the result is being replaced
    _OUT.rejects.parquet           the rejected rows, if any

The strings in this module are on users' disks, so they cannot change. The Python names can.
"""

import json
import re
import uuid
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from netjoin.common.uris import redact
from netjoin.errors import OutputError

FORMAT_VERSION = 1

PART_FILE_TEMPLATE = "part-{index:06d}.parquet"
PART_FILE_PATTERN = re.compile(r"part-[0-9]{6,}\.parquet")
REPORT_FILE = "_report.parquet"
SUCCESS_FILE = "_SUCCESS"
INCOMPLETE_FILE = "INCOMPLETE.parquet"
MANIFEST_METADATA_KEY = b"netjoin"

REJECTS_SUFFIX = ".rejects.parquet"
REJECTS_ID_METADATA_KEY = b"netjoin rejects"
REJECTS_SCHEMA = pa.schema([("side", pa.string()), ("row", pa.int64()), ("reason", pa.string())])


class PartEntry(NamedTuple):
    """The manifest's description of one part file."""

    file_name: str
    row_count: int
    byte_count: int
    footer_digest: str | None  # netjoin 0.3.0 stored none


class ManifestRecord(NamedTuple):
    """The content of the report file's footer."""

    parts: list[PartEntry]
    report: dict[str, Any]
    rejects_id: str | None  # also in the footer of the rejects file; None if there are no rejects


def encode_manifest(record: ManifestRecord) -> str:
    parts = [
        {"name": part.file_name, "rows": part.row_count, "bytes": part.byte_count, "footer_digest": part.footer_digest}
        for part in record.parts
    ]
    return json.dumps(
        {
            "format": FORMAT_VERSION,
            "manifest": parts,
            "report": record.report,
            "rejects": record.rejects_id,
            "generation": uuid.uuid4().hex,  # gives each publication a different checksum
        }
    )


def decode_manifest(stored: dict[str, Any], directory: str) -> ManifestRecord:
    """Convert the parsed JSON of the result in `directory`. Raise OutputError for another format version."""
    if stored["format"] != FORMAT_VERSION:
        raise OutputError(
            f"The result in {redact(directory)} has format {stored['format']}, and this netjoin reads format "
            f"{FORMAT_VERSION}. Upgrade netjoin."
        )
    parts = [
        PartEntry(part["name"], part["rows"], part["bytes"], part.get("footer_digest")) for part in stored["manifest"]
    ]
    return ManifestRecord(parts, stored["report"], stored.get("rejects"))


class _ReportKey[Value]:
    """A read-only attribute of ReportView, stored under a dotted path of keys."""

    def __init__(self, path: str) -> None:
        self._keys = path.split(".")

    def __get__(self, view: ReportView, owner: type | None = None) -> Value:
        value: Any = view.report
        for key in self._keys:
            value = value[key]
        return value  # type: ignore[no-any-return]


@dataclass(frozen=True)
class ReportView:
    """Typed access to the report keys that the summary, the matrices and the HTML page read."""

    report: dict[str, Any]

    inputs = _ReportKey[dict[str, Any]]("inputs")
    options = _ReportKey[dict[str, Any]]("options")
    k = _ReportKey[int | None]("options.k")
    metric = _ReportKey[str]("options.metric")
    join_type = _ReportKey[str]("options.how")
    is_self_join = _ReportKey[bool]("options.self_join")
    dedup_options = _ReportKey[object]("options.dedup")  # None for a join

    left_row_count = _ReportKey[int]("rows.left")
    right_row_count = _ReportKey[int]("rows.right")
    pair_count = _ReportKey[int]("rows.pairs")
    unmatched_row_count = _ReportKey[int]("rows.unmatched")
    rejected_row_count = _ReportKey[int]("rows.rejected")
    dropped_row_count = _ReportKey[int]("rows.dropped")  # only for dedup

    guarantee_text = _ReportKey[str]("promise.text")
    audit_text = _ReportKey[str]("audit.text")
    audit_row_count = _ReportKey[int]("audit.rows")
    audit_passed = _ReportKey[bool]("audit.passed")

    total_seconds = _ReportKey[float]("seconds")
    seconds_by_stage = _ReportKey[dict[str, float]]("stages")

    # Empty if a side had no rows. The keys below it then do not apply.
    plan = _ReportKey[dict[str, Any] | None]("plan")
    method = _ReportKey[str]("plan.method")
    query_shard_count = _ReportKey[int]("work.query_shards")
    data_shard_count = _ReportKey[int]("work.data_shards")
    searched_shard_pairs = _ReportKey[int]("work.shard_pairs_run")
    skipped_shard_pairs = _ReportKey[int]("work.shard_pairs_skipped")
    scored_pairs = _ReportKey[int]("work.distances_scored")
    skipped_pairs = _ReportKey[int]("work.distances_skipped")
    exact_distances = _ReportKey[int]("work.distances_measured")

    # Empty if the planner took no sample.
    sample_statistics = _ReportKey[dict[str, Any] | None]("plan.measures")
    sample_row_count = _ReportKey[int]("plan.measures.rows")
    leaf_skew = _ReportKey[float]("plan.measures.skew")
    duplicate_fraction = _ReportKey[float]("plan.measures.copies")
    intrinsic_dimension = _ReportKey[float]("plan.measures.intrinsic_dimension")
