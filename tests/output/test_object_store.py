"""Input, work directory and output on S3: moto's server, on loopback."""

import json
import time
import traceback
import uuid
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster

import netjoin
from netjoin.common import files
from netjoin.common.uris import redact, resolve_filesystem
from netjoin.errors import InputError, NetjoinError, OutputError
from netjoin.execution.threads import ThreadExecutor
from netjoin.index_format import catalog_io
from netjoin.inputs.files import file as input_files
from netjoin.output import Destination, create_join_schema, lease, open_destination, write_part
from output.interruption import expect_interrupt_before
from support.forcing import force_resources
from support.servers import find_free_port, is_listening, run_server, wait_until

SECRET = "s3cr3t"
SCHEMA = create_join_schema([], [])
TABLE = pa.table({"v": list(np.random.default_rng(0).random((200, 4))), "id": range(200)})


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    port = find_free_port()
    log_path = tmp_path_factory.mktemp("moto") / "log"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with run_server("moto.server", "-H", "127.0.0.1", "-p", port, log_path=log_path):
            wait_until(lambda: is_listening(port))
            yield port


@pytest.fixture
def s3(port):
    """Return a function that gives the URI of a name in a new bucket."""
    bucket = f"b{uuid.uuid4().hex}"
    options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1&allow_bucket_creation=true"

    def get_uri(name):
        return f"s3://tester:{SECRET}@{bucket}/{name}?{options}"

    resolve_filesystem(get_uri(""))[0].create_dir(bucket)
    with files.open_for_writing(get_uri("data.parquet")) as stream:
        pq.write_table(TABLE, stream)
    return get_uri


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.5)


def read_table(uri):
    filesystem, path = resolve_filesystem(uri)
    return pq.read_table(path, filesystem=filesystem)


def publish_parts(destination: Destination, part_count, rejects=()):
    for index in range(part_count):
        write_part(destination.staging_directory, index, pa.table([[index], [part_count], [1], [0.5]], schema=SCHEMA))
    destination.publish_result(SCHEMA, {}, rejects)


def test_a_cluster_job_runs_and_resumes_on_s3(s3, caplog):
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(**loopback, n_workers=1, processes=False, scheduler_kwargs={"dashboard": False}) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        options = {"k": 2, "shard_rows": 150, "out": s3("out"), "work_dir": s3("work"), "cluster": client}
        with expect_interrupt_before("reduce"):
            netjoin.join(s3("data.parquet"), **options)
        assert not files.exists(s3("out"))
        (scratch,) = files.list_directory(s3("work"))
        lost_name = min(name for name in files.list_directory(s3(f"work/{scratch}")) if "candidates" in name)
        files.delete_file(s3(f"work/{scratch}/{lost_name}"))
        result = netjoin.join(s3("data.parquet"), **options)
    assert result.report["work"]["tasks_reused"] and lost_name in caplog.text
    assert read_table(s3("out")).equals(result.to_arrow())
    assert result.to_arrow().equals(netjoin.join(TABLE, k=2).to_arrow())
    assert netjoin.audit(result, 20)["passed"]
    assert sorted(files.list_directory(s3(""))) == ["data.parquet", "out", "work"]
    assert files.list_directory(s3("work")) == {}
    assert SECRET not in json.dumps(result.report) + repr(result) + result.path + caplog.text


@pytest.mark.parametrize("failing_method", ["open_input_file", "get_file_info"])
def test_a_connection_lost_while_reading_keeps_the_work(s3, tmp_path, monkeypatch, failing_method):
    with files.open_for_writing(s3("right.parquet")) as stream:
        pq.write_table(TABLE, stream)
    resolve_input, map_tasks = input_files.resolve_filesystem, ThreadExecutor.map
    broken = Mock(
        wraps=resolve_input(s3("right.parquet"))[0], **{f"{failing_method}.side_effect": OSError("connection lost")}
    )

    def disconnect_and_map(executor, stage, function, specs):
        """Lose the connection once the inputs are open, so that only the read task of the right input fails."""
        if stage == "read":
            patch.setattr(input_files, "resolve_filesystem", lambda location: (broken, resolve_input(location)[1]))
        return map_tasks(executor, stage, function, specs)

    arguments, options = (TABLE, s3("right.parquet")), {"k": 2, "out": tmp_path / "out"}
    with force_resources(in_memory=False):
        with monkeypatch.context() as patch, pytest.raises(InputError, match=r"connection lost\. Run the join again"):
            patch.setattr(ThreadExecutor, "map", disconnect_and_map)
            netjoin.join(*arguments, **options)
        result = netjoin.join(*arguments, **options)
    assert result.report["work"]["tasks_reused"] == 1
    assert result.to_arrow().equals(netjoin.join(TABLE, TABLE, k=2).to_arrow())


