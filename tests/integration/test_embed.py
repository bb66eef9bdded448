"""The embeddings meet their theorems' bounds, report their true distortion, and work as join methods."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial.distance import pdist, squareform

import netjoin
from netjoin import embed
from spaces.test_strings import compute_edit_distances, generate_words
from support.comparisons import assert_tables_equal


def generate_low_rank_rows(row_count):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(row_count, 4)) @ rng.normal(size=(4, 100))).astype(np.float32)


def generate_permutations(row_count, item_count=24):
    """Return permutations, each one move away from an earlier one."""
    rng = np.random.default_rng(0)
    rows = [list(range(item_count))]
    while len(rows) < row_count:
        row = list(rows[rng.integers(len(rows) // 2, len(rows))])
        row.insert(rng.integers(item_count), row.pop(rng.integers(item_count)))
        rows.append(row)
    return np.array(rows)


def assert_distortion(fitted, ratios):
    min_ratio, max_ratio = ratios.min(), ratios.max()
    assert fitted.distortion[:4] == pytest.approx((len(ratios), min_ratio, max_ratio, max_ratio / min_ratio))
    assert 1 < fitted.distortion.typical < fitted.distortion.worst


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_projection_keeps_distances_better_with_more_dimensions(metric):
    rows = np.random.default_rng(1).normal(size=(100, 300)).astype(np.float32)
    true_distances = pdist(rows) if metric == "euclidean" else np.sqrt(2 * pdist(rows, "cosine"))
    for dimensions in (32, 512):
        fitted = embed.fit(embed.JohnsonLindenstrauss(dimensions), rows, metric=metric)
        assert_distortion(fitted, ratios := pdist(fitted.transform(rows)) / true_distances)
        assert np.abs(ratios - 1).max() < 5 / np.sqrt(2 * dimensions)


def test_bourgain_never_expands_and_contracts_at_most_logarithmically():
    texts = sorted(set(generate_words(150, 0, (4, 20))))
    fitted = embed.fit(embed.Bourgain(200, landmarks=len(texts)), texts, metric="levenshtein")
    assert_distortion(
        fitted, ratios := pdist(fitted.transform(texts)) / squareform(compute_edit_distances(texts, texts))
    )
    assert 1 / (2 * np.log2(len(texts))) < ratios.min() < ratios.max() <= 1
    np.testing.assert_array_equal(fitted.transform(texts[5:7]), fitted.transform(texts)[5:7])


def test_permutations_embed_into_l1_within_a_logarithm():
    rows = np.unique(generate_permutations(120), axis=0)
    fitted = embed.fit(embed.CharikarKrauthgamer(), rows)
    coordinates = fitted.transform(rows + 1)
    assert (fitted.metric, coordinates.shape) == ("manhattan", (len(rows), 24 * 23 // 2))
    ulam_distances = netjoin.join(rows, metric="ulam", k=len(rows)).to_sparse().toarray()
    assert_distortion(fitted, ratios := pdist(coordinates, "cityblock") / squareform(ulam_distances))
    assert 1 / 4 <= ratios.min() < ratios.max() <= 4 * (1 + np.log(24))
    assert embed.fit(embed.CharikarKrauthgamer(), rows[:1, :1] * 0).distortion.pairs == 0
    assert embed.fit(embed.CharikarKrauthgamer(), np.array([[1, 2, 0]])).transform(np.array([[1, 2, 0]])).tolist() == [
        [1 / 2, 1, -1]
    ]


CASES = {
    "jl": ("cosine", lambda row_count: generate_low_rank_rows(row_count).tolist()),
    "bourgain": ("levenshtein", lambda row_count: generate_words(row_count, 0)),
    "ck": ("ulam", lambda row_count: generate_permutations(row_count).tolist()),
}


@pytest.mark.parametrize("method", CASES)
@pytest.mark.parametrize("options", [{"k": 3, "shard_rows": 200}, {"k": 2, "by": "group"}, {"radius": 1}])
def test_an_exact_join_stays_exact(method, options):
    metric, generate_rows = CASES[method]
    data = pa.table({"x": generate_rows(400), "group": np.arange(400) % 7})
    actual, expected = (
        netjoin.join(data, on="x", metric=metric, method=method_name, **options) for method_name in (method, "auto")
    )
    assert_tables_equal(actual.to_arrow(), expected.to_arrow())
    assert netjoin.audit(actual, 20)["passed"]


@pytest.mark.parametrize(
    ("method", "metric", "generate_rows"),
    [
        (embed.JohnsonLindenstrauss(16), "euclidean", generate_low_rank_rows),
        (embed.Bourgain(16, 16), "euclidean", generate_low_rank_rows),
    ],
)
def test_approximate_join_meets_recall_without_exact_search(method, metric, generate_rows):
    rows = generate_rows(8000)
    result = netjoin.join(rows, metric=metric, method=method, k=3, recall=0.9)
    assert not result.report["promise"]["ran_exactly"]
    assert netjoin.audit(result, 500)["recall"] >= 0.88


def test_invalid_arguments_raise():
    rows = generate_low_rank_rows(10)
    with pytest.raises(netjoin.NetjoinError, match="`dimensions` of jl is 0"):
        embed.JohnsonLindenstrauss(0)
    with pytest.raises(netjoin.NetjoinError, match="jl cannot search under levenshtein"):
        embed.fit(embed.JohnsonLindenstrauss(), ["a", "b"], metric="levenshtein")
    with pytest.raises(netjoin.NetjoinError, match="have 5 dimensions"):
        embed.fit(embed.Bourgain(), rows).transform(rows[:, :5])
    with pytest.raises(netjoin.NetjoinError, match="no rows"):
        embed.fit(embed.Bourgain(), rows[:0])
    with pytest.raises(netjoin.NetjoinError, match="up to 1,024 items"):
        netjoin.join(generate_permutations(3, 1025), metric="ulam", method="ck")
