"""Integers beyond 2^53 and decimals, against exact rational arithmetic."""

import json
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import netjoin
from netjoin.inputs.columns.decimals import read_numbers
from netjoin.shapes import Balls
from netjoin_workers.spaces.split_floats import SPLIT, split_large_integers
from support.forcing import force_low_memory

BASE = 1_700_000_000_000_000_000
LEFT, RIGHT = [BASE + 100], [BASE, BASE + 101]


def join_to_lists(*sides, **options):
    """Join, assert that the audit passed, and return the right rows and the distances as lists."""
    result = netjoin.join(*sides, **options)
    assert result.report["audit"]["passed"]
    rows, distances = result.to_arrays()
    return rows.tolist(), distances.tolist()


INPUT_FACTORIES = {
    "int64": lambda values: pa.table({"x": values}),
    "uint64": lambda values: pa.table({"x": pa.array([value + 2**63 for value in values], pa.uint64())}),
    "negative": lambda values: pa.table({"x": [-value for value in values]}),
    "list": lambda values: pa.table({"x": [[3, value] for value in values]}),
    "matrix": lambda values: np.array([[value, 3] for value in values]),
    "decimal": lambda values: pa.table({"x": pa.array(values, pa.decimal128(38, 18))}),
    "decimal list": lambda values: pa.table({"x": [[Decimal(value + 10**25)] for value in values]}),
}


@pytest.mark.parametrize("input_format", INPUT_FACTORIES)
def test_nearest_row_is_found_at_its_exact_distance(input_format):
    assert join_to_lists(*map(INPUT_FACTORIES[input_format], (LEFT, RIGHT)), on="x", k=2) == ([[1, 0]], [[1, 100]])


def test_large_integers_mix_with_floats_across_columns_files_and_sides(tmp_path):
    left, right = (pa.table({"x": values, "y": [0.5] * len(values)}) for values in (LEFT, RIGHT))
    assert join_to_lists(left, right, on=["x", "y"]) == ([[1]], [[1]])
    assert join_to_lists(left, right, on=["x", "y"], metric="hamming", k=2)[1] == [[1, 1]]
    assert join_to_lists(np.array([[float(BASE)]]), np.array([[BASE + 7], [BASE - 2]])) == ([[1]], [[2]])
    (tmp_path / "parts").mkdir()
    pq.write_table(pa.table({"x": [[0.5]]}), tmp_path / "parts/0.parquet")
    pq.write_table(pa.table({"x": [[value] for value in RIGHT]}), tmp_path / "parts/1.parquet")
    np.save(tmp_path / "left.npy", np.array([LEFT]))
    assert join_to_lists(tmp_path / "left.npy", tmp_path / "parts", out=tmp_path / "out") == ([[2]], [[1]])
    assert netjoin.audit(tmp_path / "out")["passed"]


@pytest.mark.parametrize(
    ("metric", "method"),
    [("euclidean", "scan"), ("euclidean", "quadtree"), ("manhattan", "kdtree"), ("chebyshev", "kdtree")],
)
def test_pruning_allows_for_the_rounded_embedding(metric, method):
    left, right = np.random.default_rng(0).integers(4000, size=(2, 300, 3))
    expected = np.sort(cdist(left, right, metric.replace("manhattan", "cityblock")))[:, :3]
    with force_low_memory():
        _, distances = join_to_lists(left + BASE, right + BASE, metric=metric, method=method, k=3, shard_rows=80)
    assert distances == expected.tolist()


def test_dedup_and_index_additions_keep_large_integers_exact(tmp_path):
    values = np.array([[BASE], [BASE + 100], [BASE + 101]])
    assert netjoin.dedup(values, radius=1).to_arrow()["group"].to_pylist() == [0, 1, 1]
    index = netjoin.Index.build(np.array([[0.5]]), tmp_path / "index")
    index.add(values[::2])
    assert join_to_lists(np.array([[float(BASE + 256)]]), index) == ([[2]], [[155]])
    assert join_to_lists(values[1:2], index) == ([[2]], [[1]])


