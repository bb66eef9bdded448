"""Approximate joins: tuning, query forwarding, refinement and the test of the mean recall."""

import numpy as np
import pyarrow as pa
import pytest

import netjoin
from netjoin.driver import pipeline
from netjoin.planning import cost_model, recall_test
from netjoin.stages.search import forwarded
from netjoin_workers.geometry import pca
from support import datasets
from support.comparisons import assert_tables_equal
from support.forcing import force_resources
from support.guarantees import assert_within_eps, compute_recall

CHECKED_ROWS = np.arange(0, 20_000, 25)


@pytest.mark.parametrize(
    ("metric", "target", "k", "self_join"),
    [("euclidean", 0.95, 10, True), ("cosine", 0.9, 5, False), ("dot", 0.9, 10, False), ("euclidean", 0.8, 1, False)],
)
def test_target_recall_is_met_without_running_exactly(metric, target, k, self_join):
    left = datasets.create_rows(datasets.generate_embeddings, 20_000, 40)
    right = None if self_join else datasets.create_rows(datasets.generate_embeddings, 24_000, 40, seed=1)
    result = netjoin.join(left, right, k=k, metric=metric, recall=target)
    assert not result.report["promise"]["ran_exactly"]
    assert f"{target} overall and {target - 0.1:.2g} in each stratum" in result.report["promise"]["text"]
    assert compute_recall(result, left, right, k, metric, CHECKED_ROWS) >= target


def test_the_same_seed_gives_the_same_output_from_either_store():
    rows = datasets.create_rows(datasets.generate_embeddings, 20_000, 40)
    first = netjoin.join(rows, k=5, recall=0.9, shard_rows=4000)
    with force_resources(in_memory=False):
        second = netjoin.join(rows, k=5, recall=0.9, shard_rows=4000)
    assert (first.report["plan"]["store"], second.report["plan"]["store"]) == ("memory", "parquet")
    assert_tables_equal(second.to_arrow(), first.to_arrow())


def test_queries_are_forwarded_to_other_shard_groups(monkeypatch):
    rows, forwarded_counts = datasets.create_rows(datasets.generate_embeddings, 20_000, 40), []
    rows[:3] += 60  # outliers, and so joined exactly with every shard group
    rows[100:150] = rows[99]
    search_partition = forwarded._search_partition

    def count_and_search(task):
        forwarded_counts.append(task.partition.row_count)
        return search_partition(task)

    monkeypatch.setattr(forwarded, "_search_partition", count_and_search)
    with force_resources(in_memory=False, cache_bytes=3_000_000):
        result = netjoin.join(rows, k=5, recall=0.9, shard_rows=2000)
    assert sum(forwarded_counts) > 5000
    assert result.report["plan"]["layout"]["lean"]
    assert result.report["promise"]["check"]["attempts"] == 1
    assert compute_recall(result, rows, None, 5, query_rows=CHECKED_ROWS) >= 0.9
    assert_within_eps(result, rows, None, 5, query_rows=np.r_[:3, 99:150])


@pytest.mark.parametrize(
    "options", [{"radius": 6.3}, {"radius": 6.3, "k": 4}, {"k": 5, "where": "label != label"}, {"k": 5, "by": "half"}]
)
def test_target_recall_is_met_with_a_radius_or_predicates(options):
    rows = datasets.create_rows(datasets.generate_embeddings, 30_000, 40)
    table = pa.table(
        {"vector": rows.tolist(), "label": np.digitize(rows[:, 0], [-1, 0, 1]), "half": np.arange(30_000) % 2}
    )
    result, exact = netjoin.join(table, recall=0.9, **options), netjoin.join(table, **options)
    assert not result.report["promise"]["ran_exactly"]
    actual, expected = result.to_sparse().astype(bool), exact.to_sparse().astype(bool)
    counts = expected.getnnz(axis=1)
    assert 0.9 <= (actual.multiply(expected).getnnz(axis=1)[counts > 0] / counts[counts > 0]).mean() < 1
    assert result.to_arrow()["distance"].to_numpy().max() <= options.get("radius", np.inf)


def test_rare_matches_are_found_exactly():
    rows = datasets.create_rows(datasets.generate_embeddings, 20_000, 40)
    rows[7] = rows[12_345] + 0.01
    result = netjoin.join(rows, radius=1, recall=0.9)
    assert result.report["promise"]["ran_exactly"]
    assert "match" in result.report["promise"]["reason"]
    assert result.to_arrow()["left_row"].to_pylist() == [7, 12_345]


def test_matches_in_one_percent_of_rows_use_a_high_probe_factor():
    rows = datasets.create_rows(datasets.generate_gaussian, 30_000, 40)
    rows[:150] = rows[-150:] + 0.25 * datasets.create_rows(datasets.generate_gaussian, 150, 40, seed=1)
    result = netjoin.join(rows, radius=2.5, recall=0.9)
    assert not result.report["promise"]["ran_exactly"]
    assert result.report["work"]["distances_scored"] < 0.4 * len(rows) ** 2
    assert np.isin(np.arange(150), result.to_arrow()["left_row"]).mean() >= 0.9


