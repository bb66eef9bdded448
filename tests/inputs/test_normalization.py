"""The `normalize` option."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import netjoin
from netjoin.cli import main
from netjoin.inputs.columns.normalization import normalize_text

COMPOSED, DECOMPOSED = "Zo\u00eb", "Zoe\u0308"


def get_distances(*sides, **options):
    return netjoin.join(*sides, **options).to_arrow()["distance"].to_pylist()


@pytest.mark.parametrize(
    ("metric", "wrap"),
    [
        ("levenshtein", str),
        ("hamming", str),
        ("hamming", lambda text: [text, "x"]),
        ("jaccard", lambda text: [text, "x"]),
        (lambda a, b: float(a != b), str),
    ],
)
def test_equivalent_text_is_at_distance_zero(metric, wrap):
    assert get_distances([wrap(DECOMPOSED)], [wrap(COMPOSED)], metric=metric) == [0]
    assert get_distances([wrap(DECOMPOSED)], [wrap(" ZOE")], metric=metric, normalize="fold") == [0]


def test_none_compares_code_points_as_stored():
    assert get_distances([DECOMPOSED], [COMPOSED], metric="levenshtein", normalize="none") == [2]
    with pytest.raises(netjoin.NetjoinError, match="nfc, none, fold"):
        netjoin.plan([COMPOSED], metric="levenshtein", normalize="nfd")


def test_fold():
    texts = ["Stra\u00dfe\u00a0\t\uff21 ", "\ufb01anc\u00e9", None, "", "\u304b\u3099 \u2260 \u0915\u0941"]
    expected = ["strasse a", "fiance", None, "", "\u304c \u2260 \u0915\u0941"]
    assert normalize_text(pa.array(["skipped", *texts])[1:], "fold").to_pylist() == expected


def test_keys_are_normalized_and_carried_columns_are_not():
    table = pa.table({"x": [0.0, 1.0, 3.0], "name": [COMPOSED, DECOMPOSED, "ZOE"]})
    result = netjoin.join(table, on="x", by="name", columns="name", normalize="fold").to_arrow()
    assert result["right_name"].to_pylist() == [DECOMPOSED, COMPOSED]
    assert get_distances(table, on="x", by="name", normalize="none") == []
    assert get_distances(table, on="x", where="name != name") == [3, 2, 2]
    assert get_distances(table, on="x", filters={"left": [("name", "==", DECOMPOSED)]}) == [1, 1]


def test_an_index_keeps_its_normalization(tmp_path):
    index = netjoin.Index.build(["Lisbon"], tmp_path, metric="levenshtein", normalize="fold")
    index.add([DECOMPOSED])
    assert index.info["normalize"] == "fold"
    assert get_distances(["ZOE", "lisbon"], tmp_path) == [0, 0]
    with pytest.raises(netjoin.NetjoinError, match="built with 'fold'"):
        netjoin.join(["a"], index, normalize="none")


def test_an_index_without_the_field_is_unnormalized(tmp_path):
    netjoin.Index.build([DECOMPOSED], tmp_path, metric="levenshtein", normalize="none")
    catalog = json.loads((path := tmp_path / "netjoin-index.json").read_text())
    del catalog["vectors"]["normalize"]
    path.write_text(json.dumps(catalog))
    assert get_distances([DECOMPOSED], tmp_path) == [0]


@pytest.mark.parametrize(("normalize", "groups"), [("none", [0, 1, 2]), ("nfc", [0, 0, 2]), ("fold", [0, 0, 0])])
def test_the_command_and_the_audit_use_the_option(tmp_path, normalize, groups):
    pq.write_table(pa.table({"name": [COMPOSED, DECOMPOSED, "ZOE"]}), data := tmp_path / "in.parquet")
    arguments = [
        "dedup",
        data,
        "--metric=levenshtein",
        "--radius=0",
        "--normalize",
        normalize,
        "--out",
        tmp_path / "out",
    ]
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments)])
    assert not stop.value.code
    assert netjoin.open(tmp_path / "out").to_arrow()["group"].to_pylist() == groups
    assert netjoin.audit(tmp_path / "out")["passed"]
