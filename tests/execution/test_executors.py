"""Threads, a Client and a cluster file run the same job, and restore the process's state."""

import os
import platform
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import yaml
from dask.utils import key_split
from distributed import Client, LocalCluster, get_worker
from threadpoolctl import threadpool_info, threadpool_limits

import netjoin
from netjoin.errors import ClusterError, InputError
from netjoin.execution import cluster as cluster_module
from netjoin.execution import open_executor, progress, raise_if_cancelled, worker
from netjoin.execution.machine import read_cgroup_limits
from support import oracle
from support.servers import wait_until

CLUSTER_FILE = Path(__file__).parents[2] / "cluster.yaml"
LOCAL = {"module": "distributed", "class": "LocalCluster"}
LEFT, RIGHT = np.random.default_rng(0).standard_normal((2, 600, 12)).astype(np.float32)


@pytest.fixture(scope="module")
def client():
    """A user's cluster. Its workers are threads of this process, so tasks can be the functions of this module."""
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    workers = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "memory_limit": "3GB"}
    with (
        LocalCluster(**loopback, **workers, scheduler_kwargs={"dashboard": False}) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=["threads", "client"])
def cluster(request):
    return None if request.param == "threads" else request.getfixturevalue("client")


@pytest.fixture
def press_ctrl_c():
    # A shell's background jobs start with the signal ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, previous_handler)


def write_cluster_file(directory, settings):
    (directory / "cluster.yaml").write_text(yaml.safe_dump(settings))
    return directory / "cluster.yaml"


def get_scheduled_keys(client):
    return [key for key in list(client.cluster.scheduler.tasks) if key.startswith("netjoin-")]


def get_blas_thread_counts(_=None):
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def get_task_key(_):
    return get_worker().get_current_task()


def fail_after(seconds):
    time.sleep(seconds)
    raise InputError(f"after {seconds}")


def test_exact_output_is_the_same_everywhere(client, tmp_path):
    tables = [
        netjoin.join(LEFT, RIGHT, k=3, shard_rows=150, cluster=cluster, out=tmp_path / name).to_arrow()
        for name, cluster in {"threads": None, "client": client, "file": CLUSTER_FILE}.items()
    ]
    np.testing.assert_array_equal(tables[0]["right_row"], oracle.find_nearest(LEFT, RIGHT, 3)[0].ravel())
    assert tables[0].equals(tables[1])
    assert tables[0].equals(tables[2])


def test_eps_and_recall_meet_their_guarantees_everywhere(cluster):
    expected_rows, expected_distances = oracle.find_nearest(LEFT, RIGHT, 5)
    distances = netjoin.join(LEFT, RIGHT, k=5, eps=0.2, shard_rows=150, cluster=cluster).to_arrays().distances
    np.testing.assert_array_less(distances, 1.2 * expected_distances + 1e-12)
    rows = netjoin.join(LEFT, RIGHT, k=5, recall=0.9, shard_rows=150, cluster=cluster).to_arrays().rows
    assert (rows[:, :, None] == expected_rows[:, None, :]).sum() >= 0.9 * expected_rows.size


def test_categorical_columns_are_preserved_on_a_cluster(client):
    frame = pd.DataFrame({"v": list(LEFT), "number": pd.Categorical(np.arange(600) % 7)})
    frame["text"] = frame["number"].astype(str).astype("category")
    pairs = netjoin.join(frame, columns=["number", "text"], shard_rows=150, cluster=client).to_pandas()
    assert pairs["right_number"].tolist() == [int(text) for text in pairs["right_text"]] == list(pairs["right_row"] % 7)


def test_outcomes_come_in_the_order_of_their_specs(cluster):
    # Dask would read a tuple that starts with a function as a task of its own.
    specs = [(abs, -index) for index in range(30)]
    with open_executor(cluster, False) as executor:
        assert executor.map("list", list, specs) == [list(spec) for spec in specs]
        assert executor.map("list", list, specs[5:6]) == [[abs, -5]]
        assert executor.map("list", list, []) == []


def test_threads_start_tasks_in_order(monkeypatch):
    started = []
    with open_executor(None, False) as executor:
        monkeypatch.setattr(executor, "thread_count", 1)
        executor.map("append", started.append, range(30))
    assert started == list(range(30))


def test_the_earliest_failure_is_raised_and_later_tasks_are_cancelled(cluster):
    start_time = time.monotonic()
    with open_executor(cluster, False) as executor, pytest.raises(InputError, match=r"^after 0\.3$"):
        executor.map("fail", fail_after, [0.3, 0] + [0.1] * 1000)
    assert time.monotonic() - start_time < 20


def test_a_failure_cancels_later_threads_and_waits_for_earlier_ones():
    all_started = threading.Barrier(3, timeout=60)
    later_task_ended = threading.Event()
    completed = []

    def run_task(index):
        all_started.wait()
        if index == 1:
            raise InputError("task 1")
        if index == 2:
            with pytest.raises(CancelledError):
                wait_until(raise_if_cancelled)
            later_task_ended.set()
            time.sleep(0.05)
        else:
            assert later_task_ended.wait(60)
            raise_if_cancelled()
        completed.append(index)

    with open_executor(None, False) as executor, pytest.raises(InputError, match="task 1"):
        executor.thread_count = 3
        executor.map("fail", run_task, range(3))
    assert sorted(completed) == [0, 2]


