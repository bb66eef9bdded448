"""Connect a Dask Client to the cluster that the `cluster` option specifies, and wait for its workers."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from distributed import Client, LocalCluster
from distributed.deploy.cluster import Cluster

from netjoin.errors import ClusterError
from netjoin.execution.cluster_file import WORKER_TIMEOUT_SECONDS, read_cluster_file
from netjoin.execution.launch import start_cluster
from netjoin.execution.security import get_http_config
from netjoin.execution.worker import prepare_worker_process

_ADDRESS = re.compile(r"\w+://.+|[\w.-]+:[0-9]+")
_CONNECT_TIMEOUT_SECONDS = 10
_TASK_MODULE_PREFIX = "netjoin.stages."
_DASK_CONFIG = {
    # Dask's threshold returns memory to the OS so often that filling a NumPy temporary is many times slower.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    # The sampling profiler wakes a hundred times a second, and cannot see into compiled kernels.
    "distributed.worker.profile.enabled": False,
    # At their defaults these timers use most of an idle cluster's CPU time, which the kernels need.
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
}


@contextmanager
def open_client(cluster: object) -> Iterator[Client]:
    """Yield a Client with at least one worker. On exit, close only the Client and cluster that were created here."""
    with ExitStack() as stack:
        if isinstance(cluster, Client):
            if cluster.asynchronous or cluster.status != "running":
                raise ClusterError("`cluster` is a closed or asynchronous Client. Pass a running, synchronous Client.")
            client = cluster
        elif isinstance(cluster, Cluster) or (isinstance(cluster, str) and _ADDRESS.fullmatch(cluster)):
            client = _create_client(cluster, None, stack)
        elif isinstance(cluster, str | os.PathLike):
            yield _connect_from_file(Path(cluster).expanduser(), stack)
            return
        else:
            raise ClusterError(f"`cluster` is {cluster!r}. Pass a Client, a scheduler's address or a YAML file.")
        _wait_for_workers(client, 1, WORKER_TIMEOUT_SECONDS)
        yield client


def _connect_from_file(path: Path, stack: ExitStack) -> Client:
    settings = read_cluster_file(path)
    stack.enter_context(dask.config.set(_DASK_CONFIG | get_http_config(settings.kwargs)))
    stack.enter_context(dask.config.set(settings.config))
    if settings.address is not None:
        client = _create_client(settings.address, settings.security, stack)
    else:
        client = _create_client(start_cluster(settings, path, stack), None, stack)
    _wait_for_workers(client, settings.scale or 1, settings.timeout)
    if isinstance(client.cluster, LocalCluster):
        client.run(prepare_worker_process, [name for name in list(sys.modules) if name.startswith(_TASK_MODULE_PREFIX)])
    return client


def _create_client(target: Any, security: dict[str, Any] | None, stack: ExitStack) -> Client:
    try:
        client = Client(target, security=security, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except Exception as error:
        raise ClusterError(f"Cannot reach the scheduler at {target}: {error}. Check that it is running.") from error
    stack.callback(client.close)
    return client


def _wait_for_workers(client: Client, min_worker_count: int, timeout: float) -> None:
    if len(client.nthreads()) >= min_worker_count:
        return
    probe_task = client.submit(os.getpid, pure=False)  # an adaptive cluster starts workers only for a task
    try:
        if min_worker_count == 1:  # polling could miss a worker that is retired immediately
            probe_task.result(timeout=timeout)
        else:
            client.wait_for_workers(min_worker_count, timeout=timeout)
    except TimeoutError as error:
        raise ClusterError(
            f"The cluster had {len(client.nthreads())} of {min_worker_count} workers after {timeout:g} s. "
            "Start more workers, or increase 'timeout' in a cluster file."
        ) from error
    finally:
        probe_task.release()
