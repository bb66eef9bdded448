"""The environment that a job was planned for. A resumed job uses the same one, or restarts."""

import logging
from typing import NamedTuple

from netjoin.checkpoint import safe_pickle
from netjoin.common.uris import join_path
from netjoin.execution import Executor
from netjoin.execution.worker import get_versions
from netjoin.output import Destination
from netjoin.planning.resources import Resources
from netjoin_workers.backends import select_backend

_ENVIRONMENT_FILE = "environment"
_MIN_MEMORY_RATIO = 0.95  # machines of the same type report slightly different memory sizes


class Environment(NamedTuple):
    """Everything besides the request that determines a job's plan."""

    versions: dict[str, str]
    backend_name: str
    thread_count: int
    threads_per_worker: int
    memory_bytes: int
    memory_limit: int | None
    resources: Resources


def resolve_environment(
    destination: Destination, executor: Executor, memory_limit: int | None, resources: Resources
) -> Environment:
    """Return the unfinished job's environment if this run is compatible with it.

    Otherwise discard that job's work, and save and return the current environment.
    """
    current = Environment(
        versions=get_versions(),
        backend_name=select_backend().name,
        thread_count=executor.thread_count,
        threads_per_worker=executor.threads_per_worker,
        memory_bytes=executor.memory_bytes,
        memory_limit=memory_limit,
        resources=resources,
    )
    if destination.unfinished_job is not None:
        saved: Environment = safe_pickle.load_value(join_path(destination.scratch_directory, _ENVIRONMENT_FILE))
        reason = _find_incompatibility(saved, current, executor.in_process)
        if reason is None:
            if executor.in_process:  # more concurrent tasks would exceed the planned memory
                executor.thread_count = min(executor.thread_count, saved.threads_per_worker)
            return saved
        logging.getLogger("netjoin").warning("netjoin: restarting the unfinished job, because %s.", reason)
        destination.discard_unfinished_job()
    if not resources.in_memory:
        safe_pickle.save_value(join_path(destination.scratch_directory, _ENVIRONMENT_FILE), current)
    return current


def _find_incompatibility(saved: object, current: Environment, in_process: bool) -> str | None:
    """Return the reason why a job planned for `saved` cannot resume in `current`, or None if it can."""
    if not isinstance(saved, Environment):
        return "its scratch files cannot be read"
    if saved.versions != current.versions:
        return "another version of netjoin or its libraries started it"
    if saved.backend_name != current.backend_name:
        return "it was planned for another type of processor"
    available_bytes = current.memory_limit or current.memory_bytes
    if current.memory_limit is not None:
        # Unlike a call from Python, the command also counts the interpreter against the limit.
        available_bytes -= current.resources.reserved_bytes - saved.resources.reserved_bytes
    required_bytes = saved.memory_limit or saved.memory_bytes * _MIN_MEMORY_RATIO
    if not in_process:  # the threads of a cluster's workers cannot be reduced
        required_bytes *= max(current.threads_per_worker / saved.threads_per_worker, 1)
    return "it was planned for more memory" if available_bytes < required_bytes else None
