"""The journal's files. A step is one call of `Executor.map`: a file for each task while it runs, then one for all."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import xxhash

from netjoin.checkpoint import safe_pickle
from netjoin.common import files
from netjoin.common.uris import join_path, split_path

# A task that wrote no file is rerun on resume if its outcome is larger than this allowance for its running time.
_MAX_OUTCOME_BYTES = 1 << 20
_MAX_OUTCOME_BYTES_PER_SECOND = 10e6

type FileKey = tuple[int, str]  # (directory index, file name), so that no URI with credentials is stored


def to_file_keys(checksums: dict[str, int], directories: tuple[str, ...]) -> dict[FileKey, int]:
    """Return `checksums` keyed by FileKey instead of by location."""
    checksums_by_key = {}
    for location, checksum in checksums.items():
        directory, name = split_path(location)
        checksums_by_key[directories.index(directory), name] = checksum
    return checksums_by_key


class JournalEntry(NamedTuple):
    """The record of a completed task."""

    checksums: dict[FileKey, int]  # of the files that it wrote
    outcome_digest: int
    pickled_outcome: bytes | None  # None if it is too large to store


class JournaledTask(NamedTuple):
    function: Callable[[Any], Any]
    spec: object
    directories: tuple[str, ...]
    entry_file: str | None


def run_and_record(task: JournaledTask) -> tuple[Any, JournalEntry]:
    """Run `task`, save its entry if it has an `entry_file`, and return its outcome and its entry."""
    checksums: dict[str, int] = {}
    start_time = time.perf_counter()
    with files.record_checksums(checksums):
        outcome = task.function(task.spec)
    pickled_outcome = safe_pickle.encode_value(outcome)
    max_bytes = _MAX_OUTCOME_BYTES + _MAX_OUTCOME_BYTES_PER_SECOND * (time.perf_counter() - start_time)
    entry = JournalEntry(
        checksums=to_file_keys(checksums, task.directories),
        outcome_digest=xxhash.xxh3_64_intdigest(pickled_outcome),
        pickled_outcome=pickled_outcome if checksums or len(pickled_outcome) <= max_bytes else None,
    )
    if task.entry_file is not None:
        safe_pickle.save_value(task.entry_file, entry)
    return outcome, entry


@dataclass
class Step:
    """The journal entries of one step, by task index."""

    step_file: str
    task_directory: str
    entries: dict[int, JournalEntry]
    is_complete: bool  # whether every task had completed once when the step was opened

    @classmethod
    def open(cls, journal_directory: str, key: str, journal_names: set[str]) -> Self:
        """Load the step with `key`. `journal_names` is the listing of `journal_directory`."""
        step_file = join_path(journal_directory, key)
        task_directory = join_path(journal_directory, f"{key}.tasks")
        if key in journal_names and (entries := safe_pickle.load_value(step_file)) is not None:
            return cls(step_file, task_directory, entries, is_complete=True)
        names = []
        if f"{key}.tasks" in journal_names:
            names = [name for name in files.list_directory(task_directory) if name.isdecimal()]
        loaded = files.map_concurrently(safe_pickle.load_value, [join_path(task_directory, name) for name in names])
        files.make_directory(task_directory)
        entries = {int(name): entry for name, entry in zip(names, loaded, strict=True) if entry}
        return cls(step_file, task_directory, entries, is_complete=False)

    def get_entry_file(self, index: int) -> str | None:
        return None if self.is_complete else join_path(self.task_directory, str(index))

    def commit_entries(self, new_entries: dict[int, JournalEntry]) -> None:
        """Merge `new_entries` into the step's file, and delete the files of its tasks."""
        # An old outcome still describes files that were rebuilt identically, and keeping it keeps later steps valid.
        changed_entries = {
            index: entry
            for index, entry in new_entries.items()
            if index not in self.entries or not entry.checksums or self.entries[index].checksums != entry.checksums
        }
        if changed_entries or not self.is_complete:
            self.entries |= changed_entries
            with files.record_checksums(None):
                safe_pickle.save_value(self.step_file, self.entries)
            files.remove_directory(self.task_directory)
