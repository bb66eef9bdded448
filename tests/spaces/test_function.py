"""User-defined metrics: pruning, the check of the axioms, errors and digests."""

import functools
import math
import subprocess
import sys
import textwrap

import cloudpickle
import numba
import numpy as np
import pytest
from numpy.random import default_rng
from scipy.spatial.distance import cdist, cityblock, sqeuclidean

import netjoin
from netjoin.metrics import Earthmover, Function
from spaces.assertions import assert_matches_brute_force
from support.forcing import force_low_memory


def compute_manhattan(a, b):
    total = 0.0
    for column in range(len(a)):
        total += abs(a[column] - b[column])
    return total


compute_manhattan_jitted = numba.njit(compute_manhattan)


@pytest.mark.parametrize(("k", "radius"), [(4, None), (None, 3.0)])
@pytest.mark.parametrize(("function", "method"), [(compute_manhattan_jitted, "kdtree"), (compute_manhattan, "vptree")])
def test_a_function_partitions_by_its_pivots(function, method, k, radius):
    rows = default_rng(0).integers(60, size=(700, 2)).astype(np.uint8)  # differences would wrap around in uint8
    metric = cloudpickle.loads(cloudpickle.dumps(Function(function)))
    with force_low_memory():
        result = netjoin.join(rows, metric=metric, k=k, radius=radius, shard_rows=120)
    assert_matches_brute_force(result, cdist(rows, rows, "cityblock"), k, radius, self_join=True)
    counters = result.report["work"]
    assert result.report["plan"]["method"] == method
    assert counters["shard_pairs_skipped"] > counters["shard_pairs_run"] / 2
    assert counters["distances_measured"] < 700 * 70


def test_few_queries_select_allpairs():
    left, right = default_rng(0).random((3, 2)), default_rng(1).random((300, 2))
    result = netjoin.join(left, right, metric=compute_manhattan, radius=0.2)
    assert_matches_brute_force(result, cdist(left, right, "cityblock"), radius=0.2)
    assert result.report["plan"]["method"] == "allpairs"


def test_a_function_may_round_like_float32_or_an_arccosine():
    def compute_angle(a, b):
        return np.arccos(min(a @ b / np.sqrt((a @ a) * (b @ b)), 1.0))

    def compute_float32_manhattan(a, b):
        return np.abs(np.float32(a - b)).sum()

    rows = default_rng(0).random((150, 2)) + 0.1
    for function in (compute_angle, compute_float32_manhattan):
        result = netjoin.join(rows, metric=function, k=2, method="covertree", shard_rows=60)
        assert_matches_brute_force(result, cdist(rows, rows, function), k=2, self_join=True)


def test_text_is_passed_as_str():
    def count_unshared_letters(a, b):
        return len(set(a) ^ set(b))

    words = ["", "猫", "😀x", *("".join(default_rng(seed).choice(list("abcdeé😀"), 4)) for seed in range(80))]
    distance_matrix = np.array([[count_unshared_letters(a, b) for b in words] for a in words])
    assert_matches_brute_force(
        netjoin.join(words, metric=count_unshared_letters, k=3, shard_rows=30), distance_matrix, k=3, self_join=True
    )
    is_kept = netjoin.dedup(words, radius=0, metric=count_unshared_letters).to_arrow()["keep"].to_numpy()
    np.testing.assert_array_equal(is_kept, distance_matrix.argmin(axis=1) == np.arange(len(words)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (sqeuclidean, "sqeuclidean breaks the triangle inequality: d.a, c. = "),
        (lambda a, b: compute_manhattan(a, b) + max(a[0] - b[0], 0), "is not symmetric"),
        (lambda a, b: abs(compute_manhattan(a, b) - 0.5), "gives d.a, a. = 0.5"),
    ],
)
def test_non_metric_function_disables_pruning(function, message, caplog):
    rows = default_rng(0).random((70, 2))
    result = netjoin.join(rows, metric=function, k=2, shard_rows=30)
    assert_matches_brute_force(result, cdist(rows, rows, function), k=2, self_join=True)
    assert result.report["work"]["distances_measured"] == 70 * 70
    assert "Pruning is disabled" in caplog.text
    with pytest.raises(netjoin.NetjoinError, match=f"navnet needs a metric, but .*{message}"):
        netjoin.join(rows, metric=function, method="navnet")


