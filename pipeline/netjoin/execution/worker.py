"""The functions that run on a cluster's workers."""

import gc
import hashlib
import importlib
import os
import pickle
import platform
import signal
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import netjoin_workers
from netjoin.common import files
from netjoin.common.uris import redact, split_path
from netjoin.errors import ClusterError
from netjoin.execution.blas import limit_blas_threads
from netjoin.execution.machine import get_memory_limit
from netjoin.execution.malloc import raise_malloc_thresholds

_SOURCE_DIRECTORIES = Path(__file__).parents[1], Path(netjoin_workers.__path__[0])


class Requirements(NamedTuple):
    """What a worker must have in common with the driver."""

    versions: tuple[tuple[str, str], ...]  # (package, version)
    probe_files: tuple[str, ...]  # one file that the driver wrote in each shared directory


class WorkerCapacity(NamedTuple):
    thread_count: int
    memory_bytes: int


class PickledTask:
    """A task as an opaque value, which Dask neither searches for futures nor logs with its URIs.

    It is unpickled only after the worker has been checked, so the scheduler never imports the kernels.
    """

    def __init__(self, requirements: Requirements, payload: bytes) -> None:
        self.requirements = requirements
        self.payload = payload


def run_task(task: PickledTask) -> Any:
    """Check and configure this worker, which may have joined after the job started, then run `task`."""
    check_requirements(task.requirements)
    function, spec = pickle.loads(task.payload)
    with limit_blas_threads(), raise_malloc_thresholds():
        return function(spec)


@lru_cache(maxsize=16)  # an exception is not cached
def check_requirements(requirements: Requirements) -> None:
    """Raise ClusterError unless this worker meets `requirements`."""
    for package, driver_version in requirements.versions:
        if (worker_version := get_versions()[package]) != driver_version:
            raise ClusterError(
                f"{_describe_worker()} has {package} {worker_version}, but the driver has {driver_version}. "
                "Install the same version everywhere."
            )
    for probe_file in requirements.probe_files:
        try:
            files.read_bytes(probe_file)
        except (OSError, files.CorruptFileError) as error:
            raise ClusterError(
                f"{_describe_worker()} cannot see {redact(split_path(probe_file)[0])} ({error.__cause__ or error}). "
                "Put `out` and `work_dir` where every worker has them at the same path, or has their credentials."
            ) from None


def _describe_worker() -> str:
    return f"The worker on {platform.node()} (process {os.getpid()})"


def get_capacity(dask_worker: Any = None) -> WorkerCapacity:
    """Return this worker's capacity. `Client.run` passes `dask_worker`; in a task it is looked up."""
    from distributed import get_worker

    dask_worker = dask_worker or get_worker()
    return WorkerCapacity(dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit or get_memory_limit())


@cache
def get_versions() -> dict[str, str]:
    """Return the versions that must match across a job and that Dask does not compare.

    netjoin's includes a digest of its source, to distinguish two checkouts of one release.
    """
    digest = hashlib.sha256()
    for directory in _SOURCE_DIRECTORIES:
        for source_file in sorted(directory.rglob("*.py")):
            digest.update(source_file.read_bytes())
    netjoin_version = f"{version('netjoin')}+{digest.hexdigest()[:8]}"
    return {"netjoin": netjoin_version} | {package: version(package) for package in ("numba", "pyarrow")}


def prepare_worker_process(module_names: Sequence[str]) -> None:
    """Ignore SIGINT and preload `module_names`, in a worker process that was started for this job only."""
    if threading.current_thread() is not threading.main_thread():
        return
    # Ctrl-C reaches every process of a terminal. Only the driver should handle it, and then close its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Modules produce no garbage, and scanning them during import and at exit takes half a second.
    gc.disable()
    for name in module_names:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
