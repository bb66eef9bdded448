"""An Executor that skips completed tasks. The driver is deterministic, so it resumes by replaying from the start.

A step's key is a digest of every file checksum and outcome before it. Once a task or the driver produces different
bytes, as it may on another processor, no later journal entry matches.
"""

import gc
import logging
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, override

import xxhash

from netjoin.checkpoint import safe_pickle
from netjoin.checkpoint.checksums import ChecksumMismatchError, ChecksumRegistry, TaskId
from netjoin.checkpoint.environment import Environment
from netjoin.checkpoint.steps import JournaledTask, Step, run_and_record, to_file_keys
from netjoin.common import files
from netjoin.common.uris import join_path, redact
from netjoin.errors import NetjoinError, OutputError
from netjoin.execution import Executor
from netjoin.storage import ParquetStore, Store

# Directory indices in a FileKey.
_SCRATCH = 0
_STAGING = 1

_MAX_FAILURES_PER_STEP = 5  # beyond this, the disk is assumed to corrupt every copy
_logger = logging.getLogger("netjoin")


@dataclass(frozen=True)
class _DriverStore(ParquetStore):
    """A store that consults the journal before it removes files. It unpickles as a plain ParquetStore."""

    on_remove: Callable[[str], bool] = field(kw_only=True, repr=False)

    @override
    def remove(self, prefix: str) -> None:
        if self.on_remove(prefix):
            super().remove(prefix)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetStore, (self.directory, self.cache_bytes, self.token)


