"""A job that stops at any point resumes from its completed tasks, and gives the output of an uninterrupted run."""

import errno
import gc
import itertools
import os
import pickle
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import netjoin
from netjoin.checkpoint import Journal, environment, safe_pickle, steps
from netjoin.common import files
from netjoin.errors import ClusterError, InputError, OptionError, OutputError
from netjoin.execution import threads
from netjoin.output import TemporaryDirectory
from netjoin.planning import recall_test
from netjoin.storage import ParquetStore
from support.forcing import force_resources
from support.jobs import JOBS, write_inputs

ROWS = np.random.default_rng(0).standard_normal((500, 6)).astype(np.float32)
OPTIONS = {"k": 3, "shard_rows": 100, "method": "scan"}
AFTER_LAST_STAGE = "after the last stage"  # the parts are still in the staging directory


@pytest.fixture(autouse=True)
def on_disk():
    with force_resources(in_memory=False):
        yield


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def data(tmp_path):
    pq.write_table(pa.table({"v": list(ROWS), "id": np.arange(len(ROWS)) * 7}), tmp_path / "data.parquet")
    return tmp_path / "data.parquet"


@pytest.fixture
def join(tmp_path, data):
    return lambda left=data, **options: netjoin.join(left, **{"out": tmp_path / "out", **OPTIONS, **options})


@pytest.fixture
def expected_table(join):
    return join(out=None).to_arrow()


class StageLog(list):
    """The stage of each task that has run, in order."""

    def __init__(self):
        super().__init__()
        self.hooks = {}
        """A function to call once when a stage starts, by stage."""
        self.thread_count = None

    def run_hook(self, stage):
        self.hooks.pop(stage, lambda: None)()

    def interrupt_job(self, stage, run_job, error_type=KeyboardInterrupt):
        """Call `run_job`, raise `error_type` when `stage` starts, and clear the log."""
        self.hooks[stage] = Mock(side_effect=error_type)
        with pytest.raises(error_type):
            run_job()
        self.clear()


@pytest.fixture
def stages(monkeypatch):
    log = StageLog()
    map_tasks = threads.ThreadExecutor.map
    verify_output = Journal._verify_output

    def log_and_map(executor, stage, function, specs):
        log.run_hook(stage)
        if stage != "verify":
            log.extend([stage] * len(specs))
        log.thread_count = executor.thread_count
        return map_tasks(executor, stage, function, specs)

    def run_hook_and_verify(journal):
        log.run_hook(AFTER_LAST_STAGE)
        verify_output(journal)

    monkeypatch.setattr(threads.ThreadExecutor, "map", log_and_map)
    monkeypatch.setattr(Journal, "_verify_output", run_hook_and_verify)
    return log


def find_work_file(directory, pattern):
    return sorted(path for path in (directory / "_out.netjoin").rglob(pattern) if path.is_file())[0]


