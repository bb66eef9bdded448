"""Failed requests and Azure's flat namespace, on a mock file system. No request leaves the process."""

import io
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from pyarrow.fs import FileSystem, FSSpecHandler, PyFileSystem

import netjoin
from netjoin.common import files, uris
from netjoin.errors import OutputError
from output.interruption import expect_interrupt_before
from support.forcing import force_resources

ROWS = np.random.default_rng(0).random((200, 4))
ROWS_WITH_INVALID = np.concatenate([ROWS, np.full((1, 4), np.nan)])


def get_uri(name):
    return f"abfs://account@127.0.0.1:1/container/{name}?enable_tls=false"


class UnreadableFile(io.BytesIO):
    def read(self, size=-1):
        raise OSError("503 Service Unavailable")


class FlatNamespaceHandler(FSSpecHandler):
    """Like Azure without a hierarchical namespace, it has no `move`, and a path starts with its container."""

    failing_pattern = None
    failing_call = "open"

    def move(self, source, target):
        raise NotImplementedError("move needs a hierarchical namespace")

    def open_output_stream(self, path, metadata):
        assert path.startswith("container/")
        return super().open_output_stream(path, metadata)

    def open_input_file(self, path):
        file = super().open_input_file(path)
        if not (self.failing_pattern and re.search(self.failing_pattern, path)):
            return file
        if self.failing_call == "open":
            raise OSError("503 Service Unavailable")
        return pa.PythonFile(UnreadableFile(file.read()), "r")


@pytest.fixture(params=["open", "read"])
def failing_call(request, store):
    store.failing_call = request.param


@pytest.fixture
def store(tmp_path, monkeypatch):
    handler = FlatNamespaceHandler(DirFileSystem(str(tmp_path), LocalFileSystem(auto_mkdir=True)))
    monkeypatch.setattr(uris, "_open_filesystem", lambda uri: (PyFileSystem(handler), FileSystem.from_uri(uri)[1]))
    return handler


def read_contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_a_result_with_rejects_and_an_index_need_no_move(store):
    result = netjoin.join(ROWS_WITH_INVALID, on_invalid="skip", out=get_uri("out"))
    assert result.rejects["row"].to_pylist() == [200]
    assert sorted(files.list_directory(get_uri(""))) == ["_out.rejects.parquet", "out"]
    assert netjoin.Index.build(ROWS, get_uri("index")).add(ROWS[:1]) == range(200, 201)
    with pytest.raises(OutputError, match="root of a bucket or container"):
        netjoin.join(ROWS, out=get_uri(""))


@pytest.mark.parametrize("pattern", ["/environment$", "/journal/", "candidates", r"job\.json"])
def test_an_outage_during_a_resume_keeps_all_work(store, failing_call, tmp_path, pattern):
    options = {"k": 2, "shard_rows": 150, "out": get_uri("out")}
    with force_resources(in_memory=False):
        with expect_interrupt_before("reduce"):
            netjoin.join(ROWS, **options)
        original_contents = read_contents(tmp_path)
        store.failing_pattern = pattern
        with pytest.raises(OutputError, match="503 Service Unavailable"):
            netjoin.join(ROWS, **options)
        assert read_contents(tmp_path) == original_contents
        store.failing_pattern = None
        result = netjoin.join(ROWS, **options)
    assert result.report["work"]["tasks_reused"]
    assert result.to_arrow().equals(netjoin.join(ROWS, k=2).to_arrow())


@pytest.mark.parametrize("pattern", ["_report", "rejects", "part-"])
def test_an_outage_is_not_reported_as_a_corrupt_or_missing_result(store, failing_call, pattern):
    netjoin.join(ROWS_WITH_INVALID, on_invalid="skip", out=get_uri("out"))
    store.failing_pattern = pattern
    with pytest.raises(files.StorageError, match="503 Service Unavailable"):
        result = netjoin.open(get_uri("out"))
        result.to_arrow(), result.rejects


def test_a_corrupt_remote_part_is_reported_as_corrupt(store, tmp_path):
    result = netjoin.join(ROWS, out=get_uri("out"))
    path = tmp_path / "container/out/part-000000.parquet"
    content = bytearray(path.read_bytes())
    content[500] ^= 1
    path.write_bytes(content)
    with pytest.raises(OutputError, match="corrupt"):
        result.to_arrow()
