"""Jobs that are split or spilled by their real size give the same results as those that are not."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import netjoin
from netjoin.output.parts import read_part
from netjoin.planning.resources import Resources
from netjoin.storage import ParquetStore
from support.forcing import force_resources

DOCUMENT = "d" * 3000


@contextmanager
def limit_sizes(max_pairs=250, **changes):
    """Force a job on disk, with small batches, parts and dictionaries. Small shards would make the tests slow."""
    sizes = {
        "batch_bytes": 5000,
        "part_bytes": 10_000,
        "dictionary_bytes": 2000,
        "compute_max_pairs": lambda *_: max_pairs,
    }
    with mock.patch.multiple(Resources, **sizes), force_resources(in_memory=False, **changes):
        yield


def create_table(row_count, seed=0, **columns):
    return pa.table({"x": np.random.default_rng(seed).random(row_count), **columns})


def create_documents(row_count, seed):
    """Return a table whose row 300 is long. It and every third row are in a cluster at `x` >= 2."""
    table = create_table(row_count, seed, text=[DOCUMENT if row == 300 else f"row {row}" for row in range(row_count)])
    return table.set_column(0, "x", [np.where(np.arange(row_count) % 3, table["x"], 2 + seed * table["x"].to_numpy())])


@pytest.mark.parametrize(
    "options",
    [{"k": 3}, {"radius": 0.002, "how": "left"}, {"radius": 0.002, "how": "anti"}, {"k": 9, "how": "mutual"}],
    ids=str,
)
@pytest.mark.parametrize("cache_bytes", [100, 10**6], ids=["fetched", "shared"])
def test_parts_are_split_by_the_bytes_that_they_carry(monkeypatch, options, cache_bytes):
    left, right = create_documents(330, 1), create_documents(330, 0)
    right = right.filter(pa.array((np.arange(330) % 3 > 0) | (np.arange(330) == 300)))
    options = options | {"on": "x", "columns": "text"}
    expected = netjoin.join(left, right, **options).to_arrow()
    monkeypatch.setattr(ParquetStore, "max_buckets", 8)  # replies take two hops
    with limit_sizes(cache_bytes=cache_bytes):
        result = netjoin.join(left, right, **options)
    assert result.to_arrow().equals(expected)
    for part in map(read_part, result.parts):
        assert sum(part[name].nbytes for name in part.column_names if name.endswith("text")) <= 10_000


def test_a_row_larger_than_a_part_keeps_its_position():
    left, right = create_table(6, 1), create_table(3, text=["a", "b" * 50_000, "c"])
    with limit_sizes():
        result = netjoin.join(left, right, on="x", k=3, columns="text")
    assert result.to_arrow().equals(netjoin.join(left, right, on="x", k=3, columns="text").to_arrow())
    assert len(result.parts) > 6


@pytest.mark.parametrize("self_join", [False, True])
def test_one_rows_matches_are_split_and_keep_their_ranks(self_join):
    tied = np.random.default_rng(0).integers(-20, 20, 800) / 20  # ties cross the boundaries
    right = pa.table({"x": np.append(tied, 9), "y": np.arange(801) < 3})
    left = pa.table({"x": [5, 0, 9, 0.5, 7]})
    inputs, options = ([right], {"where": "y > y"}) if self_join else ([left, right], {})
    options |= {"on": "x", "radius": 1, "how": "left"}
    expected = netjoin.join(*inputs, **options)
    with limit_sizes():
        result = netjoin.join(*inputs, **options)
    assert result.to_arrow().equals(expected.to_arrow())
    assert result.report["rows"] == expected.report["rows"]
    assert max(map(len, result.parts)) < 500 < max(expected.to_arrow()["rank"].drop_null().to_pylist())
    assert netjoin.audit(result)["passed"]


def test_a_row_with_too_many_matches_is_left_out_of_the_jobs_audit(monkeypatch):
    monkeypatch.setattr("netjoin.stages.reduce.merge.MAX_ROW_MATCHES", 10)
    with limit_sizes():
        result = netjoin.join(np.zeros((1, 1)), np.linspace(0, 1, 900)[:, None], radius=1)
    assert len(result) == 900 and result.report["audit"]["rows"] == 0


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_join_whose_samples_have_too_many_matches_runs_exactly(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr("netjoin.job.results.MAX_ROW_MATCHES", 0)
    rows = np.random.default_rng(0).random((30_000, 1))
    with force_resources(in_memory=in_memory):
        result = netjoin.join(rows, radius=2e-5, recall=0.9, method="scan", out=tmp_path / "out")
    assert result.report["promise"]["ran_exactly"] and result.report["plan"]["mode"] == "exact"
    assert result.to_arrow().equals(netjoin.join(rows, radius=2e-5).to_arrow())


@pytest.mark.parametrize("groups", ["greedy", "connected"])
def test_dedup_with_more_links_and_keep_values_than_a_task_holds(groups):
    rng = np.random.default_rng(0)
    dates = [None if row < 10 else f"{rng.integers(50):0200d}" for row in range(70)]
    table = create_table(70, date=dates)
    options = {"on": "x", "radius": 0.4, "keep": ("max", "date"), "groups": groups, "columns": "date"}
    expected = netjoin.dedup(table, **options)
    with limit_sizes(max_pairs=20):
        result = netjoin.dedup(table, **options)
    assert result.to_arrow().equals(expected.to_arrow())
    assert result.report["rows"]["dropped"] == expected.report["rows"]["dropped"]


def test_dedup_of_too_many_rows_is_refused_with_a_limit_that_works():
    with pytest.raises(netjoin.NetjoinError, match=r"Raise `memory_limit` to \d+MB") as caught:
        netjoin.plan((1e8, 2), radius=1, dedup=True, memory_limit="300MB")
    limit = str(caught.value).split(" to ")[1].split()[0]
    assert netjoin.plan((1e8, 2), radius=1, dedup=True, memory_limit=limit).memory <= int(limit[:-2]) * 10**6


@pytest.mark.parametrize("convert", [int, "group {:030d}".format], ids=["integers", "text"])
def test_an_index_with_more_by_values_than_a_task_holds(tmp_path, convert):
    def create_groups(seed, count):
        return create_table(700, seed, g=[*map(convert, np.random.default_rng(seed).integers(count, size=700))])

    first, second, third, queries = (create_groups(seed, count) for seed, count in enumerate([400, 800, 900, 1000]))
    index = netjoin.Index.build(first, tmp_path / "index", on="x", by="g")
    with mock.patch.object(Resources, "dictionary_bytes", 5000):
        index.add(second)
        in_ranges = netjoin.join(queries, index, k=2).to_arrow()
    assert in_ranges.equals(netjoin.join(queries, index, k=2).to_arrow())
    assert not list((tmp_path / "index").rglob("word*"))
    assert max(pq.read_metadata(file).num_row_groups for file in (tmp_path / "index").rglob("0.parquet")) > 2
    index.add(third)
    expected = netjoin.join(queries, pa.concat_tables([first, second, third]), on="x", by="g", k=2)
    assert netjoin.join(queries, index, k=2).to_arrow().equals(expected.to_arrow())


@pytest.mark.parametrize("cause", ["input", "output", "rejects"])
def test_a_job_that_exceeds_memory_restarts_on_disk(cause):
    left, right = create_table(400, 1), create_documents(400, 0)
    if cause == "input":
        right = right.set_column(1, "text", [[None] * 300 + [DOCUMENT] * 100])
    elif cause == "output":
        right = right.set_column(0, "x", [np.where(np.arange(400) == 300, 0.5, 9.0)])
    else:
        left = pa.table({"x": [0.5] + [None] * 5000})
    options = {"on": "x", "columns": "text", "on_invalid": "skip"}
    expected = netjoin.join(left, right, **options)
    with force_resources(unplanned_bytes=100_000):
        result = netjoin.join(left, right, **options)
    assert (expected.report["plan"]["store"], result.report["plan"]["store"]) == ("memory", "parquet")
    assert result.to_arrow().equals(expected.to_arrow()) and result.rejects.equals(expected.rejects)


def test_a_side_of_which_every_row_is_rejected_is_an_error(tmp_path):
    valid, invalid, options = np.zeros((3, 2)), np.full((3, 2), np.nan), {"on_invalid": "skip"}
    index = netjoin.Index.build(valid, tmp_path / "index")
    for side, run in [
        ("left", lambda: netjoin.join(invalid, valid, **options)),
        ("right", lambda: netjoin.join(valid, invalid, out=tmp_path / "out", **options)),
        ("left", lambda: netjoin.dedup(invalid, 1, **options)),
        ("right", lambda: netjoin.Index.build(invalid, tmp_path / "other", **options)),
        ("right", lambda: index.add(invalid, **options)),
    ]:
        with pytest.raises(netjoin.NetjoinError, match=rf"Every row of the {side} input is invalid \(3 .* row 0: NaN"):
            run()
    assert index.info["next_row"] == 3 and not (tmp_path / "out").exists()
    assert list(index.add(np.array([[0, 0], [np.nan, 0]]), **options)) == [3, 4]
    assert not list((tmp_path / "index").rglob("rejects*"))


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "data_page_version": "1.0"}], ids=str)
def test_large_parquet_pages_are_read_alone_or_refused_with_a_limit_that_works(tmp_path, options):
    texts = [None] * 1100 + [f"{row:0100000d}" for row in range(700)]
    pq.write_table(create_table(1800, text=texts), file := tmp_path / "rows.parquet", **options)
    arguments = {"on": "x", "filters": {"left": [("text", "!=", "")]}}
    with pytest.raises(netjoin.NetjoinError, match=r"pages of the left input .* to \d+MB") as caught:
        netjoin.join(file, memory_limit="220MB", **arguments)
    limit = str(caught.value).split(" to ")[1].split()[0]
    assert len(netjoin.join(file, memory_limit=limit, **arguments)) == 700
    pq.write_table(create_table(1800, text=texts), file, write_batch_size=8, **options)
    assert len(netjoin.join(file, memory_limit="220MB", **arguments)) == 700
