"""A job from start to end: its destination, executor and store, and whether an earlier run can be reused."""

import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from netjoin import checkpoint
from netjoin.common.uris import Location, join_path
from netjoin.driver.pipeline import PipelineOutput, run_pipeline
from netjoin.driver.run_context import RunContext
from netjoin.errors import InputError, OptionError
from netjoin.execution import Executor, open_executor
from netjoin.inputs import AccessError
from netjoin.output import Destination, create_temporary_directory, open_destination
from netjoin.output.result import Result
from netjoin.planning.resources import Resources, choose_resources
from netjoin.request.metric_libraries import BYTECODE_TAG, compute_library_digest
from netjoin.request.request import Request
from netjoin.storage import MemoryStore, ParquetStore, SpillingStore, Store
from netjoin.storage.memory_budget import MemoryBudgetExceededError

_SPILL_THRESHOLD_FRACTION = 0.75  # of the cache's budget: tables beyond it go to disk


@dataclass(frozen=True)
class RunSettings:
    """Where and how a job runs. None of this is part of the job's identity."""

    out: Location | None
    overwrite: bool
    cluster: Any
    memory_limit: int | None
    work_dir: Location | None
    progress: bool | None


def run_job(request: Request, settings: RunSettings, start_time: float) -> Result:
    """Return the result of `request`: the one in `out` if it is finished, or else a resumed or new run's."""
    with ExitStack() as stack:
        destination = None
        if settings.out is not None:
            input_paths = request.left.paths + request.right.paths
            destination = stack.enter_context(
                open_destination(settings.out, input_paths, settings.overwrite, settings.work_dir)
            )
        identity = checkpoint.compute_job_identity(request, with_digests=destination is not None)
        if destination and (library_digest := compute_library_digest(request.options.space)):
            identity["options"]["metric_libraries"] = library_digest
        has_earlier_run = (
            destination and not settings.overwrite and (destination.existing_report or destination.unfinished_job)
        )
        result = None
        if destination and has_earlier_run and checkpoint.is_already_published(destination, identity):
            result = Result.open(destination.path)
        else:
            with suppress(MemoryBudgetExceededError):  # a job in memory restarts on disk once it proves too large
                result = _compute_result(request, identity, settings, destination, stack, start_time, on_disk=False)
        if result is None:
            result = _compute_result(request, identity, settings, destination, stack, start_time, on_disk=True)
    result.sources = request.left, request.right
    result.space = request.options.space
    return result


def _compute_result(
    request: Request,
    identity: checkpoint.JobIdentity,
    settings: RunSettings,
    destination: Destination | None,
    stack: ExitStack,
    start_time: float,
    on_disk: bool,
) -> Result:
    executor = stack.enter_context(open_executor(settings.cluster, settings.progress))
    resources = choose_resources(request, executor, settings.memory_limit, resumable=destination is not None)
    if on_disk:
        resources = replace(resources, in_memory=False, disk_reason="the job exceeded its memory and was restarted")
    temporary_directory = journal = None
    if destination and destination.unfinished_job and settings.overwrite:
        destination.discard_unfinished_job()
    if destination and (destination.unfinished_job or not resources.in_memory):
        environment = checkpoint.resolve_environment(destination, executor, settings.memory_limit, resources)
        resources = environment.resources
        if not resources.in_memory:
            journal = checkpoint.Journal(
                executor, environment, destination.scratch_directory, destination.staging_directory
            )
    elif not destination and (resources.spills or not resources.in_memory):
        temporary_directory = create_temporary_directory(settings.work_dir)
        stack.push(lambda error_type, *_: temporary_directory.remove() if error_type and temporary_directory else None)
        result_path = join_path(temporary_directory.path, "result")
        destination = stack.enter_context(open_destination(result_path, [], False, None))
        destination.is_durable = False
    if destination:
        executor.check_shared_directory(destination.scratch_directory)
        executor.check_shared_directory(destination.staging_directory)

    if destination and journal:
        checkpoint.record_unfinished_job(destination, identity)
        parts, rejected_rows, report = _run_with_journal(request, journal, resources, destination)
    else:
        store = _create_store(resources, destination)
        stack.callback(executor.broadcast, store.clear_cache)
        context = RunContext(executor, store, resources, destination.staging_directory if destination else None)
        parts, rejected_rows, report = run_pipeline(context, request)
    report["work"]["tasks_reused"] = journal.reused_task_count if journal else 0
    report["options"] = identity["options"]
    report["inputs"] = identity["inputs"]
    report["seconds"] = time.perf_counter() - start_time
    report["bytecode"] = BYTECODE_TAG
    if destination is None:
        return Result.from_tables(request.schema, parts, report, rejected_rows)
    destination.publish_result(request.schema, report, rejected_rows)
    return Result.open(destination.path, keep_alive=temporary_directory)


def _create_store(resources: Resources, destination: Destination | None) -> Store:
    if destination is None or (resources.in_memory and not resources.spills):
        return MemoryStore()
    store = ParquetStore(destination.scratch_directory, resources.cache_bytes)
    return SpillingStore(store, _SPILL_THRESHOLD_FRACTION * resources.cache_bytes) if resources.in_memory else store


def _run_with_journal(
    request: Request, journal: checkpoint.Journal, resources: Resources, destination: Destination
) -> PipelineOutput:
    def run_once(executor: Executor, store: Store) -> PipelineOutput:
        return run_pipeline(RunContext(executor, store, resources, destination.staging_directory), request)

    try:
        return journal.run_job(run_once)
    except (InputError, OptionError) as error:
        if not isinstance(error, AccessError):
            destination.unfinished_job = None  # the same job would only fail again
        raise
