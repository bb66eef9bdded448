"""Radii above a metric's maximum distance, and numeric options that are out of range."""

import numpy as np
import pytest
from scipy import sparse

import netjoin

POINTS = np.array([[1.0, 0], [0, 1]])


@pytest.mark.parametrize(
    ("data", "metric", "max_distance", "is_rejected_in_join"),
    [
        ([[1], [2]], "jaccard", 1, True),
        (POINTS, "cosine", 2, True),
        (sparse.csr_array(POINTS), "cosine", 2, True),
        (np.array([0, -1]), "hamming", 64, False),
        (["ab", "cd"], "hamming", 2, False),
        (POINTS, "ulam", 1, False),
        (POINTS, "earthmover", 1, False),
        (POINTS, "angular", 180, False),
    ],
)
def test_a_radius_beyond_the_maximum_distance(data, metric, max_distance, is_rejected_in_join):
    assert netjoin.dedup(data, max_distance, metric=metric).to_arrow()["keep"].to_pylist() == [True, False]
    for function in (netjoin.dedup, netjoin.join, netjoin.plan)[: 3 if is_rejected_in_join else 1]:
        with pytest.raises(netjoin.NetjoinError, match=f"cannot exceed {max_distance},"):
            function(data, radius=200, metric=metric)
    if not is_rejected_in_join:
        assert len(netjoin.join(data, radius=200, metric=metric).to_arrow()) == 2


@pytest.mark.parametrize("value", [10**400, -(10**400), 10**5000], ids=["large", "negative", "unprintable"])
@pytest.mark.parametrize("name", ["k", "radius", "eps", "recall", "shard_rows", "seed", "memory_limit", "workers"])
def test_an_option_out_of_range_is_rejected(name, value):
    with pytest.raises(netjoin.NetjoinError, match=f"`{name}`"):
        netjoin.plan(POINTS, **{name: value})


@pytest.mark.parametrize("options", [{"k": 10**30}, {"metric": f"minkowski({10**400})"}, {"radius": "1e400"}])
def test_other_overflows_are_rejected(options):
    with pytest.raises(netjoin.NetjoinError):
        netjoin.join(POINTS, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"k": 2**31 - 1},
        {"shard_rows": 2**63 - 1},
        {"seed": 2**128 - 1},
        {"eps": 1e308},
        {"radius": 1e308},
        {"memory_limit": 2**62},
    ],
    ids=str,
)
def test_the_largest_values_work(options):
    assert netjoin.join(POINTS, **options).to_arrow()["right_row"].to_pylist() == [1, 0]
