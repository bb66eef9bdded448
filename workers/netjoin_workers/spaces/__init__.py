"""The metrics. To add one, write a `Space` here and a `Reference` in `references`, and list both below.

Classes are named by path, so that a job imports only the kernels of its own metric.
"""

from typing import NamedTuple

from netjoin_workers.core.registry import Registry
from netjoin_workers.spaces.base import Space
from netjoin_workers.spaces.references.base import Reference


class _Metric(NamedTuple):
    space: str  # "module.Class" in this package
    reference: str  # "module.Class" in `references`


# The values of the `metric` option.
_NAMED_METRICS = {
    "euclidean": _Metric("euclidean.Euclidean", "vectors.Euclidean"),
    "cosine": _Metric("cosine.Cosine", "vectors.Cosine"),
    "dot": _Metric("dot.Dot", "vectors.Dot"),
    "manhattan": _Metric("minkowski.Manhattan", "minkowski.Minkowski"),
    "chebyshev": _Metric("minkowski.Chebyshev", "minkowski.Minkowski"),
    "minkowski": _Metric("minkowski.Minkowski", "minkowski.Minkowski"),
    "haversine": _Metric("haversine.Haversine", "haversine.Haversine"),
    "angular": _Metric("haversine.Angular", "haversine.Angular"),
    "hamming": _Metric("hamming.Hamming", "hamming.Hamming"),
    "levenshtein": _Metric("levenshtein.Levenshtein", "levenshtein.Levenshtein"),
    "jaccard": _Metric("jaccard.Jaccard", "sparse.Jaccard"),
    "ulam": _Metric("ulam.Ulam", "ulam.Ulam"),
    "earthmover": _Metric("earthmover.Earthmover", "earthmover.Earthmover"),
    "poincare": _Metric("poincare.Poincare", "poincare.Poincare"),
    "function": _Metric("function.Function", "function.Function"),
}

# These follow from the type of the input columns, and are not values of `metric`.
_IMPLIED_METRICS = {
    "time": _Metric("time.Time", "time.Time"),
    "sparse cosine": _Metric("sparse.SparseCosine", "sparse.SparseCosine"),
    "sparse dot": _Metric("sparse.SparseDot", "sparse.SparseDot"),
    "shapes": _Metric("shapes.Shapes", "shapes.Shapes"),
}

SPACES = Registry[Space](__name__, {name: metric.space for name, metric in _NAMED_METRICS.items()})
IMPLIED_SPACES = Registry[Space](__name__, {name: metric.space for name, metric in _IMPLIED_METRICS.items()})
_REFERENCES = Registry[Reference](
    f"{__name__}.references", {name: metric.reference for name, metric in (_NAMED_METRICS | _IMPLIED_METRICS).items()}
)


def create_reference(space: Space) -> Reference:
    """Return the independent brute-force implementation of `space`, which the audit compares results with."""
    return _REFERENCES[space.name](space)
