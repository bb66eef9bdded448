"""Time a `Job` through one of netjoin's interfaces, with no option except those that define the job."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client

import netjoin
from benchmarks.datasets.parquet import read_vectors, write_dataset
from benchmarks.harness.ground_truth import load_ground_truth
from benchmarks.harness.netjoin_process import (
    CACHE_VARIABLE,
    CLUSTER_FILE,
    build_command,
    count_cached_kernels,
    run_process,
)
from benchmarks.harness.timing import Measurement, time_call
from benchmarks.harness.workload import Job, Workload


@dataclass(frozen=True)
class Run:
    seconds: float
    result: Any
    peak_bytes: int | None = None


def measure_job(job: Job) -> Measurement:
    """Call this in a fresh worker process. The full job is rerun if it compiled kernels that the warm-up did not."""
    with TemporaryDirectory(dir=job.workload.directory) as name:
        scratch = Path(name)
        run_job(replace(job, workload=copy_first_rows(job.workload, job.warm_up_rows, scratch)), scratch / "warm-up")
        kernel_count = count_cached_kernels()
        run = run_job(job, scratch / "out")
        if count_cached_kernels() != kernel_count:
            print(f"Rerunning {job.name}, because it compiled kernels", file=sys.stderr)
            run = run_job(job, scratch / "rerun")
        repeat_seconds = [run_job(job, scratch / f"out-{repeat}").seconds for repeat in range(1, job.repeats)]
        recall, stages = measure_recall(job.workload, run.result), dict(run.result.report["stages"])
        return Measurement("netjoin", median([run.seconds, *repeat_seconds]), recall, stages, peak_bytes=run.peak_bytes)


def copy_first_rows(workload: Workload, row_count: int, directory: Path) -> Workload:
    for path in workload.paths:
        batch = next(pq.ParquetFile(path, pre_buffer=False).iter_batches(row_count))
        write_dataset([pa.table(batch).drop_columns("id")], directory / path.name)
    return replace(workload, directory=directory)


def measure_recall(workload: Workload, result: Any) -> float | None:
    """Return None if the output does not show which pairs were found."""
    if workload.how in ("semi", "anti") or workload.dedup_groups == "greedy":
        return None
    truth = load_ground_truth(workload)
    if workload.dedup_groups:
        return truth.compute_group_recall(pq.read_table(result.path).sort_by("row")["group"].to_numpy())
    if result.path is None:
        return truth.compute_table_recall(result.to_arrow())
    filters = [("left_row", "in", truth.sample_rows)]
    return truth.compute_table_recall(pq.read_table(result.path, columns=["left_row", "right_row"], filters=filters))


def run_job(job: Job, out: Path) -> Run:
    paths = job.workload.paths
    match job.interface:
        case "parquet":
            return run_in_process(job, paths, out=out)
        case "cluster":  # the time includes starting and stopping the cluster
            return run_in_process(job, paths, out=out, cluster=CLUSTER_FILE)
        case "client":  # the warm-up has already run on these workers
            return run_in_process(job, paths, out=out, cluster=get_client())
        case "numpy":
            return run_in_process(job, [read_vectors(path) for path in paths], netjoin.Result.to_arrays)
        case "pandas":
            return run_in_process(job, [pq.read_table(path).to_pandas() for path in paths], netjoin.Result.to_pandas)
        case "command":
            return run_command(job, out)
        case "first run":
            return time_compilation(job, out)


@cache
def get_client() -> Client:
    return Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, set_as_default=False)


def run_in_process(job: Job, inputs: list[Any], convert: Callable[[Any], Any] | None = None, **options: Any) -> Run:
    """The time includes `convert(result)`, but not the imports that looking up the function triggers."""
    function = netjoin.dedup if job.workload.dedup_groups else netjoin.join
    seconds, result = time_call(function, *inputs, **job.options, **options)
    return Run(seconds + (time_call(convert, result)[0] if convert else 0), result)


def run_command(job: Job, out: Path, environment: dict[str, str] | None = None) -> Run:
    """The time is that of the whole process, including its imports."""
    command = build_command("join", job.workload.paths, job.options | {"out": out})
    seconds, output = time_call(run_process, command, environment)
    return Run(seconds, netjoin.open(out), output.peak_bytes)


def time_compilation(job: Job, out: Path) -> Run:
    """The command's time with an empty kernel cache, minus its time with a warm one."""
    cache_directory = out.with_suffix(".cache")
    environment = {CACHE_VARIABLE: str(cache_directory)}
    cold = run_command(job, out.with_suffix(".cold"), environment)
    if not count_cached_kernels(cache_directory):
        raise RuntimeError(f"The first run compiled no kernel into {CACHE_VARIABLE}={cache_directory}.")
    warm = run_command(job, out, environment)
    return Run(cold.seconds - warm.seconds, warm.result)
