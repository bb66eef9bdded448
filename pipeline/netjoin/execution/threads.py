"""Run tasks in a thread pool in this process, without subprocesses, ports or pickling."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import dask.system

from netjoin.execution.machine import get_memory_limit
from netjoin.execution.progress import Progress

# An untimed wait misses Ctrl-C on Windows, and wherever the signal is delivered to another thread.
_POLL_INTERVAL_SECONDS = 0.1
_current_task = threading.local()


def raise_if_cancelled() -> None:
    """Raise CancelledError if the current task was cancelled. Outside a ThreadExecutor's pool, do nothing."""
    group = getattr(_current_task, "group", None)
    if group is not None and _current_task.index >= group.first_cancelled_index:
        raise CancelledError


class ThreadExecutor:
    """The default executor: one thread for each core that the CPU affinity and the cgroup allow."""

    in_process = True

    def __init__(self, progress: bool | None) -> None:
        self.thread_count: int = dask.system.cpu_count()
        self.threads_per_worker = self.thread_count
        self.memory_bytes = get_memory_limit()
        self._show_progress = progress

    def map[Spec, Outcome](
        self, stage: str, function: Callable[[Spec], Outcome], specs: Sequence[Spec]
    ) -> list[Outcome]:
        with Progress(stage, len(specs), self._show_progress) as progress:
            if len(specs) > 1:
                return _TaskGroup(function, specs, progress).run_tasks(stage, self.thread_count)
            outcomes = []
            for spec in specs:  # a single task runs on the caller's thread
                outcomes.append(function(spec))
                progress.count_completed_task()
            return outcomes

    def broadcast(self, function: Callable[..., object], *args: Any) -> None:
        function(*args)

    def check_shared_directory(self, directory: str) -> None:
        """Do nothing: threads share the driver's file system and libraries."""


class _TaskGroup[Spec, Outcome]:
    """The tasks of one call of `ThreadExecutor.map`."""

    def __init__(self, function: Callable[[Spec], Outcome], specs: Sequence[Spec], progress: Progress) -> None:
        self.first_cancelled_index = len(specs)
        """A failure cancels only later tasks. Earlier ones continue, because one of them may fail too."""
        self._function = function
        self._specs = specs
        self._progress = progress
        self._running_count = 0
        self._state_changed = threading.Condition()

    def run_tasks(self, stage: str, thread_count: int) -> list[Outcome]:
        """Return the outcomes, or raise the error with the lowest index. No task is running afterwards."""
        pool = ThreadPoolExecutor(thread_count, thread_name_prefix=f"netjoin-{stage}")
        try:
            # The pool's queue is FIFO, so tasks start in order.
            futures = [pool.submit(self._run_task, index) for index in range(len(self._specs))]
            return [_wait_for_result(future) for future in futures]
        finally:
            # No task may write after the job has cleaned up. `shutdown` alone is not enough: a pool that is
            # interrupted while it starts a thread does not join that thread.
            with self._state_changed:
                self.first_cancelled_index = 0
                self._state_changed.wait_for(lambda: not self._running_count)
            pool.shutdown(cancel_futures=True)

    def _run_task(self, index: int) -> Outcome:
        _current_task.group = self
        _current_task.index = index
        with self._state_changed:
            raise_if_cancelled()
            self._running_count += 1
        has_succeeded = False
        try:
            outcome = self._function(self._specs[index])
            has_succeeded = True
            return outcome
        finally:
            with self._state_changed:
                if has_succeeded:
                    self._progress.count_completed_task()
                else:
                    self.first_cancelled_index = min(self.first_cancelled_index, index)
                self._running_count -= 1
                self._state_changed.notify()


def _wait_for_result[Outcome](future: Future[Outcome]) -> Outcome:
    while not future.done():
        with suppress(TimeoutError):
            future.exception(_POLL_INTERVAL_SECONDS)
    return future.result()
