"""A local result is durable, private where its directory is, and never read as other rows."""

import os
import pickle
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import netjoin
from netjoin.common import files
from netjoin.errors import OutputError
from netjoin.output import create_join_schema, create_temporary_directory, open_destination, write_part
from netjoin.output.html.page import write_page

SCHEMA = create_join_schema([], [])
ROWS = np.concatenate([np.random.default_rng(0).random((20, 2)), [[np.nan, 0]]])


def join_into(out, **options):
    return netjoin.join(ROWS, on_invalid="skip", out=out, **options)


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture(autouse=True)
def default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def test_a_result_is_synced_before_the_previous_one_is_deleted(tmp_path, monkeypatch):
    join_into(tmp_path / "out")
    synced_after_rename = {}  # by inode
    fsync = os.fsync

    def record_fsync(descriptor):
        is_renamed = (tmp_path / "_out.netjoin/previous").exists()
        synced_after_rename.setdefault(os.fstat(descriptor).st_ino, is_renamed)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    join_into(tmp_path / "out", overwrite=True)
    written = [tmp_path / "out", *(tmp_path / "out").iterdir(), tmp_path / "_out.rejects.parquet"]
    assert [synced_after_rename[path.stat().st_ino] for path in [*written, tmp_path]] == [False] * len(written) + [True]


@pytest.mark.parametrize("name", ["out/part-000000.parquet", "_out.rejects.parquet"])
def test_a_flipped_bit_is_never_read_as_other_values(tmp_path, name):
    def read_values():
        return result.to_arrow() if "part" in name else result.rejects

    result = join_into(tmp_path / "out")
    expected, content = read_values(), (tmp_path / name).read_bytes()
    for index in range(len(content)):
        (tmp_path / name).write_bytes(content[:index] + bytes([content[index] ^ 1 << index % 8]) + content[index + 1 :])
        try:
            assert read_values().equals(expected), index
        except OutputError:
            continue


def test_an_open_result_refuses_the_rows_of_the_job_that_replaced_it(tmp_path):
    old_result = netjoin.join(ROWS[:10], out=tmp_path / "out")
    frame, copy = old_result.to_dask(), pickle.loads(pickle.dumps(old_result))
    netjoin.join(ROWS[10:20], out=tmp_path / "out", overwrite=True)
    for read in (
        old_result.to_arrow,
        old_result.to_arrays,
        lambda: next(old_result.to_batches()),
        frame.compute,
        copy.to_pandas,
    ):
        with pytest.raises(OutputError, match="replaced or removed after it was opened"):
            read()
    assert len(netjoin.open(tmp_path / "out").to_arrow()) == 10


def test_readers_of_the_parent_directory_skip_every_sibling(tmp_path):
    result = join_into(out := tmp_path / "day=1")
    write_page(result, out)
    with open_destination(out, [], True, None) as destination:
        write_part(destination.staging_directory, 0, result.to_arrow())
        siblings = sorted(set(os.listdir(tmp_path)) - {"day=1"})
        assert siblings == ["_day%3D1.netjoin", "_day%3D1.rejects.parquet", "_day%3D1.report.html"]
        assert pq.read_table(tmp_path).drop_columns("day").equals(result.to_arrow())


def test_rejects_under_their_former_name_are_read_and_replaced(tmp_path):
    join_into(tmp_path / "out")
    (tmp_path / "_out.rejects.parquet").rename(tmp_path / "out.rejects.parquet")
    assert join_into(tmp_path / "out").rejects["row"].to_pylist() == [20]
    join_into(tmp_path / "out", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["_out.rejects.parquet", "out"]


def test_rejects_are_streamed_and_summarized_in_batches(tmp_path):
    def generate_rejects():
        for start in range(0, 400_000, 1000):
            reasons = ["null" if row % 1000 == 999 else f"bad value {row}" for row in range(start, start + 1000)]
            allocated_bytes.append(pa.total_allocated_bytes())
            yield pa.table({"side": ["left"] * 1000, "row": range(start, start + 1000), "reason": reasons})

    report = join_into(None).report
    allocated_bytes = []
    report["rows"]["rejected"] = 400_000
    with open_destination(tmp_path / "out", [], False, None) as destination:
        destination.publish_result(SCHEMA, report, generate_rejects())
    result = netjoin.open(tmp_path / "out")
    assert max(allocated_bytes[200:]) - max(allocated_bytes[:200]) < result.rejects.nbytes / 10
    page = result.to_html()
    assert '<td>400</td><td>999</td><td class="text">null' in page and "other reasons: 399,591" in page


def test_a_forked_process_does_not_delete_a_temporary_directory(tmp_path):
    script = Path(__file__).with_name("fork_with_temporary_directory.py")
    subprocess.run([sys.executable, script, tmp_path], check=True)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("mode", "file_mode"), [(0o700, 0o600), (0o2750, 0o640), (0o775, 0o644)])
def test_out_keeps_its_mode_and_limits_its_siblings(tmp_path, mode, file_mode):
    (out := tmp_path / "out").mkdir()
    out.chmod(mode)
    for _ in range(2):
        page = write_page(join_into(out, overwrite=True), out)
        assert [*map(get_mode, (out, page, tmp_path / "_out.rejects.parquet"))] == [mode, file_mode, file_mode]


@pytest.mark.parametrize(("parent_mode", "mode"), [(0o755, 0o700), (0o1777, 0o700), (0o2775, 0o2770), (0o770, 0o770)])
def test_scratch_is_private_to_the_user_or_to_the_group_of_its_parent(tmp_path, parent_mode, mode):
    tmp_path.chmod(parent_mode)
    temporary = create_temporary_directory(tmp_path)
    with open_destination(tmp_path / "out", [], False, tmp_path) as destination:
        directories = destination.scratch_directory, Path(destination.staging_directory).parent, temporary.path
        assert [*map(get_mode, directories)] == [mode] * 3
        destination.publish_result(SCHEMA, {})
    assert get_mode(tmp_path / "out") & 0o777 == 0o755


def test_an_index_keeps_its_modes(tmp_path):
    tmp_path.chmod(0o700)
    index = netjoin.Index.build(ROWS[:10], tmp_path)
    (catalog := tmp_path / "netjoin-index.json").chmod(0o600)
    index.add(ROWS[10:20])
    assert get_mode(catalog) == 0o600
    assert {get_mode(path) for path in [tmp_path, *tmp_path.iterdir()] if path.is_dir()} == {0o700}


def test_a_local_io_error_is_not_reported_as_corruption(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(files.StorageError), files.open_for_reading(str(tmp_path / "file")):
        raise OSError(5, "Input/output error")
    with pytest.raises(files.CorruptFileError):
        files.read_bytes(str(tmp_path / "absent"))