def test_a_finished_result_is_returned_and_another_job_refused(s3):
    first = netjoin.join(s3("data.parquet"), out=s3("out"))
    assert netjoin.join(s3("data.parquet"), out=s3("out")).report == netjoin.open(s3("out")).report == first.report
    with pytest.raises(OutputError, match="differs in: k"):
        netjoin.join(s3("data.parquet"), out=s3("out"), k=2)


def test_no_reader_sees_a_half_replaced_result(s3, monkeypatch):
    with open_destination(s3("out"), [], False, None) as destination:
        publish_parts(destination, 3, [pa.table({"side": ["left"], "row": [1], "reason": ["null"]})])
    assert netjoin.open(s3("out")).rejects["row"].to_pylist() == [1]
    delete_file = files.delete_file

    def fail_for_obsolete_parts(uri):
        if "/out/part-" in uri:
            raise OSError("connection lost")
        delete_file(uri)

    with open_destination(s3("out"), [], True, None) as destination, monkeypatch.context() as patch:
        patch.setattr(files, "delete_file", fail_for_obsolete_parts)
        with pytest.raises(OutputError, match="connection lost"):
            publish_parts(destination, 2)
    with pytest.raises(pa.ArrowInvalid, match="INCOMPLETE"):
        read_table(s3("out"))
    with pytest.raises(OutputError, match="no finished result"):
        netjoin.open(s3("out"))
    with open_destination(s3("out"), [], False, None) as destination:
        publish_parts(destination, 1)
    assert sorted(files.list_directory(s3("out"))) == ["_SUCCESS", "_report.parquet", "part-000000.parquet"]
    assert read_table(s3("out"))["right_row"].to_pylist() == [1]
    assert sorted(files.list_directory(s3(""))) == ["data.parquet", "out"]


def test_a_live_lease_excludes_a_second_job(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    with open_destination(s3("out"), [], False, None) as first:
        with pytest.raises(OutputError, match="Another job"), open_destination(s3("out"), [], True, None):
            pass
        publish_parts(first, 1)


def test_a_stalled_job_loses_its_lease_and_then_changes_nothing(s3, short_lease, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lease.Lease, "_renew_periodically", lambda _: None)
        stalled = open_destination(s3("out"), [], True, None).__enter__()
    start_time = time.monotonic()
    with open_destination(s3("out"), [], False, None) as second:
        assert time.monotonic() - start_time > 0.5
        write_part(second.staging_directory, 1, SCHEMA.empty_table())
        with pytest.raises(OutputError, match="Another job"):
            stalled.publish_result(SCHEMA, {})
        stalled.__exit__()
        publish_parts(second, 1)
    assert len(netjoin.open(s3("out")).parts) == 2


@pytest.mark.parametrize(
    ("left", "out", "message"),
    [
        ("absent.parquet", "out", "does not exist"),
        ("data.parquet", "data.parquet/out", "overlaps the input"),
        ("data.parquet", "notes", "did not write"),
        ("notes/user.txt", "out", "as Parquet"),
    ],
)
def test_an_error_shows_no_secret(s3, left, out, message):
    files.write_bytes(s3("notes/user.txt"), b"user data")
    with pytest.raises(NetjoinError, match=message) as caught:
        netjoin.join(s3(left), out=s3(out), overwrite=True)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert files.read_bytes(s3("notes/user.txt")) == b"user data"


@pytest.mark.parametrize("option", ["left", "out", "work_dir"])
def test_a_uri_that_cannot_be_parsed_shows_no_secret(tmp_path, option):
    arguments = {"left": TABLE, "out": tmp_path / "out", option: f"nowhere://tester:{SECRET}/+{SECRET}@bucket/name"}
    with pytest.raises(NetjoinError, match="nowhere://bucket/name") as caught:
        netjoin.join(**arguments)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert not list(Path(tmp_path).iterdir())


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("abfs://box@account/a?sv=1&sig=abc&sp=r", "abfs://box@account/a?sv=1&sp=r"),
        ("hdfs://name:8020/mail/a@b", "hdfs://name:8020/mail/a@b"),
        ("/local/a?key=1", "/local/a?key=1"),
    ],
)
def test_only_secrets_are_hidden(uri, expected):
    assert redact(uri) == expected


