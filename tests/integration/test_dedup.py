"""`netjoin.dedup` against a brute-force reference, and its options from Python and the command line."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

import netjoin
from netjoin.cli import main
from support import datasets, oracle
from support.comparisons import assert_at_most
from support.forcing import force_low_memory, force_resources


def generate_table(row_count, seed):
    """Return vectors on an integer grid, and a table of them with columns for `keep` and `by`."""
    rng = np.random.default_rng(seed)
    vectors = rng.integers(0, 9, size=(row_count, 2)).astype(float)
    categories = rng.integers(2, size=row_count)
    scores = pa.array([None if value == 0 else int(value) for value in rng.integers(6, size=row_count)], pa.int64())
    # Lengths in characters and in bytes order these differently.
    texts = ["猫" * length if length % 2 else "ab" * length for length in rng.integers(5, size=row_count)]
    return vectors, pa.table({"vector": vectors.tolist(), "score": scores, "text": texts, "category": categories})


def sort_by_priority(table, keep):
    """Return the rows in the order in which `keep` prefers them. Nulls come last, and ties go to the lower row."""
    if keep == "first":
        return list(range(len(table)))
    rule, column_name = keep
    values = table[column_name].to_pylist()
    if rule == "longest":
        values = [len(text) for text in values]
    sign = 1 if rule == "min" else -1
    return sorted(range(len(table)), key=lambda row: np.inf if values[row] is None else sign * values[row])


@settings(max_examples=100)
@given(
    row_count=st.sampled_from([1, 6, 120]),
    seed=st.integers(0, 999),
    radius=st.sampled_from([0, 1, 1.5, 3]),
    keep=st.sampled_from(["first", ("max", "score"), ("min", "score"), ("longest", "text")]),
    groups=st.sampled_from(["greedy", "connected"]),
    by=st.sampled_from([None, "category"]),
    shard_rows=st.sampled_from([None, 20]),
    method=st.sampled_from(["auto", "scan"]),
    override_resources=st.sampled_from([force_resources, force_resources, force_low_memory]),
)
def test_groups_match_brute_force(row_count, seed, radius, keep, groups, by, shard_rows, method, override_resources):
    vectors, table = generate_table(row_count, seed)
    with override_resources():
        result = netjoin.dedup(
            table, radius, keep=keep, groups=groups, by=by, shard_rows=shard_rows, method=method, columns=["text"]
        )
    output = result.to_pandas()

    distance_matrix = oracle.compute_distance_matrix(vectors, vectors)
    is_linked = distance_matrix <= radius
    if by is not None:
        categories = table[by].to_numpy()
        is_linked &= categories[:, None] == categories
    if groups == "connected":
        _, component_ids = connected_components(is_linked)
        is_linked = component_ids[:, None] == component_ids
    kept_rows = []
    for row in sort_by_priority(table, keep):
        if not is_linked[row, kept_rows].any():
            kept_rows.append(row)

    all_rows = np.arange(row_count)
    assert list(output.columns) == ["row", "group", "keep", "distance", "text"]
    assert output["row"].tolist() == all_rows.tolist()
    assert output["text"].tolist() == table["text"].to_pylist()
    assert output["row"][output["keep"]].tolist() == sorted(kept_rows)
    representatives = output["group"].to_numpy(int)
    assert set(representatives) == set(kept_rows)
    unlinked_pairs = [(row, group) for row, group in enumerate(representatives.tolist()) if not is_linked[row, group]]
    assert unlinked_pairs == []
    np.testing.assert_array_equal(output["distance"], distance_matrix[all_rows, representatives])
    assert result.report["rows"]["dropped"] == row_count - len(kept_rows)


def test_million_duplicates_cost_linear_work():
    result = netjoin.dedup(np.ones((1_000_000, 4), np.float32), 0.1)
    np.testing.assert_array_equal(result.to_arrow()["group"].to_numpy(), 0)
    assert result.report["rows"]["pairs"] < 1_001_000


def test_approximate_dedup_drops_only_rows_with_a_kept_neighbour():
    radius = 6.3
    rows = datasets.create_rows(datasets.generate_embeddings, 30_000, 40)
    rows[::50] = rows[1::50]
    approximate = netjoin.dedup(rows, radius, recall=0.9)
    exact = netjoin.dedup(rows, radius)
    assert not approximate.report["promise"]["ran_exactly"]
    assert "extra rows" in approximate.report["promise"]["text"]
    output = approximate.to_pandas()
    representatives = output["group"].to_numpy(int)
    np.testing.assert_array_equal(output["keep"].to_numpy(bool)[representatives], True)
    assert_at_most(np.linalg.norm(rows - rows[representatives], axis=1), radius + 1e-5)
    assert approximate.report["rows"]["dropped"] > 0.85 * exact.report["rows"]["dropped"]


def test_skipped_and_filtered_rows_are_kept():
    table = pa.table({"vector": [[1.0], None, [1.0], [1.0]], "selected": [1, 1, 0, 1]})
    result = netjoin.dedup(table, 0, on_invalid="skip", filters={"left": [("selected", "==", 1)]})
    assert result.to_arrow()["group"].to_pylist() == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "1 - similarity"),
        ({"eps": 0.1}, "`eps` is not that"),
        ({"threshold": 0.9}, "`radius`"),
        ({"radius": 1, "k": 3}, "`k`"),
        ({"radius": 1, "keep": "last"}, "max, min, longest"),
        ({"radius": 1, "metric": "dot"}, "cosine"),
        ({"radius": 1, "keep": ("max", "vector")}, "cannot order"),
        ({"radius": 1, "columns": ["group"]}, "collide"),
    ],
)
def test_invalid_option_is_named_in_the_error(options, message):
    with pytest.raises(netjoin.NetjoinError, match=message):
        netjoin.dedup(pa.table({"vector": [[1.0]], "group": [1]}), **options)


def test_commands_accept_the_options_of_the_api(tmp_path, capsys):
    input_path = str(tmp_path / "rows.parquet")
    pq.write_table(pa.table({"x": [0.0, 1, 2, 9], "n": [1, 5, 1, 1], "split": ["a", "b", "b", "b"]}), input_path)

    def run_command(command, *arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([command, input_path, "--on", "x", "--out", str(tmp_path / command), *arguments])
        assert exit_info.value.code == 0, capsys.readouterr().err
        return pq.read_table(tmp_path / command).to_pydict()

    assert run_command("dedup", "--radius", "1", "--keep", "max:n")["group"] == [1, 1, 1, 3]
    assert "2 dropped" in capsys.readouterr().out
    predicates = ["--filter", "split == b", "--right-filter", "n < 5", "--where", "x > x"]
    assert run_command("join", "--radius", "7", "--how", "left", *predicates)["right_row"] == [0, 0, 2]
    assert netjoin.audit(tmp_path / "join")["passed"]
