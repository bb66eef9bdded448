"""The expected checksums of a job's files, and the tasks that must rerun because their files are corrupt."""

from collections.abc import Iterable
from itertools import batched
from typing import NamedTuple

from netjoin.checkpoint.steps import FileKey
from netjoin.common import files
from netjoin.common.uris import join_path
from netjoin.execution import Executor

type TaskId = tuple[str, int]  # the step's key and the task's index

_VERIFY_TASKS_PER_THREAD = 2  # files differ in size, so one task for each thread would balance poorly
_MAX_FILES_PER_TASK = 64


class ChecksumMismatchError(files.CorruptFileError):
    """Files are missing or corrupt, and the tasks that wrote them are marked to rerun."""


class ExpectedFile(NamedTuple):
    checksum: int
    writer: TaskId | None  # None for the driver, which rewrites its files on every pass


class ChecksumRegistry:
    """The files that should exist at the current step of a job."""

    def __init__(self, executor: Executor, directories: tuple[str, ...]) -> None:
        self.expected: dict[FileKey, ExpectedFile] = {}
        self.tasks_to_rerun: set[TaskId | None] = set()
        self._executor = executor
        self._directories = directories
        self._actual: dict[FileKey, int | None] = {}  # as this run last wrote or read each file

    def expect_files(self, checksums: dict[FileKey, int], writer: TaskId | None) -> None:
        self.expected |= {key: ExpectedFile(checksum, writer) for key, checksum in checksums.items()}

    def record_written_files(self, checksums: dict[FileKey, int], writer: TaskId | None) -> None:
        self.expect_files(checksums, writer)
        self._actual |= checksums
        self.tasks_to_rerun.discard(writer)

    def release_files(self, directory_index: int, prefix: str) -> None:
        """Stop expecting the files whose names start with `prefix`."""
        for key in [key for key in self.expected if key[0] == directory_index and key[1].startswith(prefix)]:
            del self.expected[key]
            self._actual.pop(key, None)

    def find_unverified_files(self) -> list[FileKey]:
        """Return the files whose checksums are known only from the journal."""
        return [key for key, expected in self.expected.items() if self._actual.get(key) != expected.checksum]

    def verify_files(self, keys: Iterable[FileKey]) -> None:
        """If any file is missing or corrupt, mark its writer to rerun and raise ChecksumMismatchError."""
        keys = list(keys)
        if not keys:
            return
        locations = [join_path(self._directories[directory_index], name) for directory_index, name in keys]
        task_count = _VERIFY_TASKS_PER_THREAD * self._executor.thread_count
        batches = list(batched(locations, min(len(keys) // task_count + 1, _MAX_FILES_PER_TASK), strict=False))
        outcomes = self._executor.map("verify", _compute_checksums, batches)
        self._actual.update(zip(keys, (checksum for outcome in outcomes for checksum in outcome), strict=True))
        if corrupt_keys := [key for key in keys if self._actual[key] != self.expected[key].checksum]:
            self.tasks_to_rerun |= {self.expected[key].writer for key in corrupt_keys}
            raise ChecksumMismatchError(
                f"{len(corrupt_keys):,} of the job's files, such as {corrupt_keys[0][1]}, are missing or corrupt."
            )


def _compute_checksums(locations: Iterable[str]) -> list[int | None]:
    """Return the checksum of each file, or None for a missing one."""
    checksums: list[int | None] = []
    for location in locations:
        try:
            checksums.append(files.compute_checksum(location))
        except files.CorruptFileError:
            checksums.append(None)
    return checksums
