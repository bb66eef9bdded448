"""`dask scheduler` and `dask worker` as separate processes, over TLS, with workers that join, die and stall."""

import os
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import yaml
from distributed import Client, Security, get_worker

import netjoin
from netjoin.errors import ClusterError
from netjoin.execution import open_executor, worker
from netjoin.execution.client import open_client
from netjoin.execution.cluster import ClusterExecutor
from support.comparisons import assert_tables_equal
from support.jobs import JOBS, write_inputs
from support.servers import find_free_port, run_server, wait_until


class Deployment:
    def __init__(self, directory, stack):
        self.directory = directory
        self.stack = stack
        port = find_free_port()
        keys = Security.temporary()
        for name, text in {"cert.pem": keys.tls_client_cert, "key.pem": keys.tls_client_key}.items():
            (directory / name).write_text(text)
        cert, key = str(directory / "cert.pem"), str(directory / "key.pem")
        self.address = f"tls://127.0.0.1:{port}"
        self.options = ["--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key, "--host", "127.0.0.1"]
        self.options += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        self.start_dask("scheduler", "--port", port, "--protocol", "tls")
        self.workers = [self.start_worker(), self.start_worker()]
        security = {"tls_ca_file": cert, "tls_client_cert": cert, "tls_client_key": key}
        self.config_path = directory / "cluster.yaml"
        self.config_path.write_text(yaml.safe_dump({"address": self.address, "security": security}))
        self.client = stack.enter_context(Client(self.address, security=security, set_as_default=False, timeout=60))
        self.client.wait_for_workers(2, timeout=60)

    def start_dask(self, *arguments):
        # Killing a worker counts as a failure of every task that it held, and these tests kill many.
        environ = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "99"}
        return self.stack.enter_context(
            run_server("dask", *arguments, *self.options, log_path=self.directory / "log", env=environ)
        )

    def start_worker(self):
        local_directory = self.directory / "spill"
        return self.start_dask(
            "worker", self.address, "--nthreads", 1, "--no-nanny", "--local-directory", local_directory
        )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Deployment(tmp_path_factory.mktemp("cluster"), stack)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module", params=JOBS)
def job(request):
    return JOBS[request.param]


@pytest.fixture(scope="module")
def expected_output(job, inputs):
    """The output of a local run with as many threads as the cluster has."""
    with mock.patch("dask.system.cpu_count", lambda: 2):
        return job.run(inputs).to_arrow()


@pytest.fixture
def run_with_fault(cluster, job, inputs, tmp_path, monkeypatch):
    """Return a function that runs the job with `inject_fault(stage, run_task)` as the first task of each stage."""
    original_map = ClusterExecutor.map
    seen_stages = set()

    def run_job(inject_fault):
        def map_with_fault(executor, stage, function, specs):
            def run_spec(indexed_spec):
                index, spec = indexed_spec
                return function(spec) if index else inject_fault(stage, lambda: function(spec))

            seen_stages.add(stage)
            return original_map(executor, stage, run_spec, list(enumerate(specs)))

        monkeypatch.setattr(ClusterExecutor, "map", map_with_fault)
        result = job.run(inputs, cluster=cluster.client, out=tmp_path / "out")
        assert set(job.stages) <= seen_stages
        return result.to_arrow()

    return run_job


def test_an_exact_join_over_tls_equals_a_local_join_with_another_plan(cluster, inputs, tmp_path):
    result = netjoin.join(inputs / "left", k=3, shard_rows=150, cluster=cluster.config_path, work_dir=tmp_path)
    assert_tables_equal(result.to_arrow(), netjoin.join(inputs / "left", k=3).to_arrow())


def test_tasks_that_run_twice_at_once_change_nothing(expected_output, run_with_fault):
    def run_twice(stage, run_task):
        duplicate = threading.Thread(target=run_task)
        duplicate.start()
        run_task()
        duplicate.join()
        return run_task()

    assert_tables_equal(run_with_fault(run_twice), expected_output)


def test_a_worker_that_stalls_in_each_stage_changes_nothing(cluster, job, expected_output, run_with_fault):
    def stop_worker(stage, run_task):
        if stage in stages:
            os.kill(os.getpid(), signal.SIGSTOP)
        return run_task()

    def resume_workers():
        while not finished.wait(0.3):
            for process in cluster.workers:
                process.send_signal(signal.SIGCONT)

    finished = threading.Event()
    stages = job.stages
    threading.Thread(target=resume_workers).start()
    try:
        assert_tables_equal(run_with_fault(stop_worker), expected_output)
    finally:
        finished.set()


