"""The interface between the search methods and the hardware.

A method decides which queries probe which cells of a shard. A back end compares them, in codes of its own, and
returns candidate pairs. The method then computes their exact distances, so exact output is the same on every back end.

All distances here are Euclidean, between float32 coordinates relative to the shard's centre. A key is an estimate of
half a squared distance. Threads share one back end and its prepared shards.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import StrEnum
from typing import Any, NamedTuple

from netjoin_workers.core.predicates import Predicates
from netjoin_workers.jit import Array
from netjoin_workers.shards.probe_lists import ProbeLists
from netjoin_workers.shards.shard import Shard

MAX_KEY = 1e36  # the key of an unbounded query: finite in float32


class Precision(StrEnum):
    QUANTIZED = "quantized"
    FLOAT32 = "float32"  # the fallback for queries whose neighbours quantized codes cannot separate


class QueryBatch(NamedTuple):
    """The queries that search one shard. A batch index is a position in these arrays."""

    coordinates: Array  # float32 (query_count, width)
    probe_lists: ProbeLists  # of batch indices
    predicates: Predicates
    predicate_keys: Array  # int64 (query_count, column_count)
    ranks: Array | None = None  # (query_count,), if the shard was prepared with `point_ranks`


class CandidatePairs(NamedTuple):
    batch_indices: Array  # int32 (pair_count,)
    point_indices: Array  # int32 (pair_count,)
    scored_pair_count: int  # the pairs that were compared to find these


class RangeSearch(ABC):
    """A range search in progress. Between batches, the caller may shrink radii and cancel queries."""

    @property
    @abstractmethod
    def is_finished(self) -> bool: ...

    @abstractmethod
    def fetch_candidates(self) -> CandidatePairs:
        """Return the next batch. Its arrays are valid until the next call."""

    @abstractmethod
    def find_unrepresentable_queries(self) -> Array:
        """Return a new bool mask of the queries so far outside the codes' range that nearly every point would pass."""

    @abstractmethod
    def shrink_radii(self, batch_indices: Array, search_radii: Array) -> None:
        """Lower these queries' radii for the later batches. This undoes their cancellation."""

    @abstractmethod
    def cancel_queries(self, mask: Array) -> None:
        """Permit later batches to omit the pairs of the queries in the bool `mask`."""


class CandidateLists(ABC):
    """For each query of a block, the (shard, point) entries with the lowest keys so far."""

    @abstractmethod
    def get_kth_keys(self, k: int) -> Array:
        """Return each list's k-th lowest key, or at least its initial maximum where it has fewer entries."""

    @abstractmethod
    def get_max_keys(self, list_indices: Array) -> Array:
        """Return the key below which each of these lists admits an entry."""

    @abstractmethod
    def take_pairs(self, list_indices: Array, shard_id: int, point_count: int) -> tuple[Array, Array]:
        """Return int32 (list indices, point indices) of these lists' entries from one shard.

        An entry is returned once. Its key stays in the list, and goes on excluding worse entries.
        """


class Ranking(NamedTuple):
    """The points of a shard that are nearest to each query, up to float32 rounding."""

    point_indices: Array  # int32 (query_count, count)
    # From search radii (query_count,) to a bool mask of the queries for which an omitted point may be in range.
    find_incomplete_queries: Callable[[Array], Array]


class Backend[PreparedShard, Lists: CandidateLists](ABC):
    name: str  # reported as `plan.tile`
    multiply_adds_per_second: float  # of one worker thread at `fastest_precision`, for the planner
    fastest_precision: Precision

    @abstractmethod
    def estimate_code_bytes(self, row_count: int, cell_count: float, dimensions: int) -> float:
        """Return the bytes that `prepare_shard` typically caches for such a shard."""

    @abstractmethod
    def prepare_shard(
        self,
        shard: Shard,
        query_coordinates: Array,
        precision: Precision,
        *,
        prefer_reuse: bool,
        point_ranks: Array | None = None,
    ) -> PreparedShard:
        """Return `shard` encoded for these queries, and keep the codes in `shard.cache` for later batches.

        The width of `query_coordinates` is one of the transform's dimension checkpoints, and later dimensions are
        ignored. With `prefer_reuse`, coarser codes that suit other batches too are preferred to encoding again.
        """

    @abstractmethod
    def search_range(
        self, prepared: PreparedShard, queries: QueryBatch, search_radii: Array, batch_size: int
    ) -> RangeSearch:
        """Start a search that returns candidates in batches of about `batch_size` pairs.

        Error bound: every eligible pair in a probed cell within its query's radius is returned, once. The back end
        widens each radius by its own worst rounding error, so it may return farther pairs too.

        With ranks, a query meets only points of no higher rank, and a pair is eligible if it is in either direction.
        """

    @abstractmethod
    def create_candidate_lists(self, max_keys: Array, min_length: int, shard_count: int) -> Lists:
        """Return empty lists of at least `min_length` entries. List i admits only keys below max_keys[i]."""

    @abstractmethod
    def search_top_k(
        self, prepared: PreparedShard, queries: QueryBatch, candidate_lists: Lists, list_indices: Array, shard_id: int
    ) -> Array:
        """Insert the eligible points of the cells that query i probes into candidate list list_indices[i].

        Error bound: keys are only estimates, so a list may miss neighbours. Returns a bool mask of the queries for
        which rounding errors dominate the order; the caller searches for those again in `Precision.FLOAT32`.
        """

    @abstractmethod
    def rank_points(self, shard: Shard, query_coordinates: Array, count: int) -> Ranking:
        """Return each query's `count` nearest points of a small shard, ignoring cells and predicates."""


type AnyBackend = Backend[Any, Any]
