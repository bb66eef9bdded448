"""Listing an input's files, identifying them in a report, and Parquet files that need special handling."""

import datetime as dt
import json
import os
import threading
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet.encryption import create_encryption_properties

import netjoin
from netjoin.common.uris import resolve_filesystem
from netjoin.errors import InputError, OutputError
from netjoin.inputs import File, identity, open_source
from netjoin.inputs.formats.parquet import file as parquet_file
from netjoin.inputs.listing import list_files
from support.parquet_bytes import encode_file

LAST_DAY = dt.datetime(9999, 12, 31)


def write_part(path, ids=(0, 1), **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"id": ids, "x": [float(value) for value in ids], **columns}), path)


def list_names(location, root):
    return [os.path.relpath(file.location, root) for file in list_files([str(location)], "left")[1]]


def read_columns(data, on, names, batch_rows=100):
    batches = [
        batch
        for piece in open_source(data, "left", on).split_into_pieces(10**6)
        for batch in piece.read_batches(names, batch_rows)
    ]
    return pa.concat_tables(batch.carried for batch in batches)


@pytest.mark.parametrize("suffix", ["", "/*", "/**", "/**/*.parquet"])
def test_links_do_not_repeat_files(tmp_path, suffix):
    root = tmp_path / "data"
    for path in (root / "v2/a.parquet", tmp_path / "outside/b.parquet", tmp_path / "unrelated.parquet"):
        write_part(path)
    targets = {"latest": ".", "current": "v2", "up": "..", "alias.parquet": "v2/a.parquet", "x": "../outside", "y": "x"}
    for name, target in targets.items():
        (root / name).symlink_to(target)
    (tmp_path / "outside/back").symlink_to(root)
    assert list_names(f"{root}{suffix}", root) == ["v2/a.parquet", "x/b.parquet"]


def test_links_under_different_hive_keys_are_different_rows(tmp_path):
    write_part(tmp_path / "blob")
    for name in ("g=1", "g=2"):
        (tmp_path / "data" / name).mkdir(parents=True)
        (tmp_path / "data" / name / "a.parquet").symlink_to(tmp_path / "blob")
    assert len(list_names(tmp_path / "data", tmp_path)) == 2


@pytest.mark.parametrize("target", ["missing", "b.parquet"])
@pytest.mark.parametrize("suffix", ["", "/*.parquet", "/**/a.parquet", "/b.parquet"])
def test_a_dangling_link_is_refused(tmp_path, target, suffix):
    write_part(tmp_path / "a.parquet")
    (tmp_path / "b.parquet").symlink_to(target)
    with pytest.raises(InputError, match=r"link without a target: .*b\.parquet"):
        list_names(f"{tmp_path}{suffix}", tmp_path)
    assert list_names(tmp_path / "a*", tmp_path) == ["a.parquet"]


@pytest.mark.parametrize("on", [None, "name"])
def test_globs_in_a_list_are_paths(tmp_path, monkeypatch, on):
    monkeypatch.chdir(tmp_path)
    write_part(tmp_path / "a/part", name=["ann", "bob"])
    write_part(tmp_path / "b/part.parquet", name=["anne", "rob"])
    assert open_source(["a/*", "b/*"], "left", on, "text").row_count == 4
    assert open_source(["*", "?"], "left", on, "text").stamp is None
    assert open_source(["what?", "and/or", "a"], "left", on, "text").stamp is None


@pytest.mark.parametrize("locations", [["a/*", "typo/*"], ["typo/*"], ["a", "typo"]])
def test_a_mistyped_path_in_a_list_is_not_text(tmp_path, monkeypatch, locations):
    monkeypatch.chdir(tmp_path)
    write_part(tmp_path / "a/part.parquet", name=["ann", "bob"])
    with pytest.raises(InputError, match=r"typo.* Check the path"):
        open_source(locations, "left", "name", "text")


def test_a_listing_may_have_finer_times_than_a_head_response(tmp_path):
    write_part(path := tmp_path / "a.parquet")
    os.utime(path, ns=(0, 1_700_000_000 * 10**9))
    File(str(path), path.stat().st_size, 1_700_000_000_250 * 10**6, {}).check_unchanged("left")
    with pytest.raises(InputError, match="was changed"):
        File(str(path), path.stat().st_size, 1_700_000_001_250 * 10**6, {}).check_unchanged("left")


@pytest.mark.parametrize("mtime", [0, 1])
def test_a_change_without_modification_times_is_detected(tmp_path, mtime):
    def write_input(values):
        pq.write_table(pa.table({"x": values}), tmp_path / "a.parquet", compression="none")
        os.utime(tmp_path / "a.parquet", (mtime, mtime))
        return (tmp_path / "a.parquet").stat().st_size

    def run_join():
        return netjoin.join(tmp_path / "a.parquet", on="x", out=tmp_path / "out")

    size = write_input([1.0, 2.0])
    assert run_join().report["seconds"] == run_join().report["seconds"]
    assert netjoin.audit(tmp_path / "out")["passed"]
    assert write_input([1.0, 5.0]) == size
    with pytest.raises(OutputError, match="differs in: the left input"):
        run_join()
    with pytest.raises(InputError, match="has changed"):
        netjoin.audit(tmp_path / "out")


