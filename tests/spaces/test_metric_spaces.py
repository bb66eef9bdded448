"""Ulam, earthmover and Poincaré: their distances, their pruning and their invalid rows."""

import math
from fractions import Fraction

import numpy as np
import ot
import pytest
from numpy.random import default_rng
from scipy.optimize import linprog
from scipy.spatial.distance import cdist, cityblock
from scipy.stats import wasserstein_distance

import netjoin
from netjoin.metrics import Earthmover
from spaces.assertions import assert_matches_brute_force

GRID_BINS = np.indices((3, 3)).reshape(2, -1).T


def compute_distance_matrix(left, right, metric):
    """Return the distance of every pair, as a join reports it."""
    rows, distances = netjoin.join(left, right, metric=metric, k=len(right), method="vptree").to_arrays()
    return np.take_along_axis(distances, rows.argsort(axis=1), axis=1)


def compute_lcs_length(a, b):
    lcs_lengths = np.zeros(len(b) + 1)
    for item in a:
        lcs_lengths[1:] = np.maximum.accumulate(np.maximum(lcs_lengths[1:], lcs_lengths[:-1] + (b == item)))
    return lcs_lengths[-1]


@pytest.mark.parametrize("size", [1, 9, 64, 65, 200])
def test_ulam_counts_the_items_outside_a_longest_common_subsequence(size):
    rows = (np.arange(size) + default_rng(0).normal(size=(8, size)) * 3.0 ** np.arange(-1, 7)[:, None]).argsort(axis=1)
    expected = size - cdist(rows, rows, compute_lcs_length)
    np.testing.assert_array_equal(compute_distance_matrix(rows, rows + 1, "ulam"), expected)


def test_1d_earthmover_matches_scipy_and_pot():
    bins = np.arange(9.0)
    rows = default_rng(0).poisson(0.7, size=(12, 9)) + np.eye(12, 9, -1) + np.eye(12, 9, 8) / 8
    rows = np.append(rows[rows.any(axis=1)], rows[:1] * 3, axis=0)
    actual = compute_distance_matrix(rows, rows, "earthmover")
    np.testing.assert_allclose(
        actual, cdist(rows, rows, lambda a, b: wasserstein_distance(bins, bins, a, b)), atol=1e-14
    )
    np.testing.assert_allclose(
        actual,
        cdist(rows, rows, lambda a, b: ot.emd2_1d(bins, bins, a / a.sum(), b / b.sum(), "euclidean")),
        atol=1e-14,
    )
    assert actual[0, -1] == 0


@pytest.mark.parametrize("cost_scale", [1, 1e-20])
def test_earthmover_with_costs_agrees_with_a_linear_program(cost_scale):
    rows = default_rng(0).random((4, 9)) * (default_rng(1).random((4, 9)) < 0.7)
    cost = cdist(GRID_BINS, GRID_BINS)
    marginal_constraints = np.vstack([np.kron(np.eye(9), np.ones(9)), np.kron(np.ones(9), np.eye(9))])
    expected = cdist(
        rows, rows, lambda a, b: linprog(cost.ravel(), A_eq=marginal_constraints, b_eq=[*a / a.sum(), *b / b.sum()]).fun
    )
    np.testing.assert_allclose(
        compute_distance_matrix(rows, rows, Earthmover(cost=cost * cost_scale)) / cost_scale, expected, atol=1e-9
    )


@pytest.mark.parametrize(("ground_metric", "method"), [("cityblock", "vptree"), ("sqeuclidean", "allpairs")])
def test_costs_prune_only_if_they_are_a_metric(ground_metric, method, caplog):
    rows = default_rng(0).dirichlet(np.ones(9) / 2, size=50)
    cost = cdist(GRID_BINS, GRID_BINS, ground_metric)
    result = netjoin.join(rows[:20], rows, metric=Earthmover(cost=cost), k=3)
    assert_matches_brute_force(result, cdist(rows[:20], rows, lambda a, b: ot.emd2(a, b, cost)), k=3)
    assert result.report["plan"]["method"] == method
    assert ("`cost` breaks the triangle inequality" in caplog.text) == (method == "allpairs")
    assert netjoin.audit(result, 3)["passed"]


