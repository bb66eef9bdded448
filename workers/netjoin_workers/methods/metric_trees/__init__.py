"""Metric trees: methods that use only the distance function, and so work under every true metric."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self, override

import numpy as np

from netjoin_workers.core.errors import OptionError
from netjoin_workers.core.registry import declare_choice, declare_integer
from netjoin_workers.jit import Array
from netjoin_workers.methods.base import MethodTraits, Workload
from netjoin_workers.methods.local import STRATEGIES, LocalMethod, compute_squared_radius_scale, group_by_probe_factor
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.methods.metric_trees.graph import SearchGraph
from netjoin_workers.methods.metric_trees.nets import NavigatingNets, NestedNets
from netjoin_workers.methods.metric_trees.pivot_table import PivotTable
from netjoin_workers.methods.metric_trees.search import DEFEATIST, DESCENDING, PRIORITY, GraphQueries, search_graph
from netjoin_workers.methods.metric_trees.vantage_tree import build_vantage_tree
from netjoin_workers.shards.shard import Shard
from netjoin_workers.spaces.base import Space
from netjoin_workers.spaces.pivots import UnverifiedSpace

_BYTES_PER_EDGE = 80


class MetricIndex(NamedTuple):
    """A shard's index."""

    pivot_table: PivotTable
    tree: SearchGraph
    navigation_graph: SearchGraph | None = None  # searched greedily before the tree, for initial bounds


@dataclass(frozen=True, kw_only=True)
class MetricMethod(LocalMethod):
    """A method that prunes by the triangle inequality alone."""

    strategy: str = declare_choice("descending", STRATEGIES)

    @property
    @override
    def traits(self) -> MethodTraits:
        return super().traits._replace(is_tunable=True)

    @override
    def supports_space(self, space: Space) -> bool:
        return space.has_triangle_inequality or isinstance(
            space, UnverifiedSpace
        )  # `fit` rejects those with the reason

    @override
    def estimate_index_bytes(self, row_count: int, dimensions: int) -> float:
        return row_count * 2 * _BYTES_PER_EDGE

    @override
    def fit(self, workload: Workload) -> Self:
        space = workload.space
        if isinstance(space, UnverifiedSpace) and space.flaw:
            raise OptionError(
                f'`method` {self.name} needs a metric, but {space.flaw}. Use method="auto" or method="allpairs".'
            )
        return self

    @abstractmethod
    def build_index(self, pivot_table: PivotTable) -> MetricIndex:
        """Index all points of `pivot_table`."""

    def _index_shard(self, shard: Shard) -> MetricIndex:
        group_hashes = shard.transform.predicates.hash_groups(shard.points.keys)
        return self.build_index(PivotTable(shard.transform.embedding.space, shard.points.vectors, group_hashes))

    @override
    def search_shard_exact(self, join: LocalJoin, query_indices: Array) -> None:
        self._search_index(join, query_indices, join.radius_scale / (1 + join.eps), should_backtrack=True)

    @override
    def search_shard(self, join: LocalJoin, query_indices: Array, probe_factors: Array) -> None:
        for batch_indices, probe_factor in group_by_probe_factor(query_indices, probe_factors):
            bound_scale = compute_squared_radius_scale(probe_factor) ** (1 if join.space.is_squared else 0.5)
            self._search_index(join, batch_indices, bound_scale, should_backtrack=self.strategy != "defeatist")

    def _search_index(self, join: LocalJoin, query_indices: Array, bound_scale: float, should_backtrack: bool) -> None:
        """Search within `bound_scale` times each query's bound. Without `should_backtrack`, follow one path only."""
        pivot_table, tree, navigation_graph = join.get_or_build_index(self, self._index_shard)
        space = pivot_table.space
        groups, has_group = pivot_table.find_groups(
            join.predicates.hash_groups(join.queries.points.keys[query_indices])
        )
        query_indices = query_indices[has_group]
        pivot_distances = pivot_table.compute_pivot_distances(join.queries.points.vectors, query_indices)
        queries = GraphQueries(query_indices, pivot_distances, groups[has_group], join.bounds)
        join.counters.scored_pairs += len(query_indices) * len(pivot_table.pivots.norms)

        def evaluate_pairs(pair_queries: Array, pair_points: Array) -> Array:
            join.counters.scored_pairs += len(pair_queries)
            return pivot_table.convert_to_metric(join.push_candidates(pair_queries, pair_points))

        if join.collector.k and (navigation_graph or self.strategy == "defeatist"):
            graph = navigation_graph or tree
            search_graph(pivot_table, graph, queries, evaluate_pairs, DEFEATIST, bound_scale, space.is_squared)
        if not should_backtrack:
            return
        strategy = PRIORITY if join.collector.k and self.strategy == "priority" else DESCENDING
        violation_count = search_graph(
            pivot_table, tree, queries, evaluate_pairs, strategy, bound_scale, space.is_squared
        )
        if violation_count and space.is_user_defined:
            raise OptionError(
                "The `metric` function breaks the triangle inequality for some rows, though not for the sampled ones. "
                "Pass netjoin.metrics.Function(function, prune=False), which computes the distance of every pair."
            )


@dataclass(frozen=True, kw_only=True)
class VPTree(MetricMethod):
    """A vantage-point tree."""

    leaf_rows: int = declare_integer(32, 1, 1 << 20)

    name = "vptree"

    @override
    def build_index(self, pivot_table: PivotTable) -> MetricIndex:
        return MetricIndex(pivot_table, build_vantage_tree(pivot_table, np.arange(len(pivot_table)), self.leaf_rows))


class CoverTree(MetricMethod):
    """A cover tree."""

    name = "covertree"

    @override
    def build_index(self, pivot_table: PivotTable) -> MetricIndex:
        nets = NestedNets(pivot_table)
        nets.insert_points(np.arange(len(pivot_table)))
        return MetricIndex(pivot_table, nets.build_tree())


@dataclass(frozen=True, kw_only=True)
class NavNet(MetricMethod):
    """A navigating net: a cover tree, plus `links` edges to each point from the next coarser net."""

    links: int = declare_integer(3, 1, 64)

    name = "navnet"

    @override
    def estimate_index_bytes(self, row_count: int, dimensions: int) -> float:
        return row_count * (2 + self.links) * _BYTES_PER_EDGE

    @override
    def build_index(self, pivot_table: PivotTable) -> MetricIndex:
        nets = NavigatingNets(pivot_table, self.links)
        nets.insert_points(np.arange(len(pivot_table)))
        return MetricIndex(pivot_table, nets.build_tree(), nets.build_navigation_graph())
