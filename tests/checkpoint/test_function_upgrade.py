"""Nothing that one version of a metric function computed is reused under another."""

import importlib
import json
import sys

import numpy as np
import pytest

import netjoin
from netjoin import Index, NetjoinError
from netjoin_workers.spaces import function_digest

ROWS = np.random.default_rng(0).random((200, 2))


@pytest.fixture
def install_library(tmp_path, monkeypatch):
    """Return a function that installs a version of a metric, whose scale is in a second package, and imports it."""
    (site := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(function_digest, "_INSTALL_DIRECTORIES", (*function_digest._INSTALL_DIRECTORIES, str(site)))
    (site / "metric_library.py").write_text(
        "from scale_library import scale\ndef measure(a, b): return scale(abs(a - b).sum())"
    )

    def unload_modules():
        for name in ("metric_library", "scale_library"):
            sys.modules.pop(name, None)

    def install_version(factor):
        (site / "scale_library.py").write_text(f"def scale(x): return {factor} * x")
        unload_modules()
        importlib.invalidate_caches()
        return importlib.import_module("metric_library").measure

    yield install_version
    unload_modules()


@pytest.mark.parametrize("wrap", [lambda function: function, lambda function: lambda a, b: function(a, b)])
def test_a_result_is_not_returned_after_an_upgrade(install_library, tmp_path, wrap):
    first = netjoin.join(ROWS[:20], metric=wrap(install_library(1)), out=tmp_path / "out")
    assert netjoin.join(ROWS[:20], metric=wrap(install_library(1)), out=tmp_path / "out").report == first.report
    with pytest.raises(NetjoinError, match="differs in: metric_libraries"):
        netjoin.join(ROWS[:20], metric=wrap(install_library(10)), out=tmp_path / "out")


def check_join(index, metric, reuses_shards):
    result = netjoin.join(ROWS[:20], index, k=3, metric=metric)
    assert bool(result.report["work"]["shards_from_index"]) == reuses_shards
    assert result.to_arrow().equals(netjoin.join(ROWS[:20], ROWS, k=3, metric=metric).to_arrow())


def test_an_index_drops_its_shards_after_an_upgrade(install_library, tmp_path):
    index = Index.build(ROWS, tmp_path / "index", metric=(metric := install_library(1)), shard_rows=80)
    check_join(index, metric, reuses_shards=True)
    index = Index.open(index.path, metric := install_library("(1 + (x > 1.99))"))  # no stored sample shows this
    check_join(index, metric, reuses_shards=False)


def test_an_index_from_another_python_accepts_a_function_of_the_same_name(tmp_path):
    Index.build(ROWS, tmp_path, metric=lambda a, b: abs(a - b).sum(), shard_rows=80)
    metric = lambda a, b: abs(a - b).max()  # noqa: E731
    with pytest.raises(NetjoinError, match="Pass that function"):
        Index.open(tmp_path, metric)
    catalog = json.loads((path := tmp_path / "netjoin-index.json").read_text())
    catalog["space"]["bytecode"] = "cpython-311"
    path.write_text(json.dumps(catalog))
    with pytest.raises(NetjoinError, match="Pass that function"):
        Index.open(tmp_path, np.dot)
    check_join(index := Index.open(tmp_path, metric), metric, reuses_shards=False)
    index.compact(shard_rows=80)
    check_join(index, metric, reuses_shards=True)
