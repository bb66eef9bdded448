"""Indexes and results that netjoin 0.3.0 stored can still be opened and used."""

import json
import sys

import pyarrow.parquet as pq
import pytest

import netjoin
from fixtures.write_format_1 import CASES, REMOVED_ROWS, ROW_COUNTS
from index_format.archive import extract_case
from netjoin.cli import main
from support.comparisons import assert_tables_equal

STORED_ROW_COUNT = ROW_COUNTS["right"] + ROW_COUNTS["added"]


@pytest.fixture(params=CASES)
def case(request, tmp_path, monkeypatch):
    monkeypatch.chdir(extract_case(request.param, tmp_path))
    return CASES[request.param]


def open_index(case):
    is_function = callable(case.metric) and not hasattr(case.metric, "name")
    return netjoin.Index.open("index", case.metric if is_function else None)


def join_with_index(index):
    return netjoin.join("left.parquet", index, on="value", k=3, on_invalid="skip")


def test_a_stored_index_gives_the_stored_result_and_accepts_changes(case):
    index = open_index(case)
    expected = pq.read_table("result")
    assert (index.info["next_row"], index.info["by"]) == (STORED_ROW_COUNT, ["group"])
    result = join_with_index(index)
    assert_tables_equal(result.to_arrow(), expected)
    assert not set(REMOVED_ROWS) & set(expected["right_row"].to_pylist())
    # A function's digest covers its bytecode, so only the Python that wrote the archive reuses its shards.
    assert result.report["work"]["shards_from_index"] or (callable(case.metric) and sys.version_info >= (3, 15))

    added_rows = index.add(case.wrap_right(pq.read_table("added.parquet")))
    assert added_rows == range(STORED_ROW_COUNT, STORED_ROW_COUNT + ROW_COUNTS["added"])
    index.remove(added_rows)
    index.compact(shard_rows=80)
    assert_tables_equal(join_with_index(open_index(case)).to_arrow(), expected)


def test_a_stored_result_opens_with_its_rejects_report_and_audit(case, capsys):
    result = netjoin.open("result")
    assert_tables_equal(result.to_arrow(), pq.read_table("result"))
    assert len(result) == result.report["rows"]["pairs"] > ROW_COUNTS["left"]
    assert result.rejects["row"].to_pylist() == [ROW_COUNTS["left"] - 1]
    assert "1 rejected" in result.summary() and "<table" in result.to_html()
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["report", "result", "--json"])
    assert json.loads(capsys.readouterr().out)["promise"]["text"] == "exact"

    audit_result = netjoin.audit("result", left="left.parquet", right=open_index(case), metric=case.metric)
    assert (audit_result["passed"], audit_result["recall"]) == (True, 1)
