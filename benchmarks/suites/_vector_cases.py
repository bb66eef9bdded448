"""Turn comparisons of Parquet vector joins into cases. netjoin and each peer run in separate worker processes."""

import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

import pyarrow.parquet as pq

from benchmarks.harness.case import Case, Row
from benchmarks.harness.comparison import build_comparison_row
from benchmarks.harness.machine import configure_instruction_set, get_instruction_set
from benchmarks.harness.netjoin_job import measure_job
from benchmarks.harness.netjoin_process import configure_kernel_cache, run_process
from benchmarks.harness.timing import Measurement, time_call
from benchmarks.harness.worker import Worker
from benchmarks.harness.workload import Job, Workload
from benchmarks.peers.libraries import IVF
from benchmarks.peers.plot import plot_recall_curves
from benchmarks.peers.range_search import measure_ivf_dedups
from benchmarks.peers.runner import PeerRunner, add_peer_arguments

SMALL_SAMPLE_SIZE = 300  # for ground truth that reads millions of rows, or also searches in reverse
IMPORT_SCRIPT = "import dask, numba, pyarrow; numba.njit(lambda: None)()"


@dataclass(frozen=True)
class Comparison:
    """`target` is the minimum speed-up of `job` over `baseline`. `vnni_target` replaces it on AVX-512 VNNI.

    A `Job` as the baseline is netjoin itself, and a `Measurement` is a fixed time limit.
    """

    job: Job
    baseline: Literal["flat", "tuned peers", "ivf dedup", "imports"] | Job | Measurement | None
    target: float | None = None
    vnni_target: float | None = None


def add_vector_arguments(parser: ArgumentParser) -> None:
    add_peer_arguments(parser)
    parser.add_argument("--peers-only", action="store_true", help="do not run netjoin")
    parser.add_argument("--avx2", action="store_true", help="restrict netjoin, FAISS and PyNNDescent to AVX2")


def generate_vector_cases(comparisons: list[Comparison], options: Namespace) -> Iterator[Case]:
    configure_instruction_set(options.avx2)
    configure_kernel_cache(options.data.root)
    with closing(PeerRunner(options)) as peers:
        runner = ComparisonRunner(comparisons, peers, options)
        for comparison in comparisons:
            yield Case(comparison.job.name, runner.run_comparison, comparison)
    if runner.curves:
        plot_recall_curves(runner.curves, options.output_directory / f"{options.suite}-recall-time.png")


class ComparisonRunner:
    """Caches measurements, because several comparisons can share a job or a baseline."""

    def __init__(self, comparisons: list[Comparison], peers: PeerRunner, options: Namespace) -> None:
        self.peers, self.options = peers, options
        self.recalls: dict[Workload, list[float]] = defaultdict(list)  # tuned together, to share index builds
        for comparison in comparisons:
            if comparison.baseline == "tuned peers" and options.only.search(comparison.job.name):
                self.recalls[comparison.job.workload].append(comparison.job.recall)
        self.netjoin_times: dict[Job, Measurement] = {}
        self.dedup_times: dict[Job, list[Measurement]] = {}
        self.curves: dict[str, list[Measurement]] = defaultdict(list)

    def run_comparison(self, comparison: Comparison) -> Iterator[Row]:
        job, notes, peer_job = comparison.job, {}, None
        self.ensure_inputs(job)
        if comparison.baseline in ("flat", "tuned peers"):
            peer_job = Job(job.workload, job.recall if comparison.baseline == "tuned peers" else None)
            baselines = self.measure_peers(peer_job, include_io=job.interface not in ("numpy", "pandas"))
            notes = self.peers.get_notes(peer_job)
        else:
            baselines = self.measure_other_baselines(comparison)
        subject = None if self.options.peers_only else self.measure_netjoin(job)
        if peer_job and baselines and job.interface == "parquet" and job.workload.k:
            points = [subject, *baselines, *self.peers.get_tuning_history(peer_job)]
            self.curves[job.workload.name] += filter(None, points)

        target = (get_instruction_set() == "avx512-vnni" and comparison.vnni_target) or comparison.target
        row = build_comparison_row(subject, baselines, target, subject and find_violation(job, subject))
        stage_seconds = subject.stage_seconds if subject else {}
        cells = {
            "recall": format_recall(subject),
            "baseline recall": format_recall(min(baselines, key=lambda baseline: baseline.seconds, default=None)),
            "peak MB": f"{subject.peak_bytes / 1e6:.0f}" if subject and subject.peak_bytes else "",
            "stages (s)": ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in stage_seconds.items()),
            "notes": ", ".join(f"{peer} {note}" for peer, note in notes.items()),
        }
        yield replace(row, cells=row.cells | cells)

    def ensure_inputs(self, job: Job) -> None:
        for path in job.workload.paths:
            self.options.data.ensure_file(path.stem)

    def measure_netjoin(self, job: Job) -> Measurement:
        if job not in self.netjoin_times:
            self.ensure_inputs(job)
            with Worker() as worker:
                self.netjoin_times[job] = worker.call(measure_job, job)
        return self.netjoin_times[job]

    def measure_peers(self, peer_job: Job, include_io: bool) -> list[Measurement]:
        if peer_job.recall:
            self.peers.tune_peers(peer_job.workload, self.recalls[peer_job.workload])
        measurements = self.peers.measure_peers(peer_job)
        return measurements if include_io else [*map(exclude_io, measurements)]

    def measure_other_baselines(self, comparison: Comparison) -> list[Measurement]:
        job = comparison.job
        match comparison.baseline:
            case "ivf dedup" if IVF in self.options.peers:
                key = Job(replace(job.workload, dedup_groups="connected"), job.recall)
                if key not in self.dedup_times:
                    with Worker() as worker:
                        self.dedup_times[key] = worker.call(measure_ivf_dedups, key.workload, key.recall)
                return self.dedup_times[key]
            case "imports":
                seconds = [time_call(run_process, [sys.executable, "-c", IMPORT_SCRIPT])[0] for _ in range(job.repeats)]
                return [Measurement("imports", median(seconds))]
            case Measurement() as limit:
                return [limit]
            case Job() as baseline if not self.options.peers_only:
                # A baseline with fewer rows is extrapolated, so that the speed-up compares times per row.
                measurement = self.measure_netjoin(baseline)
                ratio = count_left_rows(job) / count_left_rows(baseline)
                seconds = measurement.seconds * ratio
                return [replace(measurement, label=baseline.name, seconds=seconds, extrapolated=ratio != 1)]
        return []


def count_left_rows(job: Job) -> int:
    return pq.read_metadata(job.workload.paths[0]).num_rows


def exclude_io(measurement: Measurement) -> Measurement:
    """Return a peer's time from arrays in memory to arrays in memory."""
    stage_seconds = {stage: measurement.stage_seconds[stage] for stage in ("build", "search")}
    return replace(measurement, seconds=sum(stage_seconds.values()), stage_seconds=stage_seconds)


def find_violation(job: Job, measurement: Measurement) -> str | None:
    if not job.eps and measurement.recall is not None and measurement.recall < (job.recall or 1):
        return "recall"
    if job.memory_limit_mb and measurement.peak_bytes > job.memory_limit_mb * 1e6:
        return "memory"
    return None


def format_recall(measurement: Measurement | None) -> str:
    return f"{measurement.recall:.4f}" if measurement and measurement.recall is not None else ""