def flip_bits(path):
    content = bytearray(path.read_bytes())
    np.frombuffer(content, np.uint8)[len(content) // 8 :][:64] ^= 0x10
    path.write_bytes(content)


def get_reused_count(result):
    return result.report["work"]["tasks_reused"]


@pytest.mark.parametrize("stage", JOBS["eps"].stages)
def test_an_interrupted_job_runs_only_the_remaining_tasks(tmp_path, join, stages, stage):
    uninterrupted = join(out=tmp_path / "clean")
    all_stages = list(stages)
    stages.interrupt_job(stage, join)
    assert not (tmp_path / "out").exists()
    result = join()
    assert (stages, get_reused_count(result), get_reused_count(uninterrupted)) == (
        all_stages[all_stages.index(stage) :],
        all_stages.index(stage),
        0,
    )
    assert result.to_arrow().equals(uninterrupted.to_arrow())
    assert sorted(os.listdir(tmp_path)) == ["clean", "data.parquet", "out"]


@pytest.mark.parametrize("name", JOBS)
def test_a_job_stopped_after_every_step_runs_each_task_once(tmp_path, inputs, stages, monkeypatch, name):
    """This shows that every outcome can be loaded, because otherwise its task would run again."""
    uninterrupted = JOBS[name].run(inputs, out=tmp_path / "clean")
    all_stages = list(stages)
    log_and_map = threads.ThreadExecutor.map
    stages_this_run = []
    assert set(JOBS[name].stages) <= set(all_stages)
    stages.clear()

    def map_one_step(executor, stage, function, specs):
        if stage != "verify":
            if stages_this_run:
                raise KeyboardInterrupt
            stages_this_run.append(stage)
        return log_and_map(executor, stage, function, specs)

    monkeypatch.setattr(threads.ThreadExecutor, "map", map_one_step)
    while not (tmp_path / "out").exists():
        stages_this_run.clear()
        with suppress(KeyboardInterrupt):
            result = JOBS[name].run(inputs, out=tmp_path / "out")
        assert stages == all_stages[: len(stages)]
    assert stages == all_stages
    assert result.to_arrow().equals(uninterrupted.to_arrow())
    assert result.report["rows"] == uninterrupted.report["rows"]


def test_a_disk_that_is_repeatedly_full_does_not_change_the_output(tmp_path, join, monkeypatch):
    options = {"eps": 0.3}
    expected = join(out=tmp_path / "clean", **options).to_arrow()
    rename = os.replace
    failure_count = 0

    def rename_until_full(source, target):
        if next(rename_counter) > 15 + 10 * failure_count:
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(source, target)

    monkeypatch.setattr(os, "replace", rename_until_full)
    while not (tmp_path / "out").exists():
        rename_counter = itertools.count()
        try:
            result = join(**options)
        except OutputError as error:
            assert "No space left" in str(error)
            failure_count += 1
    assert failure_count > 1
    assert get_reused_count(result) and result.to_arrow().equals(expected)


def test_a_job_at_a_recall_resumes_in_its_second_attempt(tmp_path, join, stages, monkeypatch):
    """The second attempt writes other files under the names of the first."""
    passes = recall_test.passes
    first_risk = recall_test.get_attempt_risk(0)
    monkeypatch.setattr(recall_test, passes.__name__, lambda *args: args[-1] != first_risk and passes(*args))
    rng = np.random.default_rng(1)
    rows = (rng.standard_normal((8000, 12)) + 4 * rng.integers(2, size=(8000, 12))).astype(np.float32)
    options = {"recall": 0.9, "shard_rows": 3000}
    uninterrupted = join(rows, out=tmp_path / "clean", **options)
    assert uninterrupted.report["promise"]["check"]["attempts"] == 2
    for stage in ("reduce", "search", "reduce"):  # the first attempt's Reduce, then the second's Search and Reduce
        stages.interrupt_job(stage, lambda: join(rows, **options))
    result = join(rows, **options)
    assert "reduce" in stages and not {"tune", "search"} & set(stages)
    assert result.to_arrow().equals(uninterrupted.to_arrow())
    assert result.report["promise"] == uninterrupted.report["promise"]


@pytest.mark.parametrize(
    ("name", "stage"),
    [("eps", "publish"), ("dedup", "reduce"), ("mutual", "mirror"), ("radius", "request"), ("recall", "forward")],
)
def test_a_killed_process_resumes_within_its_stage(tmp_path, inputs, stages, name, stage):
    uninterrupted = JOBS[name].run(inputs, out=tmp_path / "clean")
    remaining_stages = stages[stages.index(stage) + 1 :]
    command = [sys.executable, "-m", "checkpoint.die_after_one_task", name, stage, inputs, tmp_path / "out"]
    assert subprocess.run(command, cwd=Path(__file__).parents[1]).returncode == -signal.SIGKILL
    stages.clear()
    assert JOBS[name].run(inputs, out=tmp_path / "out").to_arrow().equals(uninterrupted.to_arrow())
    assert stages == remaining_stages and remaining_stages[0] == stage
    assert sorted(os.listdir(tmp_path)) == ["clean", "out"]


@pytest.mark.parametrize("mid_job", [False, True])
@pytest.mark.parametrize(
    ("stage", "pattern", "writer", "corrupt_file"),
    [
        ("route", "input-left-*", "read", flip_bits),
        ("partition", "*rows-*", "route", Path.unlink),
        ("reduce", "*candidates-*", "certify", flip_bits),
        ("publish", "*results-*", "reduce", flip_bits),
        (AFTER_LAST_STAGE, "part-*", "publish", flip_bits),
    ],
)
def test_a_corrupt_file_is_rebuilt_by_its_task_alone(
    tmp_path, join, stages, stage, pattern, writer, corrupt_file, mid_job
):
    expected = join(out=tmp_path / "clean").to_arrow()
    writer_count = stages.count(writer)
    stages.clear()
    if mid_job:
        stages.hooks[stage] = lambda: corrupt_file(find_work_file(tmp_path, pattern))
    else:
        stages.interrupt_job(stage, join)
        corrupt_file(find_work_file(tmp_path, pattern))
    assert join().to_arrow().equals(expected)
    assert stages.count(writer) == writer_count * mid_job + 1


def test_a_corrupt_shard_is_rebuilt_from_rows_that_were_already_deleted(tmp_path, join, expected_table, stages, caplog):
    stages.interrupt_job("certify", join)
    flip_bits(find_work_file(tmp_path, "*shard-*"))
    assert join().to_arrow().equals(expected_table)
    assert {"route", "partition"} <= set(stages) and not {"read", "search"} & set(stages)
    assert "shard-" in caplog.text


def test_a_rebuild_begins_with_the_failed_pass_freed(tmp_path, join, expected_table, stages, monkeypatch):
    run_pass = Journal._run_pass
    references = []
    earlier_alive = []

    def run_pass_with_local(*arguments):
        earlier_alive.extend(reference() is not None for reference in references)
        local_array = np.empty(1)  # lives as long as the frames of this pass
        references.append(weakref.ref(local_array))
        return run_pass(*arguments)

    monkeypatch.setattr(Journal, "_run_pass", run_pass_with_local)
    stages.hooks["certify"] = lambda: find_work_file(tmp_path, "*bounds-*").unlink()
    gc.disable()  # arrays do not count towards a collection, so a large job may see none for long
    try:
        assert join().to_arrow().equals(expected_table)
    finally:
        gc.enable()
    assert earlier_alive and not any(earlier_alive)


def test_later_work_is_discarded_when_a_rebuilt_file_differs(tmp_path, join, expected_table, stages, monkeypatch):
    stages.interrupt_job("certify", join)
    flip_bits(find_work_file(tmp_path, "*shard-*"))
    write_buckets = ParquetStore.write_buckets

    def write_different_shard(store, name, buckets):
        """Simulate another processor, on which the task writes different files."""
        if "shard-" in name:
            store.write_arrays("rounding", {"last bit": np.ones(1)})
        write_buckets(store, name, buckets)

    monkeypatch.setattr(ParquetStore, "write_buckets", write_different_shard)
    assert join().to_arrow().equals(expected_table)
    assert "search" in stages


def test_work_for_another_plan_is_discarded_with_its_parts(tmp_path, join, expected_table, stages, monkeypatch):
    stages.interrupt_job(AFTER_LAST_STAGE, join)
    part = find_work_file(tmp_path, "part-*")
    part.with_name("part-000099.parquet").write_bytes(part.read_bytes())
    map_tasks = Journal.map

    def write_different_plan_and_map(journal, stage, function, specs):
        """Simulate another processor, on which the driver writes different files before it routes rows."""
        if stage == "route":
            files.write_bytes(str(find_work_file(tmp_path, "environment").with_name("rounding")), b"last bit")
        return map_tasks(journal, stage, function, specs)

    monkeypatch.setattr(Journal, "map", write_different_plan_and_map)
    assert join().to_arrow().equals(expected_table)
    assert stages[0] == "route"


def test_a_disk_that_corrupts_every_copy_raises_an_error(join, monkeypatch):
    rename = os.replace

    def rename_and_corrupt(source, target):
        rename(source, target)
        if "input-" in target:
            flip_bits(Path(target))

    monkeypatch.setattr(os, "replace", rename_and_corrupt)
    with pytest.raises(OutputError, match="were corrupt in 5 attempts"):
        join()


def test_a_corrupt_journal_costs_only_its_tasks(tmp_path, join, expected_table, stages):
    stages.interrupt_job("audit", join)
    for path in find_work_file(tmp_path, "environment").parent.glob("journal/*"):
        if path.is_file():
            flip_bits(path)
    result = join()
    assert not get_reused_count(result) and result.to_arrow().equals(expected_table)


def test_a_large_outcome_is_computed_again_and_not_stored(join, expected_table, stages, monkeypatch):
    monkeypatch.setattr(steps, "_MAX_OUTCOME_BYTES", 0)
    monkeypatch.setattr(steps, "_MAX_OUTCOME_BYTES_PER_SECOND", 0)
    stages.interrupt_job("reduce", join)
    assert join().to_arrow().equals(expected_table)
    assert stages[0] == "sample" and "route" not in stages


def test_another_job_is_refused_and_the_work_kept(tmp_path, data, join, expected_table, stages):
    stages.interrupt_job("reduce", join, ClusterError)
    with pytest.raises(OutputError, match=r"unfinished, and differs in: k\..*`overwrite`"):
        join(k=2)
    with pytest.raises(OutputError, match="same `work_dir`"):
        join(work_dir=tmp_path / "elsewhere")
    status = data.stat()
    os.utime(data, (1, 1))
    with pytest.raises(OutputError, match="the left input"):
        join()
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert get_reused_count(join())


def test_rows_in_memory_are_identified_by_their_values(join, stages):
    stages.interrupt_job("reduce", lambda: join(ROWS))
    with pytest.raises(OutputError, match="the left input"):
        join(ROWS[::-1].copy())
    result = join(ROWS.copy())
    assert get_reused_count(result) and result.to_arrow().equals(join(ROWS, out=None).to_arrow())


def test_rows_in_memory_are_the_same_input_for_any_chunk_size(join, stages):
    table = pa.table({"v": list(ROWS), "id": [f"row {row}" for row in range(len(ROWS))]})
    with force_resources(task_bytes=100_000):
        first = join(table)
    assert stages.count("read") > 1
    assert join(table).report == first.report
    with pytest.raises(OutputError, match="the left input"):
        join(table.set_column(1, "id", pa.array([*table["id"].to_pylist()[:-1], "other"])))


def test_overwrite_recomputes_and_its_own_work_can_be_resumed(tmp_path, join, expected_table, stages):
    stages.interrupt_job("reduce", lambda: join(k=1))
    old = join(k=1, overwrite=True)
    assert not get_reused_count(old)
    stages.interrupt_job("audit", lambda: join(overwrite=True))
    assert len(netjoin.open(tmp_path / "out")) == len(join(k=1)) == len(ROWS)
    result = join()
    assert get_reused_count(result) and result.to_arrow().equals(expected_table)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            lambda patch: patch.setattr(environment, environment.get_versions.__name__, lambda: {"netjoin": "0.0"}),
            "another version",
        ),
        (lambda patch: patch.setattr(environment.select_backend(), "name", "other"), "another type of processor"),
        (lambda patch: {"memory_limit": "2GB"}, "more memory"),
    ],
)
def test_a_job_restarts_in_an_incompatible_environment(
    join, expected_table, stages, monkeypatch, caplog, change, reason
):
    stages.interrupt_job("reduce", lambda: join(memory_limit="3GB"))
    result = join(**{"memory_limit": "3GB", **(change(monkeypatch) or {})})
    assert not get_reused_count(result) and result.to_arrow().equals(expected_table)
    assert reason in caplog.text


