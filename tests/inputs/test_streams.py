"""Arrow streams, which can be read only once."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

import netjoin
from netjoin import embed
from netjoin.shapes import Balls

TABLE = pa.table({"v": [[1.0, 0], [0, 1], [3, 4]], "r": [0.5] * 3})


class OneShotStream:
    def __init__(self):
        self.reader = TABLE.to_reader()

    def __arrow_c_stream__(self, requested_schema=None):
        return self.reader.__arrow_c_stream__(requested_schema)


@pytest.mark.parametrize("create_stream", [TABLE.to_reader, OneShotStream])
@pytest.mark.parametrize(
    "join",
    [
        lambda data: netjoin.join(data, data, k=2),
        lambda data: netjoin.join(data, sparse.eye_array(2), metric="cosine"),
        lambda data: netjoin.join(data, Balls(data, center="v", radius="r"), k=2),
    ],
    ids=["both sides", "reopened as sparse", "inside shapes"],
)
def test_a_stream_gives_the_result_of_its_table(create_stream, join):
    assert join(create_stream()).to_arrow().equals(join(TABLE).to_arrow())


def test_a_reader_serves_several_calls(tmp_path):
    reader = TABLE.to_reader()
    index = netjoin.Index.build(reader, tmp_path)
    assert netjoin.plan(reader, index).left_rows == 3
    assert netjoin.join(reader, index).to_arrays().rows.tolist() == [[0], [1], [2]]


def test_an_embedding_fitted_to_a_stream():
    stream = OneShotStream()
    fitted, expected = (embed.fit(embed.JohnsonLindenstrauss(4), data) for data in (stream, TABLE))
    np.testing.assert_array_equal(fitted.transform(stream), expected.transform(TABLE))