def test_refinement_lowers_the_probe_factor_of_a_self_join(monkeypatch):
    rows, reports = datasets.create_rows(datasets.generate_embeddings, 20_000, 40), []
    for seconds in (0, 1):
        monkeypatch.setattr(cost_model, "estimate_refine_seconds", lambda k, width, seconds=seconds: seconds)
        with force_resources(in_memory=bool(seconds)):
            result = netjoin.join(np.concatenate([rows, rows[:99]]), k=10, recall=0.9)
        assert compute_recall(result, np.concatenate([rows, rows[:99]]), None, 10, query_rows=CHECKED_ROWS) >= 0.9
        reports.append(result.report)
    assert ["mend" in report["stages"] for report in reports] == [True, False]
    assert reports[0]["promise"]["check"]["effort"] < 0.8 * reports[1]["promise"]["check"]["effort"]


def test_isolated_rows_get_their_true_neighbours():
    rows = datasets.create_rows(datasets.generate_blobs, 20_003, 16)
    outliers = np.array([5, 9000, 20_002])
    rows[outliers] = 500 + np.eye(3, 16)
    result = netjoin.join(rows, k=5, recall=0.9, method="scan")
    assert not result.report["promise"]["ran_exactly"]
    assert_within_eps(result, rows, None, 5, query_rows=outliers)


def test_a_job_too_small_to_sample_runs_exactly():
    rows = datasets.create_rows(datasets.generate_gaussian, 500, 30)
    result = netjoin.join(rows, k=5, recall=0.5, shard_rows=60)
    assert result.report["promise"]["ran_exactly"]
    assert "too many of 500" in result.report["promise"]["reason"]
    assert_within_eps(result, rows, None, 5)


def test_a_failed_check_searches_further(monkeypatch):
    tune_search, probe_factors = pipeline.tune_search, []

    def tune_too_low(*arguments):
        tuning = tune_search(*arguments)
        probe_factors.append(tuning.parameters.probe_factor / 1.9)
        return tuning._replace(parameters=tuning.parameters._replace(probe_factor=probe_factors[0]))

    monkeypatch.setattr(pipeline, "tune_search", tune_too_low)
    rows = datasets.create_rows(datasets.generate_embeddings, 20_000, 40)
    result = netjoin.join(rows, k=10, recall=0.95)
    guarantee = result.report["promise"]
    assert not guarantee["ran_exactly"]
    assert guarantee["check"]["attempts"] > 1 and guarantee["check"]["effort"] > probe_factors[0]
    assert 0.95 <= compute_recall(result, rows, None, 10, query_rows=CHECKED_ROWS) < 1


def test_a_job_runs_exactly_after_three_failed_checks(monkeypatch):
    risks = set()
    monkeypatch.setattr(recall_test, "passes", lambda *arguments: risks.add(arguments[-1]))
    rows = datasets.create_rows(datasets.generate_embeddings, 12_000, 40)
    result = netjoin.join(rows, k=5, recall=0.9)
    assert result.report["promise"]["ran_exactly"] and len(risks) == 3
    assert result.report["promise"]["reason"] == "the recall check failed in 3 attempts"
    assert_within_eps(result, rows, None, 5, query_rows=CHECKED_ROWS[:200])


@pytest.mark.parametrize("k", [1, 10])
@pytest.mark.parametrize("stake", [0.3, 0.9])
def test_repeated_checks_rarely_pass_a_recall_just_short(k, stake):
    rng = np.random.default_rng(0)

    def get_pass_rate(mean):
        draws = rng.binomial(k, mean, size=(1500, 1800)) / k
        risk = recall_test.get_attempt_risk(0)
        return np.mean(
            [any(recall_test.passes(rows[:n], 0.95, stake, risk) for n in (600, 1200, 1800)) for rows in draws]
        )

    assert get_pass_rate(0.9499) <= recall_test.RISK
    assert get_pass_rate(0.99) > 0.95


def test_the_risks_of_all_attempts_sum_to_at_most_the_total():
    assert sum(map(recall_test.get_attempt_risk, range(20))) <= recall_test.RISK * (1 + 1e-12)


def test_codes_that_are_too_narrow_get_a_higher_refine_factor(monkeypatch):
    fit_projection = pca.fit_projection

    def fit_narrow_projection(*arguments):
        projection = fit_projection(*arguments)
        return projection._replace(
            axes=projection.axes[:, :32].copy(),
            dimension_checkpoints=np.array([32]),
            coarse_dimensions=32,
            retained_variance=1.0,
        )

    monkeypatch.setattr(pca, "fit_projection", fit_narrow_projection)
    rows = datasets.create_rows(datasets.generate_embeddings, 40_000, 40)
    result = netjoin.join(rows, k=10, recall=0.9)
    assert not result.report["promise"]["ran_exactly"]
    assert compute_recall(result, rows, None, 10, query_rows=CHECKED_ROWS) >= 0.9