def test_an_index_on_s3_does_not_store_credentials(s3, short_lease):
    index = netjoin.Index.build(s3("data.parquet"), s3("index"), shard_rows=150)
    assert (index.add(s3("data.parquet")), index.add(TABLE[:5])) == (range(200, 200), range(200, 205))
    index.remove(range(5))
    result = netjoin.join(TABLE[:9], s3("index"))
    assert result.report["work"]["shards_from_index"]
    assert result.to_arrow()["right_row"].to_pylist() == [*range(200, 205), *range(5, 9)]
    catalog_text = files.read_bytes(s3("index/netjoin-index.json")).decode()
    assert SECRET not in catalog_text + repr(index) + json.dumps([index.info, result.report])


def stall_before(monkeypatch, owner, name, run_other_writer, matches=lambda *_: True):
    """Stall the first matching call of `owner.name`, without heartbeats, until `run_other_writer` returns."""
    function = getattr(owner, name)
    renew_periodically = lease.Lease._renew_periodically
    has_stalled = False

    def stall_once(*arguments):
        nonlocal has_stalled
        if not has_stalled and matches(*arguments):
            has_stalled = True
            monkeypatch.setattr(lease.Lease, "_renew_periodically", renew_periodically)
            run_other_writer()
        return function(*arguments)

    monkeypatch.setattr(lease.Lease, "_renew_periodically", lambda _: None)
    monkeypatch.setattr(owner, name, stall_once)


@pytest.mark.parametrize(
    ("owner", "name"), [(ThreadExecutor, "map"), (catalog_io, "commit_catalog"), (files, "copy_file")]
)
def test_a_stalled_index_writer_cannot_erase_the_next_writers_rows(s3, short_lease, monkeypatch, owner, name):
    index = netjoin.Index.build(TABLE[:100], s3("index"))
    stall_before(monkeypatch, owner, name, lambda: netjoin.Index.open(s3("index")).add(TABLE[100:105]))
    with pytest.raises(OutputError, match="lease expired"):
        index.add(TABLE[150:152])
    assert sorted(netjoin.join(TABLE[:1], index, radius=9).to_arrow()["right_id"].to_pylist()) == [*range(105)]
    assert index.add(TABLE[150:152]) == range(105, 107)


@pytest.mark.parametrize("name", ["INCOMPLETE", "part-000000", "_report"])
def test_a_job_that_stalls_while_publishing_cannot_change_the_next_result(s3, short_lease, monkeypatch, name):
    def publish_two_parts():
        with open_destination(s3("out"), [], True, None) as second:
            publish_parts(second, 2)

    stall_before(monkeypatch, files, "copy_file", publish_two_parts, lambda source, _: name in source)
    with pytest.raises(OutputError), open_destination(s3("out"), [], True, None) as stalled:
        publish_parts(stalled, 1)
    assert netjoin.open(s3("out")).to_arrow()["right_row"].to_pylist() == [2, 2]


def test_a_late_heartbeat_does_not_restore_a_lease(s3, short_lease, monkeypatch):
    monkeypatch.setattr(lease.Lease, "_renew_periodically", lambda _: None)
    first, second = lease.Lease(s3("work")), lease.Lease(s3("work"))
    assert first.acquire() and second.acquire()
    files.write_bytes(first._heartbeat_path, b"")
    assert (first.is_held(), second.is_held()) == (False, True)
