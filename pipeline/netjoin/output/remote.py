"""Publication on an object store, which has no rename and no lock."""

from contextlib import ExitStack, suppress
from typing import override

from netjoin.common import files
from netjoin.common.uris import join_path, redact, resolve_filesystem, split_path
from netjoin.errors import OutputError
from netjoin.output.destination import JOB_RECORD_FILE, STATE_ENTRY_PATTERN, Destination
from netjoin.output.format_v1 import INCOMPLETE_FILE, PART_FILE_PATTERN, REPORT_FILE, SUCCESS_FILE
from netjoin.output.lease import LEASE_PREFIX, Lease
from netjoin.output.parts import list_part_files
from netjoin.output.safety_checks import check_no_foreign_files

# Not valid Parquet, so that any reader of the directory fails while the marker exists.
_INCOMPLETE_CONTENT = b"netjoin has not finished writing this directory. Run the join again to complete it.\n"


class RemoteDestination(Destination):
    @override
    def _check_output_files(self, manifest_names: set[str]) -> None:
        if files.exists(join_path(self.path, INCOMPLETE_FILE)):
            fixed_names = (INCOMPLETE_FILE, REPORT_FILE, SUCCESS_FILE)
            check_no_foreign_files(self.path, lambda name: name in fixed_names or PART_FILE_PATTERN.fullmatch(name))
        else:
            check_no_foreign_files(self.path, lambda name: name in manifest_names)

    @override
    def _acquire_lock(self, stack: ExitStack) -> None:
        if not split_path(self.path)[1] or "/" not in resolve_filesystem(self.path)[1]:
            raise OutputError(
                f"`out` ({redact(self.path)}) is the root of a bucket or container. Choose a directory inside it."
            )
        directory = self._state_directory
        has_marker = any(
            name == JOB_RECORD_FILE or name.startswith(LEASE_PREFIX) for name in files.list_directory(directory)
        )
        check_no_foreign_files(
            directory,
            lambda name: has_marker and (name.startswith(LEASE_PREFIX) or STATE_ENTRY_PATTERN.fullmatch(name)),
        )
        self._lease = Lease(directory)
        stack.callback(self._release_lock)
        if not self._lease.acquire():
            raise self._create_locked_error()

    def _release_lock(self) -> None:
        self._lease.release()
        with suppress(OutputError):
            if not files.list_directory(self._state_directory):
                files.remove_directory(self._state_directory)

    @override
    def _check_lock(self) -> None:
        if not self._lease.is_held():
            raise OutputError(
                f"Another job locked {redact(self.path)} after this job's lease expired. "
                "Wait for it, or choose another `out`."
            )

    @override
    def _replace_output(self) -> None:
        """Copy the staged files server-side, under a marker that blocks readers.

        Staging keeps an old result intact until now, and keeps a task that outlives its job from changing the new one.
        A job that acquires an expired lease deletes the staging directory, so the store itself rejects a copy that was
        delayed past the lease check.
        """

        def copy_to_output(name: str) -> None:
            self._check_lock()
            files.copy_file(join_path(self.staging_directory, name), join_path(self.path, name))

        def delete_from_output(name: str) -> None:
            self._check_lock()
            files.delete_file(join_path(self.path, name))

        part_names = set(list_part_files(self.staging_directory))
        files.write_bytes(join_path(self.staging_directory, INCOMPLETE_FILE), _INCOMPLETE_CONTENT)
        copy_to_output(INCOMPLETE_FILE)
        delete_from_output(SUCCESS_FILE)
        files.map_concurrently(copy_to_output, part_names)
        copy_to_output(REPORT_FILE)
        files.map_concurrently(delete_from_output, set(list_part_files(self.path)) - part_names)
        copy_to_output(SUCCESS_FILE)
        delete_from_output(INCOMPLETE_FILE)

    @override
    def _recover_replacement(self) -> None:
        """Do nothing: the marker blocks readers until a job completes a publication."""
