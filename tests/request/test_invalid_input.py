"""Invalid rows and options raise an error that names the cause and the remedy."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import netjoin

VALID_ROWS = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]


@pytest.fixture
def get_join_error(tmp_path):
    """A function that joins two files, expects an error and no output, and returns the message."""

    def run_join(left=VALID_ROWS, right=VALID_ROWS, **options):
        for name, rows in (("left", left), ("right", right)):
            pq.write_table(pa.table({"vector": pa.array(rows, pa.list_(pa.float64()))}), tmp_path / name)
        with pytest.raises(netjoin.NetjoinError) as error_info:
            netjoin.join(tmp_path / "left", tmp_path / "right", out=tmp_path / "out", **options)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["left", "right"]
        return str(error_info.value)

    return run_join


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("row", "metric", "cause"),
    [
        ([1.0, np.nan], "euclidean", "nan"), ([-np.inf, 1.0], "dot", "infinite"), (None, "euclidean", "null"),
        ([1.0, None], "euclidean", "null"), ([1.0], "euclidean", "2"), ([0.0, 0.0], "cosine", "zeros"),
        ([1e200, 0.0], "dot", "rescale"), ([1.7e308, 1.7e308], "euclidean", "rescale"),
    ],
)  # fmt: skip
def test_the_error_for_an_invalid_row_names_the_row_side_and_cause(get_join_error, side, row, metric, cause):
    message = get_join_error(**{side: [*VALID_ROWS, row]}, metric=metric).lower()
    assert "row 3" in message
    assert side in message
    assert cause in message


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"k": 0}, "`k`"), ({"k": 2.5}, "`k`"), ({"k": True}, "`k`"), ({"eps": -1}, "`eps`"),
        ({"eps": np.nan}, "`eps`"),
        ({"eps": 0.1, "recall": 0.9}, "one of them"), ({"recall": 95}, "0.95"), ({"metric": "l2"}, "euclidean"),
        ({"metric": "dot", "eps": 0.1}, "recall"), ({"on": "embedding"}, "embedding"), ({"columns": ["name"]}, "name"),
        ({"n_neighbors": 3}, "`k`"), ({"partition": "grid"}, "rnet"), ({"method": "hnsw"}, "scan"),
        ({"memory_limit": "lots"}, "2GB"), ({"shard_rows": 0}, "shard_rows"), ({"seed": -1}, "seed"),
        ({"right": [[1.0, 2.0, 3.0]]}, "2 dimensions"),
        ({"metrc": "dot"}, "mean `metric`"), ({"overwrite": "no"}, "True or False"), ({"on": "x,y"}, "a list"),
        ({"radius": np.eye(9)}, "`radius` is of type ndarray. Pass"), ({"method": np.eye(2)}, "scan"),
    ],
)  # fmt: skip
def test_the_error_for_an_invalid_option_names_it_or_the_remedy(get_join_error, options, expected_text):
    assert expected_text in get_join_error(**options)


def test_the_error_for_a_missing_file_names_its_side_and_path(tmp_path):
    with pytest.raises(netjoin.NetjoinError, match=r"right.*nowhere\.parquet"):
        netjoin.join(np.eye(2), tmp_path / "nowhere.parquet")


def test_dimensions_above_the_limit_are_rejected():
    with pytest.raises(netjoin.NetjoinError, match="limit is 65,536"):
        netjoin.join(np.ones((2, 65_537), np.uint8))


def test_degrees_need_an_explicit_metric():
    points = pa.table({"lat": [1.0, 2.0], "lon": [3.0, 3.0]})
    with pytest.raises(netjoin.NetjoinError, match="metric"):
        netjoin.join(points, on=["lat", "lon"])
    assert netjoin.join(points, on=["lat", "lon"], metric="euclidean").to_arrays().distances.tolist() == [[1], [1]]


def test_k_above_the_limit_is_rejected():
    with pytest.raises(netjoin.NetjoinError, match="limit is 10,000"):
        netjoin.join(np.ones((10_002, 1)), k=10_001)
