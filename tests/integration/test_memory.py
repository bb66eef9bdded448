"""`memory_limit` bounds the command's whole process, and the plan's projections are near the measured values."""

import json
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.spatial import KDTree

import netjoin
from netjoin.common import files
from netjoin.execution.threads import ThreadExecutor
from support import datasets
from support.forcing import force_resources

MEMORY_LIMIT = 540 * 10**6
MAX_PROJECTION_RATIO = 1.7

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak RSS in Linux's units")


def write_parquet(path, vectors, **columns):
    vector_column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    pq.write_table(pa.table({"vector": vector_column, **columns}), path, compression="none", use_dictionary=False)
    return str(path)


def measure_join(*arguments):
    """Run `netjoin join` under MEMORY_LIMIT, and return its peak RSS in bytes and its report."""
    # A child inherits its parent's peak RSS, so the parent must be a small process and not pytest.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
    )
    command = [sys.executable, "-m", "netjoin", "join", *arguments, "--memory-limit", MEMORY_LIMIT, "--json"]
    output = subprocess.check_output([sys.executable, "-c", launcher, *map(str, command)], text=True)
    *report_lines, peak_bytes = output.splitlines()
    return int(peak_bytes), json.loads("".join(report_lines))


def test_dense_cluster_larger_than_the_limit(tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((140_000, 3), np.float32) @ rng.standard_normal((3, 1024), np.float32)
    rows[::20] += 1000
    assert 0.95 * rows.nbytes > MEMORY_LIMIT
    input_path = write_parquet(tmp_path / "rows", rows)
    peak_bytes, report = measure_join(input_path, "-k", 3, "--recall", 0.9, "--out", tmp_path / "out")
    assert report["rows"]["pairs"] == 420_000
    assert 0.5 * report["plan"]["memory"] < peak_bytes <= MEMORY_LIMIT


def test_csv_larger_than_the_limit(tmp_path):
    coordinates = datasets.create_rows(datasets.generate_gaussian, 110_000, 2, dtype=np.float64)
    coordinates = coordinates[np.argsort(coordinates[:, 0])]  # so that neighbours share chunks, which shortens the run
    input_path = tmp_path / "rows.csv"
    with input_path.open("w") as file:
        file.write("x,y,text\n")
        file.writelines(f'{x},{y},"row, {row:05000d}"\n' for row, (x, y) in enumerate(coordinates.tolist()))
    assert input_path.stat().st_size > MEMORY_LIMIT
    peak_bytes, _ = measure_join(input_path, "--on", "x,y", "--columns", "text", "--out", tmp_path / "out")
    _, expected_rows = KDTree(coordinates).query(coordinates, k=2)  # column 0 is the query itself
    actual_rows = pq.read_table(tmp_path / "out", columns=["right_row"])["right_row"].to_numpy()
    np.testing.assert_array_equal(actual_rows, expected_rows[:, 1])
    assert peak_bytes <= MEMORY_LIMIT


def test_large_output_with_wide_carried_columns(tmp_path):
    texts = [f"{row:0200d}" for row in range(2200)]
    input_path = write_parquet(tmp_path / "rows", datasets.create_rows(datasets.generate_gaussian, 2200, 8), text=texts)
    peak_bytes, report = measure_join(
        input_path, input_path, "--radius", 99, "--columns", "text", "--out", tmp_path / "out"
    )
    assert report["rows"]["pairs"] == pq.ParquetDataset(tmp_path / "out").read(["rank"]).num_rows == 2200**2
    assert peak_bytes <= MEMORY_LIMIT


def test_wide_text_after_a_null_prefix(tmp_path):
    texts = [None] * 300 + [f"{row:05000d}" for row in range(29_700)]
    input_path = write_parquet(
        tmp_path / "rows", datasets.create_rows(datasets.generate_gaussian, 30_000, 8), text=texts
    )
    peak_bytes, report = measure_join(input_path, "--columns", "text", "--out", tmp_path / "out")
    assert report["rows"]["pairs"] == 30_000
    assert peak_bytes <= MEMORY_LIMIT


def test_one_large_document_that_is_nearest_to_every_query(tmp_path):
    hub_row = 1000
    queries = datasets.create_rows(datasets.generate_gaussian, 2000, 8)
    points = queries + 100
    points[hub_row] = 0
    texts = ["d" * 200_000 if row == hub_row else "" for row in range(2000)]
    left_path = write_parquet(tmp_path / "left", queries)
    right_path = write_parquet(tmp_path / "right", points, text=texts)
    peak_bytes, _ = measure_join(left_path, right_path, "--columns", "text", "--out", tmp_path / "out")
    assert pq.read_table(tmp_path / "out", columns=["right_row"])["right_row"].to_pylist() == [hub_row] * 2000
    assert peak_bytes <= MEMORY_LIMIT


def test_insufficient_limit_raises_with_a_sufficient_one():
    rows = datasets.create_rows(datasets.generate_gaussian, 500, 8)
    with pytest.raises(netjoin.NetjoinError, match=r"Raise `memory_limit` to \d+MB") as error_info:
        netjoin.join(rows, memory_limit="20MB")
    suggested_limit = str(error_info.value).split("`memory_limit` to ")[1].split()[0]
    assert len(netjoin.join(rows, memory_limit=suggested_limit)) == 500


@pytest.mark.parametrize("guarantee", [{}, {"recall": 0.9}])
def test_projections_are_near_a_measured_run(tmp_path, monkeypatch, guarantee):
    input_path = write_parquet(tmp_path / "rows", datasets.create_rows(datasets.generate_embeddings, 40_000, 64))
    options = {"k": 5, "shard_rows": 5000, **guarantee}
    task_counts = []
    file_sizes = {}
    original_map = ThreadExecutor.map
    original_replace = os.replace

    def count_tasks(executor, stage, function, specs):
        task_counts.append(len(specs))
        return original_map(executor, stage, function, specs)

    def record_file_size(source, destination):
        file_sizes[destination] = os.path.getsize(source)
        original_replace(source, destination)

    monkeypatch.setattr(ThreadExecutor, "map", count_tasks)
    monkeypatch.setattr(files.os, "replace", record_file_size)
    with force_resources(in_memory=False) as choose_resources:
        monkeypatch.setattr("netjoin.driver.dry_run.choose_resources", choose_resources)
        plan = netjoin.plan(input_path, **options)
        report = netjoin.join(input_path, **options).report
    measurements = {
        "shards": report["work"]["data_shards"],
        "tasks": sum(task_counts),
        "files": len(file_sizes),
        "disk": sum(size for path, size in file_sizes.items() if "part-" not in path),
    }
    for name, measured in measurements.items():
        projected = getattr(plan, name)
        assert 1 / MAX_PROJECTION_RATIO < projected / measured < MAX_PROJECTION_RATIO, (name, projected, measured)
    assert plan.output_rows == report["rows"]["pairs"]


def test_plan_for_a_billion_rows_covers_all_rows_within_the_limits():
    row_count = 10**9
    input_bytes = row_count * 768 * 4
    options = {"k": 10, "workers": 200, "memory_limit": "16GB"}
    approximate = netjoin.plan((1e9, 768), recall=0.95, **options)
    exact = netjoin.plan((1e9, 768), **options)
    for plan in (approximate, exact):
        assert (plan.left_rows, plan.right_rows, plan.dimensions) == (row_count, row_count, 768)
        assert plan.output_rows == 10 * row_count
        # The input exceeds the cluster's memory, so each row goes through scratch files, in shards that fit a worker.
        assert plan.store == "parquet"
        assert input_bytes <= plan.disk <= plan.bytes_moved
        assert plan.shards * plan.layout.shard_rows >= row_count
        assert plan.layout.shard_rows * 768 * 4 < plan.memory <= 16e9
        assert plan.shards <= plan.tasks < 10**6
        assert plan.shards <= plan.files < 10**6
        assert 0 < plan.driver_memory < 4e9
    assert approximate.warning is None
    assert exact.seconds > 20 * approximate.seconds
    assert "recall=0.95" in str(exact)


def test_job_projected_to_take_days_logs_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("netjoin.planning.cost_model.estimate_pair_seconds", lambda code_width: 30.0)
    netjoin.join(datasets.create_rows(datasets.generate_gaussian, 500, 30))
    assert "With recall=0.95 it would take" in caplog.text
