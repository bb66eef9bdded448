"""Keys, filters and times compare as their values do in Python, whatever their Arrow types."""

import datetime as dt
import json
import math
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import netjoin
from netjoin import NetjoinError
from netjoin.inputs import check_comparable, find_key_types, open_source, parse_filters
from netjoin.inputs.columns.keys import convert_to_key
from support.forcing import force_low_memory

DAY, LAST_DAY = dt.datetime(2020, 1, 2), dt.datetime(9999, 12, 31)


def create_source(**columns):
    table = pa.table(columns)
    return open_source(table.append_column("v", pa.array([0.0] * len(table))), "left", "v")


def convert_keys(left, right):
    types = find_key_types(create_source(g=left), ["g"], create_source(g=right), ["g"], "by")
    return [convert_to_key(pa.table({"g": column})["g"], types[0]) for column in (left, right)]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (pa.array([1, -5, None], pa.int32()), pa.array([1, 2**40])),
        (pa.array([2**64 - 1, 2**63, 1], pa.uint64()), pa.array([-1, 2**63 - 1, 1])),
        (
            pa.array([2**53 + 1, 2**53, -(2**53) - 1, 2**63 - 1, -(2**63), 0, -3, None]),
            pa.array([2.0**53, -(2.0**53), 2.0**63, -(2.0**63), -0.0, -3.0, -2.5, math.inf, math.nan]),
        ),
        (pa.array([2**64 - 1, 7], pa.uint64()), pa.array([2.0**64, 7], pa.float32())),
        (pa.array(np.array([-0.0, 0.5, np.nan], np.float16)), pa.array([0, 1], pa.int8())),
        (pa.array([Decimal("1.50"), Decimal(2)]), pa.array([Decimal("1.5"), Decimal("123456.789")])),
        (pa.array([Decimal("1.50"), Decimal(2)]), pa.array([2, 2**62])),
        (pa.array([True, False, None]), pa.array([True])),
        (pa.array([True, False]), pa.array([1, 2])),
        (pa.array(["b", "a", None]).dictionary_encode(), pa.array(["a", "é"], pa.large_string())),
        (pa.array([DAY, LAST_DAY, None], pa.timestamp("s")), pa.array([DAY], pa.timestamp("ns"))),
        (pa.array([0, 3600], pa.timestamp("s", "Asia/Tokyo")), pa.array([0, 5], pa.timestamp("s", "UTC"))),
        (pa.array([1, 61], pa.time32("s")), pa.array([10**6, 5], pa.time64("us"))),
        (pa.array([None, None]), pa.array(["a"])),
    ],
)
def test_keys_rank_as_their_values(left, right):
    values = [None if value != value else value for value in left.to_pylist() + right.to_pylist()]
    distinct = sorted({value for value in values if value is not None})
    keys = pa.concat_arrays(convert_keys(left, right))
    assert keys.is_null().to_pylist() == [value is None for value in values]
    ranks = pc.rank(keys.drop_null(), tiebreaker="dense").to_pylist()
    assert ranks == [distinct.index(value) + 1 for value in values if value is not None]
    assert len(keys.dictionary_encode().dictionary) == len(distinct)


def test_a_date_is_its_midnight():
    left, right = convert_keys(pa.array([DAY.date()] * 2), pa.array([DAY, DAY.replace(hour=1)]))
    assert pc.equal(left, right).to_pylist() == [True, False]


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        (["1"], [1], "text and the other numbers"),
        ([DAY], [DAY.replace(tzinfo=dt.UTC)], "without a zone and the other times with a zone"),
        ([[1]], [[1]], "only numbers, text"),
        ([Decimal("0.1")], [0.1], "no type holds both"),
        (pa.array(pd.array(["2024-01"], "period[M]")), [648], "periods of the same frequency"),
    ],
)
def test_keys_that_cannot_be_compared(left, right, message):
    with pytest.raises(NetjoinError, match=f"`by` cannot .* left column 'g'.*{message}"):
        convert_keys(left, right)


