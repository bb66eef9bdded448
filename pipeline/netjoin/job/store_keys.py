"""The names in the store that one stage writes and another reads. A name that only one module uses is defined there.

An index stores chunks, shards and the geometry too, so their names are part of its format: see `storage.chunks.Chunk`
and `index_format.v2.ShardFiles`.
"""

from typing import NamedTuple

from netjoin_workers.spaces.base import Side

DEDUP_ORDER = "dedup-order"
"""The row numbers in the order of `keep`. Read writes it, and write reads it."""


class ShardKey(NamedTuple):
    """Identifies a shard. The shards of each side are numbered from 0."""

    side: Side
    shard_id: int

    @property
    def name(self) -> str:
        return f"{self.side}-{self.shard_id}"


class StoreKeys(NamedTuple):
    """The names of one attempt at one direction of a join."""

    label: str
    attempt: int = 0

    @property
    def prefix(self) -> str:
        """The start of every name under this label."""
        return f"{self.label}-"

    def get_attempt_key(self, table: str, suffix: object | None = None) -> str:
        """Return a name that differs between attempts. With `suffix=""`, it is the prefix of all with a suffix."""
        key = f"{self.prefix}{table}-{self.attempt}"
        return key if suffix is None else f"{key}-{suffix}"

    # Audit writes this before the search, and search reads it.

    @property
    def reference_points(self) -> str:
        return self.get_attempt_key("regions")

    # Search writes these.

    def get_upper_bounds_key(self, shard_key: ShardKey) -> str:
        """Return the name of a query shard's upper bounds, which certify reads."""
        return self.get_attempt_key("bounds", shard_key.name)

    @property
    def knn_graph_prefix(self) -> str:
        return self.get_attempt_key("graph", "")

    def get_knn_graph_key(self, shard_id: int) -> str:
        """Return the name of a shard's initial neighbours, which refine reads."""
        return f"{self.knn_graph_prefix}{shard_id}"

    @property
    def features_prefix(self) -> str:
        return self.get_attempt_key("features", "")

    def get_features_key(self, shard_key: ShardKey) -> str:
        """Return the name of a query shard's stratification features, which audit and the repairs read."""
        return self.features_prefix + shard_key.name

    # Search, refine and certify write this shuffle, and reduce reads it.

    @property
    def candidates(self) -> str:
        return self.get_attempt_key("candidates")

    # Reduce writes these, and audit and write read them.

    @property
    def results_prefix(self) -> str:
        return self.get_attempt_key("results", "")

    def get_result_key(self, partition_index: int) -> str:
        return f"{self.results_prefix}{partition_index}"
