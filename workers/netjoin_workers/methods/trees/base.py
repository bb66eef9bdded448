"""The base class of the tree methods: their common options, and one tree or forest per data shard."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self, override

import numpy as np

from netjoin_workers.core.registry import declare_choice, declare_integer
from netjoin_workers.jit import Array
from netjoin_workers.jit.simd_float import LANES
from netjoin_workers.methods.base import MethodTraits, Workload
from netjoin_workers.methods.local import STRATEGIES, LocalMethod, group_by_probe_factor
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.methods.trees.local_join import TreeJoin, get_norm_order
from netjoin_workers.methods.trees.rules import SplitRule
from netjoin_workers.methods.trees.traversal import SPECIALISED_WIDTH
from netjoin_workers.methods.trees.tree import Splits, Tree, assemble_tree, build_splits
from netjoin_workers.shards.shard import Shard

# A query's cost doubles with each intrinsic dimension and each doubling of the column count. Up to this many
# doublings, an exact search is too cheap for tuning to a recall target to pay.
_MAX_UNTUNED_LOG_COST = 11
_MAX_SHARD_ROWS = 250_000  # a query's cost grows slowly with a tree's size, so fewer, larger shards are cheaper


@dataclass(frozen=True, kw_only=True)
class TreeMethod(LocalMethod):
    """A method that indexes each shard with binary trees. A subclass sets `rule` or overrides `build_forest_splits`."""

    strategy: str = declare_choice("descending", STRATEGIES)
    leaf_rows: int = declare_integer(16, 1, 1 << 20)
    seed: int = declare_integer(0, 0, 2**63 - 1)
    tunable: bool = field(default=True, repr=False)

    rule: ClassVar[SplitRule]
    supports_small_groups = False

    @property
    @override
    def traits(self) -> MethodTraits:
        return super().traits._replace(is_tunable=self.tunable, max_shard_rows=_MAX_SHARD_ROWS)

    @override
    def fit(self, workload: Workload) -> Self:
        log_cost = workload.intrinsic_dimension + workload.dimensions.bit_length() - 1
        return replace(self, tunable=log_cost > _MAX_UNTUNED_LOG_COST)

    def estimate_slot_count(self, row_count: int) -> int:
        """Return the total size of all leaves, in which a row counts once for each leaf that holds it."""
        return row_count

    @override
    def estimate_index_bytes(self, row_count: int, dimensions: int) -> float:
        nodes_per_slot = min(4 / self.leaf_rows, 2)
        bytes_per_row = 4 * dimensions + 4
        bytes_per_slot = 12 + nodes_per_slot * (12 * dimensions + 104)
        return row_count * bytes_per_row + self.estimate_slot_count(row_count) * bytes_per_slot

    def build_forest_splits(self, rows: Array, p: float, rng: np.random.Generator) -> list[Splits]:
        """Return the splits of each of the method's trees."""
        return [build_splits(rows, self.rule, self.leaf_rows, p, rng)]

    def build_tree(self, rows: Array, p: float = 2.0, predicate_keys: Array | None = None) -> Tree:
        """Build the index over float32 `rows`, for distances in the p-norm."""
        if predicate_keys is None:
            predicate_keys = np.empty((len(rows), 0), np.int64)
        rows = np.ascontiguousarray(rows)
        return assemble_tree(rows, predicate_keys, self.build_forest_splits(rows, p, np.random.default_rng(self.seed)))

    def _build_index(self, shard: Shard) -> Tree:
        width = max(shard.transform.centres.shape[1], SPECIALISED_WIDTH)  # coordinates are padded with zeros
        p = get_norm_order(shard.transform.embedding.space)
        return self.build_tree(shard.coordinates[:, :width], p, shard.points.keys)

    @override
    def search_shard_exact(self, join: LocalJoin, query_indices: Array) -> None:
        TreeJoin(join, join.get_or_build_index(self, self._build_index), self.strategy).search_exact(query_indices)

    @override
    def search_shard(self, join: LocalJoin, query_indices: Array, probe_factors: Array) -> None:
        # Several probe factors indicate the tuning sample. Its queries lie far apart, so sharing a packet would
        # overstate the cost of each.
        packet_size = 1 if np.ptp(probe_factors) else LANES
        tree_join = TreeJoin(join, join.get_or_build_index(self, self._build_index), self.strategy, packet_size)
        for batch_indices, probe_factor in group_by_probe_factor(query_indices, probe_factors):
            tree_join.search_approximate(batch_indices, probe_factor)
