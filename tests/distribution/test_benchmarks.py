"""The benchmark harness, on tiny inputs. No test checks a time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from platformdirs import user_cache_dir

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc/cpuinfo")

ROOT = Path(__file__).parents[2]


def run_python(*arguments):
    # Reuse the compiled kernels; the harness would otherwise start an empty cache in the data directory.
    environment = {"NETJOIN_CACHE_DIR": user_cache_dir("netjoin")} | dict(os.environ)
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


def run_suite(suite, data_directory, *options):
    return run_python("-m", "benchmarks", suite, "--data-directory", data_directory, "--scale", "0.001", *options)


def test_help_lists_every_suite():
    expected = {path.stem.replace("_", "-") for path in ROOT.glob("benchmarks/suites/[a-z]*.py")}
    assert {"vectors", "features", "low-dimensions"} <= expected
    assert expected <= set(run_python("-m", "benchmarks", "--help").stdout.split())


def test_a_vector_case_is_checked_against_ground_truth_and_can_be_resumed(tmp_path):
    options = "--only", "blob", "--output-directory", tmp_path / "results"
    process = run_suite("memory", tmp_path, *options)
    assert process.returncode == 0, process.stderr
    ((name, case),) = json.loads((tmp_path / "results" / "memory.json").read_text()).items()
    assert case["rows"][0]["details"]["netjoin"]["recall"] == 1
    assert f"| {name} |" in process.stdout
    assert run_suite("memory", tmp_path, *options, "--resume", "--time-budget", "0").stdout == process.stdout


def test_a_failing_case_sets_the_exit_status_and_later_cases_still_run(tmp_path):
    (tmp_path / "fashion.parquet").write_text("not Parquet")
    process = run_suite("shapes", tmp_path, "--only", "^gain")
    assert process.returncode == 1
    assert process.stdout.count("**ArrowInvalid**") == 3


def test_a_filter_that_matches_no_case_is_an_error(tmp_path):
    process = run_suite("cell-methods", tmp_path, "--only", "no such case")
    assert process.returncode == 1
    assert "No case matches" in process.stderr


def test_peer_processes_need_only_numpy_and_pyarrow():
    """ScaNN's environment has neither netjoin nor its other dependencies."""
    process = run_python("-c", "import sys, benchmarks.peers.runner; print(*sys.modules)")
    assert process.returncode == 0, process.stderr
    imported = set(process.stdout.split())
    assert imported & {"netjoin", "netjoin_workers", "numba", "scipy", "distributed", "matplotlib"} == set()
