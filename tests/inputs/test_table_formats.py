"""Delta tables and Spark streaming sinks give their live rows, and other table formats are refused."""

import datetime as dt
import json
import pickle
import struct
import sys
from base64 import z85encode
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.fs import copy_files

import netjoin
from netjoin.common.uris import resolve_filesystem
from netjoin.errors import InputError
from netjoin.inputs import open_source
from support.servers import find_free_port, is_listening, run_server, wait_until

deltalake = pytest.importorskip("deltalake")


def write_rows(path, ids, configuration=None, partition_by=None, **columns):
    table = pa.table({"id": ids, "v": [[float(row_id), 0.0] for row_id in ids], **columns})
    deltalake.write_deltalake(
        path, table, mode="append", schema_mode="merge", configuration=configuration, partition_by=partition_by
    )
    return deltalake.DeltaTable(path)


def read_rows(data, *names, batch_rows=3):
    """Read through pickled pieces, as a cluster does."""
    source = open_source(data, "left", "v")
    pieces = pickle.loads(pickle.dumps(source.split_into_pieces(batch_rows)))
    batches = [batch for piece in pieces for batch in piece.read_batches(["id", *names], batch_rows)]
    rows = [row for batch in batches for row in batch.carried.to_pylist()]
    assert source.row_count == len(rows)
    assert [value for batch in batches for value in batch.values[:, 0]] == [row["id"] for row in rows]
    return rows if names else [row["id"] for row in rows]


def read_actions(path, version, name):
    lines = (path / "_delta_log" / f"{version:020}.json").read_text().splitlines()
    return [action[name] for action in map(json.loads, lines) if name in action]


