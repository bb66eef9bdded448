"""Run tasks on a Dask cluster."""

import operator
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import Client, Future, KilledWorker, as_completed
from distributed.protocol.pickle import dumps

from netjoin.common import files
from netjoin.common.uris import join_path
from netjoin.errors import ClusterError
from netjoin.execution import worker
from netjoin.execution.progress import Progress

# Enough to hide the round trip to the scheduler, and few enough that tasks start in order and specs are sent late.
_PENDING_TASKS_PER_THREAD = 3
_THREAD_COUNT_TTL_SECONDS = 2.0  # workers join and leave, but each count is a request to the scheduler
_BROADCAST_TIMEOUT_SECONDS = 2.0  # a stalled worker must not block the job


class ClusterExecutor:
    """Submits tasks through a Client that the caller opens and closes."""

    in_process = False

    def __init__(self, client: Client, progress: bool | None) -> None:
        self._client = client
        self._show_progress = progress
        self._requirements = worker.Requirements(tuple(worker.get_versions().items()), probe_files=())
        self._live_thread_count = 1
        self._last_count_time = time.monotonic()
        self._run_on_workers(worker.check_requirements, self._requirements)
        capacities = self._run_on_workers(worker.get_capacity)
        self.thread_count = sum(capacity.thread_count for capacity in capacities)
        self.threads_per_worker = max(capacity.thread_count for capacity in capacities)
        self.memory_bytes = min(capacity.memory_bytes for capacity in capacities)
        self._live_thread_count = self.thread_count

    def map[Spec, Outcome](
        self, stage: str, function: Callable[[Spec], Outcome], specs: Sequence[Spec]
    ) -> list[Outcome]:
        # Dask returns the old result for a key that it has seen, so each call uses unique keys.
        # Its dashboard names a task by the words before the first digit.
        key_prefix = f"netjoin-{stage.replace(' ', '-')}-0{uuid.uuid4().hex}"
        pending: dict[Future[Outcome], int] = {}
        completed = as_completed(loop=self._client.loop)
        outcomes: dict[int, Outcome] = {}
        first_error: Exception | None = None
        next_index = 0
        stop_index = len(specs)  # lowered to the index of the earliest failure
        try:
            with Progress(stage, len(specs), self._show_progress) as progress:
                while next_index < stop_index or any(index < stop_index for index in pending.values()):
                    while next_index < stop_index and len(pending) < self._get_max_pending_tasks():
                        task = worker.PickledTask(self._requirements, dumps((function, specs[next_index])))
                        future = self._submit_task(task, f"{key_prefix}-{next_index}", priority=-next_index)
                        pending[future] = next_index
                        completed.add(future)
                        next_index += 1
                    future = next(completed)
                    index = pending.pop(future)
                    try:
                        outcomes[index] = _get_outcome(future, stage)
                        progress.count_completed_task()
                    except Exception as error:
                        # Earlier tasks continue, because one of them may fail too.
                        if index < stop_index:
                            first_error = error
                            stop_index = index
                    finally:
                        future.release()  # Dask reruns a referenced task if its worker dies
        finally:
            if pending or next_index < stop_index:
                with suppress(Exception):  # a lost scheduler must not hide the first error
                    # Ctrl-C can arrive inside `submit`, after the task was sent and before its future was recorded.
                    self._client.cancel([*pending, Future(f"{key_prefix}-{next_index}", self._client)])
        if first_error is not None:
            raise first_error
        return [outcomes[index] for index in range(len(specs))]

    def broadcast(self, function: Callable[..., object], *args: Any) -> None:
        with suppress(Exception):
            self._client.run(function, *args, on_error="ignore", callback_timeout=_BROADCAST_TIMEOUT_SECONDS)

    def check_shared_directory(self, directory: str) -> None:
        # The file is kept, for the workers that join later.
        probe_file = join_path(directory, f".{uuid.uuid4().hex}.token")
        files.write_bytes(probe_file, b"netjoin")
        self._requirements = self._requirements._replace(probe_files=(*self._requirements.probe_files, probe_file))
        self._run_on_workers(worker.check_requirements, self._requirements)

    def _submit_task(self, task: worker.PickledTask, key: str, priority: int) -> Future[Any]:
        try:
            future: Future[Any] = self._client.submit(worker.run_task, task, key=key, priority=priority)
        except Exception as error:
            raise _create_cluster_error(error) from error
        return future

    def _get_max_pending_tasks(self) -> int:
        if time.monotonic() - self._last_count_time > _THREAD_COUNT_TTL_SECONDS:
            with suppress(Exception):  # the tasks report a lost scheduler
                self._live_thread_count = max(sum(self._client.nthreads().values()), 1)
            self._last_count_time = time.monotonic()
        return _PENDING_TASKS_PER_THREAD * self._live_thread_count

    def _run_on_workers[Value](self, function: Callable[..., Value], *args: object) -> list[Value]:
        """Return the result of `function` on each live worker or, if there is none, on the next worker to start."""
        try:
            replies = self._client.run(function, *args, on_error="return").values()
        except Exception as error:
            raise _create_cluster_error(error) from error
        results = [reply for reply in replies if not isinstance(reply, OSError)]
        for result in results:
            if isinstance(result, Exception):
                raise result if isinstance(result, ClusterError) else _create_cluster_error(result)
        # An adaptive cluster retires its idle workers, and starts one only for a task.
        return results or self.map("check workers", operator.call, [partial(function, *args)])


def _create_cluster_error(error: Exception) -> ClusterError:
    return ClusterError(
        f"The cluster cannot run netjoin ({type(error).__name__}: {error}). "
        "Check that its scheduler and workers are running, and have netjoin installed."
    )


def _get_outcome[Outcome](future: Future[Outcome], stage: str) -> Outcome:
    """Return the result of a completed task, with Dask's errors translated to ClusterError."""
    try:
        outcome: Outcome = future.result()
    except KilledWorker as error:
        raise ClusterError(
            f"Workers died repeatedly while running a task of the {stage} stage, usually for lack of memory. "
            "Lower `memory_limit`, or see the workers' logs."
        ) from error
    except ImportError as error:
        raise _create_cluster_error(error) from error
    except CancelledError as error:
        raise ClusterError(f"The cluster cancelled a task of the {stage} stage: {error}") from error
    return outcome
