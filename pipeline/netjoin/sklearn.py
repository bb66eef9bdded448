"""A scikit-learn transformer that gives the graph of nearest neighbours. Needs the `sklearn` extra."""

from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_matrix, identity
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from netjoin.api import join
from netjoin.errors import OptionError

# Only names that mean the same distance in both libraries.
_METRICS = {name: name for name in ("euclidean", "cosine", "manhattan", "chebyshev", "minkowski")} | {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "infinity": "chebyshev",
}
_NAMED_NORMS = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}
_MODES = ("distance", "connectivity")
_GRAPH_PARAMETERS = ("n_neighbors", "mode", "metric", "p")  # the others are passed to `netjoin.join` unchanged


class ParameterError(OptionError, ValueError):
    """An invalid estimator parameter. It is a ValueError, as scikit-learn's callers expect."""


class NeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Transform rows into a sparse graph of their nearest fitted rows, as `KNeighborsTransformer` does.

    Args:
        n_neighbors: Entries in each row of the graph. Distance mode adds one, since a fitted row finds itself.
        mode: "distance", or "connectivity" for ones.
        metric: "minkowski", "euclidean", "manhattan", "chebyshev" or "cosine".
        p: The exponent of "minkowski", at least 1.
        eps, recall, cluster, memory_limit, seed, progress: As for `netjoin.join`. The default is exact.
    """

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        mode: str = "distance",
        metric: str = "minkowski",
        p: float = 2,
        eps: float = 0.0,
        recall: float | None = None,
        cluster: Any = None,
        memory_limit: str | int | None = None,
        seed: int = 0,
        progress: bool | None = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.mode = mode
        self.metric = metric
        self.p = p
        self.eps = eps
        self.recall = recall
        self.cluster = cluster
        self.memory_limit = memory_limit
        self.seed = seed
        self.progress = progress

    def fit(self, X: Any, y: Any = None) -> Self:
        """Validate the parameters and store `X`. A join is planned for its queries, so `transform` does the work."""
        if not isinstance(self.n_neighbors, int | np.integer) or self.n_neighbors < 1:
            raise ParameterError(f"`n_neighbors` is {self.n_neighbors!r}. It must be an integer of at least 1.")
        for name, choices in (("mode", _MODES), ("metric", tuple(_METRICS))):
            if getattr(self, name) not in choices:
                raise ParameterError(f"`{name}` is {getattr(self, name)!r}. Choose one of: {', '.join(choices)}.")
        if self.metric == "minkowski" and not (isinstance(self.p, Real) and float(self.p) >= 1):
            raise ParameterError(f"`p` is {self.p!r}. It must be a number of at least 1.")
        self._fitted_rows = validate_data(self, X)
        self.n_samples_fit_ = self._n_features_out = len(self._fitted_rows)
        return self

    def transform(self, X: Any) -> csr_matrix:
        """Return the `(len(X), n_samples_fit_)` graph, with each row sorted by distance. Zero distances are stored."""
        check_is_fitted(self)
        return self._build_graph(validate_data(self, X, reset=False), self._fitted_rows)

    def fit_transform(self, X: Any, y: Any = None) -> csr_matrix:
        """Return the graph of `X` with itself, by a self-join. Each row is its own first neighbour."""
        return self.fit(X)._build_graph(self._fitted_rows, None)

    def _build_graph(self, left: Any, right: Any) -> csr_matrix:
        """Join `left` with `right`, or with itself if `right` is None."""
        is_self_join = right is None
        entry_count = self.n_neighbors + 1 if self.mode == "distance" else self.n_neighbors
        if entry_count > self.n_samples_fit_:
            raise ParameterError(
                f"Each row of the graph needs {entry_count} neighbours, but n_samples_fit = {self.n_samples_fit_}. "
                "Lower `n_neighbors`."
            )
        if is_self_join and entry_count == 1:
            return csr_matrix(identity(len(left)))
        metric = _METRICS[self.metric]
        if metric == "minkowski":
            metric = _NAMED_NORMS.get(self.p, f"minkowski({float(self.p)})")
        options = {name: value for name, value in self.get_params(deep=False).items() if name not in _GRAPH_PARAMETERS}
        k = entry_count - 1 if is_self_join else entry_count  # a self-join excludes each row's pair with itself
        graph = join(left, right, k=k, metric=metric, **options).to_sparse(include_self=is_self_join)
        if self.mode == "connectivity":
            graph.data[:] = 1
        return graph
