"""`NeighborsTransformer` is interchangeable with scikit-learn's `KNeighborsTransformer`."""

import numpy as np
import pytest
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.manifold import TSNE, trustworthiness
from sklearn.neighbors import KNeighborsTransformer
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from netjoin.sklearn import NeighborsTransformer

POINTS, _ = make_blobs(150, 6, centers=3, random_state=0)


@parametrize_with_checks([NeighborsTransformer()])
def test_scikit_learns_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("n_neighbors", [1, 7])
@pytest.mark.parametrize(
    "metric",
    [{}, {"p": 1}, {"p": 2.5}, *({"metric": name} for name in ("l2", "cosine", "manhattan", "chebyshev"))],
    ids=str,
)
@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_graphs_equal_scikit_learns_entry_by_entry(mode, metric, n_neighbors):
    transformer = NeighborsTransformer(mode=mode, n_neighbors=n_neighbors, **metric)
    reference_transformer = KNeighborsTransformer(mode=mode, n_neighbors=n_neighbors, **metric)
    for method_name, rows in (("fit_transform", POINTS[:100]), ("transform", POINTS[80:])):
        actual, expected = getattr(transformer, method_name)(rows), getattr(reference_transformer, method_name)(rows)
        assert (actual.format, actual.shape) == ("csr", expected.shape)
        np.testing.assert_array_equal(actual.indptr, expected.indptr)
        np.testing.assert_array_equal(actual.indices, expected.indices)
        np.testing.assert_allclose(actual.data, expected.data, atol=1e-12)


def test_among_copies_a_row_is_still_its_own_first_neighbour():
    graph = NeighborsTransformer(n_neighbors=1).fit_transform(np.ones((4, 2)))
    assert (graph.indices.tolist(), graph.data.tolist()) == ([0, 1, 1, 0, 2, 0, 3, 0], [0] * 8)


@pytest.mark.parametrize("guarantee", [{}, {"eps": 0.1}, {"recall": 0.99}])
def test_graph_is_valid_input_for_dbscan(guarantee):
    pipeline = make_pipeline(NeighborsTransformer(n_neighbors=60, **guarantee), DBSCAN(2.5, metric="precomputed"))
    expected = DBSCAN(2.5).fit_predict(POINTS)
    assert expected.max() == 2
    np.testing.assert_array_equal(pipeline.fit_predict(POINTS), expected)


def test_graph_is_valid_input_for_tsne():
    tsne = TSNE(metric="precomputed", init="random", perplexity=5, max_iter=300, random_state=0)
    embedded = make_pipeline(NeighborsTransformer(n_neighbors=16), tsne).fit_transform(POINTS)
    assert trustworthiness(POINTS, embedded) > 0.9


@pytest.mark.parametrize(
    "parameters", [{"n_neighbors": 0}, {"n_neighbors": 150}, {"mode": "ones"}, {"metric": "dot"}, {"p": 0.5}]
)
def test_invalid_parameter_is_named_in_the_error(parameters):
    with pytest.raises(ValueError, match=f"`{next(iter(parameters))}`"):
        NeighborsTransformer(**parameters).fit_transform(POINTS)