def test_more_cores_and_memory_keep_the_plan(join, expected_table, stages, monkeypatch):
    stages.interrupt_job("audit", lambda: join(memory_limit="2GB"))
    monkeypatch.setattr(threads.dask.system, "cpu_count", lambda: 7)
    assert join(memory_limit="3GB").to_arrow().equals(expected_table)
    assert set(stages) == {"audit", "publish"}


def test_a_thread_count_that_was_lowered_to_fit_is_kept(join, expected_table, stages, monkeypatch):
    monkeypatch.setattr(threads.dask.system, "cpu_count", lambda: 7)
    stages.interrupt_job("certify", lambda: join(memory_limit="300MB"))
    lowered_count = stages.thread_count
    assert 1 < lowered_count < 7
    with pytest.raises(OptionError, match="Raise `memory_limit`"):
        join(memory_limit="100MB")
    result = join(memory_limit="3GB")
    assert (stages[0], stages.thread_count) == ("certify", lowered_count)
    assert result.to_arrow().equals(expected_table) and netjoin.audit(result)["passed"]


def test_invalid_input_leaves_no_files(tmp_path, data, join):
    pq.write_table(pa.table({"v": [[1.0], [np.nan], [2.0]]}), data)
    with pytest.raises(InputError, match="NaN"):
        join(work_dir=tmp_path / "work")
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["data.parquet", "work"]