class Journal:
    """Wraps an Executor, and records the outcome and the file checksums of each task."""

    def __init__(
        self, executor: Executor, environment: Environment, scratch_directory: str, staging_directory: str
    ) -> None:
        # Task lists depend on these, so they keep the values from the job's first run.
        self.thread_count = environment.thread_count
        self.threads_per_worker = environment.threads_per_worker
        self.memory_bytes = environment.memory_bytes
        self.in_process = executor.in_process
        self.reused_task_count = 0
        """The number of tasks that an earlier run completed."""
        self._executor = executor
        self._cache_bytes = environment.resources.cache_bytes
        self._directories = (scratch_directory, staging_directory)
        self._journal_directory = join_path(scratch_directory, "journal")
        self._registry = ChecksumRegistry(executor, self._directories)
        self._executed_tasks: set[TaskId] = set()
        # The remaining state is reset for each pass of the driver.
        self._history = xxhash.xxh3_128()
        self._journal_names: set[str] = set()
        self._driver_checksums: dict[str, int] = {}
        self._step_count = 0
        self._skipped_last_step = False

    def run_job[Value](self, run_driver: Callable[[Executor, Store], Value]) -> Value:
        """Call `run_driver` and return its result. Call it again whenever a corrupt file must be rebuilt."""
        failures_by_step: Counter[int] = Counter()
        while True:
            # Each pass has a new store, because workers may have cached files that are about to change.
            store = _DriverStore(self._directories[_SCRATCH], self._cache_bytes, on_remove=self._release_files)
            try:
                return self._run_pass(run_driver, store)
            except Exception as error:
                failures_by_step[self._step_count] += 1
                self._raise_unless_recoverable(error, failures_by_step[self._step_count])
            finally:
                self._executor.broadcast(store.clear_cache)
            gc.collect()  # the failed pass's frames, with their shards, are in a reference cycle with its error

    def map[Spec, Outcome](
        self, stage: str, function: Callable[[Spec], Outcome], specs: Sequence[Spec]
    ) -> list[Outcome]:
        if not specs:
            return []
        self._record_driver_files()
        self._history.update(repr((stage, len(specs))).encode())
        step_key = self._history.hexdigest()
        step = Step.open(self._journal_directory, step_key, self._journal_names)
        self._step_count += 1

        outcomes: dict[int, Outcome] = self._load_outcomes(step, step_key)
        self.reused_task_count += sum((step_key, index) not in self._executed_tasks for index in outcomes)

        new_entries = {}
        missing_indices = [index for index in range(len(specs)) if index not in outcomes]
        if missing_indices:
            self._registry.verify_files(self._registry.find_unverified_files())
            self._executed_tasks.update((step_key, index) for index in missing_indices)
            tasks = [
                JournaledTask(function, specs[index], self._directories, step.get_entry_file(index))
                for index in missing_indices
            ]
            with files.record_checksums(None):  # a single task runs on the driver's thread
                results = self._executor.map(stage, run_and_record, tasks)
            for index, (outcome, entry) in zip(missing_indices, results, strict=True):
                outcomes[index] = outcome
                new_entries[index] = entry
                self._registry.record_written_files(entry.checksums, (step_key, index))
        self._skipped_last_step = step.is_complete and not missing_indices
        step.commit_entries(new_entries)
        for _, entry in sorted(step.entries.items()):
            self._history.update(repr((sorted(entry.checksums.items()), entry.outcome_digest)).encode())
        return [outcomes[index] for index in range(len(specs))]

    def broadcast(self, function: Callable[..., object], *args: Any) -> None:
        self._executor.broadcast(function, *args)

    def check_shared_directory(self, directory: str) -> None:
        self._executor.check_shared_directory(directory)

    def _load_outcomes(self, step: Step, step_key: str) -> dict[int, Any]:
        """Return the reusable outcomes of `step` by task index, and register the files of those tasks."""
        outcomes = {}
        for index, entry in step.entries.items():
            if (step_key, index) in self._registry.tasks_to_rerun:
                for file_key in entry.checksums:
                    self._registry.expected.pop(file_key, None)
            elif entry.pickled_outcome is not None:
                with suppress(pickle.UnpicklingError):
                    outcomes[index] = safe_pickle.decode_value(entry.pickled_outcome)
                    self._registry.expect_files(entry.checksums, (step_key, index))
        return outcomes

    def _run_pass[Value](self, run_driver: Callable[[Executor, Store], Value], store: Store) -> Value:
        self.reused_task_count = 0
        self._step_count = 0
        self._skipped_last_step = False
        self._history.reset()
        self._journal_names = set(files.list_directory(self._journal_directory))
        self._driver_checksums.clear()
        self._registry.expected.clear()
        with files.record_checksums(self._driver_checksums):
            value = run_driver(self, store)
        self._verify_output()
        return value

    def _verify_output(self) -> None:
        """Verify the files that publishing reads, and delete the staged parts of discarded journal entries."""
        self._record_driver_files()
        part_keys = {key for key in self._registry.expected if key[0] == _STAGING}
        # Publishing also reads the rejects, which a run that reused every task has not verified yet.
        self._registry.verify_files(part_keys.union(self._registry.find_unverified_files()))
        files.delete_matching_files(
            self._directories[_STAGING], lambda name: (_STAGING, name) not in part_keys and not name.startswith(".")
        )

    def _record_driver_files(self) -> None:
        checksums = to_file_keys(self._driver_checksums, self._directories)
        self._driver_checksums.clear()
        self._registry.record_written_files(checksums, writer=None)
        self._history.update(repr(sorted(checksums.items())).encode())

    def _release_files(self, prefix: str) -> bool:
        """Stop expecting the files with `prefix`, and return whether to delete them.

        After a skipped step they were already deleted, and a later step may have reused their names.
        """
        self._record_driver_files()
        self._registry.release_files(_SCRATCH, prefix)
        return not self._skipped_last_step

    def _raise_unless_recoverable(self, error: Exception, failure_count: int) -> None:
        corruption = self._find_corruption(error)
        if corruption is None:
            raise error
        if failure_count == _MAX_FAILURES_PER_STEP:
            raise OutputError(
                f"Files in {redact(self._directories[_SCRATCH])} were corrupt in {failure_count} attempts. "
                f"Check that disk, or choose another `work_dir`. {corruption}"
            ) from error
        _logger.warning("netjoin: %s Rebuilding.", str(corruption).removesuffix(" Run the join again."))

    def _find_corruption(self, error: Exception) -> files.CorruptFileError | None:
        """Return the file corruption that caused `error`, if any.

        Corruption in bytes without a checksum, such as a Parquet footer, can surface as any exception.
        """
        if isinstance(error, ChecksumMismatchError):
            return error
        if isinstance(error, NetjoinError | MemoryError) and not isinstance(error, files.CorruptFileError):
            return None
        try:
            self._registry.verify_files(self._registry.expected)
        except ChecksumMismatchError as mismatch:
            return mismatch
        return error if isinstance(error, files.CorruptFileError) else None