def test_an_interrupt_stops_running_threads_and_waits_for_them(press_ctrl_c):
    started, ended = [], []

    def run_task(index):
        started.append(index)
        try:
            if index == 0:
                press_ctrl_c()
            elif index > 1:
                wait_until(raise_if_cancelled)
        finally:
            time.sleep(0.05)
            ended.append((index, sys.exc_info()[0] is AssertionError))

    with open_executor(None, False) as executor, pytest.raises(KeyboardInterrupt):
        executor.map("spin", run_task, range(1000))
    assert sorted(ended) == [(index, False) for index in sorted(started)]
    assert len(started) < 1000
    raise_if_cancelled()


def test_an_interrupted_join_publishes_nothing_and_leaves_the_client_usable(
    client, tmp_path, monkeypatch, press_ctrl_c
):
    once = threading.Lock()
    released = threading.Event()
    pending = []
    raise_malloc_thresholds = worker.raise_malloc_thresholds  # every task calls it first

    def interrupt_and_stall():
        if once.acquire(blocking=False):
            pending.extend(get_scheduled_keys(client))
            press_ctrl_c()
        released.wait(20)
        return raise_malloc_thresholds()

    monkeypatch.setattr(worker, "raise_malloc_thresholds", interrupt_and_stall)
    user_future = client.submit(abs, -7)
    # The exception is kept, as a notebook keeps it, so that garbage collection cannot do the cancelling.
    with pytest.raises(KeyboardInterrupt) as interrupt:
        netjoin.join(LEFT, RIGHT, shard_rows=50, cluster=client, out=tmp_path / "out")
    wait_until(lambda: pending and not get_scheduled_keys(client))
    released.set()
    wait_until(lambda: not any(node.state.executing for node in client.cluster.workers.values()))
    assert (interrupt.type, (tmp_path / "out").exists(), user_future.result()) == (KeyboardInterrupt, False, 7)
    assert len(netjoin.join(LEFT, RIGHT, shard_rows=50, cluster=client, out=tmp_path / "out")) == len(LEFT)
    assert os.listdir(tmp_path) == ["out"]


def test_an_interrupt_inside_submit_cancels_that_task_too(client, monkeypatch):
    submit = client.submit

    def submit_and_interrupt(*args, **options):
        future = submit(*args, **options)
        wait_until(future.done)
        raise KeyboardInterrupt

    monkeypatch.setattr(client, "submit", submit_and_interrupt)
    with open_executor(client, False) as executor, pytest.raises(KeyboardInterrupt) as interrupt:
        executor.map("abs", abs, [1])
    wait_until(lambda: not get_scheduled_keys(client), 10)
    assert interrupt.traceback[-1].locals["future"].cancelled()


def test_the_active_client_is_used_and_left_open(client):
    with client.as_current(), open_executor(None, False) as executor:
        assert (executor.in_process, executor.thread_count, executor.threads_per_worker) == (False, 2, 1)
        assert executor.memory_bytes == client.cluster.workers[0].memory_manager.memory_limit
        executor.map("abs", abs, range(20))
    wait_until(lambda: not get_scheduled_keys(client))
    assert client.submit(abs, -1).result() == 1


def test_a_scheduler_is_reached_by_address_and_left_running(client, tmp_path):
    address = client.scheduler.address
    for cluster in (address, address.removeprefix("tcp://"), write_cluster_file(tmp_path, {"address": address})):
        with open_executor(cluster, False) as executor:
            assert executor.map("abs", abs, [-1, -2]) == [1, 2]
    assert len(client.nthreads()) == 2