def test_footers_are_read_in_parallel_and_opened_once(tmp_path, monkeypatch):
    for index in range(4):
        write_part(tmp_path / f"{index}.parquet")
    barrier, calls, open_file = threading.Barrier(4, timeout=30), Counter(), File.open

    def open_together(file):
        calls[file.location] += 1
        barrier.wait()
        return open_file(file)

    monkeypatch.setattr(File, "open", open_together)
    monkeypatch.setattr(File, "check_unchanged", lambda *_: pytest.fail("a footer needs no further request"))
    assert open_source(tmp_path, "left", "x").row_count == 8
    assert set(calls.values()) == {1}


@pytest.mark.parametrize("stored_limit", [3, 1000], ids=["digest", "list from 0.3"])
@pytest.mark.parametrize("style", ["directory", "glob", "list"])
def test_many_files_are_identified_by_a_digest(tmp_path, monkeypatch, style, stored_limit):
    paths = [tmp_path / "data" / f"g={index % 2}" / f"{index}.parquet" for index in (0, 2, 4, 1, 3)]
    for index, path in enumerate(paths):
        write_part(path, [index])
    data = {"directory": tmp_path / "data", "glob": f"{tmp_path}/data/*/*.parquet", "list": paths}[style]
    options = {"on": "x", "out": tmp_path / "out", "by": None if style == "list" else "g"}
    monkeypatch.setattr(identity, "MAX_LISTED_FILES", stored_limit)
    report = netjoin.join(data, **options).report
    assert ("4.parquet" in json.dumps(report)) == (stored_limit == 1000)
    monkeypatch.setattr(identity, "MAX_LISTED_FILES", 3)
    assert netjoin.join(data, **options).report["seconds"] == report["seconds"]
    assert netjoin.audit(tmp_path / "out")["passed"]
    write_part(paths[3], [1000])
    with pytest.raises(OutputError, match="differs in: the left input"):
        netjoin.join(data, **options)
    with pytest.raises(InputError, match="has changed"):
        netjoin.audit(tmp_path / "out")


@pytest.mark.parametrize("metadata", [{"org.apache.spark.version": "4.0.0"}, None])
def test_int96_holds_far_dates(tmp_path, metadata):
    times = [LAST_DAY, dt.datetime(2020, 1, 1, 0, 0, 0, 1), dt.datetime(1, 1, 1)]
    table = pa.table({"t": times, "nested": [{"all": [value]} for value in times], "x": [0, 0, 0]}, metadata=metadata)
    pq.write_table(table, path := tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert read_columns(path, "x", ["t", "nested"]).to_pydict() == table.select(["t", "nested"]).to_pydict()
    actual = netjoin.join(pa.table({"t": [LAST_DAY]}), path, on="t").to_arrow()
    assert (actual["right_row"].to_pylist(), actual["distance"].to_pylist()) == ([0], [0])
    actual = netjoin.join(path, on="x", where="t > t", filters={"left": "t > 3000-01-01"}).to_arrow()
    assert actual["left_row"].to_pylist() == [0]


def test_int96_keeps_nanoseconds_beside_far_dates(tmp_path):
    precise = pa.array([0] * 200 + [1], pa.timestamp("ns"))
    table = pa.table({"precise": precise, "far": [LAST_DAY] * 201, "text": ["a"] * 201, "x": [0] * 201})
    pq.write_table(table, path := tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, row_group_size=150)
    assert read_columns(path, "x", table.column_names, 7).equals(table)


@pytest.mark.parametrize("max_listed_files", [0, 1000])
@pytest.mark.parametrize("has_int96", [False, True])
def test_a_result_of_version_0_3_is_not_reused_for_int96(tmp_path, monkeypatch, has_int96, max_listed_files):
    table = pa.table({"t": [LAST_DAY, LAST_DAY], "x": [0, 1]})
    (tmp_path / "data").mkdir()
    pq.write_table(table, path := tmp_path / "data/a.parquet", use_deprecated_int96_timestamps=has_int96)
    monkeypatch.setattr(identity, "MAX_LISTED_FILES", max_listed_files)
    options = {"on": "x", "columns": "t", "out": tmp_path / "out"}
    with monkeypatch.context() as patch:
        patch.setattr(parquet_file, "has_int96_columns", lambda reader: False)  # version 0.3.0 did not record it
        report = netjoin.join(path, **options).report
    if has_int96:
        with pytest.raises(OutputError, match=r"differs in: the left input.*overwrite"):
            netjoin.join(path, **options)
        report = netjoin.join(path, **options, overwrite=True).report
    assert netjoin.join(path, **options).report["seconds"] == report["seconds"]
    assert netjoin.audit(tmp_path / "out")["passed"]


def read_all_groups(path, names, max_rows=1000, max_bytes=1 << 20, groups=None):
    (file,) = list_files([str(path)], "left")[1]
    groups = groups or range(pq.read_metadata(path).num_row_groups)
    limits = {"max_rows": max_rows, "max_bytes": max_bytes}
    return list(
        parquet_file.read_row_groups(file, "left", groups, names, nanosecond_columns=[], vector_columns=[], **limits)
    )


@pytest.mark.parametrize("names", [["id"], ["id", "text"]])
def test_small_row_groups_are_read_together(tmp_path, names):
    table = pa.table({"id": range(200), "text": [str(row) for row in range(200)]})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=2)
    batches = read_all_groups(path, names, max_rows=80)
    assert [len(batch) for batch in batches] == [80, 80, 40]
    assert pa.Table.from_batches(batches).to_pydict() == table.select(names).to_pydict()
    assert [batch["id"].to_pylist() for batch in read_all_groups(path, names, groups=[0, 1, 3])] == [
        [0, 1, 2, 3],
        [6, 7],
    ]


