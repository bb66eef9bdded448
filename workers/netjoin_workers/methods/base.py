"""The interface of a search method: an approximate search over shards, and an exact search of one shard."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netjoin_workers.core.predicates import Predicates
from netjoin_workers.core.ragged import Ragged
from netjoin_workers.core.registry import Plugin
from netjoin_workers.jit import Array
from netjoin_workers.methods.local_join import LocalJoin, ShardSource, WorkCounters
from netjoin_workers.shards.query_block import QueryBlock
from netjoin_workers.spaces.base import Side, Space, Vectors
from netjoin_workers.topk.topk import TopK

CELL_DTYPE = np.dtype([("shard", np.int32), ("cell", np.int32)])


class SearchParameters(NamedTuple):
    # How widely each query searches. The work is about proportional; 0 is the minimum that gives bounds.
    probe_factor: float | Array
    # The oversampling of candidate lists, as the number of nines of recall that they should permit.
    refine_factor: float = 1.0


class ForwardedQueries(NamedTuple):
    """Query query_indices[i] has yet to search shard group shard_groups[i]. The rest is the method's state for it."""

    query_indices: Array
    shard_groups: Array
    search_state: Array
    cells: Ragged  # of CELL_DTYPE

    @classmethod
    def without_cells(
        cls, query_indices: Array, shard_groups: Array, search_state: Array | None = None
    ) -> ForwardedQueries:
        if search_state is None:
            search_state = np.zeros(len(query_indices))
        no_cells = Ragged(np.empty(0, CELL_DTYPE), np.zeros(len(query_indices) + 1, np.int64))
        return cls(query_indices, shard_groups, search_state, no_cells)

    @classmethod
    def concatenate(cls, parts: Sequence[ForwardedQueries]) -> ForwardedQueries:
        columns: Iterable[Any] = map(np.concatenate, zip(NO_FORWARDED_QUERIES, *parts, strict=True))
        return cls(*columns)

    def take(self, indices: Array) -> ForwardedQueries:
        return ForwardedQueries(
            self.query_indices[indices], self.shard_groups[indices], self.search_state[indices], self.cells[indices]
        )


NO_FORWARDED_QUERIES = ForwardedQueries.without_cells(np.empty(0, np.int64), np.empty(0, np.int64))


class MethodTraits(NamedTuple):
    """A method's requirements of the plan."""

    needs_bounds: bool = True  # False: the exact search gains nothing from an approximate search before it
    needs_cells: bool = True  # False: each shard is one cell
    needs_axes: bool = True  # False: coordinates are not rotated
    supports_symmetric_pairs: bool = True  # it follows the ranks of `SymmetricPairs`
    is_tunable: bool = True  # False: its approximate search saves nothing, so it runs exactly under a recall target
    supports_codes_only: bool = False  # it seldom needs a shard's coordinates once they are encoded
    max_shard_rows: int | None = None  # the largest shard that suits it, if memory allows


class Workload(NamedTuple):
    """The properties of a job from which method="auto" selects."""

    space: Space
    mode: str
    left_row_count: int
    right_row_count: int
    k: int | None
    dimensions: int  # of the embedding
    intrinsic_dimension: float
    predicates: Predicates
    has_small_side: bool
    samples: Mapping[Side, Vectors] = {}  # in random order; empty if the plan is made from sizes alone


@dataclass(frozen=True)
class Method(Plugin, ABC):
    @property
    def traits(self) -> MethodTraits:
        return MethodTraits()

    def supports_space(self, space: Space) -> bool:
        return True

    def estimate_speedup(self, workload: Workload) -> float:
        """Return the approximate speed relative to the scan."""
        return 1.0

    def estimate_index_bytes(self, row_count: int, dimensions: int) -> float:
        """Return the most that the method caches for a shard, beyond one set of codes. Building may take twice that.

        For ragged rows, `dimensions` is their mean length.
        """
        return 0

    def fit(self, workload: Workload) -> Method:
        """Return the method with its unset options chosen. Raises OptionError for a workload beyond its limits."""
        return self

    @abstractmethod
    def search_approximate(
        self,
        queries: QueryBlock,
        shards: ShardSource,
        search_parameters: SearchParameters,
        top_k: TopK,
        counters: WorkCounters,
    ) -> ForwardedQueries:
        """Push likely neighbours from the local shards to `top_k`, and return the queries that need other groups."""

    @abstractmethod
    def search_forwarded(
        self,
        queries: QueryBlock,
        shards: ShardSource,
        search_parameters: SearchParameters,
        top_k: TopK,
        counters: WorkCounters,
        forwarded: ForwardedQueries,
    ) -> None:
        """Continue the search of forwarded queries in the local shards. Entry i of `forwarded` is for query i."""

    @abstractmethod
    def search_exact(self, join: LocalJoin, query_indices: Array) -> None:
        """Push every eligible pair within the search radii of these queries."""
