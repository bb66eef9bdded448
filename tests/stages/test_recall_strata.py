"""The recall holds in every stratum of the left rows, not only on average."""

from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest

import netjoin
from netjoin.execution import threads
from netjoin.job.exact_thresholds import ExactThresholds
from netjoin.job.probe_ramp import choose_tail_multiplier
from netjoin.job.strata.definition import Stratum
from netjoin.planning import recall_test
from netjoin.stages.audit.sequential_test import SequentialTest
from netjoin.stages.tune import trials
from support import datasets
from support.comparisons import assert_tables_equal
from support.forcing import force_resources
from support.guarantees import compute_recall

ROW_COUNT = 30_000
CLUSTER_SIZE = 600
CLUSTER = np.arange(CLUSTER_SIZE)


def make_tight_cluster():
    """The cluster is 100 times tighter than the other rows, and each of its rows has a near twin."""
    rng = np.random.default_rng(0)
    rows = datasets.generate_embeddings(rng, ROW_COUNT, 32)
    offsets = 0.01 * rng.normal(size=(CLUSTER_SIZE // 2, 32))
    rows[CLUSTER] = rows[0] + np.concatenate([offsets, offsets + 1e-5 * rng.normal(size=offsets.shape)])
    return rows.astype(np.float32)


def make_full_rank_cluster(seed=0):
    """The other rows have rank 10."""
    fixed, rng = np.random.default_rng(128), np.random.default_rng(seed)
    mixing = fixed.normal(size=(10, 128)) / 10**0.5
    rows = rng.normal(size=(ROW_COUNT, 10)) @ mixing
    rows[CLUSTER] = fixed.normal(size=10) @ mixing + 0.1 * rng.normal(size=(CLUSTER_SIZE, 128))
    return rows.astype(np.float32)


def make_twins():
    """Rows 2i and 2i + 1 are twins: 1.9 apart in the cluster, and 0.05 elsewhere. Other pairs are beyond 2."""
    rng = np.random.default_rng(0)
    rows = np.repeat(datasets.generate_embeddings(rng, ROW_COUNT // 2, 32), 2, axis=0)
    rows[CLUSTER] = 3 + np.repeat(0.6 * rng.normal(size=(CLUSTER_SIZE // 2, 32)), 2, axis=0)
    offsets = rng.normal(size=(ROW_COUNT // 2, 32))
    distances = np.where(np.arange(len(offsets)) < CLUSTER_SIZE // 2, 1.9, 0.05)
    rows[1::2] += offsets * (distances / np.linalg.norm(offsets, axis=1))[:, None]
    return rows.astype(np.float32)


def get_repaired_kinds(result):
    return {stratum["kind"] for stratum in result.report["promise"]["check"]["strata"] if stratum["repairs"]}


@pytest.fixture
def without_exact_thresholds(monkeypatch):
    """Only the check by stratum can then find a cluster."""
    fit = ExactThresholds.fit
    monkeypatch.setattr(ExactThresholds, "fit", lambda *arguments: ExactThresholds(fit(*arguments).max_radius))


@pytest.mark.parametrize(("make_rows", "k"), [(make_tight_cluster, 1), (make_full_rank_cluster, 10)])
def test_a_cluster_that_codes_or_probes_fail_is_searched_exactly(make_rows, k):
    result = netjoin.join(rows := make_rows(), k=k, recall=0.95)
    assert not result.report["promise"]["ran_exactly"]
    assert compute_recall(result, rows, None, k, query_rows=CLUSTER[::4]) == 1


@pytest.mark.usefixtures("without_exact_thresholds")
@pytest.mark.parametrize(
    ("make_rows", "k", "kind"), [(make_tight_cluster, 1, "density"), (make_full_rank_cluster, 10, "residual")]
)
def test_a_short_stratum_is_repaired_and_reported(make_rows, k, kind):
    result = netjoin.join(rows := make_rows(), k=k, recall=0.95)
    assert kind in get_repaired_kinds(result)
    assert compute_recall(result, rows, None, k, query_rows=CLUSTER[::4]) >= 0.85
    strata = result.report["promise"]["check"]["strata"]
    assert sum(stratum["fraction"] for stratum in strata if stratum["kind"] == kind) == pytest.approx(1, abs=0.01)
    assert min(stratum["recall"] for stratum in strata) >= 0.85
    assert {stratum["status"] for stratum in strata if stratum["kind"] != "region"} <= {"proved", "exact"}


@pytest.mark.usefixtures("without_exact_thresholds")
def test_a_repair_on_disk_resumes_to_the_same_output(tmp_path, monkeypatch):
    left, right, run_tasks = make_full_rank_cluster(), make_full_rank_cluster(seed=1), threads.ThreadExecutor.map

    def join(name):
        with force_resources(in_memory=False, cache_bytes=12_000_000):
            return netjoin.join(left, right, k=5, metric="cosine", recall=0.9, shard_rows=5000, out=tmp_path / name)

    def interrupt_repair(executor, stage, function, specs):
        if stage == "repair":
            raise KeyboardInterrupt
        return run_tasks(executor, stage, function, specs)

    expected = join("uninterrupted")
    assert expected.report["plan"]["layout"]["lean"] and get_repaired_kinds(expected)
    assert compute_recall(expected, left, right, 5, "cosine", CLUSTER[::4]) >= 0.8
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threads.ThreadExecutor, "map", interrupt_repair)
        join("resumed")
    assert_tables_equal(join("resumed").to_arrow(), expected.to_arrow())


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_radius_join_finds_a_cluster_whose_matches_are_farther(in_memory):
    with nullcontext() if in_memory else force_resources(in_memory=False):
        result = netjoin.join(make_twins(), radius=2, recall=0.95)
    assert get_repaired_kinds(result)
    pairs = result.to_sparse().astype(bool)
    assert pairs[CLUSTER, CLUSTER ^ 1].mean() >= 0.85
    assert (pairs != pairs.T).nnz == 0


def test_a_drawn_row_with_too_many_matches_makes_the_join_exact(monkeypatch):
    monkeypatch.setattr("netjoin.stages.audit.strata_check.MAX_ROW_MATCHES", 0)
    result = netjoin.join(make_twins(), radius=2, recall=0.95)
    assert result.report["promise"]["ran_exactly"]
    assert "too many matches" in result.report["promise"]["reason"]
    np.testing.assert_array_equal(result.to_sparse().astype(bool)[CLUSTER, CLUSTER ^ 1], True)


def test_dedup_finds_a_cluster_whose_duplicates_are_farther():
    table = pa.table({"vector": list(make_twins()), "score": np.arange(ROW_COUNT)})
    result = netjoin.dedup(table, radius=2, recall=0.95, keep=("max", "score"))
    assert get_repaired_kinds(result)
    kept = result.to_arrow()["keep"].to_numpy()
    assert kept[CLUSTER[::2]].mean() <= 0.15


@pytest.mark.parametrize(("options", "added_noise", "other_noise"), [({"k": 1}, 0.6, 0.6), ({"radius": 3}, 0.4, 0.01)])
def test_matches_among_rows_added_to_an_index_are_found(tmp_path, options, added_noise, other_noise):
    right, added = (
        datasets.create_rows(datasets.generate_embeddings, 20_000, 32),
        datasets.create_rows(datasets.generate_embeddings, 400, 32, seed=1),
    )
    index = netjoin.Index.build(right, tmp_path)
    added_rows = index.add(added)
    noise = datasets.create_rows(datasets.generate_gaussian, 20_400, 32, seed=2)
    left = np.concatenate([added + added_noise * noise[:400], right + other_noise * noise[400:]])
    result = netjoin.join(left, index, recall=0.95, **options)
    assert result.report["work"]["shards_from_index"]
    assert "added" in get_repaired_kinds(result)
    assert result.to_sparse().astype(bool)[np.arange(400), np.array(added_rows)].mean() >= 0.85


def test_each_large_group_is_a_stratum():
    rows = datasets.create_rows(datasets.generate_embeddings, ROW_COUNT, 32)
    table = pa.table({"vector": list(rows), "group": np.digitize(np.arange(ROW_COUNT), [3000, 12_000])})
    strata = netjoin.join(table, k=5, by="group", recall=0.9).report["promise"]["check"]["strata"]
    fractions = sorted(stratum["fraction"] for stratum in strata if stratum["kind"] == "group")
    assert fractions == pytest.approx([0.1, 0.3, 0.6])


def test_a_probe_ramp_moves_misses_away_from_sparse_rows(monkeypatch):
    rows, tail_recalls = datasets.create_rows(datasets.generate_embeddings, 20_000, 32), []
    exact = netjoin.join(rows, k=10).to_arrays().distances[:, -1:]
    tail = exact[:, 0] > np.quantile(exact, 0.9)
    for multiplier in (None, 3.0):
        monkeypatch.setattr(trials, "choose_tail_multiplier", lambda *_, multiplier=multiplier: multiplier)
        result = netjoin.join(rows, k=10, recall=0.9)
        is_hit = result.to_arrays().distances <= exact
        assert is_hit.mean() >= 0.9
        tail_recalls.append(is_hit[tail].mean() - is_hit.mean())
    assert tail_recalls[1] > tail_recalls[0] + 0.01


def test_only_misses_that_concentrate_in_sparse_rows_get_a_probe_ramp():
    search_radii = np.linspace(1, 2, 1000)
    assert choose_tail_multiplier(np.full(1000, 0.9), search_radii, 0.95, is_refined=True) is None
    assert choose_tail_multiplier(np.where(search_radii > 1.9, 0.7, 0.93), search_radii, 0.95, is_refined=False) > 1


@pytest.mark.parametrize(("k", "match_rate"), [(1, 1.0), (10, 1.0), (1, 0.2)])
def test_a_stratum_just_short_rarely_passes(k, match_rate):
    rng, stratum = np.random.default_rng(0), Stratum("density", "", 0.03, 0, 1)
    test = SequentialTest(0.85, recall_test.get_attempt_risk(0), 0.7, np.ones(10))

    def get_pass_rate(mean):
        draws = np.where(rng.random((500, 1000)) < match_rate, rng.binomial(k, mean, (500, 1000)) / k, np.nan)
        return np.mean([any(test.get_status(stratum, rows[:n]) for n in (50, 150, 400, 1000)) for rows in draws])

    assert get_pass_rate(0.8499) <= recall_test.RISK
    assert get_pass_rate(0.99) > 0.95
