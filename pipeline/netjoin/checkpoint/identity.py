"""A job's identity, which consists of its options and its inputs."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import xxhash

from netjoin.common import files
from netjoin.common.uris import get_address, redact
from netjoin.errors import OutputError
from netjoin.inputs import Source
from netjoin.inputs.identity import describe_files, is_same_input
from netjoin.job.batch_reader import BatchReader
from netjoin.output import Destination
from netjoin.request.request import Request
from netjoin_workers.spaces.base import Side

JobIdentity = dict[str, Any]  # "options" and "inputs", as in a report

# Stored digests depend on these, so they are constants and do not follow the memory limit or the thread count.
_DIGEST_BATCH_ROWS = 1 << 13
_DIGEST_BATCH_VALUES = 1 << 19


def compute_job_identity(request: Request, with_digests: bool) -> JobIdentity:
    """Identify input files by size and modification time, and in-memory inputs by a digest if `with_digests`."""

    def identify_input(side: Side, source: Source) -> dict[str, Any]:
        if source.stamp is not None:
            return describe_files(source)
        return {
            "digest": _compute_digest(source, BatchReader.from_request(request, side).columns) if with_digests else None
        }

    left = identify_input("left", request.left)
    inputs = {"left": left, "right": left if request.has_identical_sides else identify_input("right", request.right)}
    identity: JobIdentity = json.loads(json.dumps({"options": request.to_spec(), "inputs": inputs}))
    return identity


def _compute_digest(source: Source, columns: list[str]) -> str:
    """Return a digest of the vectors, the rejected rows and `columns` of an in-memory input."""
    digest = xxhash.xxh3_128()
    batch_rows = min(_DIGEST_BATCH_ROWS, _DIGEST_BATCH_VALUES // (source.dimensions or 1) or 1)
    for piece in source.split_into_pieces(batch_rows):
        for batch in piece.read_batches(columns, batch_rows):
            arrays = batch.values.byte_view if source.vectors.is_ragged else [batch.values]
            digest.update(repr((batch.values.dtype.str, arrays[0].shape, batch.rejected)).encode())
            for array in arrays:
                digest.update(array.data)
            for carried in batch.carried.combine_chunks().to_batches():
                digest.update(carried.serialize())
                for column in carried.columns:
                    if pa.types.is_dictionary(column.type):
                        digest.update(pa.record_batch([column.dictionary], ["values"]).serialize())
    return digest.hexdigest()


def is_already_published(destination: Destination, identity: JobIdentity) -> bool:
    """Return True if `out` holds this job's result, and False if the job must be resumed.

    Raise OutputError if the result or the unfinished work belongs to another job.
    """
    report = destination.existing_report
    unfinished_job = destination.unfinished_job
    out = redact(destination.path)
    unfinished_differences = _find_differences(unfinished_job, identity) if unfinished_job else []
    if unfinished_job and not unfinished_differences and (report is None or unfinished_job["overwrite"]):
        if unfinished_job["scratch"] == get_address(destination.scratch_directory):
            destination.overwrite = unfinished_job["overwrite"]
            return False
        raise OutputError(
            f"The unfinished job for {out} has its scratch files in {unfinished_job['scratch']}. "
            "Pass the same `work_dir` to resume it, or set `overwrite` to restart it."
        )
    if report is None:
        raise OutputError(
            f"Another job for {out} is unfinished, and differs in: {', '.join(unfinished_differences)}. "
            "Rerun that job to resume it, set `overwrite` to discard it, or choose another `out`."
        )
    if differences := _find_differences(report, identity):
        raise OutputError(
            f"{out} holds the result of another job, which differs in: {', '.join(differences)}. "
            "Set `overwrite`, or choose another `out`."
        )
    if not unfinished_differences:
        destination.unfinished_job = None  # it stopped immediately after publishing
    return True


def record_unfinished_job(destination: Destination, identity: JobIdentity) -> None:
    """Record the job as unfinished, so that its work is kept after a failure."""
    settings = {"overwrite": destination.overwrite, "scratch": get_address(destination.scratch_directory)}
    with files.record_checksums(None):
        destination.write_job_record(identity | settings)


def _find_differences(stored: Mapping[str, Any], current: JobIdentity) -> list[str]:
    """Return the names of the options and inputs that differ, for a message."""
    options = [name for name, value in current["options"].items() if stored["options"].get(name) != value]
    inputs = [
        f"the {side} input"
        for side, description in current["inputs"].items()
        if not is_same_input(stored["inputs"][side], description)
    ]
    return options + inputs
