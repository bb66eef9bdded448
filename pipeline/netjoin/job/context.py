"""The description of a job that every task receives. It is small: arrays and rows come from the store."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from netjoin.index_format.shards import PrebuiltShards
from netjoin.index_format.v2 import ShardFiles
from netjoin.job.geometry import PinnedCache
from netjoin.job.store_keys import StoreKeys
from netjoin.planning.layout import Layout
from netjoin.planning.plan import Plan
from netjoin.planning.resources import Resources
from netjoin.request.options import Options
from netjoin.storage import Store
from netjoin_workers.core.predicates import Predicates
from netjoin_workers.geometry.transform import Embedding
from netjoin_workers.methods.base import Method

_WORKSPACE_DIVISOR = 3  # of a task's budget. The rest holds its rows and their matches
_MIN_WORKSPACE_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class JobContext:
    """The immutable configuration of one direction of a join."""

    store: Store
    label: str  # the prefix of its names in the store, since a mutual join runs two jobs
    options: Options
    plan: Plan
    resources: Resources
    embedding: Embedding
    predicates: Predicates
    dtype: np.dtype[Any]  # of the values in every shard
    left_row_count: int  # left rows are numbered below this
    is_symmetric: bool  # whether the data shards serve as query shards too
    prebuilt_shards: PrebuiltShards | None = None  # an index's shards, which are the first data shards
    attempt: int = 0  # counts failed recall checks and repairs

    def for_attempt(self, attempt: int) -> Self:
        return replace(self, attempt=attempt)

    @property
    def keys(self) -> StoreKeys:
        return StoreKeys(self.label, self.attempt)

    @property
    def shard_files(self) -> ShardFiles:
        return ShardFiles(self.store, self.label)

    @property
    def cache(self) -> PinnedCache:
        return PinnedCache(self.store, self.label, self.embedding, self.predicates)

    @property
    def layout(self) -> Layout:
        return self.plan.layout

    @property
    def method(self) -> Method:
        return self.plan.selected_method

    @property
    def is_knn(self) -> bool:
        """False for a range join, which has a radius and no k."""
        return self.options.k is not None

    @property
    def search_k(self) -> int:
        """The neighbours that a k-NN search keeps.

        A self-join finds the row itself too, and drops it last, so that copies of a row need no special case.
        """
        assert self.options.k is not None
        return min(self.options.k + self.options.is_self_join, self.plan.right_rows)

    @property
    def has_where_predicates(self) -> bool:
        """Whether there is a predicate besides those of `by`, so that eligibility may not be transitive."""
        return len(self.predicates.operators) > self.predicates.group_key_count

    @property
    def prebuilt_shard_count(self) -> int:
        return len(self.prebuilt_shards.shard_ids) if self.prebuilt_shards else 0

    @property
    def workspace_bytes(self) -> int:
        """The limit on a task's arrays whose size is known only as it runs."""
        return max(self.resources.task_bytes // _WORKSPACE_DIVISOR, _MIN_WORKSPACE_BYTES)