def test_a_worker_killed_and_another_added_in_each_stage_change_nothing(
    cluster, job, expected_output, tmp_path, run_with_fault
):
    def kill_worker_once(stage, run_task):
        result = run_task()
        if stage in stages and not (tmp_path / stage).exists():
            (tmp_path / stage).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    def replace_dead_workers():
        while not finished.wait(0.02):
            cluster.workers = [cluster.start_worker() if process.poll() else process for process in cluster.workers]

    finished = threading.Event()
    stages = job.stages
    initial_workers = list(cluster.workers)
    replacer = threading.Thread(target=replace_dead_workers)
    replacer.start()
    try:
        assert_tables_equal(run_with_fault(kill_worker_once), expected_output)
    finally:
        finished.set()
        replacer.join()
    assert any(process.poll() for process in initial_workers)
    assert all((tmp_path / stage).exists() for stage in stages)
    wait_until(lambda: len(cluster.client.nthreads()) == 2)


def test_a_worker_of_another_version_is_rejected_at_start_or_later(cluster):
    def set_pyarrow_version(version):
        worker.get_versions()["pyarrow"] = version
        worker.check_requirements.cache_clear()

    message = rf"The worker on .* has pyarrow 0\.1, but the driver has {pa.__version__}"
    try:
        with open_executor(cluster.client, False) as executor:
            cluster.client.run(set_pyarrow_version, "0.1")  # as if they had joined only now
            with pytest.raises(ClusterError, match=message):
                executor.map("abs", abs, [1])
        with pytest.raises(ClusterError, match=message):
            netjoin.join(np.eye(3), cluster=cluster.client)
    finally:
        cluster.client.run(set_pyarrow_version, pa.__version__)


def test_a_directory_that_a_worker_cannot_see_is_rejected_at_start_or_later(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        open_executor(cluster.client, False) as executor,
        pytest.raises(ClusterError, match=r"worker .* cannot see \."),
    ):
        executor.check_shared_directory(".")  # a different directory in each process
    with open_executor(cluster.client, False) as executor:
        executor.check_shared_directory(str(tmp_path))
        assert executor.map("name", lambda _: get_worker().name, [0])
        for token in list(tmp_path.iterdir()):
            token.unlink()
        executor.broadcast(lambda: worker.check_requirements.cache_clear())  # as if they had joined only now
        with pytest.raises(ClusterError, match=f"cannot see {tmp_path}"):
            executor.map("abs", abs, [1])


def test_the_documented_slurm_file_submits_a_valid_job_script(tmp_path, monkeypatch):
    """`sbatch` here keeps the script and runs it with bash, so the worker is the one that the script starts."""
    blocks = (Path(__file__).parents[2] / "docs/reference/cluster.md").read_text().split("```")
    (settings,) = (yaml.safe_load(block.removeprefix("yaml")) for block in blocks if "class: SLURMCluster" in block)
    settings["scale"], settings["timeout"] = 1, 60
    settings["kwargs"].pop("interface")
    settings["kwargs"] |= {
        "scheduler_options": {"host": "127.0.0.1"},
        "worker_extra_args": ["--host 127.0.0.1", "--dashboard-address 127.0.0.1:0", "--no-dashboard"],
        "nanny": False,
        "local_directory": str(tmp_path),
    }
    (tmp_path / "slurm.yaml").write_text(yaml.safe_dump(settings))
    commands = {
        "sbatch": f'cp "$1" {tmp_path}/job; sed "s|^{sys.executable}|exec &|" "$1" >{tmp_path}/run\n'
        f"bash {tmp_path}/run >{tmp_path}/log 2>&1 &\necho Submitted batch job $!",
        "scancel": 'kill "$1"',
    }
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with open_client(tmp_path / "slurm.yaml") as client:
        address = client.scheduler.address
        assert client.cluster.scheduler.http_server.address == "127.0.0.1"
        assert ClusterExecutor(client, False).map("abs", abs, [-1]) == [1]
    script = (tmp_path / "job").read_text()
    for expected in ("#SBATCH --cpus-per-task=16", "#SBATCH -t 04:00:00", f"dask_worker {address}", "--nthreads 16"):
        assert expected in script
