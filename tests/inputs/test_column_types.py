"""Text, bits, sets and sparse vectors, as their spaces receive them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import netjoin
from netjoin.errors import InputError
from netjoin.inputs import open_source
from netjoin.inputs.columns.column_types import DENSE_OR_SPARSE
from support.reading import read_source

STRINGS = ["x", "é", "", "猫 cat", "😀", "NA", "007", " a,b ", "https://example.org/a", "nul\0"] * 2


def read_rows(data, input_type, on=None):
    values = read_source(open_source(data, "left", on, input_type))[0]
    return (
        values.tolist() if isinstance(values, np.ndarray) else [values.get_row(i).tolist() for i in range(len(values))]
    )


def read_errors(column, input_type):
    (batch,) = (
        open_source(pa.table({"v": column}), "left", None, input_type).split_into_pieces(99)[0].read_batches([], 99)
    )
    return {row: message.removeprefix("column 'v' ") for row, message in batch.rejected}


def encode_code_points(strings):
    return [[*map(ord, string)] for string in strings]


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        pd.Series,
        pd.Index,
        pl.Series,
        lambda strings: pd.Series(strings, dtype="category", name=0),
        lambda strings: np.array(strings, object),
        lambda strings: np.array(strings, np.dtypes.StringDType()),
        lambda strings: pa.array(["skipped", *strings], pa.large_string()).slice(1),
        lambda strings: pa.chunked_array([strings[:4], [], strings[4:]], pa.string_view()),
        lambda strings: pl.DataFrame({"id": strings, "n": range(len(strings)), "name": strings}),
    ],
)
def test_text_is_read_as_code_points(convert):
    assert read_rows(convert(STRINGS), "text") == encode_code_points(STRINGS)


def test_text_in_files_stays_text(tmp_path):
    strings = ["007", "NA", "1.50", "é é"]
    pd.DataFrame({"n": range(4), "name": strings}).to_csv(tmp_path / "a.csv", index=False)
    pq.write_table(pa.table({"name": pa.array(strings).dictionary_encode()}), tmp_path / "a.parquet")
    for name in ("a.csv", "a.parquet"):
        assert read_rows([str(tmp_path / name)] * 2, "text", "name") == encode_code_points(strings * 2)


def test_a_list_is_text_unless_all_of_it_names_files(tmp_path):
    assert read_rows([str(tmp_path), "word"], "text") == encode_code_points([str(tmp_path), "word"])
    with pytest.raises(InputError, match=r"typo\.parquet does not exist"):
        open_source([str(tmp_path / "typo.parquet")], "left", None, "text")


@pytest.mark.parametrize("data", [["cat", "dog"], pd.Series(["cat", "dog"]), pa.table({"name": ["cat", "dog"]})])
def test_text_without_a_metric_is_refused_with_the_choices(data):
    with pytest.raises(InputError, match=r"levenshtein.*hamming.*jaccard"):
        netjoin.join(data)


def test_invalid_text_is_rejected():
    column = pa.array([b"ok", None, b"a" * 65_537, b"\xc3", b"\xc3\xa9" * 65_536, b"\xff"]).view(pa.string())
    assert read_errors(column, "text") == {
        1: "is null or NaN",
        2: "has 65,537 characters, and the limit is 65,536",
        3: "is not valid UTF-8",
        5: "is not valid UTF-8",
    }


HASHES = [2**64 - 1, 2**53 + 1, 0, 2**63]
DIGESTS = [value.to_bytes(8) for value in HASHES]


@pytest.mark.parametrize(
    "data",
    [
        HASHES,
        DIGESTS,
        np.array(HASHES, np.uint64),
        np.array(HASHES, np.uint64).view(np.int64),
        np.array(DIGESTS),
        pa.array(DIGESTS, pa.binary(8)),
        pd.DataFrame({"id": range(4), "hash": np.array(HASHES, object)}),
    ],
)
def test_hashes_lose_no_bit(data):
    assert open_source(data, "left", None, "symbols").type_family == "bits"
    assert read_rows(data, "symbols") == [list(digest) for digest in DIGESTS]


def test_symbols_by_position(tmp_path):
    assert read_rows(["aé", "猫b"], "symbols") == encode_code_points(["aé", "猫b"])
    assert read_rows([[2**62 + 1, 2], [3, 4]], "symbols") == [[2**62 + 1, 2], [3, 4]]
    assert read_rows(pa.table({"a": [1], "b": [2]}), "symbols", ["a", "b"]) == [[1, 2]]
    (a, b), (c, d) = read_rows(np.array([["red", "big"], ["red", "small"]]), "symbols")
    assert a == c != b != d
    assert read_errors(["ab", "abc", "cd"], "symbols") == {1: "has 3 characters, not 2"}
    (tmp_path / "a.csv").write_text("code,hash\n1010,5\n1100,18446744073709551615\n")
    assert read_rows(tmp_path / "a.csv", "symbols", "code") == encode_code_points(["1010", "1100"])
    assert read_rows(tmp_path / "a.csv", "symbols", "hash") == [[0] * 7 + [5], [255] * 8]


def test_sets_are_sorted_and_distinct():
    assert read_rows([[3, -1, 3], [], frozenset({2**62, 7})], "sets") == [[-1, 3], [], [7, 2**62]]
    assert read_rows(np.array([[False, True, True], [False] * 3]), "sets") == [[1, 2], []]
    assert read_rows(scipy.sparse.csr_array([[0, 2.5, 1], [0, 0, 0]]), "sets") == [[1, 2], []]
    first, *_, last = rows = read_rows([["b", "a", "b"], *[["c"]] * 9, ["a", "b"]], "sets")
    assert first == last == sorted(first)
    assert len({member for row in rows for member in row}) == 3
    assert read_errors([["a"], ["a", None], None], "sets") == {1: "holds a null or NaN", 2: "is null or NaN"}


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok"])
def test_sparse_matrices_stay_sparse(sparse_format):
    matrix = scipy.sparse.coo_array(([1.5, 2, 0, -3], ([0, 0, 1, 2], [99_999, 4, 1, 0])), (3, 100_000))
    assert read_rows(matrix.asformat(sparse_format), DENSE_OR_SPARSE) == [[(4, 2), (99_999, 1.5)], [], [(0, -3)]]


def test_sparse_structs_are_sorted_and_summed():
    rows = [{"indices": [2**62, -(2**62), 2**62, 1, 1], "values": [1, 2, 3, 1, -1]}, {"indices": [], "values": []}]
    assert read_rows(rows, DENSE_OR_SPARSE) == [[(-(2**62), 2), (2**62, 4)], []]
    assert list(read_errors([*rows, {"indices": [1], "values": [1, 2]}], DENSE_OR_SPARSE)) == [2]


def test_spark_vectors_are_sparse_if_they_are_mostly_zeros():
    def create_spark_rows(size):
        return [{"type": 0, "size": size, "indices": [1], "values": [2.0]}] * 50 + [
            {"type": 1, "size": None, "indices": None, "values": [3.0] + [0.0] * (size - 1)}
        ]

    assert read_rows(create_spark_rows(100), DENSE_OR_SPARSE)[-2:] == [[(1, 2)], [(0, 3)]]
    assert read_rows(create_spark_rows(3), DENSE_OR_SPARSE)[-2:] == [[0, 2, 0], [3, 0, 0]]


def test_a_metric_function_accepts_text_or_vectors():
    assert read_rows(["ab"], "any") == encode_code_points(["ab"])
    assert read_rows(pa.table({"name": ["a"], "v": [[1.0, 2.0]]}), "any") == [[1, 2]]


def test_a_sparse_matrix_is_never_made_dense():
    with pytest.raises(InputError, match=r"cosine.*dot.*jaccard"):
        netjoin.join(scipy.sparse.eye_array(3))


@pytest.mark.parametrize(("input_type", "create_row"), [("text", "".join), ("sets", list)])
def test_the_typical_length_includes_rows_after_the_sample(tmp_path, input_type, create_row):
    table = pa.table(
        {"v": [create_row(map(str, range(index, index + (1 if index < 500 else 400)))) for index in range(1000)]}
    )
    pq.write_table(table, tmp_path / "a.parquet")
    mean = np.mean([*map(len, table["v"].to_pylist())])
    for data in (table, tmp_path):
        assert mean / 2.1 < open_source(data, "left", None, input_type).dimensions < mean * 2
