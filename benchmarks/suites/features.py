"""Every feature at two sizes, through Python, the command and a two-process cluster.

A case fails if a call raises or times out, if an audit fails, or if the interfaces give different outputs.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness.case import Case, Row
from benchmarks.harness.netjoin_process import configure_kernel_cache, count_cached_kernels
from benchmarks.harness.timing import Measurement
from benchmarks.harness.worker import Worker
from benchmarks.suites._feature_calls import AUDIT_FAILED, AUDIT_PASSED, measure_call, prepare_worker, write_inputs
from benchmarks.suites._feature_catalog import FEATURES, INTERFACES

SIZE_FACTORS = 1, 10

type Runs = list[tuple[Measurement, str]]  # a measurement and an output digest for each size


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--timeout", type=float, default=20, metavar="SECONDS", help="for each call")


def generate_cases(options: Namespace) -> Iterator[Case]:
    configure_kernel_cache(options.data.root)
    with Worker() as cluster_driver:  # shared by all cases, so that the cluster starts once
        for name, feature in FEATURES.items():
            if interfaces := [interface for interface in feature.interfaces if interface in options.interfaces]:
                yield Case(name, run_feature, name, interfaces, cluster_driver, options)


def measure_interface(
    name: str, interface: str, directories: list[Path], cluster_driver: Worker, timeout: float
) -> Runs:
    """A first call loads the kernels, except for the command. All calls are repeated if one compiled a kernel."""
    warm_up = [] if interface == "command" else directories[:1]
    while True:
        kernel_count = count_cached_kernels()
        try:
            with Worker() as fresh_worker:
                worker = cluster_driver if interface == "cluster" else fresh_worker
                worker.call(prepare_worker, interface)
                runs = [
                    worker.call(measure_call, name, interface, directory, timeout=timeout)
                    for directory in warm_up + directories
                ]
            if count_cached_kernels() == kernel_count:
                return runs[len(warm_up) :]
        except TimeoutError:
            if count_cached_kernels() == kernel_count:
                raise


def run_feature(name: str, interfaces: list[str], cluster_driver: Worker, options: Namespace) -> Iterator[Row]:
    row_count = options.data.scale_rows(FEATURES[name].row_count, min_rows=100)
    runs: dict[str, Runs] = {}
    times = dict.fromkeys(INTERFACES, "")
    with TemporaryDirectory() as scratch:
        directories = [Path(scratch) / f"{factor}x" for factor in SIZE_FACTORS]
        with Worker() as worker:
            for factor, directory in zip(SIZE_FACTORS, directories, strict=True):
                worker.call(write_inputs, name, factor * row_count, directory)
        for interface in interfaces:
            try:
                runs[interface] = measure_interface(name, interface, directories, cluster_driver, options.timeout)
                times[interface] = ", ".join(f"{measurement.seconds:.2f}" for measurement, _ in runs[interface])
            except TimeoutError:
                times[interface] = f"over {options.timeout:g}"
            except RuntimeError as error:
                print(f"{name}, interface={interface}: {error}", file=sys.stderr)
                times[interface] = "failed"

    cells = {f"rows at {SIZE_FACTORS[-1]}x": f"{row_count * SIZE_FACTORS[-1]:,}"}
    cells |= {f"{interface} s": text for interface, text in times.items()} | {"growth": "", "peak MB": ""}
    if "python" in runs:
        (small, _), (large, _) = runs["python"]
        cells |= {"growth": f"{large.seconds / small.seconds:.0f}x", "peak MB": f"{large.peak_bytes / 1e6:.0f}"}
    verdict, failed = compare_outputs(runs) if len(runs) == len(interfaces) else ("missing", True)
    details = {interface: [asdict(measurement) for measurement, _ in runs[interface]] for interface in runs}
    yield Row(cells | {"output": f"**{verdict}**" if failed else verdict}, details, failed)


def compare_outputs(runs: dict[str, Runs]) -> tuple[str, bool]:
    """Return the verdict, and whether it is a failure."""
    digests, *others = {tuple(digest for _, digest in sizes) for sizes in runs.values()}
    if others or AUDIT_FAILED in digests:
        return "wrong", True
    if AUDIT_PASSED in digests:
        return AUDIT_PASSED, False
    return "same" if len(runs) > 1 else "", False
