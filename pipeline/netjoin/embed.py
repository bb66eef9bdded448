"""Embeddings into normed spaces. Pass one to a join as its `method`, or `fit` it for coordinates and distortion."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import pdist

from netjoin.common.arrow_arrays import Array
from netjoin.errors import InputError, OptionError
from netjoin.inputs.formats.streams import load_if_stream
from netjoin.job.batch_reader import BatchReader
from netjoin.request.defaults import apply_defaults
from netjoin.request.options import validate_integer
from netjoin.request.request import ColumnNames, Request, open_request
from netjoin_workers.methods.embeddings import EmbeddingFunction, EmbeddingMethod
from netjoin_workers.methods.embeddings.maps import (
    Bourgain,
    CharikarKrauthgamer,
    JohnsonLindenstrauss,
    compute_metric_table,
)
from netjoin_workers.spaces.base import Vectors

__all__ = ["Bourgain", "CharikarKrauthgamer", "Distortion", "Fitted", "JohnsonLindenstrauss", "fit"]

_BATCH_ROWS = 4096
_MAX_SAMPLE_ROWS = 4096  # the distortion takes all pairs of the sample


class Distortion(NamedTuple):
    """Statistics of the ratio of embedded to true distance, over the sample's pairs at a non-zero distance."""

    pairs: int
    least: float
    greatest: float
    worst: float  # greatest / least: infinite if two distinct rows have equal coordinates
    typical: float  # the same, without the lowest and the highest 1% of the pairs


def _read_batches(request: Request) -> Iterator[Vectors]:
    reader = BatchReader.from_request(request, "left")
    for piece in request.left.split_into_pieces(_BATCH_ROWS):
        for batch in piece.read_batches([], _BATCH_ROWS):
            yield reader.decode_batch(batch).points.vectors


@dataclass(frozen=True)
class Fitted:
    """An embedding fitted to a data set."""

    dimensions: int
    metric: str  # the metric for comparing coordinates
    distortion: Distortion
    _function: EmbeddingFunction = field(repr=False)
    _data: Any = field(repr=False)
    _loaded: Any = field(repr=False)  # the same rows, which can be opened again even if `_data` is a stream
    _options: dict[str, Any] = field(repr=False)

    def transform(self, data: Any, on: ColumnNames = None) -> Array:
        """Return the float64 coordinates of each row. Pass `on` only if it differs from the `on` of `fit`."""
        fitted_columns = self._options["on"]
        options = self._options | {"on": fitted_columns if on is None else on, "right_on": fitted_columns}
        request = open_request(self._loaded if data is self._data else data, self._loaded, options)
        parts = [self._function(batch) for batch in _read_batches(request)]
        return np.concatenate([np.empty((0, self.dimensions)), *parts])


def _compute_distortion(true_distances: Array, embedded_distances: Array) -> Distortion:
    is_distinct = true_distances > 0
    ratios = embedded_distances[is_distinct] / true_distances[is_distinct]
    if not len(ratios):
        return Distortion(0, 1.0, 1.0, 1.0, 1.0)
    min_ratio, low_quantile, high_quantile, max_ratio = np.quantile(ratios, [0, 0.01, 0.99, 1]).tolist()
    return Distortion(
        len(ratios),
        min_ratio,
        max_ratio,
        max_ratio / min_ratio if min_ratio else np.inf,
        high_quantile / low_quantile if low_quantile else np.inf,
    )


def fit(
    embedding: EmbeddingMethod, data: Any, *, on: ColumnNames = None, metric: Any = None, sample: int = 400
) -> Fitted:
    """Fit `embedding` to `data`, which is read into memory, and compute its distortion on all pairs of `sample` rows.

    `data`, `on` and `metric` are as in `netjoin.join`.
    """
    if not isinstance(embedding, EmbeddingMethod):
        raise OptionError(f"`embedding` is {embedding!r}. Pass an embedding from netjoin.embed, such as Bourgain().")
    if validate_integer("sample", sample, 2) > _MAX_SAMPLE_ROWS:
        raise OptionError(f"`sample` is {sample:,}. Pass at most {_MAX_SAMPLE_ROWS:,}: its cost is quadratic.")
    arguments = apply_defaults({"on": on, "metric": metric or embedding.default_metric, "method": embedding})
    loaded = load_if_stream(data)
    request = open_request(loaded, None, arguments)
    if not request.left.row_count:
        raise InputError("`data` has no rows. Pass at least one row to fit the embedding.")
    rows = Vectors(*map(np.concatenate, zip(*_read_batches(request), strict=True))).to_read_only()
    space = request.options.space
    rng = np.random.default_rng([embedding.seed, 1])
    function = embedding.create_function(space, rows)
    sampled_rows = rows.take(rng.permutation(len(rows.norms))[:sample])
    true_distances = compute_metric_table(space, sampled_rows, sampled_rows)[
        np.triu_indices(len(sampled_rows.norms), 1)
    ]
    distortion = _compute_distortion(true_distances, pdist(function(sampled_rows), "minkowski", p=embedding.norm))
    embedded_metric = "euclidean" if embedding.norm == 2 else "manhattan"
    return Fitted(function.dimensions, embedded_metric, distortion, function, data, loaded, arguments)
