"""Stores, the cache and the shuffle."""

import numpy as np
import pyarrow as pa
import pytest

import netjoin
from netjoin.common.files import CorruptFileError
from netjoin.execution import open_executor
from netjoin.storage import MemoryStore, ParquetStore, Shuffle, ShufflePartition, Store
from netjoin.storage.cache import Cache
from netjoin_workers.core.ragged import Ragged
from support.forcing import force_resources


@pytest.fixture(params=["memory", "parquet"])
def store(request, tmp_path):
    return MemoryStore() if request.param == "memory" else ParquetStore(str(tmp_path), 1 << 20)


@pytest.mark.parametrize("partition_count", [1, 7, 2000])
def test_every_row_reaches_its_partition_once_and_in_order(store: Store, partition_count):
    rng = np.random.default_rng(0)
    shuffle = Shuffle(store, "test", partition_count, rows_per_hop=50)
    partition_ids = rng.integers(partition_count, size=3000)
    matrix = rng.normal(size=(3000, 5)).astype(np.float32)
    texts = pa.chunked_array([[str(row) for row in range(3000)]])
    senders = [slice(0, 1), slice(1, 1), slice(1, 2000), slice(2000, 3000), slice(0, 1)]  # one sender runs twice
    map_outputs = [
        shuffle.send_rows(
            f"{rows.start}-{rows.stop}", partition_ids[rows], {"matrix": matrix[rows], "text": texts[rows]}
        )
        for rows in senders
    ]
    assert max(len(output.bucket_keys) for output in map_outputs) <= store.max_buckets
    with open_executor(None, False) as executor:
        partitions = shuffle.collect_partitions(executor, map_outputs[:-1])
    expected_counts = np.bincount(partition_ids, minlength=partition_count)
    np.testing.assert_array_equal([partition.row_count for partition in partitions], expected_counts)
    for partition_id in np.unique(partition_ids)[:40].tolist():
        partition: ShufflePartition = partitions[partition_id]
        expected_rows = np.flatnonzero(partition_ids == partition_id)
        tables = [part.gather_columns() for part in partition.split(100)]
        np.testing.assert_array_equal(np.concatenate([table["matrix"] for table in tables]), matrix[expected_rows])
        assert [int(text) for table in tables for text in table["text"].to_pylist()] == expected_rows.tolist()
        assert max(len(table["matrix"]) for table in tables) <= 100


def test_parts_of_different_types_are_widened(store):
    shuffle = Shuffle(store, "test", 1, 50)
    parts = [np.array([[255]], np.uint8), np.array([[0.1]])]
    with open_executor(None, False) as executor:
        (partition,) = shuffle.collect_partitions(
            executor, [shuffle.send_rows(index, np.zeros(1, int), {"x": values}) for index, values in enumerate(parts)]
        )
    assert partition.gather_columns()["x"].tolist() == [[255.0], [0.1]]


@pytest.mark.parametrize(
    "column",
    [
        np.full((40, 8), 0x5A, np.uint8),
        Ragged(np.full(320, 0x5A, np.uint8), np.arange(41) * 8),
        pa.chunked_array([["Z" * 40]]),
    ],
    ids=["matrix", "ragged", "arrow"],
)
def test_a_flipped_bit_is_detected_in_any_type_of_column(tmp_path, column):
    store = ParquetStore(str(tmp_path), 0)
    file = tmp_path / "table.parquet"
    store.write("table", {"x": column})
    assert len(store.read("table")["x"]) == len(column)
    file.write_bytes(file.read_bytes().replace(b"Z" * 8, b"ZZZ[ZZZZ", 1))
    with pytest.raises(CorruptFileError):
        store.read("table")


def test_the_cache_evicts_when_a_value_has_grown():
    cache, loads = Cache(4), []
    first, second = (cache.get(name, lambda: [0], len) for name in "ab")
    second += [0] * 3
    for name in "ba":
        cache.get(name, lambda name=name: loads.append(name) or first, len)
    assert loads == ["a"]


def test_the_cache_evicts_the_least_recently_used_value():
    cache, loads = Cache(2), []
    for name in "abacab":
        cache.get(name, lambda name=name: loads.append(name) or name, len)
    assert loads == ["a", "b", "c", "b"]


def test_matches_that_exceed_memory_are_spilled(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(600, 3))
    expected = netjoin.join(rows, radius=2, shard_rows=200).to_arrow()
    write_buckets = ParquetStore.write_buckets
    spilled_names = []

    def record_and_write(store, name, buckets):
        spilled_names.append(name)
        write_buckets(store, name, buckets)

    monkeypatch.setattr(ParquetStore, "write_buckets", record_and_write)
    with force_resources(spills=True, cache_bytes=500_000, task_bytes=1_000_000):
        assert netjoin.join(rows, radius=2, shard_rows=200).to_arrow().equals(expected)
    assert any("candidates" in name for name in spilled_names) and not any("input" in name for name in spilled_names)


def test_long_ragged_rows_count_as_several_when_a_partition_is_split():
    shuffle = Shuffle(MemoryStore(), "rows", 1, 100)
    map_outputs = [
        shuffle.send_rows(length, np.zeros(40, int), {"values": Ragged(np.zeros(40 * length), np.arange(41) * length)})
        for length in (5, 50)
    ]
    (partition,) = shuffle.collect_partitions(None, map_outputs)
    assert [part.row_count for part in partition.split(100)] == [80]
    item_counts = [len(part.gather_columns()["values"].items) for part in partition.split(100, 5)]
    assert sum(item_counts) == 40 * 55
    assert max(item_counts) <= 100 * 5
