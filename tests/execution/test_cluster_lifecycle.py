"""A cluster that netjoin starts admits only its own client; a join survives retired workers and nested tasks."""

import os
import stat
from contextlib import ExitStack
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import yaml
from dask_jobqueue import SLURMCluster
from distributed import Client, LocalCluster, Security, get_client

import netjoin
from netjoin.execution import open_executor
from netjoin.execution.client import open_client
from netjoin.execution.cluster import ClusterExecutor
from netjoin.execution.security import add_secure_defaults
from support import oracle
from support.servers import wait_until

POINTS = np.random.default_rng(0).standard_normal((40, 3))
ONE_THREAD = {"processes": False, "n_workers": 1, "threads_per_worker": 1}
LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}


def write_cluster_file(directory, **kwargs):
    settings = {"module": "distributed", "class": "LocalCluster", "kwargs": ONE_THREAD | kwargs}
    (directory / "cluster.yaml").write_text(yaml.safe_dump(settings))
    return directory / "cluster.yaml"


def get_http_status(server, path):
    try:
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{server.http_server.port}/{path}") as response:
            return response.status
    except HTTPError as error:
        error.close()
        return error.code


def test_a_started_cluster_refuses_a_client_without_its_certificate(tmp_path):
    with open_client(write_cluster_file(tmp_path)) as client:
        address = client.scheduler.address
        assert all(endpoint.startswith("tls://127.0.0.1:") for endpoint in [address, *client.nthreads()])
        for target, security in [(address.replace("tls", "tcp"), None), (address, Security.temporary())]:
            with pytest.raises(OSError):
                Client(target, security=security, timeout=1, set_as_default=False)
        assert ClusterExecutor(client, False).map("abs", abs, [-1]) == [1]


@pytest.mark.parametrize(("kwargs", "expected"), [({}, 404), ({"dashboard_address": "127.0.0.1:0"}, 200)])
def test_logs_are_served_over_http_only_with_a_dashboard(tmp_path, kwargs, expected):
    with open_client(write_cluster_file(tmp_path, **kwargs)) as client:
        for path in ("info/main/logs.html", "json/identity.json"):
            assert get_http_status(client.cluster.scheduler, path) == expected


@pytest.mark.parametrize("kwargs", [{"security": False}, {"protocol": "tcp://"}])
def test_a_cluster_file_can_turn_tls_off(tmp_path, kwargs):
    with open_client(write_cluster_file(tmp_path, **kwargs)) as client:
        assert client.scheduler.address.startswith("tcp://127.0.0.1:")


def test_jobqueue_workers_get_a_private_key_file_that_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    kwargs = {"cores": 1, "memory": "1GB", "scheduler_options": {"host": "127.0.0.1"}}
    with ExitStack() as stack, SLURMCluster(**add_secure_defaults(SLURMCluster, kwargs, stack)) as cluster:
        arguments = cluster.job_script().split()
        key_path = Path(arguments[arguments.index("--tls-key") + 1])
        assert cluster.scheduler_address.startswith("tls://") and cluster.scheduler_address in arguments
        assert arguments[arguments.index("--dashboard-address") + 1] == "127.0.0.1:0"
        assert key_path.is_relative_to(tmp_path)
        assert [stat.S_IMODE(path.stat().st_mode) for path in (key_path, key_path.parent)] == [0o600, 0o700]
    assert os.listdir(tmp_path) == []


def test_an_adaptive_cluster_may_retire_every_worker_between_steps(tmp_path):
    with LocalCluster(**LOOPBACK, **ONE_THREAD) as cluster, Client(cluster, set_as_default=False) as client:
        cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=2)
        wait_until(lambda: not client.nthreads())
        executor = ClusterExecutor(client, False)
        assert executor.thread_count == 1
        wait_until(lambda: not client.nthreads())
        executor.check_shared_directory(str(tmp_path))
        wait_until(lambda: not client.nthreads())
        with open_executor(client, False) as executor:
            assert executor.map("abs", abs, [-1, -2]) == [1, 2]


def join_in_task(uses_own_cluster):
    cluster = get_client() if uses_own_cluster else None
    with open_executor(cluster, False) as executor:
        is_in_process = executor.in_process
    return is_in_process, netjoin.join(POINTS[:10], POINTS[10:], cluster=cluster).to_arrays().rows


@pytest.mark.parametrize("uses_own_cluster", [False, True])
def test_a_join_inside_a_task_does_not_deadlock(uses_own_cluster):
    with LocalCluster(**LOOPBACK, **ONE_THREAD) as cluster, Client(cluster) as client:
        is_in_process, rows = client.submit(join_in_task, uses_own_cluster).result(timeout=300)
    assert is_in_process != uses_own_cluster
    np.testing.assert_array_equal(rows, oracle.find_nearest(POINTS[:10], POINTS[10:], 1)[0])