ROWS = {
    "split": pa.array(["test", "a, b", None, "01"]).dictionary_encode(),
    "n": [2**53 + 1, 2**53, 3, None],
    "x": pa.array([0.1, math.nan, -0.0, 2], pa.float32()),
    "price": [Decimal("9.99"), Decimal(10), None, Decimal(1)],
    "at": [DAY, LAST_DAY, None, DAY],
    "ok": [True, False, None, True],
}


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ([("split", "=", "test")], [0]),
        ([("split", "!=", "test"), ("x", ">", 0)], [3]),
        ([[("split", "==", "test")], [("n", "<", 4), ("x", "==", 0)]], [0, 2]),
        ([("split", "not in", {"test", "01"})], [1]),
        ([("n", "in", np.array([3, 2**53]))], [1, 2]),
        ([("n", "in", [])], []),
        ([("n", ">", 2.0**53)], [0]),
        ([("n", "<", 2**63)], [0, 1, 2]),
        ([("price", "==", 9.99)], [0]),
        ([("at", ">", "2021-01-01")], [1]),
        ([("at", "<", pd.Timestamp(DAY) + pd.Timedelta(1))], [0, 3]),
        ("split == 01", [3]),
        ("split in 'a, b', test", [0, 1]),
        ("n not in [3, 9007199254740992]", [0]),
        ("n<3.5", [2]),
        ("x == 0.1", [0]),
        ("at <= 2020-01-02", [0, 3]),
        ("ok = true", [0, 3]),
    ],
)
def test_filters(option, expected):
    source = create_source(**ROWS)
    left_filter, right_filter = pickle.loads(pickle.dumps(parse_filters({"right": option}, source, source)))
    assert left_filter is None
    assert np.flatnonzero(right_filter.compute_mask(pa.table(ROWS).select(right_filter.columns))).tolist() == expected
    assert json.loads(json.dumps(right_filter.spec)) == right_filter.spec


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ([("n", "==", 1)], "for 'left', 'right' or both"),
        ({"left": [("n", "==")]}, r"\(column, operator, value\)"),
        ({"left": [("m", "==", 1)]}, "no column 'm'"),
        ({"left": [("n", "~", 1)]}, "Choose an operator"),
        ({"left": [("split", "in", "test")]}, "take a list"),
        ({"left": [("split", "==", 1)]}, "text and the other numbers"),
        ({"left": [("n", "!=", None)]}, "null or NaN"),
        ({"left": [("n", "in", [1, "a"])]}, "one type"),
        ("split == a or split == b", "several conditions"),
        ("n", "Cannot read the filter"),
        ("n > many", "'n' with 'many'"),
    ],
)
def test_filters_that_cannot_be_applied(option, message):
    source = create_source(**ROWS)
    with pytest.raises(NetjoinError, match=message):
        parse_filters({"left": option} if isinstance(option, str) else option, source, source)


def create_time_source(arrow_type, ticks=(0,)):
    return open_source(pa.table({"t": pa.array(ticks, arrow_type)}), "left", "t")


@pytest.mark.parametrize(
    ("arrow_type", "ticks", "expected"),
    [
        (pa.timestamp("ns", "Asia/Tokyo"), 1_700_000_000_000_000_001, [1_700_000_000, 1e-9]),
        (pa.timestamp("ms"), -1, [-1, 0.999]),
        (pa.date32(), 2_000_000, [172_800_000_000, 0]),
        (pa.date64(), 86_400_000, [86_400, 0]),
        (pa.time32("s"), 61, [61, 0]),
        (pa.duration("us"), 1_500_000, [1, 0.5]),
    ],
)
def test_a_time_is_integer_seconds_and_a_fraction(arrow_type, ticks, expected):
    source = create_time_source(arrow_type, [None, ticks])
    (batch,) = source.split_into_pieces(9)[0].read_batches([], 9)
    assert (source.type_family, source.dimensions, batch.values.tolist()) == ("time", 2, [[0, 0], expected])
    assert [row for row, _ in batch.rejected] == [0]


@pytest.mark.parametrize("arrow_type", [pa.timestamp("s", "UTC"), pa.duration("s"), pa.time32("s"), pa.int64()])
def test_times_are_comparable_only_within_one_column_type(arrow_type):
    check_comparable(create_time_source(pa.timestamp("ns")), create_time_source(pa.date32()))
    with pytest.raises(NetjoinError, match="are dates or times without a zone, but the right"):
        check_comparable(create_time_source(pa.timestamp("ns")), create_time_source(arrow_type))


@pytest.mark.parametrize("options", [{"by": "word"}, {"where": "word < word"}, {"by": "few", "where": "word != word"}])
def test_text_keys_that_exceed_the_memory_of_a_task(options):
    rng = np.random.default_rng(0)
    columns = {"word": rng.integers(400, size=900).astype(str), "few": rng.choice(["a", "b"], 900)}
    table = pa.table({"x": rng.random(900), **columns})
    with force_low_memory():
        actual = netjoin.join(table, table[:700], on="x", k=2, **options).to_arrow()
    assert len(actual) > 500
    assert actual.equals(netjoin.join(table, table[:700], on="x", k=2, **options).to_arrow())
