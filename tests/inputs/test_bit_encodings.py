"""Bits as binary values, packed matrices and hexadecimal text, under hamming and jaccard."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial.distance import cdist

import netjoin

BITS = np.random.default_rng(0).random((40, 64)) < 0.4
PACKED = np.packbits(BITS, axis=1)
BINARY = [row.tobytes() for row in PACKED]
HEX = [value.hex() for value in BINARY]


def assert_bit_distances(result, name):
    table = cdist(BITS, BITS, name) * (64 if name == "hamming" else 1)
    rows, distances = result.to_arrays()
    np.testing.assert_allclose(distances, np.sort(table)[:, :3])
    np.testing.assert_allclose(distances, np.take_along_axis(table, rows, axis=1))


@pytest.mark.parametrize("name", ["hamming", "jaccard"])
@pytest.mark.parametrize(
    ("data", "arguments"),
    [
        (BINARY, ""),
        (PACKED, "(encoding=bits)"),
        (PACKED.view(np.int8), "(encoding=bits)"),
        (PACKED.view(">u8").ravel().astype(np.uint64), "(encoding=bits)"),
        (HEX, "(encoding=hex)"),
        ([f"0x{text.upper()}" for text in HEX], "(encoding='hex')"),
    ],
)
def test_every_encoding_gives_the_distances_of_the_bits(name, data, arguments):
    assert_bit_distances(netjoin.join(data, BINARY, metric=name + arguments, k=3), name)


@pytest.mark.parametrize(("name", "data"), [("hamming", HEX), ("hamming", PACKED), ("jaccard", PACKED)])
def test_ambiguous_rows_need_an_encoding_unless_the_other_side_is_bits(name, data, tmp_path):
    with pytest.raises(netjoin.NetjoinError, match=rf"{name}\(encoding=") as caught:
        netjoin.dedup(data, radius=0, metric=name)
    with pytest.raises(netjoin.NetjoinError, match="encoding="):
        netjoin.Index.build(data, tmp_path / "refused", metric=name)
    bit_metric, literal_metric = str(caught.value).split('"')[1::2]
    assert_bit_distances(netjoin.join(data, data, metric=bit_metric, k=3), name)
    assert_bit_distances(netjoin.join(data, BINARY, metric=name, k=3), name)
    index = netjoin.Index.build(data[:9], tmp_path / "index", metric=bit_metric)
    index.add(data[9:])
    assert_bit_distances(netjoin.join(data, tmp_path / "index", k=3), name)
    literal = netjoin.join(data, metric=literal_metric, k=39).to_arrays().distances
    assert literal.max() == (1 if name == "jaccard" else len(data[0]))


@pytest.mark.parametrize(
    "data", [["ACGTACGTACGTACGT", "ACGTACGTACGTACGA"], ["0" * 16, "0" * 15 + "1"], np.array([[3, 0], [3, 7]], np.uint8)]
)
def test_other_symbols_are_compared_by_position(data):
    assert netjoin.join(data, metric="hamming").to_arrays().distances.tolist() == [[1], [1]]


def test_invalid_hexadecimal_rows_are_rejected():
    result = netjoin.join(["00f", "0g0", None, "00000", "fff"], metric="hamming(encoding=hex)", on_invalid="skip")
    assert result.to_arrow()["distance"].to_pylist() == [8, 8]
    assert result.report["rows"]["rejected"] == 3


def test_hexadecimal_digits_in_csv_are_not_decimal(tmp_path):
    (tmp_path / "in.csv").write_text("hash\n10\n20\n")
    result = netjoin.join(tmp_path / "in.csv", on="hash", metric="hamming(encoding=hex)", out=tmp_path / "out")
    assert result.to_arrow()["distance"].to_pylist() == [2, 2]
    assert netjoin.audit(tmp_path / "out")["passed"]


def test_a_list_column_is_preferred_to_a_binary_one():
    table = pa.table({"uuid": [b"a", b"b"], "tags": [[1, 2], [2]]})
    assert netjoin.join(table, metric="jaccard").to_arrow()["distance"].to_pylist() == [0.5, 0.5]