def test_an_index_with_rounded_integers_is_rejected(tmp_path):
    netjoin.Index.build(np.array([[BASE]]), tmp_path)
    path = tmp_path / "netjoin-index.json"
    catalog = json.loads(path.read_text())
    del catalog["vectors"]["normalize"]  # as version 0.3.0 wrote it
    path.write_text(json.dumps(catalog))
    with pytest.raises(netjoin.NetjoinError, match="rounded its integers"):
        netjoin.join(np.array([LEFT]), tmp_path)


def test_dot_and_cosine_use_every_bit():
    assert join_to_lists(np.array([[1, -1]]), np.array([[BASE, BASE], [BASE + 1, BASE]]), metric="dot") == (
        [[1]],
        [[-1]],
    )
    left, right = [BASE + 100, BASE], [[BASE, BASE], [BASE + 101, BASE], [3 * BASE + 300, 3 * BASE], [-5, 7]]
    rows, distances = join_to_lists(np.array([left]), np.array(right), metric="cosine", k=4)
    with localcontext(prec=100):
        expected = [
            float(1 - (left[0] * x + left[1] * y) / Decimal((left[0] ** 2 + left[1] ** 2) * (x * x + y * y)).sqrt())
            for x, y in right
        ]
    assert rows == [[2, 1, 0, 3]]
    np.testing.assert_allclose(distances[0], sorted(expected), rtol=1e-8)


def test_a_decimal_radius_is_inclusive_across_decimal_types():
    left = pa.table({"x": pa.array([Decimal("0.4")], pa.decimal128(5, 2))})
    right = pa.table({"x": pa.array([Decimal("0.1"), None, Decimal("0.4")], pa.decimal128(38, 18))})
    result = netjoin.join(left, right, on="x", radius=0.3, on_invalid="skip")
    assert result.to_arrow()["distance"].to_pylist() == [0, 0.3]


def test_split_values_sum_to_the_original():
    integers = np.array([2**64 - 1, 2**63 + 1025, 2**53 + 1, 0], np.uint64)
    assert [int(value.real) + int(value.imag) for value in split_large_integers(integers)] == integers.tolist()
    decimals = [Decimal(text) for text in ("0.1", "-1700000000.000000101", "12345678901234567890123.5", "0.000000001")]
    for value, split in zip(decimals, read_numbers(pa.array(decimals), SPLIT), strict=True):
        assert split.imag == float(Fraction(value) - Fraction(split.real))


@pytest.mark.parametrize(
    ("create_input", "options"),
    [
        (np.asarray, {"metric": lambda a, b: abs(a - b).sum()}),
        (np.asarray, {"metric": "earthmover"}),
        (sparse.csr_array, {"metric": "dot"}),
        (lambda rows: Balls(pa.table({"c": rows.tolist(), "r": [0.5]}), center="c", radius="r"), {}),
    ],
)
def test_metrics_that_would_round_reject_the_row(create_input, options):
    rows, other = np.array([[BASE + 1, 1]]), np.ones((1, 2))
    with pytest.raises(netjoin.NetjoinError, match=r"row 0.*does not fit in float64"):
        netjoin.join(create_input(rows), other, **options)
    assert len(netjoin.join(create_input(rows.astype(float)), other, **options).to_arrow()) == 1


def test_a_frame_of_integer_and_float_arrays_is_not_rounded():
    with pytest.raises(netjoin.NetjoinError, match="same type"):
        netjoin.join(pd.DataFrame({"x": [np.array([BASE + 1]), np.array([0.5])]}), on="x")


def test_a_decimal_beyond_32_digits_is_rejected():
    with pytest.raises(netjoin.NetjoinError, match="does not fit in 32 digits"):
        netjoin.join(pa.table({"x": [Decimal(10**37 + 1), Decimal(0)]}), on="x")
