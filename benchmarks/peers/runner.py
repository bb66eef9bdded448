"""Tune and time the peers. Tuned parameters are stored in the repository, and times in the data directory."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from math import inf
from pathlib import Path
from typing import Any

from benchmarks.harness.json_store import JsonStore
from benchmarks.harness.machine import get_instruction_set
from benchmarks.harness.timing import Measurement
from benchmarks.harness.worker import Worker
from benchmarks.harness.workload import Job, Workload
from benchmarks.peers.knn_search import measure_knn_search
from benchmarks.peers.libraries import APPROXIMATE_PEERS, FLAT, PEERS, SCANN
from benchmarks.peers.range_search import measure_range_search
from benchmarks.peers.scann_environment import ensure_scann_environment
from benchmarks.peers.tuning import tune_peer


def add_peer_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="tune and time only these peers")
    add("--retune", action="store_true", help="tune the peers even if their parameters are stored")
    add("--retime", choices=("all", "best", "none"), default="all", help="which cached peer times to measure again")
    add("--search-seconds", type=float, default=10, help="a longer peer search is extrapolated from fewer queries")
    add("--scann-python", metavar="PATH", help="the Python 3.12 or 3.13 that creates ScaNN's environment")


class PeerRunner:
    """Its methods take a `Job` with only a workload and a recall. Without a recall, the one peer is FAISS flat."""

    def __init__(self, options: Namespace) -> None:
        self.options = options
        file_name, cache_directory = f"{get_instruction_set()}.json", options.data.path / "peer-cache"
        self.tuned = JsonStore(Path(__file__).parent / "tuned" / file_name)
        if options.data.scale != 1:  # parameters tuned on scaled data must not replace the repository's
            defaults, self.tuned = self.tuned.entries, JsonStore(cache_directory / "tuned" / file_name)
            self.tuned.entries = defaults | self.tuned.entries
        self.times = JsonStore(cache_directory / "times" / file_name)
        self.histories = JsonStore(cache_directory / "histories" / file_name)
        self.workers: dict[str, Worker] = {}  # one per peer, reused so that a JIT-compiled peer compiles once
        self.tuned_in_run: set[Workload] = set()
        self.timed_in_run: set[tuple[Job, str]] = set()

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()

    def get_worker(self, peer: str) -> Worker:
        if peer not in self.workers:
            python = sys.executable
            if peer == SCANN:
                python = ensure_scann_environment(self.options.data.root / "scann-venv", self.options.scann_python)
            self.workers[peer] = Worker(python)
        return self.workers[peer]

    def tune_peers(self, workload: Workload, recalls: list[float]) -> None:
        """Tune each peer that has no stored parameters for `workload` at one of `recalls`.

        A run that reuses cached times should be quick, so it tunes only the jobs for which no peer is tuned.
        """
        if workload in self.tuned_in_run:
            return
        jobs, retune = [Job(workload, recall) for recall in recalls], self.options.retune
        if self.options.retime != "all" and not retune:
            jobs = [job for job in jobs if not self.tuned.get(job.name)]
        for peer in APPROXIMATE_PEERS:
            pending = [job for job in jobs if retune or peer not in self.tuned.get(job.name)]
            if not pending or peer not in self.options.peers:
                continue
            print(f"Tuning {peer} on {workload.name}", file=sys.stderr)
            rival_seconds = {
                job.recall: min((time.seconds for time in self.get_cached(job) if time.label != peer), default=inf)
                for job in pending
            }
            results = self.get_worker(peer).call(tune_peer, peer, workload, rival_seconds)
            for job in pending:
                result = results[job.recall]
                entry = {"parameters": result.best and result.best.parameters, "pruned": result.pruned}
                self.tuned.update(job.name, {peer: entry})
                self.histories.update(job.name, {peer: [*map(asdict, result.history)]})
                if result.best:
                    self.save_measurement(job, result.best)
        self.tuned_in_run.add(workload)

    def measure_peers(self, job: Job) -> list[Measurement]:
        """Time the peers whose times are missing or selected by `--retime`. Return all times, the fastest first."""
        cached = [measurement.label for measurement in self.get_cached(job)]
        reusable = {"all": [], "best": cached[1:], "none": cached}[self.options.retime]
        measure = measure_range_search if job.workload.radius else measure_knn_search
        for peer, entry in self.get_tuned(job).items():
            is_current = peer in reusable or (job, peer) in self.timed_in_run
            if peer in self.options.peers and not entry["pruned"] and not is_current:
                arguments = peer, job.workload, entry["parameters"], self.options.search_seconds
                self.save_measurement(job, self.get_worker(peer).call(measure, *arguments))
        return self.get_cached(job)

    def get_tuned(self, job: Job) -> dict[str, Any]:
        return self.tuned.get(job.name) if job.recall else {FLAT: {"parameters": {}, "pruned": False}}

    def get_cached(self, job: Job) -> list[Measurement]:
        """Return the cached measurements that used the current parameters, the fastest first."""
        tuned, times = self.get_tuned(job), self.times.get(job.name)
        current = [peer for peer in tuned if peer in times and times[peer]["parameters"] == tuned[peer]["parameters"]]
        return sorted((Measurement(**times[peer]) for peer in current), key=lambda measurement: measurement.seconds)

    def get_notes(self, job: Job) -> dict[str, str]:
        """Return the reason for each peer that was not fully tuned, or not timed in this run."""
        tuned, notes = self.get_tuned(job), {}
        for peer in APPROXIMATE_PEERS if job.recall else [FLAT]:
            if peer not in tuned:
                notes[peer] = "untuned"
            elif tuned[peer]["pruned"]:
                notes[peer] = "pruned"
            elif (job, peer) not in self.timed_in_run:
                notes[peer] = "cached" if peer in self.times.get(job.name) else "not run"
        return notes

    def get_tuning_history(self, job: Job) -> list[Measurement]:
        return [Measurement(**entry) for history in self.histories.get(job.name).values() for entry in history]

    def save_measurement(self, job: Job, measurement: Measurement) -> None:
        self.times.update(job.name, {measurement.label: asdict(measurement)})
        self.timed_in_run.add((job, measurement.label))
