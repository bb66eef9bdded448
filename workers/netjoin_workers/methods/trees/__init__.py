"""Space-partitioning tree methods. They differ only in their split rules; `strategy` selects the traversal order."""

import math
from dataclasses import dataclass
from typing import override

import numpy as np

from netjoin_workers.core.registry import declare_choice, declare_integer, declare_number
from netjoin_workers.jit import Array
from netjoin_workers.methods.base import Workload
from netjoin_workers.methods.local import STRATEGIES
from netjoin_workers.methods.trees import rules
from netjoin_workers.methods.trees.base import TreeMethod
from netjoin_workers.methods.trees.rules import SplitRule
from netjoin_workers.methods.trees.tree import Splits, build_rotated_splits, build_splits, compute_max_slot_count

_KD_RULES = {
    "median": SplitRule(rules.WIDEST, rules.MEDIAN),
    "midpoint": SplitRule(rules.WIDEST, rules.MIDPOINT),
    "variance": SplitRule(rules.VARIANCE, rules.MEAN),
    "cycle": SplitRule(rules.ROUND_ROBIN, rules.MEDIAN),
}
_FOREST_RULES = {
    "rkd": SplitRule(rules.RANDOM_TOP_VARIANCE, rules.MEAN),
    "geraf": SplitRule(rules.RANDOM_LEADING, rules.JITTERED),
}
_SLOTS_PER_ROTATION = 512  # a rotation matrix takes as much memory as some hundreds of slots
_RANGE_SEARCH_K = 3  # the matches per query that the cost model assumes for a range search
_MAX_MODEL_DIMENSION = 40  # keeps the model's exponential finite; a tree prunes nothing well before this


@dataclass(frozen=True, kw_only=True)
class KDTree(TreeMethod):
    """A kd-tree: splits on one axis of the rows or, with `rotate`, of a random rotation."""

    split: str = declare_choice("median", _KD_RULES)
    rotate: bool = declare_choice(False)

    name = "kdtree"

    @override
    def estimate_speedup(self, workload: Workload) -> float:
        """Return the ratio of the scan's time per query to the kd-tree's.

        The coefficients are in microseconds, and were fitted to data on planes of many dimensions.
        """
        k = workload.k or _RANGE_SEARCH_K
        dimensions = workload.dimensions
        point_count = workload.right_row_count
        has_few_queries = workload.has_small_side and workload.left_row_count < point_count
        # A few tight clusters can look low-dimensional, so the estimate has a floor that grows with the column count.
        dimension_floor = math.log2(max(dimensions, 1)) - 4
        intrinsic_dimension = min(max(workload.intrinsic_dimension, dimension_floor), _MAX_MODEL_DIMENSION)
        pairs_per_query = 40 * 2.25**intrinsic_dimension * (k / 10) ** 0.4

        tree_pairs = min(pairs_per_query * (4 if has_few_queries else 1), point_count)
        tree_time = 0.6 + 0.15 * k + 0.04 * dimensions + tree_pairs * (4e-4 + 6e-5 * dimensions)
        # Each row that a packet keeps passes through all k ranks.
        tree_time += min(pairs_per_query / 2, point_count, 20 * k) * k * 1e-4
        if has_few_queries:  # construction is amortised over few queries
            tree_time += point_count / max(workload.left_row_count, 1) * (0.1 + dimensions / 80)

        scan_overhead = 1.2 if workload.has_small_side else 7 if workload.k else 3
        scan_fraction = 0.15 if workload.mode == "recall" else 0.45
        scan_pairs = point_count if has_few_queries else min(scan_fraction * pairs_per_query, point_count)
        scan_time = 0.3 * k + 0.01 * dimensions + scan_overhead + scan_pairs * (2e-4 + 5e-6 * dimensions)
        return float(scan_time / tree_time)

    @override
    def build_forest_splits(self, rows: Array, p: float, rng: np.random.Generator) -> list[Splits]:
        build = build_rotated_splits if self.rotate else build_splits
        return [build(rows, _KD_RULES[self.split], self.leaf_rows, p, rng)]


class BBD(TreeMethod):
    """A balanced box-decomposition tree.

    It halves a box or, where several halvings leave most rows on one side, splits into an inner box and its outside.
    """

    name = "bbd"
    rule = SplitRule(rules.SHRINK, rules.MIDPOINT)


class RPTree(TreeMethod):
    """A random projection tree: splits on a random direction, at a random rank between the quartiles."""

    name = "rptree"
    rule = SplitRule(rules.GAUSSIAN, rules.JITTERED)


class PCATree(TreeMethod):
    """A tree that splits on each node's principal axis, at the median."""

    name = "pcatree"
    rule = SplitRule(rules.PRINCIPAL, rules.MEDIAN)


class TwoMeans(TreeMethod):
    """A tree that splits halfway between each node's two means."""

    name = "twomeans"
    rule = SplitRule(rules.TWO_MEANS, rules.FROM_KEY_RULE)


@dataclass(frozen=True, kw_only=True)
class Spill(TreeMethod):
    """A PCA tree in which each child also holds the fraction `overlap` of its parent's rows from beyond the split."""

    strategy: str = declare_choice("defeatist", STRATEGIES)
    overlap: float = declare_number(0.05, 0, 0.1)

    name = "spill"

    @override
    def estimate_slot_count(self, row_count: int) -> int:
        return compute_max_slot_count(row_count, self.leaf_rows, self.overlap)

    @override
    def build_forest_splits(self, rows: Array, p: float, rng: np.random.Generator) -> list[Splits]:
        return [build_splits(rows, PCATree.rule._replace(overlap=float(self.overlap)), self.leaf_rows, p, rng)]


@dataclass(frozen=True, kw_only=True)
class Forest(TreeMethod):
    """Randomised kd-trees, each with its own rotation, searched through one priority queue."""

    strategy: str = declare_choice("priority", STRATEGIES)
    split: str = declare_choice("rkd", _FOREST_RULES)
    trees: int = declare_integer(4, 1, 32)
    rotate: bool = declare_choice(True)

    name = "forest"

    @override
    def estimate_slot_count(self, row_count: int) -> int:
        return self.trees * (row_count + _SLOTS_PER_ROTATION)

    @override
    def build_forest_splits(self, rows: Array, p: float, rng: np.random.Generator) -> list[Splits]:
        build = build_rotated_splits if self.rotate else build_splits
        return [build(rows, _FOREST_RULES[self.split], self.leaf_rows, p, rng) for _ in range(self.trees)]
