"""Joins with an index equal joins with its live rows, and changes to it are validated and atomic."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from filelock import FileLock

import netjoin
from netjoin import Index, NetjoinError
from netjoin.cli import main
from netjoin.common import files
from support import datasets
from support.comparisons import assert_tables_equal
from support.forcing import force_low_memory

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "index-1"


def generate_table(row_count, seed=0, dimensions=12):
    """Return rows with a few duplicate vectors, null groups, and a group that only this `seed` has."""
    rng = np.random.default_rng(seed)
    vectors = datasets.create_rows(datasets.generate_embeddings, row_count, dimensions, seed)
    vectors[row_count // 2 : row_count // 2 + 5] = vectors[0]
    groups = rng.choice(["a", "b", f"only {seed}", None], row_count, p=[0.5, 0.4, 0.05, 0.05])
    return pa.table({"vector": vectors.tolist(), "group": groups, "label": rng.integers(4, size=row_count)})


def join_without_index(left, segments, removed_rows, filters=None, **options):
    """Return the join with all rows of `segments`, filtering out `removed_rows`."""
    right = pa.concat_tables(segments)
    right = right.append_column("live", pa.array(~np.isin(np.arange(len(right)), removed_rows)))
    conditions = [("live", "==", True), *(filters["right"] if filters else [])]
    return netjoin.join(left, right, filters={"right": conditions}, **options).to_arrow()


def uses_stored_shards(result):
    return bool(result.report["work"]["shards_from_index"])


class ModifiedIndex(NamedTuple):
    index: Index
    segments: list[pa.Table]
    removed_rows: np.ndarray
    by: str | None

    def compute_expected(self, left, **options):
        columns = {"right": ["label"]}
        return join_without_index(left, self.segments, self.removed_rows, by=self.by, columns=columns, **options)


@pytest.fixture(scope="module", params=[None, "group"])
def modified(request, tmp_path_factory):
    """An index with a small addition, and removals that empty some shards."""
    segments = [generate_table(400), generate_table(60, 1)]
    by = request.param
    index = Index.build(segments[0], tmp_path_factory.mktemp("index"), by=by, columns=["label"], shard_rows=150)
    assert index.add(segments[1]) == range(400, 460)
    halfspace_rows = np.flatnonzero(np.array(segments[0]["vector"].to_pylist())[:, 0] > 0)
    removed_rows = np.r_[halfspace_rows, 0, 201, 405:410]
    index.remove(removed_rows)
    return ModifiedIndex(index, segments, removed_rows, by)


@pytest.mark.parametrize(
    ("options", "expect_stored_shards"),
    [
        ({"k": 5}, True),
        ({"radius": 6.0}, True),
        ({"k": 3, "how": "mutual"}, True),
        ({"k": 2, "radius": 5.0, "how": "left"}, True),
        ({"k": 4, "where": "label != label"}, False),
        ({"k": 4, "filters": {"right": [("label", "==", 1)]}}, False),
        ({"k": 4, "shard_rows": 30}, False),
    ],
)
def test_a_join_equals_a_join_with_the_live_rows(modified, options, expect_stored_shards):
    left = pa.concat_tables([generate_table(150), generate_table(30, 1), generate_table(20, 2)])
    result = netjoin.join(left, modified.index, **options)
    assert len(result) > 0
    assert uses_stored_shards(result) == expect_stored_shards
    assert_tables_equal(result.to_arrow(), modified.compute_expected(left, **options))


def test_a_join_on_disk_by_path_can_be_audited(modified, tmp_path):
    left = generate_table(200)
    pq.write_table(left, tmp_path / "left.parquet")
    with force_low_memory():
        result = netjoin.join(tmp_path / "left.parquet", modified.index.path, k=3, out=tmp_path / "out")
    assert_tables_equal(result.to_arrow(), modified.compute_expected(left, k=3))
    assert netjoin.audit(tmp_path / "out")["recall"] == 1


def test_each_change_is_visible_to_the_next_join(tmp_path):
    segments = [generate_table(6000)]
    left = generate_table(300, 5)
    reader = Index.build(segments[0], tmp_path)
    writer = Index.open(tmp_path)
    for step, row_count in enumerate([50, 3000, 40]):
        segments.append(generate_table(row_count, step + 1))
        writer.add(segments[-1])
        removed_rows = np.arange(0, 2000 * step + 2030, 7)
        writer.remove(removed_rows)
        result = netjoin.join(left, reader, k=3)
        assert uses_stored_shards(result)
        assert_tables_equal(result.to_arrow(), join_without_index(left, segments, removed_rows, k=3))
    assert reader.info["unpartitioned_rows"] == 40
    reader.compact()
    assert reader.info["unpartitioned_rows"] == 0
    assert_tables_equal(netjoin.join(left, reader, k=3).to_arrow(), result.to_arrow())
    assert len(reader) == 9090 - len(removed_rows)


def test_an_approximate_join_on_stored_shards_meets_its_recall(tmp_path):
    right, left = (datasets.create_rows(datasets.generate_embeddings, 20_000, 40, seed) for seed in range(2))
    index = Index.build(right, tmp_path)
    index.remove(range(0, 20_000, 3))
    result = netjoin.join(left, index, k=5, recall=0.9)
    assert uses_stored_shards(result)
    assert not result.report["promise"]["ran_exactly"]
    kth_distances = netjoin.join(left, index, k=5).to_arrays().distances[:, -1:]
    assert (result.to_arrays().distances <= kth_distances).mean() >= 0.9


def compute_manhattan_distance(first, second):
    return float(np.abs(first - second).sum())


def generate_strings(rng, count):
    return ["".join(rng.choice(list("abcé"), rng.integers(9))) for _ in range(count)]


def concatenate_rows(first, second):
    match first:
        case np.ndarray():
            return np.concatenate([first, second])
        case list():
            return first + second
        case pa.Array():
            return pa.concat_arrays([first, second])
    return scipy.sparse.vstack([first, second])


ROW_GENERATORS = {
    "cosine": lambda rng, count: rng.normal(size=(count, 6)),
    "dot": lambda rng, count: rng.normal(size=(count, 6)) * 500 / count,  # the added rows have larger norms
    "minkowski(p=3)": lambda rng, count: rng.normal(size=(count, 3)),
    "haversine": lambda rng, count: rng.uniform(-80, 80, (count, 2)),
    "levenshtein": generate_strings,
    "hamming": lambda rng, count: pa.array(rng.integers(2**62, size=count)),
    "jaccard": lambda rng, count: [rng.integers(30, size=5).tolist() for _ in range(count)],
    "sparse": lambda rng, count: scipy.sparse.csr_array(rng.random((count, 20)).round(1) ** 9 + np.eye(20)[0]),
    "function": lambda rng, count: rng.normal(size=(count, 2)),
}


@pytest.mark.parametrize("name", ROW_GENERATORS)
def test_an_index_works_in_any_space(name, tmp_path):
    rng = np.random.default_rng(0)
    metric = {"sparse": "cosine", "function": compute_manhattan_distance}.get(name, name)
    initial, added, left = (ROW_GENERATORS[name](rng, count) for count in (300, 20, 40))
    Index.build(initial, tmp_path, metric=metric, shard_rows=80)
    index = Index.open(tmp_path, metric if name == "function" else None)
    index.add(added)
    result = netjoin.join(left, index, k=3)
    expected = netjoin.join(left, concatenate_rows(initial, added), k=3, metric=metric)
    assert_tables_equal(result.to_arrow(), expected.to_arrow())
    assert uses_stored_shards(result) == (name != "dot")


def test_an_index_of_shapes(tmp_path):
    rng = np.random.default_rng(0)
    tables = [pa.table({name: rng.random((count, 2)).tolist() for name in "ab"}) for count in (200, 9)]
    initial, added, combined = (
        netjoin.Segments(table, start="a", end="b") for table in (*tables, pa.concat_tables(tables))
    )
    Index.build(initial, tmp_path / "index", shard_rows=80).add(added)
    points = rng.random((50, 2))
    np.save(tmp_path / "points.npy", points)
    result = netjoin.join(tmp_path / "points.npy", tmp_path / "index", k=2, out=tmp_path / "out")
    assert uses_stored_shards(result)
    assert_tables_equal(result.to_arrow(), netjoin.join(points, combined, k=2).to_arrow())
    assert netjoin.audit(tmp_path / "out")["recall"] == 1


def test_a_file_is_not_added_twice(tmp_path):
    (tmp_path / "days").mkdir()
    pq.write_table(generate_table(50), tmp_path / "days/1.parquet")
    index = Index.build(tmp_path / "days", tmp_path / "index")
    pq.write_table(generate_table(20, 1), tmp_path / "days/2.parquet")
    assert index.add(tmp_path / "days") == range(50, 70)
    assert not index.add(shutil.copy(tmp_path / "days/1.parquet", tmp_path / "copy.parquet"))
    pq.write_table(generate_table(30, 2), tmp_path / "days/2.parquet")
    assert index.add(tmp_path / "days", replace="none") == range(70, 100)


def test_skipped_rows_keep_their_row_numbers(tmp_path):
    index = Index.build(np.array([[0.0], [np.nan], [2]]), tmp_path, on_invalid="skip")
    with pytest.raises(NetjoinError, match="NaN"):
        index.add(np.full((2, 1), np.nan), on_invalid="skip")
    index.add(np.array([[np.nan], [np.nan], [5.0]]), on_invalid="skip")
    index.remove([1, 2, 3])
    assert len(index) == 2
    assert netjoin.join(np.array([[4.0]]), index, k=2).to_arrays().rows.tolist() == [[5, 0]]
    index.remove([0, 5])
    assert not len(netjoin.join(np.array([[4.0]]), index))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda index: index.add(generate_table(9, dimensions=5)), "5 dimensions"),
        (lambda index: index.add(generate_table(9).drop_columns("label")), "keeps the column 'label'"),
        (lambda index: index.add(generate_table(9).set_column(0, "vector", [[[np.nan] * 12] * 9])), "NaN"),
        (lambda index: index.remove([5, 100]), "from 0 to 99"),
        (lambda index: index.remove([True]), "must be integers"),
        (lambda index: Index.build(generate_table(9), index.path), "already"),
        (lambda index: Index.build(generate_table(9), Path(index.path).parent), "other files"),
        (lambda index: Index.open(Path(index.path).parent), "no index"),
        (lambda index: netjoin.join(generate_table(9), index, metric="cosine"), "built for euclidean"),
        (lambda index: netjoin.join(generate_table(9), index, by=["label", "vector"]), "within group"),
        (lambda index: netjoin.join(index), "right side"),
        (lambda index: netjoin.dedup(index.path, 1), "right side"),
        (lambda index: Index.build(generate_table(9), Path(index.path, "netjoin-index.json")), "Cannot make"),
        (lambda index: netjoin.join(generate_table(9), index, out=index.path), "overlaps"),
    ],
)
def test_an_invalid_call_raises_and_changes_nothing(invalid_call, message, tmp_path):
    index = Index.build(generate_table(100), tmp_path / "index", by="group", columns=["label"])
    expected_paths = sorted(tmp_path.rglob("*"))
    with pytest.raises(NetjoinError, match=message):
        invalid_call(index)
    assert sorted(tmp_path.rglob("*")) == expected_paths


def test_a_second_writer_and_a_later_format_are_rejected(tmp_path):
    index = Index.build(generate_table(50), tmp_path)
    with FileLock(tmp_path / "netjoin.lock"), pytest.raises(NetjoinError, match="Another process"):
        index.remove([1])
    catalog_path = tmp_path / "netjoin-index.json"
    catalog_path.write_text(json.dumps(json.loads(catalog_path.read_text()) | {"format_version": 3}))
    with pytest.raises(NetjoinError, match="later netjoin"):
        Index.open(tmp_path)


@pytest.mark.parametrize(
    "apply_change",
    [lambda index: index.add(generate_table(90, 1), shard_rows=90), lambda index: index.remove(range(9))],
    ids=["add", "remove"],
)
def test_a_crash_at_any_rename_leaves_the_old_or_the_new_index(apply_change, tmp_path, monkeypatch):
    index = Index.build(generate_table(200), tmp_path / "index", by="group", shard_rows=90)
    left = pa.concat_tables([generate_table(50), generate_table(50, 1)])
    old_result = netjoin.join(left, index).to_arrow()
    snapshots = []
    rename = files.os.replace

    def take_snapshot():
        snapshots.append(shutil.copytree(index.path, tmp_path / str(len(snapshots))))

    def rename_between_snapshots(*paths):
        take_snapshot()
        rename(*paths)
        take_snapshot()

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "replace", rename_between_snapshots)
        patch.setattr("dask.system.cpu_count", lambda: 1)
        apply_change(index)
    new_result = netjoin.join(left, index).to_arrow()
    assert not new_result.equals(old_result)
    for snapshot in snapshots[-4::-3] + snapshots[-3:]:
        expected = new_result if snapshot == snapshots[-1] else old_result
        assert_tables_equal(netjoin.join(left, snapshot).to_arrow(), expected)

    before_commit = snapshots[-2]
    recovered = Index.open(before_commit)
    apply_change(recovered)
    assert_tables_equal(netjoin.join(left, recovered).to_arrow(), new_result)
    assert len(list(before_commit.iterdir())) == len(list(Path(index.path).iterdir()))


def test_the_index_commands(tmp_path, capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main([*map(str, arguments)])
        return capsys.readouterr().out

    for seed in range(2):
        pq.write_table(generate_table(40, seed), tmp_path / f"{seed}.parquet")
    index_path = tmp_path / "index"
    run_command("index", "build", tmp_path / "0.parquet", index_path, "--metric", "cosine")
    assert "rows 40 to 79" in run_command("index", "add", index_path, tmp_path / "1.parquet")
    run_command("index", "remove", index_path, "0,2-39", "41")
    assert json.loads(run_command("index", "info", index_path, "--json"))["rows"] == 40
    run_command("join", tmp_path / "0.parquet", index_path, "--out", tmp_path / "out")
    assert set(pq.read_table(tmp_path / "out")["right_row"].to_pylist()) <= {1, 40, *range(42, 80)}


def test_an_index_of_format_1_still_opens(tmp_path):
    """The fixture must never be regenerated: a released version wrote it."""
    index = Index.open(shutil.copytree(FORMAT_1_DIRECTORY / "index", tmp_path / "index"))
    left, expected = (pq.read_table(FORMAT_1_DIRECTORY / f"{name}.parquet") for name in ("left", "expected"))
    assert_tables_equal(netjoin.join(left, index, k=3).to_arrow(), expected)
    assert index.add(left) == range(130, 150)
    np.testing.assert_array_equal(netjoin.join(left, index).to_arrow()["distance"].to_numpy(), 0)