def commit_actions(path, *actions):
    version = deltalake.DeltaTable(path).version() + 1
    (path / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def add_deletion_vector(path, add_action, row_indices):
    """deltalake reads deletion vectors but rewrites files to delete, so encode one: an inline Roaring bitmap."""
    count = len(row_indices)
    bitmap = struct.pack(f"<IQIIIHHI{count}H", 1681511377, 1, 0, 12346, 1, 0, count - 1, 16, *row_indices)
    encoded = z85encode(bitmap + bytes(-len(bitmap) % 4)).decode()
    vector = {"storageType": "i", "pathOrInlineDv": encoded, "sizeInBytes": len(bitmap), "cardinality": count}
    removal = {"path": add_action["path"], "dataChange": True, "deletionTimestamp": 1}
    commit_actions(path, {"remove": removal}, {"add": add_action | {"deletionVector": vector}})


@pytest.fixture
def table_path(tmp_path):
    path = tmp_path / "lake" / "my table"
    write_rows(path, [1, 2]).delete("id = 1")
    write_rows(path, [3])
    return path


@pytest.mark.parametrize("suffix", ["", "/*.parquet", "/*", "/**/*.parquet", "/..", "/../*", "/../*/part-*"])
def test_every_path_or_glob_of_a_table_gives_its_live_rows(table_path, suffix):
    assert read_rows(f"{table_path}{suffix}") == [2, 3]


def test_links_and_single_files_of_a_table(table_path, tmp_path):
    (tmp_path / "links").mkdir()
    for file in table_path.glob("*.parquet"):
        (tmp_path / "links" / file.name).symlink_to(file)
    assert sorted(read_rows(tmp_path / "links")) == [2, 3]
    assert read_rows(table_path / read_actions(table_path, 2, "add")[0]["path"]) == [3]
    with pytest.raises(InputError, match="no file of the current version of the Delta table"):
        read_rows(table_path / read_actions(table_path, 0, "add")[0]["path"])


def test_an_object_gives_its_own_version(table_path):
    assert read_rows(deltalake.DeltaTable(table_path, version=0)) == [1, 2]
    assert read_rows(deltalake.DeltaTable(table_path)) == [2, 3]


def test_a_missing_live_file_is_an_error(table_path):
    (table_path / read_actions(table_path, 2, "add")[0]["path"]).unlink()
    with pytest.raises(InputError, match="Check that the file exists"):
        read_rows(table_path)


def test_a_table_without_rows_keeps_its_schema(table_path):
    deltalake.DeltaTable(table_path).delete()
    assert read_rows(table_path) == []
    assert open_source(table_path, "left", None).schema.names == ["id", "v"]


@pytest.mark.parametrize("mode", ["none", "name", "id"])
def test_partition_values_and_column_mapping(tmp_path, mode):
    columns = {
        "g": ["a b/%20", None],
        "day": [dt.date(2024, 1, 1), dt.date(2026, 1, 1)],
        "n": [9, 10],
        "nested": [{"a": 1, "b": [{"c": "x"}]}, None],
        "pairs": pa.array([[("k", {"d": 1})], None], pa.map_(pa.string(), pa.struct({"d": pa.int64()}))),
    }
    path = tmp_path / "region=eu"
    write_rows(path, [1, 2], {"delta.columnMapping.mode": mode}, ["g", "day", "n"], **columns)
    rows = sorted(read_rows(tmp_path, "region", *columns), key=lambda row: row["id"])
    assert rows == pa.table({"id": [1, 2], "region": ["eu"] * 2, **columns}).to_pylist()


def test_renamed_columns_follow_the_mapping(tmp_path):
    write_rows(tmp_path, [1], {"delta.columnMapping.mode": "name"}, a=["first"], b=["second"])
    stamp = open_source(tmp_path, "left", "v").stamp
    (metadata,) = read_actions(tmp_path, 0, "metaData")
    schema = json.loads(metadata["schemaString"])
    schema["fields"][2]["name"], schema["fields"][3]["name"] = "b", "a"
    commit_actions(tmp_path, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    assert read_rows(tmp_path, "a", "b") == [{"id": 1, "a": "second", "b": "first"}]
    assert open_source(tmp_path, "left", "v").stamp != stamp


def test_added_columns_are_null_in_earlier_files(tmp_path):
    write_rows(tmp_path, [1], s=[{"a": 1}])
    write_rows(tmp_path, [2], s=[{"a": 2, "b": "x"}], label=["new"])
    assert read_rows(tmp_path, "s", "label") == [
        {"id": 1, "s": {"a": 1, "b": None}, "label": None},
        {"id": 2, "s": {"a": 2, "b": "x"}, "label": "new"},
    ]


@pytest.mark.parametrize("deleted", [[0], [2, 3, 4, 5, 6, 7, 11], [*range(12)]])
def test_deletion_vectors(tmp_path, deleted):
    path = tmp_path / "a table"
    deltalake.write_deltalake(
        path,
        pa.table({"id": range(12), "v": [[float(row_id)] for row_id in range(12)], "g": ["x y"] * 12}),
        partition_by=["g"],
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=deltalake.WriterProperties(max_row_group_size=4),
    )
    stamp = open_source(path, "left", "v").stamp
    add_deletion_vector(path, read_actions(path, 0, "add")[0], deleted)
    assert read_rows(path) == [row_id for row_id in range(12) if row_id not in deleted]
    assert open_source(path, "left", "v").stamp != stamp


def test_an_unknown_reader_feature_is_refused(table_path):
    features = {"readerFeatures": ["future"], "writerFeatures": ["future"]}
    commit_actions(table_path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(InputError, match="Cannot read the log"):
        read_rows(table_path)


@pytest.mark.parametrize("suffix", ["", "/*.parquet"])
def test_join_audit_and_reuse(table_path, tmp_path, suffix):
    data, out = f"{table_path}{suffix}", tmp_path / "out"
    assert netjoin.join(data, out=out).to_arrow()["right_id"].to_pylist() == [3, 2]
    assert netjoin.audit(out)["passed"]
    write_rows(table_path, [4])
    with pytest.raises(netjoin.NetjoinError, match="differs in: the left input"):
        netjoin.join(data, out=out)
    with pytest.raises(InputError, match="has changed"):
        netjoin.audit(out)
    assert netjoin.audit(out, left=deltalake.DeltaTable(table_path, version=2))["passed"]


def test_the_missing_extra_is_named(table_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"netjoin\[delta\]"):
        read_rows(table_path)


@pytest.mark.parametrize(
    ("marker", "format_name"),
    [
        ("metadata/00001-5f1c.metadata.json", "Iceberg"),
        ("metadata/v2.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("snapshot/snapshot-1", "Paimon"),
        ("data/delta_0000002_0000002_0000/000000_0", "Hive ACID"),
        ("data/ducklake-0197a1b2-1111-7222-8333-444455556666.parquet", "DuckLake"),
    ],
)
@pytest.mark.parametrize("suffix", ["", "/table", "/table/data", "/table/data/*"])
def test_other_formats_are_refused(tmp_path, marker, format_name, suffix):
    for name in (marker, "data/part.parquet"):
        (tmp_path / "table" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"id": [1], "v": [[1.0]]}), tmp_path / "table" / name)
    with pytest.raises(InputError, match=f"in the {format_name} format"):
        read_rows(f"{tmp_path}{suffix}")


def test_directories_with_a_marker_name_are_not_tables(tmp_path):
    for index, name in enumerate(["metadata", "snapshot"]):
        (tmp_path / name).mkdir()
        pq.write_table(pa.table({"id": [index], "v": [[float(index)]]}), tmp_path / name / "part.parquet")
    assert read_rows(tmp_path) == [0, 1]


def test_a_table_in_an_object_store(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    port = find_free_port()
    options = {"aws_endpoint_url": f"http://127.0.0.1:{port}", "aws_allow_http": "true", "aws_region": "us-east-1"}
    options |= {"aws_access_key_id": "tester", "aws_secret_access_key": "s3cr3t"}
    query = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1&allow_bucket_creation=true"
    write_rows(tmp_path / "table", [1, 2, 3], partition_by=["g"], g=["a b/%"] * 3).delete("id = 1")
    with run_server("moto.server", "-H", "127.0.0.1", "-p", port, log_path=tmp_path / "log"):
        wait_until(lambda: is_listening(port))
        filesystem, _ = resolve_filesystem(f"s3://tester:s3cr3t@bucket?{query}")
        filesystem.create_dir("bucket")
        copy_files(str(tmp_path / "table"), "bucket/lake/table", destination_filesystem=filesystem)
        expected = [{"id": row_id, "g": "a b/%"} for row_id in (2, 3)]
        for path in ("lake/table", "lake", "lake/table/*/*.parquet"):
            assert read_rows(f"s3://tester:s3cr3t@bucket/{path}?{query}", "g") == expected
        assert read_rows(deltalake.DeltaTable("s3://bucket/lake/table", storage_options=options), "g") == expected


@pytest.mark.parametrize("uses_deletion_vector", [False, True])
def test_an_index_follows_deletes(tmp_path, uses_deletion_vector):
    path = tmp_path / "table"
    write_rows(path, [1, 2], {"delta.enableDeletionVectors": "true"})
    index = netjoin.Index.build(path, tmp_path / "index")
    write_rows(path, [3])
    assert (len(index.add(path)), len(index.add(path))) == (1, 0)
    if uses_deletion_vector:
        add_deletion_vector(path, read_actions(path, 0, "add")[0], [0])
    else:
        deltalake.DeltaTable(path).delete("id = 1")
    with pytest.raises(InputError, match='replace="file"'):
        index.add(path)
    index.add(path, replace="file")
    assert netjoin.join([[0.0, 0.0]], index, k=9).to_arrow()["right_id"].to_pylist() == [2, 3]


def write_spark_log(root, log_name, file_names):
    """The paths are those of the original directory, since a copy of a sink keeps its log."""
    entries = [json.dumps({"path": f"s3a://bucket/sink/{quote(name)}", "action": "add"}) for name in file_names]
    (root / "_spark_metadata").mkdir(exist_ok=True)
    (root / "_spark_metadata" / log_name).write_text("\n".join(["v1", *entries]))


@pytest.fixture
def spark_sink(tmp_path):
    """File 0 has expired, file 3 is an orphan, and the batch of file 5 has only a temporary log file."""
    root = tmp_path / "sink"
    names = [f"g={row_id % 2}/part {row_id}.parquet" for row_id in range(6)]
    for row_id, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"id": [row_id], "v": [[float(row_id)]]}), root / name)
    write_spark_log(root, "8", names[:2])
    write_spark_log(root, "9.compact", names[1:3])
    write_spark_log(root, "10", names[4:5])
    write_spark_log(root, ".11.tmp", names[5:])
    return root


@pytest.mark.parametrize("suffix", ["", "/*", "/*/*.parquet", "/.."])
def test_only_committed_files_of_a_spark_stream_are_read(spark_sink, suffix):
    assert read_rows(f"{spark_sink}{suffix}", "g") == [{"id": 2, "g": "0"}, {"id": 4, "g": "0"}, {"id": 1, "g": "1"}]


def test_a_glob_that_matches_an_uncommitted_file_can_be_audited(spark_sink, tmp_path):
    assert len(netjoin.join(f"{spark_sink}/g=0/*.parquet", out=tmp_path / "out")) == 2
    assert netjoin.audit(tmp_path / "out")["passed"]
    with pytest.raises(InputError, match="lists as committed"):
        read_rows(spark_sink / "g=0/part 0.parquet")


@pytest.mark.parametrize("content", ["", "v2\n{}", 'v1\n{"path": "trunc', "v1\n{}"])
def test_a_malformed_spark_log_is_refused(spark_sink, content):
    (spark_sink / "_spark_metadata/11").write_text(content)
    with pytest.raises(InputError, match=r"_spark_metadata/11 is malformed"):
        read_rows(spark_sink)
