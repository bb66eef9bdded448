"""Three classic embeddings into normed spaces."""

from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np

from netjoin_workers.core.errors import OptionError
from netjoin_workers.core.registry import declare_integer
from netjoin_workers.geometry.transform import embed_rows
from netjoin_workers.jit import Array
from netjoin_workers.methods.base import Workload
from netjoin_workers.methods.embeddings import EmbeddingFunction, EmbeddingMethod
from netjoin_workers.methods.inverted_index import Postings
from netjoin_workers.methods.metric_trees import VPTree
from netjoin_workers.spaces.base import Space, Vectors
from netjoin_workers.spaces.pivots import compute_distance_matrix

_MAX_DIMENSIONS = 4096  # bounds the memory of a shard's coordinates
_MAX_ITEMS = 1024  # the cost of a row is quadratic in its items
_DEFAULT_JOIN_DIMENSIONS = 256  # a coordinate for every pair of items would make the index too large


def compute_metric_table(space: Space, rows: Vectors, columns: Vectors) -> Array:
    """Return all pairwise distances in a form that obeys the triangle inequality: under cosine, chord lengths."""
    table = compute_distance_matrix(space, rows, columns)
    return np.sqrt(2 * table) if space.is_squared else table


@dataclass(frozen=True)
class JohnsonLindenstrauss(EmbeddingMethod):
    """A Gaussian random projection. A distance's relative error is about 1 / sqrt(2 x dimensions)."""

    dimensions: int = declare_integer(64, 1, _MAX_DIMENSIONS)

    name = "jl"

    @override
    def supports_space(self, space: Space) -> bool:
        return space.name in ("euclidean", "cosine")

    @override
    def estimate_index_bytes(self, rows: int, dimensions: int) -> float:
        return (4 * rows + 8 * dimensions) * self.dimensions

    @override
    def create_function(self, space: Space, rows: Vectors) -> EmbeddingFunction:
        shape = rows.values.shape[1], self.dimensions
        matrix = np.random.default_rng(self.seed).normal(0, self.dimensions**-0.5, shape)
        return EmbeddingFunction(lambda batch: embed_rows(space, batch, "right") @ matrix, self.dimensions, sum(shape))


@dataclass(frozen=True)
class Bourgain(EmbeddingMethod):
    """Each coordinate is the distance to a random subset of 1, 2, 4, ... landmark rows. No distance is expanded."""

    dimensions: int = declare_integer(64, 1, _MAX_DIMENSIONS)
    landmarks: int = declare_integer(128, 1, 1 << 16)

    name = "bourgain"

    @override
    def supports_space(self, space: Space) -> bool:
        return space.is_symmetric and not space.is_signed

    @override
    def estimate_index_bytes(self, rows: int, dimensions: int) -> float:
        """Include the largest index that `exact_method` may build."""
        landmark_bytes = min(self.landmarks, rows) * (2 * self.dimensions + 16 * dimensions)
        return 4 * rows * self.dimensions + landmark_bytes + Postings().estimate_index_bytes(rows, dimensions)

    @override
    def create_function(self, space: Space, rows: Vectors) -> EmbeddingFunction:
        rng = np.random.default_rng(self.seed)
        landmark_count = min(self.landmarks, len(rows.norms))
        landmarks = rows.take(rng.choice(len(rows.norms), landmark_count, replace=False))
        scale_count = max(landmark_count.bit_length() - 1, 1)
        subsets = [
            rng.choice(landmark_count, 1 << axis % scale_count, replace=False) for axis in range(self.dimensions)
        ]

        def embed_batch(batch: Vectors) -> Array:
            table = compute_metric_table(space, batch, landmarks).T.copy()
            return np.asarray(np.column_stack([table[subset].min(axis=0) for subset in subsets]) / len(subsets) ** 0.5)

        return EmbeddingFunction(embed_batch, self.dimensions, landmark_count + self.dimensions, landmark_count)


@dataclass(frozen=True)
class CharikarKrauthgamer(EmbeddingMethod):
    """Embed permutations into l1: for each pair of items, the reciprocal of the difference of their positions.

    With fewer `dimensions` than pairs, pairs share coordinates, with random signs. None gives each pair its own
    coordinate, except in a join.
    """

    dimensions: int | None = declare_integer(None, 1, _MAX_DIMENSIONS)

    name = "ck"
    norm = 1
    default_metric = "ulam"

    @override
    def supports_space(self, space: Space) -> bool:
        return space.name == "ulam"

    @override
    def estimate_index_bytes(self, rows: int, dimensions: int) -> float:
        embedding_bytes = (
            4 * rows * (self.dimensions or _DEFAULT_JOIN_DIMENSIONS) + 8 * min(dimensions, _MAX_ITEMS) ** 2
        )
        return embedding_bytes + VPTree().estimate_index_bytes(rows, dimensions)

    def _validate_item_count(self, rows: Vectors) -> int:
        item_count = int(rows.values.shape[1])
        if item_count > _MAX_ITEMS:
            raise OptionError(
                f'method="ck" supports permutations of up to {_MAX_ITEMS:,} items, but the rows have {item_count:,}. '
                'Use method="bourgain".'
            )
        return item_count

    @override
    def fit(self, workload: Workload) -> Self:
        for rows in workload.samples.values():
            self._validate_item_count(rows)
        return replace(super().fit(workload), dimensions=self.dimensions or _DEFAULT_JOIN_DIMENSIONS)

    @override
    def create_function(self, space: Space, rows: Vectors) -> EmbeddingFunction:
        first_items, second_items = np.triu_indices(self._validate_item_count(rows), 1)
        pair_count = len(first_items)
        rng = np.random.default_rng(self.seed)
        dimensions = min(self.dimensions or pair_count, pair_count)
        if dimensions < pair_count:
            order = rng.permutation(pair_count)
            swapped = rng.random(pair_count) < 0.5
            first_items, second_items = np.where(swapped, (second_items, first_items), (first_items, second_items))[
                :, order
            ]
        pair_offsets = np.arange(dimensions) * pair_count // max(dimensions, 1)

        def embed_batch(batch: Vectors) -> Array:
            positions = np.argsort(batch.values, axis=1).astype(np.float64)
            differences = positions.take(first_items, axis=1) - positions.take(second_items, axis=1)
            return np.asarray(np.add.reduceat(1 / differences, pair_offsets, axis=1))

        return EmbeddingFunction(embed_batch, dimensions, pair_count + 1)
