"""Publication on a local file system: a rename, under a file lock that is released when its process exits."""

import os
from contextlib import ExitStack, suppress
from typing import override

from filelock import BaseFileLock, FileLock, Timeout

from netjoin.common import files
from netjoin.common.permissions import copy_permissions
from netjoin.common.uris import join_path
from netjoin.output.destination import JOB_RECORD_FILE, STATE_ENTRY_PATTERN, Destination
from netjoin.output.safety_checks import check_directory_or_absent, check_no_foreign_files, check_renamable

_LOCK_FILE = "netjoin.lock"
_BACKUP_DIRECTORY = "previous"  # holds the old result between the two renames


class LocalDestination(Destination):
    @override
    def _check_output_files(self, manifest_names: set[str]) -> None:
        check_directory_or_absent(self.path)
        check_no_foreign_files(self.path, lambda name: name in manifest_names)

    @override
    def _acquire_lock(self, stack: ExitStack) -> None:
        directory = self._state_directory
        check_renamable(self.path)
        check_directory_or_absent(directory)
        # The lock file is created first and deleted last, so it also shows that netjoin created the directory.
        has_marker = any(os.path.exists(join_path(directory, name)) for name in (_LOCK_FILE, JOB_RECORD_FILE))
        check_no_foreign_files(
            directory,
            lambda name: (
                has_marker and (name in (_LOCK_FILE, _BACKUP_DIRECTORY) or STATE_ENTRY_PATTERN.fullmatch(name))
            ),
        )
        files.make_private_directory(directory)
        lock = FileLock(join_path(directory, _LOCK_FILE), thread_local=False)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise self._create_locked_error() from None
        stack.callback(self._release_lock, lock)

    def _release_lock(self, lock: BaseFileLock) -> None:
        # Delete the file before releasing it: afterwards it might already be the next job's lock.
        with suppress(OSError):
            if os.listdir(self._state_directory) == [_LOCK_FILE]:
                os.remove(lock.lock_file)
        lock.release()
        with suppress(OSError):
            os.rmdir(self._state_directory)

    @override
    def _check_lock(self) -> None:
        """Do nothing: the operating system's lock cannot be lost."""

    @override
    def _replace_output(self) -> None:
        copy_permissions(self.path, self.staging_directory)
        if self.is_durable:
            files.sync_directory(self.staging_directory)
            files.sync_path(self._state_directory)
        if os.path.exists(self.path):
            os.rename(self.path, join_path(self._state_directory, _BACKUP_DIRECTORY))
        os.rename(self.staging_directory, self.path)
        if self.is_durable:  # before `_recover_replacement` deletes the backup
            files.sync_path(os.path.dirname(self.path))

    @override
    def _recover_replacement(self) -> None:
        backup = join_path(self._state_directory, _BACKUP_DIRECTORY)
        if os.path.exists(backup) and not os.path.exists(self.path):
            os.rename(backup, self.path)
        files.remove_directory(backup)
