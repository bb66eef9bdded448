"""Stage a result in a sibling directory of `out`, and publish it when it is complete."""

import json
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

import pyarrow as pa

from netjoin.common import files
from netjoin.common.permissions import limit_permissions
from netjoin.common.uris import Location, get_sibling_path, join_path, make_absolute, redact
from netjoin.errors import OutputError
from netjoin.output.manifest import Manifest, read_manifest, write_manifest
from netjoin.output.rejects import get_legacy_rejects_path, get_rejects_path, read_rejects_id, write_rejects
from netjoin.output.safety_checks import check_no_overlap
from netjoin.output.temporary import SCRATCH_PREFIX

JOB_RECORD_FILE = "job.json"
# The entries of the state directory that a job may delete.
STATE_ENTRY_PATTERN = re.compile(rf"job\.json|\w+\.(staging|rejects)|{SCRATCH_PREFIX}\w+|\.\w+\.draft")


class Destination(ABC):
    """A job's exclusive lock on `out`, as a context manager.

    The state directory, `_OUT.netjoin`, holds the lock, the job record, the staging directory and, without a
    `work_dir`, the scratch directory. Exiting deletes these unless the job is recorded as unfinished.
    """

    def __init__(self, path: str, input_paths: Sequence[str], overwrite: bool, work_dir: Location | None) -> None:
        self.path = path
        self.overwrite = overwrite
        self.existing_report: dict[str, Any] | None = None
        """The report of the result that `out` already holds."""
        self.unfinished_job: dict[str, Any] | None = None
        """The record of the job whose files are in the scratch and staging directories."""
        self.is_durable = True
        """Whether the result is synced before it is published. A temporary result need not be."""
        self._input_paths = input_paths
        self._state_directory = get_sibling_path(path, ".netjoin")
        self._scratch_parent = self._state_directory if work_dir is None else make_absolute(work_dir, "work_dir")
        self._job_record_path = join_path(self._state_directory, JOB_RECORD_FILE)
        # Each restart uses new directory names, so that a task of an earlier job that still runs cannot write there.
        self._job_id = uuid.uuid4().hex

    @property
    def scratch_directory(self) -> str:
        return join_path(self._scratch_parent, SCRATCH_PREFIX + self._job_id)

    @property
    def staging_directory(self) -> str:
        return join_path(self._state_directory, f"{self._job_id}.staging")

    def __enter__(self) -> Self:
        with (
            files.wrap_os_errors("prepare", self.path, "Choose another `out` or `work_dir`."),
            ExitStack() as stack,
        ):
            check_no_overlap(self.path, self._state_directory, self.scratch_directory, self._input_paths)
            self._acquire_lock(stack)
            self._read_job_record()
            stack.callback(self._clean_up)
            self._recover_publication()
            if (manifest := self._inspect_output()) is not None:
                if not self.overwrite and not self.unfinished_job:
                    manifest.check_parts()
                self.existing_report = manifest.report
            if self.unfinished_job is None:
                self.discard_unfinished_job()
            self._make_directories()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def discard_unfinished_job(self) -> None:
        """Delete the files of an earlier job, and create empty scratch and staging directories."""
        self.unfinished_job = None
        self._delete_job_files()
        self._job_id = uuid.uuid4().hex
        self.write_job_record(None)
        self._make_directories()

    def write_job_record(self, job: dict[str, Any] | None) -> None:
        """Record `job` as unfinished, which keeps its files for a later run. None clears the record."""
        self._check_lock()
        files.write_bytes(self._job_record_path, json.dumps({"name": self._job_id, "job": job}).encode())
        self.unfinished_job = job

    def publish_result(self, schema: pa.Schema, report: dict[str, Any], rejects: Iterable[pa.Table] = ()) -> None:
        """Add a manifest to the staged parts and make them the result. `rejects` is consumed once, as a stream."""
        rejects_path = get_rejects_path(self.path)
        rejects_id = uuid.uuid4().hex
        with files.wrap_os_errors("publish", self.path, "Check the directory's permissions and free space."):
            self._check_lock()
            has_rejects = write_rejects(self._get_staged_rejects_path(rejects_id), rejects, rejects_id)
            if has_rejects and files.exists(rejects_path) and read_rejects_id(rejects_path) is None:
                raise OutputError(f"netjoin did not write {redact(rejects_path)}. Move it, or choose another `out`.")
            write_manifest(self.staging_directory, schema, report, rejects_id if has_rejects else None)
            previous = self._inspect_output()  # again, because files may have been added while the job ran
            if previous is not None and not self.overwrite:
                raise OutputError(
                    f"{redact(self.path)} already holds a result. Set `overwrite`, or choose another `out`."
                )
            self._replace_output()
            self.unfinished_job = None
            self._recover_publication()
            legacy_path = get_legacy_rejects_path(self.path)
            if previous and previous.rejects_id and read_rejects_id(legacy_path) == previous.rejects_id:
                files.delete_file(legacy_path)
            with suppress(OutputError):  # so that a job that is killed during its clean-up is not resumed
                self.write_job_record(None)

    def _get_staged_rejects_path(self, rejects_id: str) -> str:
        return join_path(self._state_directory, f"{rejects_id}.rejects")

    def _create_locked_error(self) -> OutputError:
        return OutputError(f"Another job is writing {redact(self.path)}. Wait for it, or choose another `out`.")

    def _read_job_record(self) -> None:
        with suppress(ValueError, KeyError, TypeError):  # without a valid record, the job's files are unusable
            if files.exists(self._job_record_path):
                record = json.loads(files.read_bytes(self._job_record_path))
                self._job_id, self.unfinished_job = uuid.UUID(hex=record["name"]).hex, record["job"]

    def _make_directories(self) -> None:
        files.make_directory(self.staging_directory)
        files.make_private_directory(self.scratch_directory)

    def _recover_publication(self) -> None:
        """Complete or roll back a publication that stopped at any point, including that of the rejects."""
        self._recover_replacement()
        manifest = read_manifest(self.path)
        if manifest is None:
            return
        rejects_path = get_rejects_path(self.path)
        staged_path = manifest.rejects_id and self._get_staged_rejects_path(manifest.rejects_id)
        if staged_path and files.exists(staged_path):
            self._check_lock()
            limit_permissions(staged_path, self.path)
            files.move_file(staged_path, rejects_path)
        elif read_rejects_id(rejects_path) not in (None, manifest.rejects_id):
            self._check_lock()
            files.delete_file(rejects_path)

    def _clean_up(self) -> None:
        with suppress(OSError, OutputError):  # the next job deletes what this one cannot
            self._check_lock()
            self._recover_publication()
            if self.unfinished_job is None:
                self._delete_job_files()

    def _delete_job_files(self) -> None:
        entries = files.list_directory(self._state_directory)
        self._check_lock()  # after listing, so that `entries` has nothing that a later job created
        files.remove_directory(self.scratch_directory)
        for name, entry in entries.items():
            if STATE_ENTRY_PATTERN.fullmatch(name):
                (files.delete_file if entry.is_file else files.remove_directory)(join_path(self._state_directory, name))

    def _inspect_output(self) -> Manifest | None:
        """Return the manifest of `out`, if it has one. Raise OutputError if `out` holds foreign files."""
        manifest = read_manifest(self.path)
        self._check_output_files(manifest.file_names if manifest else set())
        return manifest

    @abstractmethod
    def _check_output_files(self, manifest_names: set[str]) -> None:
        """Raise OutputError if `out` holds a file that netjoin did not write."""

    @abstractmethod
    def _acquire_lock(self, stack: ExitStack) -> None:
        """Exclude other jobs until `stack` closes."""

    @abstractmethod
    def _check_lock(self) -> None:
        """Raise OutputError if another job has acquired the lock."""

    @abstractmethod
    def _replace_output(self) -> None:
        """Replace the content of `out` with that of the staging directory."""

    @abstractmethod
    def _recover_replacement(self) -> None:
        """Clean up after `_replace_output`, which may have stopped at any point."""
