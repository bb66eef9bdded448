"""Select the executor for the `cluster` option."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from netjoin.execution.blas import limit_blas_threads
from netjoin.execution.executor import Executor
from netjoin.execution.threads import ThreadExecutor


@contextmanager
def open_executor(cluster: object, progress: bool | None) -> Iterator[Executor]:
    """Yield an executor for one job. On exit, close any cluster that was started for it, but not the user's Client."""
    # A task that waited for tasks on its own cluster could deadlock, by occupying the thread that they need.
    is_in_task = _is_in_dask_task()
    if cluster is None and not is_in_task:
        cluster = _get_active_client()
    with limit_blas_threads():
        if cluster is None:
            yield ThreadExecutor(progress)
            return
        # Importing distributed takes longer than many joins.
        from distributed import worker_client

        from netjoin.execution.client import open_client
        from netjoin.execution.cluster import ClusterExecutor

        # `worker_client` releases the task's thread slot while the job runs.
        with worker_client() if is_in_task else nullcontext(), open_client(cluster) as client:
            yield ClusterExecutor(client, progress)


def _is_in_dask_task() -> bool:
    if "distributed" not in sys.modules:
        return False
    from distributed import get_worker

    try:
        get_worker()
    except ValueError:
        return False
    return True


def _get_active_client() -> object:
    if "distributed" not in sys.modules:
        return None
    from distributed import Client

    try:
        return Client.current()
    except ValueError:
        return None