def get_listening_addresses():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [socket for process in processes for socket in process.net_connections()]
    return {socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize(
    "settings", [None, {**LOCAL, "kwargs": {"n-workers": 0}, "scale": 1}], ids=["repository", "minimal"]
)
def test_a_started_cluster_stays_on_loopback_and_leaves_no_trace(tmp_path, monkeypatch, settings):
    # A broadcast is best effort: on a loaded machine, it would return before every worker has changed directory.
    monkeypatch.setattr(cluster_module, "_BROADCAST_TIMEOUT_SECONDS", 120)
    environ = dict(os.environ)
    initial_addresses = get_listening_addresses()
    with open_executor(write_cluster_file(tmp_path, settings) if settings else CLUSTER_FILE, False) as executor:
        assert {address.ip for address in get_listening_addresses() - initial_addresses} == {"127.0.0.1"}
        assert executor.map("environ", os.getenv, ["MALLOC_TRIM_THRESHOLD_"]) == [environ.get("MALLOC_TRIM_THRESHOLD_")]
        assert executor.map("signal", signal.getsignal, [signal.SIGINT]) == [signal.SIG_IGN]
        executor.broadcast(os.chdir, tmp_path)
        workers = [child for child in psutil.Process().children() if child.cwd() == str(tmp_path)]
        assert len(workers) == executor.thread_count // executor.threads_per_worker == (1 if settings else 2)
    assert dict(os.environ) == environ
    assert get_listening_addresses() == initial_addresses
    assert [process for process in workers if process.is_running()] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({**LOCAL, "kwarg": {}}, "unknown key 'kwarg'. Did you mean 'kwargs'"),
        ({**LOCAL, "scale": "two"}, "'scale' is 'two'"),
        ({**LOCAL, "version": 2}, "version"),
        ({**LOCAL, "address": "tcp://127.0.0.1:1"}, "either"),
        ({"module": "distributed"}, "either"),
        (["not", "a", "mapping"], "either"),
        ({**LOCAL, "class": "LocalCloister"}, "LocalCloister.*Install or correct"),
        ({**LOCAL, "kwargs": {"n_wrokers": 1}}, "n_wrokers"),
        ({**LOCAL, "kwargs": {"n_workers": 0}, "timeout": 0.1}, "0 of 1 workers"),
    ],
)
def test_an_invalid_cluster_file_is_rejected(tmp_path, settings, message):
    with pytest.raises(ClusterError, match=message), open_executor(write_cluster_file(tmp_path, settings), False):
        pass


@pytest.mark.parametrize(("cluster", "message"), [("missing.yaml", "Cannot read"), (4, "Pass a Client")])
def test_an_invalid_cluster_option_is_rejected(cluster, message):
    with pytest.raises(ClusterError, match=message):
        netjoin.join(LEFT, cluster=cluster)


def test_tasks_are_named_for_their_stage_on_the_dashboard(client):
    with open_executor(client, False) as executor:
        keys = executor.map("look up", get_task_key, range(3))
    assert {key_split(key) for key in keys} == {"netjoin-look-up"}


def test_blas_has_one_thread_until_the_last_job_ends(cluster):
    import scipy.linalg  # noqa: F401

    with threadpool_limits(2, "blas"):
        first, second = open_executor(cluster, False), open_executor(cluster, False)
        first.__enter__()
        with second as executor:
            first.__exit__(None, None, None)
            assert [get_blas_thread_counts(), *executor.map("blas", get_blas_thread_counts, range(2))] == [{1}] * 3
        assert get_blas_thread_counts() == {2}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the threshold is glibc's")
def test_a_task_reuses_freed_memory_under_dasks_threshold_and_restores_it():
    script = """
import resource
import numpy
from netjoin.execution.malloc import raise_malloc_thresholds
def count_page_faults(size):
    initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(50):
        numpy.ones(size, numpy.uint8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_count
with raise_malloc_thresholds():
    inside = count_page_faults(1 << 20)
print(inside, count_page_faults(3 << 20))  # too large for the hole that the first arrays may have left
"""
    environ = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
    inside, afterwards = map(int, subprocess.check_output([sys.executable, "-c", script], env=environ).split())
    assert 10 * inside < afterwards / 3


def test_the_limits_of_a_cgroup_and_its_parents_count(tmp_path):
    limits = {"job/step/memory.max": "max", "job/memory.max": "2000", "memory/old/memory.limit_in_bytes": "3000"}
    contents = limits | {"other/memory.max": "1", "cgroup": "0::/job/step\n4:memory:/old\n5:cpu:/other"}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(read_cgroup_limits(tmp_path / "cgroup", tmp_path)) == [2000, 3000]


@pytest.mark.parametrize(
    ("enabled", "is_terminal", "seconds", "expected"),
    [
        (None, True, 0.3, "sleep: 100%"),
        (None, True, 0, ""),
        (False, True, 0.3, ""),
        (None, False, 0.3, ""),
        (True, False, 0, "netjoin: sleep: 2 of 2 tasks"),
    ],
)
def test_progress_output_depends_on_the_option_and_the_terminal(
    capsys, monkeypatch, enabled, is_terminal, seconds, expected
):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    if seconds:
        monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 0.01)
    with open_executor(None, enabled) as executor:
        executor.map("sleep", time.sleep, [seconds, 0])
    output = capsys.readouterr().err
    assert expected in output if expected else not output


@pytest.mark.parametrize(
    ("is_notebook", "expected"), [(True, r"sleep:  50%.*<00:0"), (False, r"sleep: 1 of 2 .* s left\n")]
)
def test_a_long_stage_shows_its_time_left_in_a_notebook_or_a_batch_log(capsys, monkeypatch, is_notebook, expected):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    if not is_notebook:
        monkeypatch.delitem(sys.modules, "ipykernel")
    for name in ("_BAR_DELAY_SECONDS", "_REDRAW_INTERVAL_SECONDS", "_MIN_LOG_INTERVAL_SECONDS"):
        monkeypatch.setattr(progress, name, 0.01)
    output = []
    with progress.Progress("sleep", 2, None) as stage:
        wait_until(lambda: capsys.readouterr().err)
        stage.count_completed_task()
        wait_until(lambda: output.append(capsys.readouterr().err) or re.search(expected, "".join(output)))