@pytest.mark.parametrize("function", [os.rmdir, TemporaryDirectory])
def test_a_journal_holds_data_and_never_code(tmp_path, function):
    class MaliciousValue:
        def __reduce__(self):
            return function, (str(tmp_path / "user-directory"),)

    (tmp_path / "user-directory").mkdir()
    content = pickle.dumps(MaliciousValue())
    (tmp_path / "entry").write_bytes(xxhash.xxh3_64_digest(content) + content)
    assert safe_pickle.load_value(str(tmp_path / "entry")) is None
    assert (tmp_path / "user-directory").exists()


def test_outcomes_survive_a_round_trip():
    table, matrix = pa.table({"reason": ["null"]}), ROWS[:4].T
    values = [table, matrix, np.float32(0.1), {1, 2}, ROWS[:0], frozenset("ab"), set()]
    decoded = safe_pickle.decode_value(safe_pickle.encode_value(values))
    assert list(map(type, decoded)) == list(map(type, values))
    assert [decoded[index] for index in (0, 2, 3, 5, 6)] == [table, np.float32(0.1), {1, 2}, frozenset("ab"), set()]
    assert decoded[4].shape == (0, 6)
    np.testing.assert_array_equal(decoded[1], matrix, strict=True)


def test_the_digest_of_an_outcome_does_not_depend_on_set_order():
    def compute_digest(items):
        return steps.run_and_record(steps.JournaledTask(lambda _: [set(items)], None, (), None))[1].outcome_digest

    assert list({0, 8}) != list({8, 0})  # they collide, so insertion order shows, as the hash seed does for strings
    assert compute_digest([0, 8]) == compute_digest([8, 0]) != compute_digest([0, 9])
