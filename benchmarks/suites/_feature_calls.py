"""What the worker processes of the features suite run: write a feature's inputs, call it, and digest its output."""

import atexit
import hashlib
import json
import resource
import shutil
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
from distributed import Client

import netjoin
from benchmarks.harness.netjoin_process import CLUSTER_FILE, build_command, run_process
from benchmarks.harness.timing import Measurement, time_call
from benchmarks.suites._feature_catalog import FEATURES, Feature
from netjoin.execution.client import open_client

SEED = 7919
AUDIT_PASSED, AUDIT_FAILED = "audit passed", "audit failed"


def get_input_paths(feature: Feature, directory: Path) -> list[Path]:
    return [directory / f"{side}.{feature.file_format}" for side in ("left", "right")[: feature.input_count]]


def write_inputs(name: str, row_count: int, directory: Path) -> None:
    """Write the feature's input files, and the index or the result that it starts from."""
    feature = FEATURES[name]
    paths = get_input_paths(feature, directory)
    table = feature.generate_table(np.random.default_rng(SEED), row_count * len(paths))
    write_table = {"parquet": pq.write_table, "csv": pyarrow.csv.write_csv}[feature.file_format]
    directory.mkdir()
    for index, path in enumerate(paths):
        write_table(table.slice(index * row_count, row_count), path)
    if feature.operation in ("index add", "index join"):
        netjoin.Index.build(paths[1], directory / "existing", on="x")
    elif feature.operation in ("audit", "report"):
        netjoin.join(*paths, out=directory / "existing", **feature.options)


def build_call(feature: Feature, directory: Path, out: Path) -> tuple[str, list[Any], dict[str, Any]]:
    """Return the subcommand, its arguments and its options."""
    paths, existing = get_input_paths(feature, directory), directory / "existing"
    options = {option: value for option, value in feature.options.items() if value is not None}
    return {
        "index build": ("index build", [paths[0], out], options),
        "index add": ("index add", [out, paths[0]], options),
        "index join": ("join", [paths[0], existing], options | {"out": out}),
        "audit": ("audit", [existing], {}),
        "report": ("report", [existing], {"page": out.with_suffix(".html")}),
    }.get(feature.operation, (feature.operation, paths, options | {"out": out}))


def add_to_index(path: Path, data: Path, **options: Any) -> dict[str, Any]:
    index = netjoin.Index.open(path)
    index.add(data, **options)
    return index.info


def write_report_page(out: Path, page: Path) -> dict[str, Any]:
    result = netjoin.open(out)
    page.write_text(result.to_html(), encoding="utf-8")
    return result.report


# Each returns what its subcommand prints with --json.
PYTHON_CALLS = {
    "join": lambda *inputs, **options: netjoin.join(*inputs, **options).report,
    "dedup": lambda data, **options: netjoin.dedup(data, **options).report,
    "plan": lambda *inputs, **options: netjoin.plan(*inputs, **options).to_dict(),
    "index build": lambda data, path, **options: netjoin.Index.build(data, path, **options).info,
    "index add": add_to_index,
    "audit": netjoin.audit,
    "report": write_report_page,
}


@cache
def get_cluster_client() -> Client:
    """Start the cluster with netjoin's own Dask configuration, and keep it running until this process exits."""
    stack = ExitStack()
    client = stack.enter_context(open_client(CLUSTER_FILE))
    atexit.register(stack.close)
    return client


def prepare_worker(interface: str) -> None:
    """Import this module and start the cluster, so that neither counts towards a call's timeout."""
    if interface == "cluster":
        get_cluster_client()


def digest_output(subcommand: str, report: dict[str, Any], out: Path) -> str:
    """Return a value that must be equal for all interfaces."""
    if subcommand not in ("join", "dedup"):
        return str([report.get(key) for key in ("rows", "method", "output_rows", "text")])
    if report["promise"]["mode"] != "exact":  # the output then depends on the plan, and so on the memory per task
        return AUDIT_PASSED if report["audit"]["passed"] else AUDIT_FAILED
    digests = defaultdict(hashlib.sha256)
    for batch in netjoin.open(out).to_arrow().to_batches():
        for name, column in zip(batch.column_names, batch.columns, strict=True):
            values = column.fill_null(-1) if column.null_count else column
            values = values.flatten() if pyarrow.types.is_nested(column.type) else values
            array = values.to_numpy(zero_copy_only=False)
            digests[name].update("".join(array).encode() if array.dtype == object else array.tobytes())
    return str({name: digest.hexdigest()[:8] for name, digest in digests.items()})


def measure_call(name: str, interface: str, directory: Path) -> tuple[Measurement, str]:
    """Return the measurement and the output's digest.

    The command's time is that of its whole process. Peak memory is the process's so far, without cluster workers.
    """
    feature, out = FEATURES[name], directory / "run" / "out"
    subcommand, arguments, options = build_call(feature, directory, out)
    shutil.rmtree(out.parent, ignore_errors=True)  # with any checkpoint that a timeout left beside `out`
    out.parent.mkdir()
    if subcommand == "index add":
        shutil.copytree(directory / "existing", out)
    shape = feature.right_shape
    if interface == "command":
        command = build_command(subcommand, arguments, options | {"right_shape": shape and shape.to_flag_value()})
        seconds, output = time_call(run_process, [*command, "--json"])
        report, peak_bytes = json.loads(output.stdout), output.peak_bytes
    else:
        if shape:
            arguments[-1] = getattr(netjoin, shape.class_name)(arguments[-1], **shape.columns)
        if interface == "cluster":
            options["cluster"] = get_cluster_client()
        seconds, report = time_call(PYTHON_CALLS[subcommand], *arguments, **options)
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    measurement = Measurement(interface, seconds, stage_seconds=dict(report.get("stages", {})), peak_bytes=peak_bytes)
    return measurement, digest_output(subcommand, report, out)