def test_small_row_groups_that_expand_are_not_buffered(tmp_path):
    table = pa.table({"text": ["a" * 2000] * 10_000})  # 20 MB, stored as one dictionary value in each group
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=100)
    (file,) = list_files([str(path)], "left")[1]
    baseline_bytes = pa.total_allocated_bytes()
    batches = parquet_file.read_row_groups(
        file, "left", range(100), ["text"], nanosecond_columns=[], vector_columns=[], max_rows=10_000, max_bytes=1 << 20
    )
    row_counts, allocated_bytes = zip(*((len(batch), pa.total_allocated_bytes()) for batch in batches), strict=True)
    assert sum(row_counts) == len(table)
    assert max(allocated_bytes) - baseline_bytes < table.nbytes / 5


def test_an_empty_page_does_not_shift_the_rows_of_later_groups(tmp_path):
    groups = [{"x": [[], [1, 2]], "y": [[1, 2]]}, {"x": [[3, 4]], "y": [[], [3, 4]]}, {"x": [[5]], "y": [[5]]}]
    (path := tmp_path / "a.parquet").write_bytes(encode_file(*groups))
    assert read_columns(path, "y", ["x", "y"]).to_pydict() == {"x": [1, 2, 3, 4, 5], "y": [1, 2, 3, 4, 5]}
    assert read_columns(path, "y", ["y"]).to_pydict() == {"y": [1, 2, 3, 4, 5]}  # no other column reveals the gap


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("pages", [[[], [1, 2], [], [3]], [[1], [], [], [2, 3]], [[1, 2], [], [3]]])
def test_empty_data_pages(tmp_path, version, pages):
    (path := tmp_path / "a[1].parquet").write_bytes(encode_file({"y": [[4, 5, 6]], 'x"': pages}, page_version=version))
    for batch_rows in (1, 2, 100):
        assert read_columns(path, "y", ["y", 'x"'], batch_rows).to_pydict() == {"y": [4, 5, 6], 'x"': [1, 2, 3]}
    assert netjoin.join(path, on='x"').to_arrow()["right_row"].to_pylist() == [1, 0, 1]


def test_the_vector_type_is_named(tmp_path):
    (tmp_path / "a.parquet").write_bytes(encode_file({"v": [[1, 2, 3, 4]]}, vector_length=2))
    with pytest.raises(InputError, match="VECTOR type"):
        open_source(tmp_path, "left", None)


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_encryption_is_named(tmp_path, plaintext_footer):
    properties = create_encryption_properties(bytes(range(16)), plaintext_footer=plaintext_footer)
    pq.write_table(pa.table({"x": [1.0], "text": ["a"]}), tmp_path / "a.parquet", encryption_properties=properties)
    with pytest.raises(InputError, match="The file is encrypted"):
        netjoin.join(tmp_path, on="x", columns="text")


def test_a_truncated_file_is_not_called_another_format(tmp_path):
    write_part(path := tmp_path / "a.parquet")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="incomplete or corrupt"):
        open_source(tmp_path, "left", "x")


def test_a_file_system_without_times_gives_a_digest(tmp_path):
    filesystem, path = resolve_filesystem(location := f"fsspec+memory:///{tmp_path.name}/a.parquet")
    stamps_by_content = []
    for value in (1.0, 1.0, 2.0):
        pq.write_table(pa.table({"x": [value]}), path, filesystem=filesystem, compression="none")
        stamps_by_content.append(open_source(location.removesuffix("/a.parquet"), "left", "x").stamp)
    assert stamps_by_content[0] == stamps_by_content[1] != stamps_by_content[2]
