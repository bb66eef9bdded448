"""The methods reach the hardware only through `Backend`, so another implementation gives the same exact output."""

import numpy as np
import pyarrow as pa
import pytest

import netjoin
from backends.numpy_backend import NumpyBackend
from netjoin_workers import backends
from netjoin_workers.backends.cpu.float32 import Float32Codec
from netjoin_workers.backends.cpu.int8 import Int8Codec
from support import datasets
from support.comparisons import assert_tables_equal

BLOBS = datasets.create_rows(datasets.generate_blobs, 3000, 24)
COPIES = datasets.create_rows(datasets.generate_duplicates, 1000, 24)
TABLE = pa.table({"v": list(BLOBS), "group": np.arange(3000) % 3, "time": np.arange(3000) % 17})
SCAN = {"method": "scan", "shard_rows": 800}


@pytest.mark.parametrize(
    ("inputs", "options", "expected_calls"),
    [
        pytest.param([BLOBS], {"k": 5, **SCAN}, {"search_top_k", "search_range"}, id="self-join"),
        pytest.param([COPIES, BLOBS], {"k": 5, "metric": "cosine", **SCAN}, {"search_range"}, id="cosine"),
        pytest.param([COPIES], {"radius": 5.0, **SCAN}, {"search_range"}, id="radius"),
        pytest.param(
            [TABLE],
            {"k": 3, "on": "v", "by": "group", "where": "time > time", **SCAN},
            {"search_range"},
            id="predicates",
        ),
        pytest.param([COPIES, BLOBS[:40]], {"k": 2, "method": "direct"}, {"rank_points"}, id="direct"),
        pytest.param([BLOBS], {"k": 3, "method": "twonets"}, {"search_range"}, id="regrouped"),
    ],
)
def test_numpy_backend_gives_identical_exact_output(inputs, options, expected_calls, monkeypatch):
    expected = netjoin.join(*inputs, **options).to_arrow()
    backend = NumpyBackend()
    monkeypatch.setattr(backends, "select_backend", lambda: backend)
    for codec in (Float32Codec, Int8Codec):  # so that any use of the CPU's codes fails
        monkeypatch.delattr(codec, "encode_queries")
    actual = netjoin.join(*inputs, **options).to_arrow()
    assert len(expected) > 0
    assert_tables_equal(actual, expected)
    assert set(backend.call_counts) >= expected_calls