def test_violation_outside_the_sample_raises():
    def compute_non_metric(a, b):
        return compute_manhattan(a, b) * (0.01 if min(a[0], b[0]) < 0 and max(a[0], b[0]) > 0.5 else 1)

    left, right = -default_rng(0).random((20, 2)), default_rng(1).random((200, 2))
    with pytest.raises(netjoin.NetjoinError, match=r"Function\(function, prune=False\)"):
        netjoin.join(left, right, metric=compute_non_metric, k=2)
    result = netjoin.join(left, right, metric=Function(compute_non_metric, prune=False), k=2)
    assert_matches_brute_force(result, cdist(left, right, compute_non_metric), k=2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: np.nan, r"returned nan for \[.*\] and \["),
        (lambda a, b: -a @ b, "returned -1.0"),
        (lambda a, b: np.inf, "returned inf"),
        (lambda a, b: None, "failed with TypeError"),
        (lambda a, b: a[7], "failed with IndexError"),
        (numba.njit(lambda a, b: a.upper()), "Numba cannot compile"),
        (numba.njit(lambda a, b: 1 / (a[0] - b[0])), "ZeroDivisionError"),
        (lambda a, b: compute_manhattan(a, b) * (1 + default_rng().random() / 1e4), "same distance every time"),
    ],
)
def test_failing_function_is_reported(function, message):
    with pytest.raises(netjoin.NetjoinError, match=message):
        netjoin.join(np.eye(3), metric=function)


def create_weighted_metric(weights):
    return lambda a, b: np.abs(a - b) @ weights


class ScaledManhattan:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, a, b):
        return self.factor * compute_manhattan(a, b)


def define_function(source):
    """Execute `source` as a script, and return its function `f`."""
    scope = {"__name__": "script"}
    exec(source, scope)
    return scope["f"]


def test_different_functions_and_matrices_have_different_specs():
    def list_specs():
        sources = [
            f"W = {weight}\ndef g(x): return x {sign} W\ndef f(a, b, c={default}): return g(a)"
            for weight, sign, default in ((1, "+", 0), (2, "+", 0), (1, "-", 0), (1, "+", 1))
        ]
        functions = [
            *map(define_function, sources),
            *(numba.njit(define_function(source)) for source in sources[:2]),
            *(create_weighted_metric(np.append(np.ones(5000), last)) for last in (1, 2)),
            *(functools.partial(cityblock, w=[weight]) for weight in (1, 2)),
            *(
                ScaledManhattan(1),
                ScaledManhattan(2),
                ScaledManhattan(1).__call__,
                ScaledManhattan(2).__call__,
                cityblock,
                sqeuclidean,
                math.dist,
            ),
        ]
        matrices = [Earthmover(), *(Earthmover(cost=scale * (1 - np.eye(80))) for scale in (1, 2))]
        return [space.spec for space in (*map(Function, functions), Function(cityblock, prune=False), *matrices)]

    assert len(set(list_specs())) == len(list_specs())
    assert list_specs() == list_specs()


def test_digest_is_equal_across_processes():
    script = textwrap.dedent("""
        import difflib
        from netjoin_workers.spaces.function_digest import compute_function_digest
        STOP = {"the", "of", "and", "a"}
        def f(a, b):
            return 1 - difflib.SequenceMatcher(STOP.__contains__, a, b).ratio() * (a not in {"x", "y", "z"})
        print(compute_function_digest(f))
    """)
    outputs = {subprocess.check_output([sys.executable, "-c", f"{'#' * n}\n" * n + script]) for n in (1, 2)}
    assert len(outputs) == 1


def test_a_finished_job_is_returned_only_for_the_same_function(tmp_path):
    rows = default_rng(0).random((30, 2))
    out = tmp_path / "out"
    first = netjoin.join(rows, metric=create_weighted_metric(np.ones(2)), out=out)
    assert netjoin.join(rows, metric=create_weighted_metric(np.ones(2)), out=out).report == first.report
    with pytest.raises(netjoin.NetjoinError, match="differs in: metric"):
        netjoin.join(rows, metric=create_weighted_metric(np.arange(2.0)), out=out)
    with pytest.raises(netjoin.NetjoinError, match="Pass that same one as `metric`"):
        netjoin.audit(out, left=rows)
    assert netjoin.audit(out, left=rows, metric=create_weighted_metric(np.ones(2)))["passed"]