@pytest.mark.parametrize("max_depth", [1, 8, 30])
@pytest.mark.parametrize("method", ["kdtree", "scan"])
def test_poincare_balls_are_bounded_at_any_depth(max_depth, method):
    rng = default_rng(max_depth)
    rows = rng.normal(size=(500, 3)) ** 3
    rows *= np.tanh(rng.uniform(0, max_depth / 2, (500, 1))) / np.linalg.norm(rows, axis=1, keepdims=True)
    for options in ({"k": 3}, {"radius": max_depth / 3}):
        actual = netjoin.join(rows, metric="poincare", method=method, shard_rows=200, **options)
        expected = netjoin.join(rows, metric="poincare", method="allpairs", **options)
        assert actual.to_arrow().equals(expected.to_arrow())


@pytest.mark.parametrize(
    ("metric", "dimensions", "max_distances_per_row"), [("poincare", 4, 40), ("earthmover", 16, 5)]
)
def test_coordinate_embedding_prunes_most_distances(metric, dimensions, max_distances_per_row):
    rows = np.abs(default_rng(0).normal(size=(3000, dimensions)))
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    result = netjoin.join(rows * np.tanh(lengths / 2) / lengths, metric=metric)
    assert result.report["work"]["distances_measured"] < max_distances_per_row * len(rows)


def test_poincare_is_accurate_near_the_boundary():
    rows = default_rng(0).normal(size=(8, 3))
    rows *= (1 - 10.0 ** -np.arange(0, 16, 2)[:, None]) / np.linalg.norm(rows, axis=1, keepdims=True)

    def compute_exact_distance(a, b):
        a, b = (np.array([*map(Fraction, row)]) for row in (a, b))
        return math.acosh(1 + 2 * ((a - b) ** 2).sum() / ((1 - (a**2).sum()) * (1 - (b**2).sum())))

    np.testing.assert_allclose(
        compute_distance_matrix(rows, rows, "poincare"), cdist(rows, rows, compute_exact_distance), rtol=1e-9
    )


@pytest.mark.parametrize(
    ("metric", "row", "message"),
    [
        ("ulam", [0, 1, 1], "not a permutation"),
        ("ulam", [2, 3, 4], "not a permutation"),
        ("ulam", [0, np.nan, 2], "not a permutation"),
        ("earthmover", [1, -1, 2], "a negative mass at position 1"),
        ("earthmover", [0, 0, 0], "all zeros"),
        ("earthmover", [1, np.inf, 0], "an infinite value at position 1"),
        ("poincare", [0, 1, 0], "a length of 1, where poincare takes only points inside"),
        ("poincare", [0, np.nan, 0], "a length of nan"),
        (cityblock, [0, np.nan, 0], "NaN at position 1"),
    ],
)
def test_invalid_row_is_reported_or_skipped(metric, row, message):
    rows = np.array([[0, 1, 2], row, [2, 0, 1]], np.float32)
    if metric == "poincare":
        rows[::2] /= 5  # into the unit ball
    with pytest.raises(netjoin.NetjoinError, match=f"row 1: {message}"):
        netjoin.join(rows, metric=metric)
    result = netjoin.join(rows, metric=metric, on_invalid="skip", method="vptree")
    assert result.to_arrays().rows.tolist() == [[2], [-1], [0]]


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (np.ones((2, 3)), "square matrix"),
        ("near", "square matrix"),
        (-np.eye(3), r"`cost\[0, 0\]` is -1"),
        (np.full((3, 3), np.nan), "is nan"),
        (1 - np.eye(4), "histograms of 4 bins"),
    ],
)
def test_invalid_cost_matrix_is_rejected(cost, message):
    with pytest.raises(netjoin.NetjoinError, match=message):
        netjoin.join(np.eye(3), metric=Earthmover(cost=cost))
